/* A layer's transform_param, as far as the host deals with it: the mean, and where each record is
 * cut. Without a mean file the cut is made here, which copies less and lets images differ in size;
 * with one, records stay whole so that the back end can subtract the matching part of the mean. */
#pragma once

#include "worker/engine/data/datum.h"
#include "worker/engine/data/feed.h"

struct mn_transform {
    struct mn_shape record; /* of the first record; C x H x W */
    struct mn_shape raw;    /* of a record in the raw batch */
    struct mn_shape cut;    /* of a record in the top */
    bool is_bytes, cuts_on_host, crops_at_random, mirrors;
    float *mean; /* for the owner to free */
    bool mean_is_per_channel;
    float scale;
};

int mn_transform_plan(struct mn_transform *transform, const Caffe__TransformationParameter *param,
                      Caffe__Phase phase, const char *net_path, const struct mn_sample *first,
                      struct mn_error *err);

/* Copies a record to its place in the raw batch. `key` decides its random draws. An error does not
 * name the record. */
int mn_transform_place(const struct mn_transform *transform, const struct mn_sample *sample,
                       uint64_t key, void *raw, struct mn_feed_crop *crop, struct mn_error *err);
