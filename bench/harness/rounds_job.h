/* One measurement of `bench wire` or `bench sparse`: a job whose tasks only push and pull. */
#pragma once

#include <jansson.h>

#include "bench/harness/site.h"

struct mn_rounds_job {
    int64_t values;               /* of a dense tensor; or 0, and: */
    int64_t rows, width, batches; /* the table has `batches` times the rows of a round */
    uint32_t workers, servers, replicas;
    bool allows_shared_memory;
    int codec; /* enum monsoon_codec */
    int64_t repeats, repeat_ms;
};

/* Adds the figures to `row`. */
int mn_rounds_job_run(struct mn_bench_site *site, const struct mn_rounds_job *job, json_t *row,
                      struct mn_error *err);
