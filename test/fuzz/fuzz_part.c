/* A part of a checkpoint. The index is also tried with its checksum put right, since the fuzzer
 * would never get past that. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "fuzz.h"
#include "lib/base/memory.h"
#include "server/checkpoints/part_file.h"

enum { FOOTER_BYTES = 48, CHECKED_FOOTER_BYTES = 32, ENTRY_BYTES = 32, CHUNKS = 8, PLANES = 3 };

struct identity {
    uint64_t job, checkpoint, iteration;
    uint32_t part, entry_count;
};

static void read_part(const uint8_t *data, size_t size, const struct identity *is) {
    struct mn_part_reader *reader;
    struct mn_error err;
    struct mn_part_name name = {is->job, is->checkpoint, is->part};
    if (mn_part_reader_open(mn_fuzz_file(data, size), name, is->iteration, &reader, &err) != MN_OK)
        return;
    for (uint32_t i = 0; i < CHUNKS * PLANES; i++) {
        void *values;
        size_t bytes;
        if (mn_part_reader_read(reader, i / PLANES, i % PLANES, &values, &bytes, &err) == MN_OK)
            free(values);
    }
    mn_part_reader_free(reader);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct identity identity = {0};
    if (size >= FOOTER_BYTES) memcpy(&identity, data + size - FOOTER_BYTES, sizeof identity);
    read_part(data, size, &identity);

    size_t index_bytes = (size_t)identity.entry_count * ENTRY_BYTES;
    if (size < FOOTER_BYTES + index_bytes) return 0;
    uint8_t *mended = mn_copy_bytes(data, size), *footer = mended + size - FOOTER_BYTES;
    uint64_t checksum = XXH3_64bits(footer - index_bytes, index_bytes + CHECKED_FOOTER_BYTES);
    memcpy(footer + CHECKED_FOOTER_BYTES, &checksum, sizeof checksum);
    read_part(mended, size, &identity);
    free(mended);
    return 0;
}
