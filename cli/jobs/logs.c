#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/artifacts.h"
#include "cli/jobs/follow.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"

enum { PAUSE_US = 50000, COMPLAINT_MS = 3000 };

struct view {
    bool follows, as_json;
    int64_t rank; /* -1 for all */
    size_t count;
};

static void print_line(void *context, const struct mn_log_line *line) {
    struct view *view = context;
    if (view->rank >= 0 && line->rank != view->rank) return;
    if (view->as_json) {
        json_t *entry = json_pack("{sf so so}", "time", (double)line->time_ms / 1000, "task",
                                  line->rank < 0 ? json_null() : json_integer(line->rank), "text",
                                  mn_json_text(line->text));
        if (!view->follows) fputs(view->count++ ? ",\n  " : "[\n  ", stdout);
        json_dumpf(entry, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(13));
        json_decref(entry);
        if (view->follows) putchar('\n');
        return;
    }
    char *text = view->rank < 0 ? mn_log_line_text(line) : NULL;
    puts(text ? text : line->text);
    free(text);
}

static int print_log(const struct mn_remote *remote, struct mn_artifact_client *line,
                     struct view *view, struct mn_error *err) {
    for (struct mn_log_reader reader = {.job = remote->job};;) {
        int code = mn_artifacts_read_log(line, &reader, print_line, view, err);
        if (code != MN_OK && (code != MN_ETIMEOUT || !view->follows)) return code;
        if (fflush(stdout) != 0) return mn_fail_errno(err, "cannot write to standard output");
        if (view->follows ? reader.is_complete : reader.is_at_end && !reader.is_ending)
            return MN_OK;
        if (mn_now_ms() >= remote->deadline_ms)
            return mn_fail(err, MN_ETIMEOUT, "timed out waiting for job %" PRIu64 ", which goes on",
                           remote->job);
        if (code != MN_OK) mn_log("Still waiting: %s", err->text);
        if (reader.is_at_end) usleep(PAUSE_US);
    }
}

int mn_command_logs(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    struct view view = {.rank = -1};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(remote),
        {"follow", NULL, "Go on until the job ends, and exit as `wait` does",
         .present = &view.follows},
        {"task", "RANK", "Only that task's lines, with nothing before them", .integer = &view.rank,
         .max = INT32_MAX},
        {"json", NULL, "Print a JSON list of the lines; with --follow, one object a line",
         .present = &view.as_json},
        {0}};
    const struct mn_usage usage = {
        .command = "logs",
        .synopsis = "ID [FLAGS]",
        .about = "Prints a job's log: its own notes, and each task's output after the task's rank.",
        .example = "monsoon logs 7 --follow --cluster cluster.json",
        .flags = flags};
    struct mn_artifact_client *line = NULL;
    signal(SIGPIPE, SIG_DFL); /* `logs | head` is no failure to report */
    int code = mn_remote_start(&remote, usage, MN_TAKES_JOB, argc, argv, err);
    if (code == MN_OK)
        code = mn_dial_artifacts(remote.cluster_path,
                                 view.follows ? COMPLAINT_MS : mn_artifacts_patience_ms(&remote),
                                 &line, err);
    if (code == MN_OK) code = print_log(&remote, line, &view, err);
    if (code == MN_OK && view.as_json && !view.follows) puts(view.count ? "\n]" : "[]");
    if (code == MN_OK && view.follows)
        code = mn_follow_job(&(struct mn_follow_config){.remote = &remote}, err);
    mn_artifacts_hang_up(line);
    mn_remote_close(&remote);
    return code;
}
