/* What the commands that use the scheduler's artifact store share. */
#pragma once

#include "cli/jobs/remote.h"
#include "cli/progress.h"
#include "lib/control/artifact_client.h"

/* `cluster_path` is the flag's value, or NULL. */
int mn_dial_artifacts(const char *cluster_path, int64_t patience_ms,
                      struct mn_artifact_client **line, struct mn_error *err);

/* How long to wait for each answer, given --timeout. */
int64_t mn_artifacts_patience_ms(const struct mn_remote *remote);

/* A line of a job's log as people see it, after its task's rank. Free it. */
char *mn_log_line_text(const struct mn_log_line *line);

/* Shows the progress of several files' transfer over a line, if it takes a while. */
struct mn_transfer {
    struct mn_artifact_client *line;
    struct mn_progress *progress;
    uint64_t done_bytes;
};
void mn_transfer_begin(struct mn_transfer *transfer, struct mn_artifact_client *line,
                       const char *label, uint64_t total_bytes);
void mn_transfer_count_file(struct mn_transfer *transfer, uint64_t bytes);
void mn_transfer_end(struct mn_transfer *transfer);
