/* Brings a job's outputs to this machine. */
#pragma once

#include "cli/jobs/artifacts.h"

struct mn_fetch {
    uint64_t job;
    const char *folder;    /* NULL for the job's relative --output, or else job-ID */
    struct mn_words names; /* patterns or folders; none means all */
    bool only_lists, as_json;
    bool is_quiet; /* nothing goes to standard output */
};

int mn_fetch_outputs(struct mn_artifact_client *line, const struct mn_fetch *fetch,
                     struct mn_error *err);
