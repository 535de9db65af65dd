#include "cli/daemons/daemon_flags.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

enum { LOOK_US = 100000, COMPLAINT_MS = 3000 };

static void await_file(const char *path) {
    for (int64_t complaint_ms = 0; access(path, F_OK) != 0 && errno == ENOENT; usleep(LOOK_US)) {
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("waiting for the cluster file %s, which the scheduler writes", path);
        complaint_ms = mn_now_ms() + COMPLAINT_MS;
    }
}

static void leave(int number) {
    (void)number;
    _exit(0);
}

int mn_node_open(const char *role, const struct mn_node_flags *flags, struct mn_lifecycle **out,
                 struct mn_error *err) {
    static struct mn_lifecycle lifecycle;
    static struct mn_http *health;
    *out = &lifecycle;
    lifecycle.ignores_sigterm = flags->ignores_sigterm;
    /* Until the shell reads signals. A container's first process gets none that it does not handle.
     */
    if (!flags->ignores_sigterm) signal(SIGTERM, leave);
    mn_log_set_name(role);
    if (flags->state_folder) MN_TRY(mn_make_writable_folder(flags->state_folder, err));
    if (flags->http) MN_TRY(mn_health_start(flags->http, &lifecycle, &health, err));
    char *named;
    MN_TRY(mn_cluster_locate(flags->cluster_path, &named, err));
    await_file(named);
    int code = mn_cluster_read(named, &lifecycle.cluster, err);
    if (code == MN_OK && lifecycle.cluster.rights != MN_RIGHTS_MEMBER)
        code =
            mn_fail(err, MN_EINVAL,
                    "%s cannot run a %s; that takes the scheduler's own cluster.json", named, role);
    lifecycle.scheduler = mn_address_text(&lifecycle.cluster.scheduler_address);
    free(named);
    return code;
}
