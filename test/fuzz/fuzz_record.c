/* A database's record, and an image file by itself. */
#include "fuzz.h"
#include "worker/engine/data/datum.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct mn_bytes input = {data, size}, packed;
    struct mn_datum_reader reader = {.color = (enum mn_color)(size % 3)};
    struct mn_scratch buffer = {0};
    struct mn_sample sample;
    struct mn_error err;
    int32_t label;
    /* Packing reads every value that the shape promises. */
    if (mn_datum_read(&reader, input, &sample, &label, &err) == MN_OK)
        mn_datum_pack(&(struct mn_datum){.sample = &sample}, &buffer, &packed, &err);
    if (mn_image_decode(&reader.image, input, reader.color, &err) == MN_OK)
        mn_image_resize(&reader.image, 1 + size % 11, 1 + size % 7, &err);
    mn_datum_reader_release(&reader);
    free(buffer.data);
    return 0;
}
