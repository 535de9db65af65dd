/* The Embed layers that --table names. Their weights are rows on the servers; a task holds them
 * whole only while it reads or writes one of Caffe's files. */
#pragma once

#include "worker/engine/trainer/parts.h"

/* Tables are numbered in the order of their parameters. */
size_t mn_tables_number(const struct mn_training *training, size_t param);
enum monsoon_method mn_tables_method(const struct mn_training *training);

/* Fails if the solver asks for what a table cannot do. */
int mn_tables_check(const struct mn_training *training, struct mn_error *err);

int mn_tables_declare(struct mn_trainer *trainer, struct mn_error *err);

/* Has the prepared nets fetch their rows. */
void mn_tables_connect(struct mn_trainer *trainer);

void mn_tables_introduce(struct mn_trainer *trainer);

/* Gives the step a group for each table, which lasts until the next call. */
void mn_tables_add_groups(struct mn_trainer *trainer, struct monsoon_step *step);

/* Pushes the gradients of the training net's latest pass. */
int mn_tables_push(struct mn_trainer *trainer, const struct monsoon_step *step,
                   struct mn_error *err);
