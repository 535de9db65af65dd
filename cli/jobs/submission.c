#include "cli/jobs/submission.h"

#include <ctype.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/jobs/follow.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "scheduler/cluster/amount.h"

enum { MAX_PRIORITY = 1000000, MAX_ATTEMPTS = 100, LEAST_MEMORY_BYTES = 1 << 20 };

int mn_submission_run(mn_job_kind *kind, struct mn_usage usage, const Mn__JobStatus *earlier,
                      int argc, char **argv, struct mn_error *err) {
    struct mn_submission submission = {usage,
                                       earlier ? earlier->spec : NULL,
                                       earlier ? earlier->id : 0,
                                       .priority = MN_NOT_GIVEN,
                                       .gpus = MN_NOT_GIVEN,
                                       .cores = MN_NOT_GIVEN,
                                       .attempts = MN_NOT_GIVEN};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(submission.remote),
        {"name", "NAME", "For lists of jobs (default: the solver's or the program's)",
         .text = &submission.name},
        {"queue", "Q", "See `monsoon queues` (default: default)", .text = &submission.queue},
        {"priority", "P", "A higher one goes first (default 0)", .integer = &submission.priority,
         .min = -MAX_PRIORITY, .max = MAX_PRIORITY},
        {"gpus", "G", "To reserve for each task", .integer = &submission.gpus, .max = INT32_MAX},
        {"cores", "C", "Likewise", .integer = &submission.cores, .max = INT32_MAX},
        {"memory", "SIZE", "Likewise; a task that uses more is stopped",
         .size = &submission.memory_bytes},
        {"attempts", "N", "Tries in all, with twice the memory after a task went over (default 1)",
         .integer = &submission.attempts, .min = 1, .max = MAX_ATTEMPTS},
        {"env", "NAME[=VALUE]", "A variable for the tasks; may be repeated",
         .repeated = &submission.variables},
        {"tables-from", "ID", "Begin with the tables of that ended job, matched by name",
         .text = &submission.tables_from},
        {"rename-table", "OLD=NEW", "Match one of those by another name; may be repeated",
         .repeated = &submission.renamed_tables},
        MN_JOB_FILES_FLAGS(submission.job_files_flags),
        {"json", .present = &submission.remote.as_json}, /* an id alone is JSON already */
        {"wait", NULL, "Exit when the job ends, with 0 only if it succeeded",
         .present = &submission.waits},
        {"follow", NULL, "Likewise, showing its log and progress", .present = &submission.follows},
        {earlier ? "resume" : NULL, NULL, "Go on from that job's last checkpoint",
         .present = &submission.resumes},
        {0},
    };
    submission.usage.flags = flags;
    int code = kind(&submission, argc, argv, err);
    mn_job_files_release(&submission.job_files);
    mn_job_files_flags_release(&submission.job_files_flags);
    mn_remote_close(&submission.remote);
    free(submission.variables.items);
    free(submission.renamed_tables.items);
    return code;
}

static int check_variable(const char *text, struct mn_error *err) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_') length++;
    if (length == 0 || isdigit((unsigned char)*text) || (text[length] && text[length] != '='))
        return mn_fail(err, MN_EUSAGE,
                       "--env takes NAME=VALUE, and \"%.*s\" cannot name a variable",
                       (int)strcspn(text, "="), text);
    if (text[length] || getenv(text)) return MN_OK;
    return mn_fail(err, MN_EUSAGE, "--env %s: that is not set here; give %s=VALUE", text, text);
}

int mn_submission_open(struct mn_submission *submission, const char *output, bool is_builtin,
                       struct mn_error *err) {
    for (size_t i = 0; i < submission->variables.count; i++)
        MN_TRY(check_variable(submission->variables.items[i], err));
    if (submission->memory_bytes && submission->memory_bytes < LEAST_MEMORY_BYTES)
        return mn_fail(err, MN_EUSAGE, "--memory %zu is in bytes; give a unit, as in 512M or 4G",
                       submission->memory_bytes);
    if (submission->memory_bytes > MN_MAX_MEMORY_BYTES)
        return mn_fail(err, MN_EUSAGE, "--memory is 64T at most");
    MN_TRY(mn_remote_open(&submission->remote, err));
    return mn_job_files_open(&submission->job_files,
                             submission->earlier ? submission->earlier->job_files : NULL,
                             &submission->job_files_flags, output, is_builtin, err);
}

static int64_t choose(int64_t given, int64_t earlier) {
    return given == MN_NOT_GIVEN ? earlier : given;
}

Mn__Resources mn_submission_needs(const struct mn_submission *submission) {
    Mn__Resources before = mn_resources(0, 0, 0);
    if (submission->earlier && submission->earlier->needs) before = *submission->earlier->needs;
    return mn_resources((uint32_t)choose(submission->gpus, before.gpus),
                        (uint32_t)choose(submission->cores, before.cores),
                        submission->memory_bytes ? submission->memory_bytes : before.memory_bytes);
}

static void set_variable(Mn__JobSpec *spec, const char *text) {
    size_t length = strcspn(text, "="), at = 0;
    const char *own_value = text[length] ? NULL : getenv(text);
    char *variable = own_value ? mn_format("%s=%s", text, own_value) : mn_copy_text(text);
    while (at < spec->n_variables && strncmp(spec->variables[at], variable, length + 1) != 0) at++;
    if (at == spec->n_variables) MN_APPEND(spec->variables, spec->n_variables, NULL);
    free(spec->variables[at]);
    spec->variables[at] = variable;
}

