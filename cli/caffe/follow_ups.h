/* The flags that end a training job with `test` or `features`, on the model that it made. */
#pragma once

#include "cli/caffe/inference_job.h"

/* Starts zeroed. */
struct mn_follow_ups {
    bool tests;
    const char *blob_list, *model;
    int format;
    int64_t iterations;
};

/* clang-format off */
#define MN_FOLLOW_UP_FLAGS(ups)                                                                    \
    {"then-test", NULL, "End with `test`, on all the workers", .present = &(ups).tests},           \
    {"then-features", "A,B", "End with `features` of these blobs", .text = &(ups).blob_list},      \
    {"then-model", "NET", "For those two (default: the solver's first test net)",                  \
     .text = &(ups).model},                                                                        \
    {"then-iterations", "K", "Likewise", .integer = &(ups).iterations, .min = 1,                   \
     .max = INT32_MAX},                                                                            \
    {"then-format", NULL, "Of the features (default npy)", .choice = &(ups).format,                \
     .choices = mn_feature_format_names}
/* clang-format on */

struct mn_train_flags;

/* Also puts the flags among the training's words, where `resubmit` finds them. */
int mn_follow_ups_add(struct mn_follow_ups *ups, struct mn_train_flags *training, uint32_t cores,
                      struct mn_job_files *job_files, struct mn_job_steps *steps,
                      struct mn_error *err);
