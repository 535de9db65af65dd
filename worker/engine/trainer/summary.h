/* summary.json: what a training job did. */
#pragma once

#include <stdio.h>

#include "client/monsoon.h"
#include "worker/engine/net/evaluation.h"

struct mn_summary {
    const struct monsoon_work *last_cut;
    const struct monsoon_job *job;
    bool was_stopped;
    uint64_t seed;
    const struct mn_evaluation *tests;
    size_t test_count;
    const char *model_path, *state_path; /* NULL without a last snapshot */
};

int mn_summary_write(const char *path, const struct mn_summary *summary, struct mn_error *err);

/* Prints the file for people. */
int mn_summary_print(const char *path, FILE *stream, struct mn_error *err);
