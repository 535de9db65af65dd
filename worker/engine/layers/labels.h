/* For layers whose first bottom scores classes and whose second says which is right. */
#pragma once

#include "worker/engine/layers/common.h"

/* The terms have the scores' rank; those for each prediction have size 1 on the class axis. */
struct mn_labels {
    int axis;
    int64_t prediction_count;
    struct mn_term *classes;  /* each score's class */
    struct mn_term *label;    /* for each prediction */
    struct mn_term *is_label; /* for each score */
    struct mn_term *counts;   /* 1 for each prediction, or 0 if its label is the ignored one */
    struct mn_term *counted;  /* their sum, a scalar */
};

/* Also has the labels' range checked. `ignored` may be NULL. */
int mn_read_labels(struct mn_layer *layer, int axis, const int32_t *ignored, struct mn_labels *out,
                   struct mn_error *err);

/* What loss_param says to divide a summed loss by, and at least 1. `counted` is the number of
 * predictions that are not ignored. */
struct mn_term *mn_loss_divisor(const Caffe__LossParameter *settings, int64_t batch_size,
                                int64_t prediction_count, struct mn_term *counted);

/* The sum of all elements, as a scalar. */
struct mn_tensor mn_total(struct mn_term *term);
