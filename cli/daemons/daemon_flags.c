#include "cli/daemons/daemon_flags.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "scheduler/web/http.h"

enum { LOOK_US = 100000, COMPLAINT_MS = 3000 };

static struct mn_http_reply reply(unsigned status, const char *line) {
    char *text = mn_format("%s\n", line);
    return (struct mn_http_reply){status, "text/plain", strlen(text), .text = text,
                                  .allow = status == 405 ? "GET" : NULL};
}

static struct mn_http_reply answer(void *lifecycle, const struct mn_http_request *request) {
    bool asks_ready = strcmp(request->path, "/readyz") == 0;
    if (!asks_ready && strcmp(request->path, "/healthz") != 0)
        return reply(404, "there are only /healthz and /readyz");
    if (strcmp(request->method, "GET") != 0 && strcmp(request->method, "HEAD") != 0)
        return reply(405, "this address takes GET");
    const char *trouble =
        asks_ready ? mn_lifecycle_why_unready(lifecycle) : mn_lifecycle_why_unhealthy(lifecycle);
    return trouble ? reply(503, trouble) : reply(200, "ok");
}

/* /healthz and /readyz need no token, and tell nothing else. */
static int start_health(const char *listen, struct mn_lifecycle *lifecycle, struct mn_error *err) {
    static struct mn_http *health;
    struct mn_address address;
    int fd;
    if (mn_address_parse(listen, &address, err) != MN_OK ||
        mn_http_listen(&address, &fd, err) != MN_OK)
        return mn_error_prefix(err, "--http");
    /* The shell has yet to block the signals that it reads, and no other thread may take them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int code = mn_http_start(fd, answer, lifecycle, &health, err);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == MN_OK) mn_log("its health is at http://%s/readyz", mn_address_text(&address).text);
    return code;
}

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
    *out = &lifecycle;
    lifecycle.ignores_sigterm = flags->ignores_sigterm;
    /* Until the shell reads signals. A container's first process gets none that it does not handle.
     */
    if (!flags->ignores_sigterm) signal(SIGTERM, leave);
    mn_log_set_name(role);
    if (flags->state_folder) MN_TRY(mn_make_writable_folder(flags->state_folder, err));
    if (flags->http) MN_TRY(start_health(flags->http, &lifecycle, err));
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
