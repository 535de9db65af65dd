/* The Embed layers that --table names. Their weights are rows on the servers; a task holds them
 * whole only while it reads or writes one of Caffe's files. */
#pragma once

#include "worker/engine/trainer/training.h"

/* Fails if the solver asks for what a table cannot do. */
int mn_tables_check(const struct mn_net_training *training, struct mn_error *err);

struct mn_tables;

/* Both outlive the result. */
struct mn_tables *mn_tables_new(const struct mn_net_training *training,
                                struct monsoon_session *session);
void mn_tables_free(struct mn_tables *tables);

int mn_tables_declare(struct mn_tables *tables, struct mn_error *err);

/* Has the prepared nets fetch their rows. */
void mn_tables_connect(struct mn_tables *tables);

void mn_tables_introduce(struct mn_tables *tables);

/* Gives the step a group for each table, which lasts until the next call. */
void mn_tables_add_groups(struct mn_tables *tables, struct monsoon_step *step);

/* Pushes the gradients of the training net's latest pass. */
int mn_tables_push(struct mn_tables *tables, const struct monsoon_step *step, struct mn_error *err);

/* Every parameter as Caffe's files have it: the session's arrays, and zeros for each table. */
struct mn_whole_model {
    float **weights;
    float **history; /* indexed as a .solverstate's; NULL without the state */
};

/* Release the model after a failure too. */
int mn_whole_model_open(struct mn_tables *tables, float *const *weights, bool with_state,
                        struct mn_whole_model *model, struct mn_error *err);
void mn_whole_model_release(struct mn_tables *tables, struct mn_whole_model *model);

/* From the model to the servers in a load, and back in a cut. */
int mn_whole_model_store_tables(struct mn_tables *tables, const struct mn_whole_model *model,
                                struct mn_error *err);
int mn_whole_model_read_tables(struct mn_tables *tables, const struct mn_whole_model *model,
                               struct mn_error *err);
