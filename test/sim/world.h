/* A whole cluster in one thread, on virtual time: the real cores, in shells that simulate the
 * network, the disks and the processes. Everything follows from one seed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "client/task/task.h"
#include "scheduler/core.h"
#include "server/core.h"
#include "sim/local_steps.h"
#include "sim/own_data.h"
#include "worker/core.h"

enum role { SCHEDULER, SERVER, WORKER, TASK, PERSON, PROGRAM /* a rival's task */ };

enum { MAX_RIVALS = 6, MAX_RIVAL_WORKERS = 8 };

struct stored_plane {
    struct mn_part_name name;
    uint32_t chunk, plane;
    void *data;
    size_t bytes;
    bool is_committed, is_damaged;
};

struct stored_record {
    uint8_t *data;
    size_t bytes;
};

/* What outlasts a process. */
struct machine {
    enum role role;
    char name[24];
    struct process *daemon; /* the latest */
    int64_t isolated_until_ms, cut_from_scheduler_until_ms;
    bool has_served; /* a task has sent it something */
    struct stored_plane *planes;
    size_t plane_count;
    int64_t disk_busy_until_ms, disk_full_until_ms;
    struct stored_record records[2 + MAX_RIVALS]; /* by job */
};

enum { TABLE_WIDTH = 2, TABLE_BATCH = 12 };

/* How far a task has come with the table, in the work at hand. */
struct table_work {
    uint64_t request, digest;
    float rows[TABLE_BATCH * TABLE_WIDTH];
    bool is_read;
};

struct process {
    uint64_t id;
    enum role role;
    struct machine *machine;
    bool is_dead;
    int64_t frozen_until_ms, timer_ms;
    union {
        struct mn_scheduler *scheduler;
        struct mn_server *server;
        struct mn_worker *worker;
        struct mn_task *task;
    };

    struct process **slots; /* a worker's tasks */

    /* A task's. */
    struct process *parent;
    uint32_t slot;
    struct script script;
    struct local_task *local; /* with local steps */
    struct monsoon_work work;
    int64_t busy_until_ms; /* MN_NEVER without work */
    bool has_pushed_first, was_over_memory;
    enum { BEFORE_EARLY_START, IN_EARLY_START, AFTER_EARLY_START } early;
    float early_weight; /* the model's first, as that saw it */
    struct table_work table_work;
};

enum happening { PACKET, TIMER, UNREACHABLE, DISK_DONE, TASK_ENDED, RESTART };

struct scheduled {
    int64_t at_ms;
    uint64_t order;
    enum happening what;
    struct process *process;
    uint64_t from;
    struct mn_packet packet;
    struct mn_disk_request *request;
    struct mn_turn *turn; /* the server's, which frees it if it dies */
    uint32_t slot, exit_status, signal;
    bool was_over_memory;
};

/* What is trained. A sync run's result follows from this alone. */
struct problem {
    uint32_t workers;
    bool is_sync, is_plain, clips, has_own_data, has_rounds;
    enum monsoon_method method;
    uint64_t iterations, cut_period;
    size_t running_values;
    uint32_t chunks; /* 0 for as many as usual */
    bool has_table;
};

enum { MAX_ITERATIONS = 64 };

/* Hashes from an undisturbed sync run, for each iteration. */
struct history {
    uint64_t weights[MAX_ITERATIONS + 1], state[MAX_ITERATIONS + 1], rows[MAX_ITERATIONS + 1];
    bool is_complete;
};

struct setup {
    struct problem problem;
    uint32_t servers, spare_servers, replicas;
    uint32_t worker_machines, slots;
    uint64_t checkpoint_period_ms;
    bool shares_memory, has_tight_staleness;
    bool is_users; /* the job is a user's command, and not one of our own */
    bool is_paced; /* the scheduler takes the job for a large one */
    int64_t step_ms;
    uint32_t rival_count;
};

struct rival {
    int64_t due_ms, length_ms;
    int32_t priority;
    Mn__Resources needs;
    uint32_t min_workers, workers;
    bool is_in_other_queue, is_gang, has_step;
    enum { SOUND, FLAKY, GREEDY } flaw; /* the others fail their first attempt */

