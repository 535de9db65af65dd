#include "cli/jobs/remote.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { ANSWER_MS = 10000, COMPLAINT_MS = 3000, LOOK_MS = 20 };

int mn_cluster_load(const char *flag, struct mn_cluster *cluster, struct mn_error *err) {
    char *path;
    MN_TRY(mn_cluster_locate(flag, &path, err));
    int code = mn_cluster_read(path, cluster, err);
    free(path);
    return code;
}

int mn_remote_open(struct mn_remote *remote, struct mn_error *err) {
    remote->deadline_ms = remote->timeout_s ? mn_now_ms() + 1000 * remote->timeout_s : MN_NEVER;
    MN_TRY(mn_cluster_load(remote->cluster_path, &remote->cluster, err));
    return mn_control_open(&remote->cluster, &remote->control, err);
}

void mn_remote_close(struct mn_remote *remote) {
    mn_control_close(remote->control);
    free(remote->words.items);
}

int mn_parse_job(const char *word, uint64_t *job, struct mn_error *err) {
    int64_t id;
    if (!mn_parse_integer(word, &id) || id < 1)
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a job's id; see `monsoon jobs`", word);
    *job = (uint64_t)id;
    return MN_OK;
}

int mn_remote_start(struct mn_remote *remote, struct mn_usage usage, enum mn_takes takes, int argc,
                    char **argv, struct mn_error *err) {
    if (takes != MN_TAKES_NOTHING) usage.positional = &remote->words;
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (takes != MN_TAKES_NOTHING && remote->words.count != 1)
        return mn_fail(err, MN_EUSAGE, "usage: monsoon %s %s", usage.command, usage.synopsis);
    if (takes == MN_TAKES_JOB) MN_TRY(mn_parse_job(remote->words.items[0], &remote->job, err));
    return mn_remote_open(remote, err);
}

int mn_remote_run(struct mn_usage usage, enum mn_takes takes, mn_remote_action *act, int argc,
                  char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    usage.flags = (const struct mn_flag[]){MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    int code = mn_remote_start(&remote, usage, takes, argc, argv, err);
    if (code == MN_OK) code = act(&remote, err);
    mn_remote_close(&remote);
    return code;
}

int mn_remote_ask(struct mn_remote *remote, Mn__Request *request, const Mn__Response **response,
                  struct mn_error *err) {
    int64_t deadline_ms = remote->timeout_s ? remote->deadline_ms : mn_now_ms() + ANSWER_MS;
    for (;;) {
        int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS;
        int code = mn_control_ask(remote->control, request, MN_MIN(complaint_ms, deadline_ms), -1,
                                  response, err);
        if (code != MN_ETIMEOUT || deadline_ms <= complaint_ms) return code;
        mn_log("Still waiting: %s", err->text);
    }
}

int mn_remote_ask_details(struct mn_remote *remote, const Mn__Response **response,
                          struct mn_error *err) {
    Mn__Watch watch = {MN_MESSAGE(watch), .job = remote->job, .notes_seen = UINT64_MAX,
                       .has_wants_details = true, .wants_details = true};
    return mn_remote_ask(remote, MN_REQUEST(WATCH, watch, &watch), response, err);
}

int mn_remote_await(struct mn_remote *remote, bool (*is_reached)(const Mn__JobStatus *),
                    const char *purpose, const Mn__Response **response, struct mn_error *err) {
    uint64_t job = remote->job;
    Mn__Watch watch = {MN_MESSAGE(watch), .job = job, .notes_seen = UINT64_MAX};
    for (int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS; !is_reached((*response)->job);) {
        const char *reason = (*response)->job->reason;
        if (mn_now_ms() + 2 * LOOK_MS >= remote->deadline_ms)
            return mn_fail(err, MN_ETIMEOUT, "timed out waiting for job %" PRIu64 " to %s", job,
                           purpose);
        if (mn_now_ms() >= complaint_ms) {
            mn_log("Still waiting for job %" PRIu64 " to %s%s%s", job, purpose, *reason ? ": " : "",
                   reason);
            complaint_ms += COMPLAINT_MS;
        }
        usleep(1000 * LOOK_MS);
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(WATCH, watch, &watch), response, err));
    }
    return MN_OK;
}

void mn_print_json(json_t *value) {
    json_dumpf(value, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(value);
}

void mn_print_line(const char *format, ...) {
    char line[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    mn_make_printable(line);
    puts(line);
}
