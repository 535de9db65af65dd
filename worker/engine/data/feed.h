/* The host side of a data layer. Batch b is positions [b * batch_size, (b + 1) * batch_size) of
 * the endless sequence of epochs, and its contents follow from b and the seed alone, so any task
 * can read any batch in any order.
 *
 * A feed hands over raw records and says how to cut them. The arithmetic, `(value - mean) * scale`
 * with crop and mirror, belongs to the back end, so that a GPU gets bytes and not floats. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/shape.h"
#include "worker/engine/caffe/net_spec.h"

struct mn_feed;

struct mn_feed_config {
    uint64_t seed; /* the job's; the feed derives its own keys */
    bool shuffle;  /* a new order each epoch, the same for all feeds with as many records */
};

/* What one top of the layer is made from. */
struct mn_feed_top {
    struct mn_shape shape;     /* of the top */
    struct mn_shape raw_shape; /* of the raw batch; for an image, N x C x H x W before the crop */
    bool raw_is_bytes;         /* unsigned bytes, else floats */
    /* False: the raw floats are the top as they stand, and the fields below are unused. */
    bool is_image;
    const float *mean; /* NULL, C values, or C x H x W values (read before mirroring, as Caffe) */
    bool mean_is_per_channel;
    float scale;
};

/* Where one record's crop starts, and whether it is flipped left to right. */
struct mn_feed_crop {
    int32_t top, left, mirror;
};

/* Valid until the next mn_feed_take. */
struct mn_feed_batch {
    const void *const *raw;           /* one for each top */
    const struct mn_feed_crop *crops; /* one for each record, for the image top */
};

/* Whether layers of this type read through a feed. */
bool mn_feed_handles(const char *layer_type);

/* Opens the source and reads its first record for the shapes. Starts no thread and no scan.
 * Errors here and below name the source; the caller adds the layer. */
int mn_feed_open(const struct mn_net_spec *spec, const Caffe__LayerParameter *layer,
                 const struct mn_feed_config *config, struct mn_feed **out, struct mn_error *err);
void mn_feed_free(struct mn_feed *feed);

/* One for each top of the layer. */
const struct mn_feed_top *mn_feed_tops(const struct mn_feed *feed);
uint64_t mn_feed_record_count(const struct mn_feed *feed);

/* Declares that the values of a top are class numbers: whole, and in [0, classes) or equal to
 * `*ignored` (which may be NULL). From then on a record that breaks this is an error that names
 * it, its label and `reader`, the layer that needs the classes. */
void mn_feed_expect_classes(struct mn_feed *feed, size_t top, int64_t classes,
                            const int32_t *ignored, const char *reader);

/* Reads the source's first records, as many as a short fixed budget of bytes allows, so that most
 * bad data shows before training. */
int mn_feed_check(struct mn_feed *feed, struct mn_error *err);

/* A hint: starts reading the batch in the background. */
void mn_feed_prefetch(struct mn_feed *feed, uint64_t batch);
int mn_feed_take(struct mn_feed *feed, uint64_t batch, struct mn_feed_batch *out,
                 struct mn_error *err);

/* The key or file name of the record at `position` of the sequence of epochs. Free it. */
int mn_feed_key(struct mn_feed *feed, uint64_t position, char **key, struct mn_error *err);
