/* A test: the mean of each of a net's outputs over some batches. */
#pragma once

#include <jansson.h>

#include "worker/engine/net/net.h"

struct mn_score {
    const char *name; /* the net's */
    size_t count;
    double *means;
};

struct mn_evaluation {
    size_t score_count;
    struct mn_score *scores;
    double loss; /* the mean of the weighted sum of the losses */
};

/* `net` is prepared. Runs batches [first_batch, first_batch + batch_count). */
int mn_evaluate(struct mn_net *net, uint64_t first_batch, uint64_t batch_count,
                struct mn_evaluation *out, struct mn_error *err);
void mn_evaluation_clear(struct mn_evaluation *evaluation);

/* A new object from each output's name to its mean, or to an array if it has several values. JSON
 * has no NaN or infinity: those become null. */
json_t *mn_evaluation_json(const struct mn_evaluation *evaluation);
