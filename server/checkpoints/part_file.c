#include "server/checkpoints/part_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "proto/message.h"

enum { MAX_ENTRIES = 1 << 26 /* pages of 6 TB of rows */ };
static const char magic[4] = {'M', 'N', 'C', 'P'};

/* These lie on the disk as they lie here: only little-endian hosts are supported. */
struct entry {
    uint32_t chunk, plane;
    uint64_t offset, bytes, checksum;
};

struct footer {
    uint64_t job, checkpoint, iteration;
    uint32_t part, entry_count;
    uint64_t checksum;
    uint32_t version;
    char magic[4];
};

_Static_assert(sizeof(struct entry) == 32 && sizeof(struct footer) == 48, "no padding");

static uint64_t checksum_of(const struct entry *entries, const struct footer *footer) {
    XXH3_state_t *state = XXH3_createState();
    if (!state) abort();
    XXH3_64bits_reset(state);
    XXH3_64bits_update(state, entries, footer->entry_count * sizeof *entries);
    XXH3_64bits_update(state, footer, offsetof(struct footer, checksum));
    uint64_t checksum = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return checksum;
}

struct mn_part_writer {
    struct mn_output output;
    struct footer footer;
    struct entry *entries;
    uint64_t offset;
};

int mn_part_writer_open(const char *path, struct mn_part_name name, uint64_t iteration,
                        struct mn_part_writer **out, struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, 0600, err));
    struct mn_part_writer *writer = *out = mn_alloc(1, sizeof *writer);
    writer->output = output;
    writer->footer = (struct footer){name.job, name.checkpoint, iteration, name.part,
                                     .version = MN_PART_FILE_VERSION};
    memcpy(writer->footer.magic, magic, sizeof magic);
    return MN_OK;
}

int mn_part_writer_append(struct mn_part_writer *writer, uint32_t chunk, uint32_t plane,
                          const void *data, size_t bytes, struct mn_error *err) {
    if (fwrite(data, 1, bytes, writer->output.stream) != bytes)
        return mn_fail_errno(err, "cannot write %s", writer->output.path);
    MN_APPEND(writer->entries, writer->footer.entry_count,
              (struct entry){chunk, plane, writer->offset, bytes, XXH3_64bits(data, bytes)});
    writer->offset += bytes;
    return MN_OK;
}

static int compare_entries(const void *first, const void *second) {
    const struct entry *a = first, *b = second;
    if (a->chunk != b->chunk) return a->chunk < b->chunk ? -1 : 1;
    return (a->plane > b->plane) - (a->plane < b->plane);
}

int mn_part_writer_commit(struct mn_part_writer *writer, struct mn_error *err) {
    struct footer *footer = &writer->footer;
    footer->checksum = checksum_of(writer->entries, footer);
    if (writer->entries)
        fwrite(writer->entries, sizeof *writer->entries, footer->entry_count,
               writer->output.stream);
    fwrite(footer, sizeof *footer, 1, writer->output.stream);
    return mn_output_commit(&writer->output, err);
}

void mn_part_writer_free(struct mn_part_writer *writer) {
    if (!writer) return;
    mn_output_discard(&writer->output);
    free(writer->entries);
    free(writer);
}

struct mn_part_reader {
    char *path;
    int fd;
    struct entry *entries; /* sorted */
    size_t entry_count;
    uint64_t iteration;
};

static int damaged(const struct mn_part_reader *reader, const char *how, struct mn_error *err) {
    return mn_fail(err, MN_EINVAL, "%s is damaged: %s", reader->path, how);
}

static int read_at(const struct mn_part_reader *reader, void *data, size_t bytes, uint64_t offset,
                   struct mn_error *err) {
    ssize_t got = offset <= INT64_MAX - bytes ? pread(reader->fd, data, bytes, (off_t)offset) : 0;
    if (got < 0) return mn_fail_errno(err, "cannot read %s", reader->path);
    return (size_t)got == bytes ? MN_OK : damaged(reader, "it is too short", err);
}

