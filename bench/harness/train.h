/* What the files of `monsoon bench train` share. */
#pragma once

#include "bench/harness/site.h"
#include "cli/caffe/train_job.h"

struct mn_train_bench {
    const char *cluster_path; /* NULL: each job gets a local cluster */
    struct mn_job_files_flags job_files_flags;
    struct mn_words words; /* the flags of `train` that all its jobs have */
    const char *folder;    /* ours, for the jobs' outputs */
    int signals;
    int64_t duration_ms;
};

/* One job, which is timed from `first_ticket` up to `end_ticket`. */
struct mn_train_run {
    int64_t workers, servers;
    bool wants_timeline;

    bool is_sync, allows_shared_memory;
    int64_t threads; /* 0 where the workers' hosts decide */
    uint64_t first_ticket, end_ticket;
    struct mn_server_load load;
    json_t *records; /* an array, for the caller to make and release */
};

/* The flags of a job, with the words that they borrow. */
struct mn_bench_job {
    struct mn_train_flags flags;
    char workers_flag[32], servers_flag[32];
};

/* Parses the bench's flags and then `more`, which ends with NULL. Release `job->flags` whatever
 * this returns. */
int mn_train_bench_parse(const struct mn_train_bench *bench, const struct mn_train_run *run,
                         const char *const *more, struct mn_bench_job *job, struct mn_error *err);

/* Runs the job to its end, or if `is_timed` for the bench's duration after a warm-up. */
int mn_train_bench_run(const struct mn_train_bench *bench, struct mn_train_flags *flags,
                       bool is_timed, struct mn_train_run *run, struct mn_error *err);

/* Has a job take one step of plain SGD, and checks its losses before and after against the same
 * computed here. `*was_checked` is false if the data is not on this machine. */
int mn_train_bench_rehearse(const struct mn_train_bench *bench, struct mn_train_run run,
                            bool *was_checked, struct mn_error *err);

/* A row for several runs of one shape. It fails if their records do not cover the timed tickets. */
int mn_train_bench_analyse(const struct mn_train_run *runs, size_t count, bool is_local,
                           json_t **row, struct mn_error *err);
