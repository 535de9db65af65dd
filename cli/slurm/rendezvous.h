/* The folder, on a disk that all nodes share, through which a step's ranks meet.
 *
 *   STATE/scheduler, STATE/server-N   the daemons' --state, which outlasts a requeue
 *   STATE/submitted                   there is a job in them
 *   STATE/run-*                       one for each srun, so that nothing stale is ever read:
 *     rank-R, left-R                  that rank has come, and has stopped its daemons
 *     plan                            the scheduler is up; the release, and how many servers
 *     met                             no more ranks are awaited
 *     role-P, claim-*                 see role_lock.h
 *     stop                            a signal has come
 *     ending, verdict                 who has the last word, and the exit status
 */
#pragma once

#include "cli/slurm/allocation.h"

enum { MN_EXIT_PREEMPTED = 75 /* EX_TEMPFAIL */ };

struct mn_rendezvous {
    struct mn_allocation allocation;
    int argc; /* the words after `slurm` */
    char **argv;
    const char *interface;
    int64_t timeout_s;
    char *state, *run, *cluster_path;
    bool is_state_named; /* by --state, so it stays after a success too */
};

struct mn_verdict {
    int status;
    bool keeps_state;
};

/* Names the folders. `parent` may be NULL. Does not touch the disk. */
int mn_rendezvous_locate(struct mn_rendezvous *rendezvous, const char *parent,
                         struct mn_error *err);
void mn_rendezvous_release(struct mn_rendezvous *rendezvous);

/* How long ranks wait for one another to start. */
int64_t mn_rendezvous_patience_ms(const struct mn_rendezvous *rendezvous);

/* The path of a file of this run. */
struct mn_rendezvous_path {
    char text[4096];
};
struct mn_rendezvous_path mn_rendezvous_path(const struct mn_rendezvous *rendezvous,
                                             const char *format, ...) MN_PRINTF(2, 3);

/* Makes an empty file, and returns whether this call was the one to make it. */
bool mn_rendezvous_mark(struct mn_rendezvous_path path);
bool mn_rendezvous_has(struct mn_rendezvous_path path);

/* Whether there is a job to resume. */
bool mn_rendezvous_has_job(const struct mn_rendezvous *rendezvous);
int mn_rendezvous_note_job(const struct mn_rendezvous *rendezvous, struct mn_error *err);

/* How many servers have left a folder, any of which may hold a part of a checkpoint. */
uint32_t mn_rendezvous_count_servers(const struct mn_rendezvous *rendezvous);

int mn_rendezvous_write_plan(const struct mn_rendezvous *rendezvous, uint32_t servers,
                             struct mn_error *err);

/* `*servers` stays as it is until there is a plan. Fails if that is another release's. */
int mn_rendezvous_read_plan(const struct mn_rendezvous *rendezvous, uint32_t *servers,
                            struct mn_error *err);

/* Ends the run, saying `last_words` (which may be NULL), unless another has ended it already. */
void mn_rendezvous_end(const struct mn_rendezvous *rendezvous, struct mn_verdict verdict,
                       const char *last_words);

/* Likewise for an error that says nothing about the job, which can therefore be resumed. */
void mn_rendezvous_fail(const struct mn_rendezvous *rendezvous, const struct mn_error *err);

bool mn_rendezvous_read_verdict(const struct mn_rendezvous *rendezvous, struct mn_verdict *out);

/* Once nobody is left. */
void mn_rendezvous_clear(const struct mn_rendezvous *rendezvous, struct mn_verdict verdict);
