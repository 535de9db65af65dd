#include "cli/vault_line.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"

enum { PATIENCE_S = 30 };

int mn_dial_vault(const char *cluster_path, int64_t patience_ms, struct mn_vault_line **line,
                  struct mn_error *err) {
    char *path;
    struct mn_cluster cluster;
    MN_TRY(mn_cluster_locate(cluster_path, &path, err));
    int code = mn_cluster_read(path, &cluster, err);
    free(path);
    return code == MN_OK ? mn_vault_dial(&cluster, patience_ms, line, err) : code;
}

int64_t mn_vault_patience_ms(const struct mn_remote *remote) {
    return 1000 * (remote->timeout_s ? remote->timeout_s : PATIENCE_S);
}

char *mn_log_line_text(const struct mn_log_line *line) {
    if (line->rank < 0) return mn_format("%s", line->text);
    return mn_format("[%" PRId64 "] %s", line->rank, line->text);
}
