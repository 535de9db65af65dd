/* Where a data layer's records come from, by number. Order, batches and transforms are the feed's.
 * A source serves one thread at a time, and is called under mn_guard_run. */
#pragma once

#include "proto/caffe.pb-c.h"
#include "worker/engine/data/datum.h"
#include "worker/engine/data/list_file.h"

/* How a top is made of its samples. Zeroed, they are floats and are copied as they are. */
struct mn_top_layout {
    bool is_image; /* at most one top is; it goes through `transform`, which may be NULL */
    const Caffe__TransformationParameter *transform;
    bool is_transposed; /* a sample is a vector, and the batch is the second axis */
};

/* The first member of each type's own state. */
struct mn_data_source {
    /* The feed sets these three, and `shuffles` if the job asks for it. */
    const struct mn_source_type *type;
    const Caffe__LayerParameter *layer;
    const char *net_path;

    char *path;           /* or a URL without its credentials; freed by the feed */
    const char *location; /* the same, fit to open */
    uint64_t record_count;
    uint32_t batch_size;
    uint32_t rand_skip;
    bool shuffles;
    struct mn_top_layout *layouts; /* one for each top; the feed's, for `open` to fill */
};

struct mn_source_type {
    const char *layer_type;
    size_t state_bytes;
    int (*open)(struct mn_data_source *source, struct mn_error *err);
    /* One sample for each top, and for images two in any case. They last until the next call. */
    int (*read)(struct mn_data_source *source, uint64_t index, struct mn_sample *samples,
                struct mn_error *err);
    /* The record's key or file name, for the caller to free. */
    int (*key)(struct mn_data_source *source, uint64_t index, char **key, struct mn_error *err);
    void (*close)(struct mn_data_source *source); /* also after a failed open */
};

extern const struct mn_source_type mn_source_data, mn_source_memory_data, mn_source_image_data,
    mn_source_hdf5_data, mn_source_cos_data;

/* Resolves a layer's `source` into `source->path`; `block` names the message that should hold it.
 */
int mn_source_locate(struct mn_data_source *source, const char *block, const char *written,
                     struct mn_error *err);

/* For a layer whose tops are an image and perhaps a label. */
int mn_source_lay_out_images(struct mn_data_source *source, struct mn_error *err);

/* Reads the source as a list. Release the list after a failure too. */
int mn_source_read_list(const struct mn_data_source *source, const struct mn_list_rules *rules,
                        struct mn_list *list, struct mn_error *err);

/* For the `find_file` of those rules. Frees `location`. */
int mn_source_find_listed(char *location, bool *exists, struct mn_error *err);

/* A path or URL inside the source's list file: resolved from there, or failing that from the net.
 */
char *mn_source_resolve_listed(const struct mn_data_source *source, const char *listed);

/* Puts `PATH: record N ("KEY"): ` before the error's text, and returns its code. */
int mn_source_blame(struct mn_data_source *source, uint64_t index, struct mn_error *err);
