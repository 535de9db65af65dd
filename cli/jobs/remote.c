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

int mn_remote_open(struct mn_remote *remote, struct mn_error *err) {
    remote->deadline_ms = remote->timeout_s ? mn_now_ms() + 1000 * remote->timeout_s : MN_NEVER;
    char *path;
    MN_TRY(mn_cluster_locate(remote->cluster_path, &path, err));
    int code = mn_cluster_read(path, &remote->cluster, err);
    free(path);
    return code == MN_OK ? mn_control_open(&remote->cluster, &remote->control, err) : code;
}

static int parse(struct mn_usage *usage, int argc, char **argv, const char **argument,
                 struct mn_error *err) {
    struct mn_words words = {0};
    usage->positional = argument ? &words : NULL;
    int code = mn_flags_parse(usage, argc, argv, err);
    usage->positional = NULL;
    if (code == MN_OK && argument && words.count != 1)
        code = mn_fail(err, MN_EUSAGE, "usage: monsoon %s %s", usage->command, usage->synopsis);
    if (code == MN_OK && argument) *argument = words.items[0];
    free(words.items);
    return code;
}

int mn_remote_start(struct mn_remote *remote, struct mn_usage usage, int argc, char **argv,
                    const char **argument, struct mn_error *err) {
    MN_TRY(parse(&usage, argc, argv, argument, err));
    return mn_remote_open(remote, err);
}

int mn_parse_job(const char *word, uint64_t *job, struct mn_error *err) {
    int64_t id;
    if (!mn_parse_integer(word, &id) || id < 1)
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a job's id; see `monsoon jobs`", word);
    *job = (uint64_t)id;
    return MN_OK;
}

int mn_remote_start_with_job(struct mn_remote *remote, struct mn_usage usage, int argc, char **argv,
                             uint64_t *job, struct mn_error *err) {
    const char *word;
    MN_TRY(parse(&usage, argc, argv, &word, err));
    MN_TRY(mn_parse_job(word, job, err));
    return mn_remote_open(remote, err);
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

int mn_remote_await(struct mn_remote *remote, uint64_t job,
                    bool (*is_reached)(const Mn__JobStatus *), const char *purpose,
                    const Mn__Response **response, struct mn_error *err) {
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