    Mn__JobRecord *record;                             /* the latest that was stored */
    bool was_a_worker_away;                            /* when that was stored */
    uint32_t finished_ranks[2][MAX_RIVAL_WORKERS + 1]; /* a bit each, by step and by their number */
};

/* Of each role's cores, with the packing of their messages. */
struct costs {
    int64_t ns[PROGRAM + 1];
    uint64_t messages[PROGRAM + 1]; /* sent or received */
};

struct world {
    struct setup setup;
    struct history *history;
    uint64_t seed, draws;
    bool traces;
    int64_t now_ms;
    char failure[1400];

    struct machine *machines; /* the scheduler's, the servers', the workers', and the person's */
    size_t machine_count;
    struct process **processes; /* by id, but for the scheduler's */
    size_t process_count;
    struct scheduled *agenda; /* a heap */
    size_t agenda_count, agenda_capacity;
    uint64_t next_order;
    struct mn_decoder *decoder;
    struct mn_outbox outbox;

    /* Each a chance in a thousand. */
    uint32_t loss, duplication, long_delay;

    Mn__JobStatus *status; /* the latest that the person has seen */
    uint64_t request_serial, status_serial;
    bool wants_stop, has_disk_failed;
    bool is_cut_done[MAX_ITERATIONS + 1], is_last_cut_done;
    uint64_t last_cut;

    struct own_data own;
    struct local_job local;

    struct rival rivals[MAX_RIVALS];
    Mn__JobRecord *training_record; /* if there are rivals */

    struct costs *costs; /* NULL unless they are measured */
};

enum { TIMEOUT_MS = 1700 };

/* world.c */
struct world *world_new(const struct setup *setup, uint64_t seed, struct history *history,
                        bool traces);
void world_free(struct world *world);
uint64_t world_draw(struct world *world, uint64_t bound);
void world_fail(struct world *world, const char *format, ...) MN_PRINTF(2, 3);
void world_trace(const struct world *world, const char *format, ...) MN_PRINTF(2, 3);
void world_schedule(struct world *world, struct scheduled item);
void world_send(struct world *world, struct process *from);

/* Runs until then, or until the jobs have ended or a check has failed. Returns whether it goes on.
 */
bool world_run_until(struct world *world, int64_t until_ms);

/* shells.c */
void start_daemon(struct world *world, struct machine *machine);
void kill_process(struct world *world, struct process *process);
void end_task(struct world *world, struct process *task, uint32_t exit_status, uint32_t signal);
void step_process(struct world *world, struct process *process, const struct mn_event *event);
void ask_scheduler(struct world *world, Mn__Request request);

/* disk.c */
void perform_disk_request(struct world *world, struct machine *machine,
                          struct mn_disk_request *request);

/* Drops what was not committed, and lists what was. Free the list. */
struct mn_part_name *reboot_disk(struct machine *machine, size_t *count);

/* workload.c */
void declare_model(struct world *world, struct process *task);

/* Does what the application would do now. Returns whether it did anything. */
bool run_application(struct world *world, struct process *task);
void check_outcome(struct world *world);

/* table.c. Repeat each of the last three until it gives something other than MN_ETIMEOUT. */
Mn__Table table_of(const struct problem *problem);
int load_table(struct process *task, struct mn_error *err);
int push_to_table(struct world *world, struct process *task, const struct monsoon_step *step,
                  struct mn_error *err);
int check_table(struct world *world, struct process *task, struct mn_error *err);

/* rivals.c */
Mn__Resources worker_capacity(void);
void draw_rivals(struct world *world);
void submit_rivals(struct world *world);
int64_t step_program(struct world *world, struct process *program);
void observe_record(struct world *world, uint64_t job, struct stored_record stored);
void check_reservations(struct world *world);
void check_processes(struct world *world, const struct process *worker);
bool have_rivals_ended(const struct world *world);
void check_rivals(struct world *world);

/* chaos.c */
struct setup draw_setup(uint64_t seed);

void crash(struct world *world, struct machine *machine, int64_t down_ms);

/* Breaks things for a while, and then mends them all. */
void run_chaos(struct world *world);

/* large.c */
struct large {
    uint32_t workers, servers, steps; /* the last for each worker */
    bool is_sync, traces;
};
bool run_large(struct large large, uint64_t first_seed, uint64_t seeds);
