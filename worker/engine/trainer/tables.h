/* The Embed layers that --table names. Their weights are rows on the servers; a task holds them
 * whole only while it reads or writes one of Caffe's files. */
#pragma once

#include "worker/engine/trainer/training.h"

/* Fails if the solver asks for what a table cannot do. */
int mn_tables_check(const struct mn_net_training *training, struct mn_error *err);

/* Set the first two; free `groups` at the end. */
struct mn_tables {
    const struct mn_net_training *training;
    struct monsoon_session *session;
    struct monsoon_group *groups; /* one for each table */
    float *const *own_history; /* with local steps, it stands for the servers' state of tensors */
};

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
enum mn_table_way { MN_TO_SERVERS, MN_FROM_SERVERS };
int mn_whole_model_move_tables(struct mn_tables *tables, const struct mn_whole_model *model,
                               enum mn_table_way way, struct mn_error *err);
