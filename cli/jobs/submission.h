/* What `submit` and `resubmit` do for every kind of job: the flags that all kinds take, the files,
 * and the sending. A kind parses its own flags along with `usage`, opens the submission, fills the
 * files, and sends its spec. */
#pragma once

#include "cli/jobs/job_files.h"
#include "cli/jobs/remote.h"

struct mn_submission {
    struct mn_usage usage;
    const Mn__JobSpec *earlier; /* of the job that is run again, or NULL */
    uint64_t earlier_job;
    struct mn_remote remote;
    struct mn_job_files job_files; /* once it is open */

    /* The flags. Each number is MN_NOT_GIVEN until it is. */
    const char *name, *queue, *tables_from;
    int64_t priority, gpus, cores, attempts;
    size_t memory_bytes;
    struct mn_words variables, renamed_tables;
    struct mn_job_files_flags job_files_flags;
    bool waits, follows, resumes;
};

#define MN_NOT_GIVEN INT64_MIN

/* `argv` lacks the kind's name. For one of our own jobs that is run again, it begins with the
 * flags of the earlier job's command that are not given anew. */
typedef int mn_job_kind(struct mn_submission *submission, int argc, char **argv,
                        struct mn_error *err);
mn_job_kind mn_submit_command;

/* The kind that `submit NAME` means, or else the one whose tasks run our own command `task`. Either
 * argument may be NULL, and so may the result. */
mn_job_kind *mn_job_kind_find(const char *name, const char *task);

/* `usage` has no flags; `earlier`, a job with its details, may be NULL. */
int mn_submission_run(mn_job_kind *kind, struct mn_usage usage, const Mn__JobStatus *earlier,
                      int argc, char **argv, struct mn_error *err);

/* `output` is the value of --output, or NULL. */
int mn_submission_open(struct mn_submission *submission, const char *output, bool is_builtin,
                       struct mn_error *err);

/* What each worker task will reserve. */
Mn__Resources mn_submission_needs(const struct mn_submission *submission);

/* Completes the spec from the flags, ships the files, queues the job, prints its id, and waits if
 * that was asked for. */
int mn_submission_send(struct mn_submission *submission, Mn__JobSpec spec, struct mn_error *err);
