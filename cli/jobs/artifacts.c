#include "cli/jobs/artifacts.h"

#include <inttypes.h>

#include "lib/base/text.h"

enum { PATIENCE_S = 30, MEGABYTE = 1000000 };

int mn_dial_artifacts(const char *cluster_path, int64_t patience_ms,
                      struct mn_artifact_client **line, struct mn_error *err) {
    struct mn_cluster cluster;
    MN_TRY(mn_cluster_load(cluster_path, &cluster, err));
    return mn_artifacts_dial(&cluster, patience_ms, line, err);
}

int64_t mn_artifacts_patience_ms(const struct mn_remote *remote) {
    return 1000 * (remote->timeout_s ? remote->timeout_s : PATIENCE_S);
}

char *mn_log_line_text(const struct mn_log_line *line) {
    if (line->rank < 0) return mn_format("%s", line->text);
    return mn_format("[%" PRId64 "] %s", line->rank, line->text);
}

static void show_transfer(void *context, uint64_t offset) {
    struct mn_transfer *transfer = context;
    mn_progress_update(transfer->progress, (transfer->done_bytes + offset) / MEGABYTE);
}

void mn_transfer_begin(struct mn_transfer *transfer, struct mn_artifact_client *line,
                       const char *label, uint64_t total_bytes) {
    *transfer = (struct mn_transfer){line, mn_progress_new(label, 0, total_bytes / MEGABYTE), 0};
    mn_artifacts_watch(line, show_transfer, transfer);
}

void mn_transfer_count_file(struct mn_transfer *transfer, uint64_t bytes) {
    transfer->done_bytes += bytes;
    show_transfer(transfer, 0);
}

void mn_transfer_end(struct mn_transfer *transfer) {
    mn_artifacts_watch(transfer->line, NULL, NULL);
    mn_progress_free(transfer->progress);
}
