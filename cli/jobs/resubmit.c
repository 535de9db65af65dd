#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/jobs/submission.h"

static const struct mn_usage usage = {
    .command = "resubmit",
    .synopsis = "ID [FLAGS] [-- COMMAND...]",
    .about =
        "Runs a job again as a new one, with the files that it had then. Any of submit's flags "
        "replaces the job's own. With --resume it goes on from that job's last checkpoint.",
    .example = "monsoon resubmit 7 --cluster cluster.json --memory 16G --set base_lr=0.001"};

static void add_flag(struct mn_words *words, int argc, char **argv, int at) {
    for (int end = mn_flags_skip(argc, argv, at); at < end; at++) mn_words_add(words, argv[at]);
}

/* Which other flags there can be is not known until the job is. */
static int read_job(int argc, char **argv, int id_at, Mn__JobStatus **job, struct mn_error *err) {
    struct mn_words words = {0};
    if (id_at < argc) mn_words_add(&words, argv[id_at]);
    for (int at = 0; at < argc && strcmp(argv[at], "--") != 0; at = mn_flags_skip(argc, argv, at))
        if (mn_flag_is(argv[at], "cluster") || mn_flag_is(argv[at], "timeout") ||
            (id_at == argc && (mn_flag_is(argv[at], "help") || mn_flag_is(argv[at], "h"))))
            add_flag(&words, argc, argv, at);
    struct mn_remote remote = {0};
    struct mn_usage first = usage;
    first.flags = (const struct mn_flag[]){MN_REMOTE_FLAGS(remote), {0}};
    const Mn__Response *response;
    int code =
        mn_remote_start(&remote, first, MN_TAKES_JOB, (int)words.count, (char **)words.items, err);
    if (code == MN_OK) code = mn_remote_ask_details(&remote, &response, err);
    if (code == MN_OK && !response->job->spec)
        code = mn_fail(err, MN_EINVAL, "job %" PRIu64 " belongs to %s", remote.job,
                       response->job->user);
    if (code == MN_OK) *job = mn_message_copy(response->job);
    mn_remote_close(&remote);
    free(words.items);
    return code;
}

static bool names_first_weights(const char *word) {
    return mn_flag_is(word, "weights") || mn_flag_is(word, "snapshot");
}

static bool is_replaced(const char *word, int argc, char **argv) {
    for (int at = 0; at < argc && !mn_flag_is(word, "set"); at = mn_flags_skip(argc, argv, at))
        if (argv[at][0] == '-' && (mn_flag_is(word, argv[at]) ||
                                   (names_first_weights(word) && names_first_weights(argv[at]))))
            return true;
    return false;
}

static int resubmit(const Mn__JobStatus *job, int argc, char **argv, struct mn_error *err) {
    const Mn__JobSpec *spec = job->spec;
    if (!spec->is_builtin) return mn_submission_run(mn_submit_command, usage, job, argc, argv, err);
    mn_job_kind *kind = mn_job_kind_find(NULL, spec->command[0]);
    if (!kind) return mn_fail(err, MN_EINVAL, "that job was not made by `monsoon submit`");
    struct mn_words words = {0};
    int count = (int)spec->n_command;
    for (int at = 1; at < count; at = mn_flags_skip(count, spec->command, at))
        if (!is_replaced(spec->command[at], argc, argv)) add_flag(&words, count, spec->command, at);
    for (int at = 0; at < argc; at++) mn_words_add(&words, argv[at]);
    int code = mn_submission_run(kind, usage, job, (int)words.count, (char **)words.items, err);
    free(words.items);
    return code;
}

int mn_command_resubmit(int argc, char **argv, struct mn_error *err) {
    int at = mn_flags_find_argument(argc, argv);
    Mn__JobStatus *job;
    MN_TRY(read_job(argc, argv, at, &job, err));
    memmove(argv + 1, argv, (size_t)at * sizeof *argv);
    int code = resubmit(job, argc - 1, argv + 1, err);
    mn_message_free(job);
    return code;
}