static int read_index(struct mn_part_reader *reader, struct mn_part_name name, uint64_t iteration,
                      struct mn_error *err) {
    struct stat info;
    struct footer footer;
    if (reader->fd < 0 || fstat(reader->fd, &info) != 0)
        return mn_fail_errno(err, "cannot open %s", reader->path);
    uint64_t end = (uint64_t)info.st_size - sizeof footer;
    MN_TRY(read_at(reader, &footer, sizeof footer, end, err));
    if (memcmp(footer.magic, magic, sizeof magic) != 0)
        return damaged(reader, "its end is missing", err);
    if (footer.version != MN_PART_FILE_VERSION)
        return mn_fail(err, MN_EINVAL,
                       "%s has format version %u, but this monsoon reads version %d", reader->path,
                       footer.version, MN_PART_FILE_VERSION);
    size_t index_bytes = footer.entry_count * sizeof(struct entry);
    if (footer.entry_count > MAX_ENTRIES || index_bytes > end)
        return damaged(reader, "its index is too long", err);
    reader->entries = mn_alloc(footer.entry_count, sizeof(struct entry));
    MN_TRY(read_at(reader, reader->entries, index_bytes, end - index_bytes, err));
    if (checksum_of(reader->entries, &footer) != footer.checksum)
        return damaged(reader, "its index has a wrong checksum", err);
    if (!mn_part_name_equal(name,
                            (struct mn_part_name){footer.job, footer.checkpoint, footer.part}) ||
        (footer.iteration != iteration && iteration != MN_ANY_ITERATION))
        return mn_fail(err, MN_EINVAL, "%s holds another part than its name says", reader->path);
    reader->entry_count = footer.entry_count;
    reader->iteration = footer.iteration;
    qsort(reader->entries, reader->entry_count, sizeof(struct entry), compare_entries);
    return MN_OK;
}

int mn_part_reader_open(const char *path, struct mn_part_name name, uint64_t iteration,
                        struct mn_part_reader **out, struct mn_error *err) {
    struct mn_part_reader *reader = mn_alloc(1, sizeof *reader);
    reader->path = mn_copy_text(path);
    reader->fd = open(path, O_RDONLY | O_CLOEXEC);
    int code = read_index(reader, name, iteration, err);
    if (code != MN_OK) mn_part_reader_free(reader);
    *out = code == MN_OK ? reader : NULL;
    return code;
}

void mn_part_reader_free(struct mn_part_reader *reader) {
    if (!reader) return;
    if (reader->fd >= 0) close(reader->fd);
    free(reader->entries);
    free(reader->path);
    free(reader);
}

int mn_part_reader_find_nth(const struct mn_part_reader *reader, struct mn_disk_request *request,
                            struct mn_error *err) {
    if (request->plane >= reader->entry_count)
        return mn_fail(err, MN_EINVAL, "%s has only %zu planes", reader->path, reader->entry_count);
    const struct entry *entry = &reader->entries[request->plane];
    request->iteration = reader->iteration;
    request->chunk = entry->chunk;
    request->plane = entry->plane;
    request->plane_count = (uint32_t)reader->entry_count;
    return MN_OK;
}

int mn_part_reader_read(struct mn_part_reader *reader, uint32_t chunk, uint32_t plane, void **data,
                        size_t *bytes, struct mn_error *err) {
    const struct entry key = {.chunk = chunk, .plane = plane};
    const struct entry *entry =
        bsearch(&key, reader->entries, reader->entry_count, sizeof key, compare_entries);
    if (!entry || entry->bytes > MN_BATCH_BYTES)
        return mn_fail(err, MN_EINVAL, "%s lacks chunk %u", reader->path, chunk);
    void *values = mn_resize(NULL, entry->bytes, 1);
    int code = read_at(reader, values, entry->bytes, entry->offset, err);
    if (code == MN_OK && XXH3_64bits(values, entry->bytes) != entry->checksum)
        code = damaged(reader, "a chunk has a wrong checksum", err);
    if (code != MN_OK) free(values);
    *data = code == MN_OK ? values : NULL;
    *bytes = entry->bytes;
    return code;
}