/* Stars that a person has typed are no credential: put back as text, they would not be hidden. */
static int check_unredacted(const char *flag, const char *text, struct mn_error *err) {
    const char *stars = text ? strstr(text, "***") : NULL;
    if (!stars) return MN_OK;
    char *filled = flag && *flag == '-' && strcmp(text, "***") == 0
                       ? mn_format("%s=x", flag)
                       : mn_format("%.*sx%s", (int)(stars - text), text, stars + 3);
    char *hidden = mn_redact(filled);
    int code = strcmp(hidden, filled) == 0
                   ? MN_OK
                   : mn_fail(err, MN_EUSAGE,
                             "the history keeps no credentials, so give this again: %s", hidden);
    free(hidden);
    free(filled);
    return code;
}

static int check_credentials(const Mn__JobSpec *spec, struct mn_error *err) {
    for (size_t i = 1; i < spec->n_command; i++)
        MN_TRY(check_unredacted(spec->command[i - 1], spec->command[i], err));
    for (size_t i = 0; i < spec->n_variables; i++)
        MN_TRY(check_unredacted(NULL, spec->variables[i], err));
    for (size_t i = 0; i < spec->job_files->n_dependencies; i++)
        MN_TRY(check_unredacted(NULL, spec->job_files->dependencies[i]->location, err));
    return check_unredacted(NULL, spec->job_files->output, err);
}

static int queue_job(struct mn_submission *submission, Mn__JobSpec *spec, struct mn_error *err) {
    struct mn_remote *remote = &submission->remote;
    if (submission->earlier) MN_TRY(check_credentials(spec, err));
    MN_TRY(mn_job_files_ship(&submission->job_files, remote, err));
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(SUBMIT, submit, spec), &response, err));
    const Mn__JobStatus *job = response->job;
    printf("%" PRIu64 "\n", job->id);
    fflush(stdout);
    if (job->state == MN__JOB_STATUS__STATE__QUEUED)
        mn_log("Job %" PRIu64 " is queued: %s", job->id, job->reason);
    remote->job = job->id;
    struct mn_follow_config follow = {remote, submission->follows,
                                      .fetch_folder = submission->job_files.home_folder};
    if (!submission->waits && !submission->follows) return MN_OK;
    MN_TRY(mn_follow_job(&follow, err));
    if (spec->is_builtin && !follow.fetch_folder && !spec->job_files->output)
        mn_log("Job %" PRIu64 " succeeded; `monsoon fetch %" PRIu64 "` brings its outputs",
               remote->job, remote->job);
    return MN_OK;
}

/* A job that is run again takes over the same tables, unless others are named. */
static int choose_tables(const struct mn_submission *submission, const Mn__JobSpec *earlier,
                         Mn__JobSpec *spec, struct mn_error *err) {
    const struct mn_words *renamed = &submission->renamed_tables;
    if (submission->tables_from && submission->resumes)
        return mn_fail(err, MN_EUSAGE, "--resume brings the job's own tables; omit --tables-from");
    spec->tables_from = earlier->tables_from;
    if (submission->tables_from)
        MN_TRY(mn_parse_job(submission->tables_from, &spec->tables_from, err));
    spec->has_tables_from = spec->tables_from != 0;
    if (renamed->count && !spec->has_tables_from)
        return mn_fail(err, MN_EUSAGE, "--rename-table needs --tables-from");
    bool is_anew = submission->tables_from || renamed->count;
    spec->n_renamed_tables = is_anew ? renamed->count : earlier->n_renamed_tables;
    spec->renamed_tables = is_anew ? (char **)renamed->items : earlier->renamed_tables;
    return MN_OK;
}

int mn_submission_send(struct mn_submission *submission, Mn__JobSpec spec, struct mn_error *err) {
    const Mn__JobSpec blank = {MN_MESSAGE(job_spec), .name = spec.name, .attempts = 1};
    const Mn__JobSpec *earlier = submission->earlier ? submission->earlier : &blank;
    MN_TRY(choose_tables(submission, earlier, &spec, err));
    const struct passwd *user = getpwuid(getuid());
    Mn__Resources needs = mn_submission_needs(submission);
    spec.name = submission->name ? (char *)submission->name : earlier->name;
    spec.user = user ? user->pw_name : ""; /* the scheduler puts a credential's name in its place */
    spec.queue = submission->queue ? (char *)submission->queue : earlier->queue;
    spec.has_priority = spec.has_attempts = true;
    spec.priority = (int32_t)choose(submission->priority, earlier->priority);
    spec.attempts = (uint32_t)choose(submission->attempts, earlier->attempts);
    spec.needs = &needs;
    spec.has_resumes = submission->resumes;
    spec.resumes = submission->resumes ? submission->earlier_job : 0;
    spec.job_files = submission->job_files.message;
    spec.variables = NULL;
    spec.n_variables = 0;
    for (size_t i = 0; i < earlier->n_variables; i++) set_variable(&spec, earlier->variables[i]);
    for (size_t i = 0; i < submission->variables.count; i++)
        set_variable(&spec, submission->variables.items[i]);

    int code = queue_job(submission, &spec, err);
    for (size_t i = 0; i < spec.n_variables; i++) free(spec.variables[i]);
    free(spec.variables);
    return code;
}
