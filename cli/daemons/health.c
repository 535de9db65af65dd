#include "cli/daemons/health.h"

#include <signal.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/text.h"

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

int mn_health_start(const char *listen, struct mn_lifecycle *lifecycle, struct mn_http **out,
                    struct mn_error *err) {
    struct mn_address address;
    int fd;
    if (mn_address_parse(listen, &address, err) != MN_OK ||
        mn_http_listen(&address, &fd, err) != MN_OK)
        return mn_error_prefix(err, "--http");
    /* The shell has yet to block the signals that it reads, and no other thread may take them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    int code = mn_http_start(fd, answer, lifecycle, out, err);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == MN_OK) mn_log("its health is at http://%s/readyz", mn_address_text(&address).text);
    return code;
}
