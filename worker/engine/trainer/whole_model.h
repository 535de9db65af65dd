/* Every parameter as Caffe's files have it: the session's arrays, and zeros for each table. */
#pragma once

#include "worker/engine/trainer/parts.h"

struct mn_whole_model {
    float **weights;
    float **history; /* indexed as a .solverstate's; NULL without the state */
};

/* Release the model after a failure too. */
int mn_whole_model_open(struct mn_trainer *trainer, bool with_state, struct mn_whole_model *model,
                        struct mn_error *err);
void mn_whole_model_release(struct mn_trainer *trainer, struct mn_whole_model *model);

/* From the model to the servers in a load, and back in a cut. */
int mn_whole_model_store_tables(struct mn_trainer *trainer, const struct mn_whole_model *model,
                                struct mn_error *err);
int mn_whole_model_read_tables(struct mn_trainer *trainer, const struct mn_whole_model *model,
                               struct mn_error *err);
