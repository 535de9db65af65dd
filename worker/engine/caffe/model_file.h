/* .caffemodel and .solverstate files. `values[i]` always holds the table's parameter i. */
#pragma once

#include <stdint.h>

#include "lib/base/error.h"
#include "worker/engine/caffe/param.h"

/* Copies the blobs of layers that match by name, and sets loaded[i] for each parameter copied.
 * `paths` may list several files with commas between, as in Caffe. A shape that does not match is
 * an error, and so is a file that matches no layer of a net that has parameters. With `values`
 * NULL the file is only checked. `loaded` may be NULL. */
int mn_model_load(const char *paths, const struct mn_param_table *table, float *const *values,
                  bool *loaded, struct mn_error *err);

/* Checks the files as mn_model_load does, and says in one line which layers they fill, which of
 * theirs the net lacks, and which keep their fillers. Free `*report`. */
int mn_model_survey(const char *paths, const struct mn_param_table *table, char **report,
                    struct mn_error *err);

/* Fails if the parameters, or `history_count` histories of them, would not fit Caffe's formats. */
int mn_model_check_size(const struct mn_param_table *table, size_t history_count,
                        struct mn_error *err);

int mn_model_save(const char *path, const struct mn_param_table *table, float *const *values,
                  struct mn_error *err);

struct mn_solver_state {
    int64_t iteration;
    int32_t current_step;
    char *model_path;
};

/* history[h * param_count + i] is history h of parameter i; with `history` NULL the file is only
 * checked. `state->model_path` comes back resolved, for the caller to free. */
int mn_solver_state_load(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, struct mn_solver_state *state,
                         struct mn_error *err);

int mn_solver_state_save(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, const struct mn_solver_state *state,
                         struct mn_error *err);
