/* Caffe's Datum, the record of its databases: an image or array, and a label. */
#pragma once

#include "lib/base/shape.h"
#include "worker/engine/data/image.h"

/* What one record gives one top. The values are borrowed, and floats may be unaligned. */
struct mn_sample {
    struct mn_shape shape;
    bool is_bytes;
    const void *values;
};

struct mn_sample mn_sample_of_image(const struct mn_image *image);

/* Starts zeroed but for `color`, and keeps its memory from record to record. */
struct mn_datum_reader {
    enum mn_color color; /* for encoded images */
    struct mn_image image;
    struct mn_scratch floats;
};
void mn_datum_reader_release(struct mn_datum_reader *reader);

/* `sample` is channels x height x width, and lies in `record`, or in the reader until its next
 * call. An error does not name the record; the caller adds that. */
int mn_datum_read(struct mn_datum_reader *reader, struct mn_bytes record, struct mn_sample *sample,
                  int32_t *label, struct mn_error *err);

/* The first half of mn_datum_read: the fields as they are stored, with nothing decoded or checked.
 * `floats` lies in the reader. */
struct mn_datum_fields {
    struct mn_shape shape;
    struct mn_bytes data, floats;
    int32_t label;
    bool is_encoded;
};
int mn_datum_unpack(struct mn_datum_reader *reader, struct mn_bytes record,
                    struct mn_datum_fields *fields, struct mn_error *err);

/* A record to write: bytes or floats of a rank-3 sample, or else an image file as it is. */
struct mn_datum {
    const struct mn_sample *sample;
    struct mn_bytes encoded;
    int32_t label;
};

/* `*record` lies in `buffer`. */
int mn_datum_pack(const struct mn_datum *datum, struct mn_scratch *buffer, struct mn_bytes *record,
                  struct mn_error *err);
