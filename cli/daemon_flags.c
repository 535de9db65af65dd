#include "cli/daemon_flags.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"

enum { LOOK_US = 100000, COMPLAINT_MS = 3000 };

static void await_file(const char *path) {
    for (int64_t complaint_ms = 0; access(path, F_OK) != 0 && errno == ENOENT; usleep(LOOK_US)) {
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("waiting for the cluster file %s, which the scheduler writes", path);
        complaint_ms = mn_now_ms() + COMPLAINT_MS;
    }
}

int mn_node_open(const char *role, const struct mn_node_flags *flags, struct mn_cluster *cluster,
                 char **path, struct mn_error *err) {
    mn_log_set_name(role);
    if (flags->state_folder) MN_TRY(mn_make_writable_folder(flags->state_folder, err));
    char *named;
    MN_TRY(mn_cluster_locate(flags->cluster_path, &named, err));
    await_file(named);
    int code = mn_cluster_read(named, cluster, err);
    if (code == MN_OK && cluster->rights != MN_RIGHTS_MEMBER)
        code =
            mn_fail(err, MN_EINVAL,
                    "%s cannot run a %s; that takes the scheduler's own cluster.json", named, role);
    *path = code == MN_OK ? realpath(named, NULL) : NULL;
    if (code == MN_OK && !*path) code = mn_fail_errno(err, "cannot find %s", named);
    free(named);
    return code;
}
