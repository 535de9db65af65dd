/* What the scheduler decides: who is alive, which jobs run where, and who does which work. */
#pragma once

#include "proto/message.h"
#include "proto/state.pb-c.h"
#include "scheduler/attempt/news.h"
#include "scheduler/charts/charts.h"

struct mn_cluster;
struct mn_job;
struct mn_roster;
struct mn_scheduler;

enum { MN_KEPT_JOBS = 10000, MN_PATIENCE_S = 3600 }; /* by default */
#define MN_KEPT_BYTES (UINT64_C(100) << 30)

/* The key of the Registry among the jobs' records. */
#define MN_REGISTRY_KEY UINT64_MAX

/* Marks the key of an open job's whole JobSpec, if it has credentials. Its record has none. */
#define MN_SECRETS_KEY (UINT64_C(1) << 62)

typedef int mn_secrets_reader(void *context, uint64_t job, const uint8_t **spec, size_t *bytes,
                              struct mn_error *err);

/* The stored record of a job, borrowed until the next is stored; or NULL. */
typedef const uint8_t *mn_record_reader(void *context, uint64_t job, size_t *bytes);

/* The strings outlive the scheduler. */
struct mn_scheduler_config {
    const char *host, *address;
    uint32_t pid;
    int64_t start_ms;
    int64_t timeout_ms; /* the silence after which a node or task is dead */
    /* Above every serial that an earlier scheduler of this cluster can have used, or the nodes
     * would take our orders for old ones. */
    uint64_t first_serial;
    int64_t epoch_ms;       /* added to an event's time, gives the time since 1970 */
    int64_t patience_ms;    /* see planner.h; 0 for the default */
    size_t kept_jobs;       /* that have ended; likewise */
    uint64_t kept_bytes;    /* of their checkpoints and files; likewise */
    size_t least_size;      /* the simulator has small jobs paced like large ones; see pacer.h */
    bool cancels_open_jobs; /* those that it loads: all their processes are known to be dead */
    /* A job that has ended leaves memory, and is read back when someone asks about it. */
    mn_record_reader *read_record;
    mn_secrets_reader *read_secrets;
    void *reader_context;
    const struct mn_cluster *cluster; /* to make readers' keys from; may be NULL */

    /* For people to see. Each may be NULL. */
    struct mn_charts *charts;
    Mn__Usage *usage;
    char *dashboard;
};

struct mn_scheduler *mn_scheduler_new(const struct mn_scheduler_config *config);
void mn_scheduler_free(struct mn_scheduler *scheduler);

/* Before the first step, give it every stored record in the order of their keys. */
int mn_scheduler_load(struct mn_scheduler *scheduler, uint64_t key, const uint8_t *record,
                      size_t bytes, struct mn_error *err);

int64_t mn_scheduler_deadline_ms(const struct mn_scheduler *scheduler);
void mn_scheduler_step(struct mn_scheduler *scheduler, const struct mn_event *event,
                       struct mn_outbox *outbox);

/* After a step, and before its packets are sent, the shell stores records until this returns NULL.
 * So nobody is ever told something that a restart could forget. Free each. After a step that
 * tells nobody anything, the records may be held back for a later one. */
uint8_t *mn_scheduler_next_record(struct mn_scheduler *scheduler, uint64_t *key, size_t *bytes);

/* How much the store should have in hand for the open jobs to end. */
size_t mn_scheduler_spare_bytes(const struct mn_scheduler *scheduler);

/* What is wrong with the scheduler's disk. */
struct mn_disk_fault {
    const char *cause; /* NULL for none */
    uint64_t job;      /* the only one that it holds up; with 0, no new job is taken */
    bool is_stalled;   /* a record cannot be stored, so a step only answers questions */
};
void mn_scheduler_set_fault(struct mn_scheduler *scheduler, struct mn_disk_fault fault);

/* What the latest step has done, in order; false when there is no more. The text lasts until the
 * next step, which drops whatever was not read. The shell deletes an ended job's secrets, and a
 * forgotten job's record. */
bool mn_scheduler_next_news(struct mn_scheduler *scheduler, struct mn_news *news);

/* NULL if there is no such job. An ended one lasts until the next call of either, or step. */
struct mn_job *mn_scheduler_find_job(struct mn_scheduler *scheduler, uint64_t id);
const Mn__JobSpec *mn_scheduler_find_spec(struct mn_scheduler *scheduler, uint64_t job,
                                          bool *has_ended);

/* Fails, saying why there is no such job. */
int mn_scheduler_explain_absence(const struct mn_scheduler *scheduler, uint64_t job,
                                 struct mn_error *err);

const struct mn_roster *mn_scheduler_roster(const struct mn_scheduler *scheduler);

/* The jobs that may have tasks, stopped ones too, from index 0; then 0. Some may come twice. */
uint64_t mn_scheduler_active_job(const struct mn_scheduler *scheduler, size_t index);

/* Whether the job has ended and is in the history; and for such a job, what its files take. */
bool mn_scheduler_has_retired(const struct mn_scheduler *scheduler, uint64_t job);
void mn_scheduler_count_files(struct mn_scheduler *scheduler, uint64_t job, uint64_t bytes);

/* The name of the person whose credential has this key, or NULL. */
const char *mn_scheduler_key_holder(const struct mn_scheduler *scheduler, const char *public_key);

/* Whether that person's credential is only for reading models. */
bool mn_scheduler_is_read_only(const struct mn_scheduler *scheduler, const char *person);

#define MN_BEYOND_READERS_RIGHTS                                                                   \
    "this credential is read-only: it can read jobs' models and states, and nothing else"
