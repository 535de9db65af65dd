/* A job with many workers, through faults, and what each role's core costs for a ticket.
 *
 * The model has as many chunks as one of 128 MB, but each has few values, so the figures are those
 * of the protocol and not of the arithmetic. In async mode the last cut must have each ticket once.
 * In sync mode all tasks must see the same bits in a round, and under every seed. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "scheduler/jobs/job_status.h"
#include "sim/world.h"

enum { CHUNKS = 256, CHUNK_VALUES = 64, OTHER_VALUES = 256, SLOTS = 8, STEP_MS = 100 };
enum { PATIENCE_MS = 120000, TASKS_PER_KILL = 100 };

static struct setup setup_for(struct large large) {
    uint32_t machines = (large.workers + SLOTS - 1) / SLOTS;
    return (struct setup){
        {.workers = large.workers,
         .is_sync = large.is_sync,
         .method = MONSOON_CAFFE_SGD,
         .iterations = (uint64_t)large.steps * (large.is_sync ? 1 : large.workers),
         .running_values = CHUNKS * CHUNK_VALUES - OTHER_VALUES,
         .chunks = CHUNKS},
        .servers = large.servers,
        .spare_servers = 1,
        .replicas = 2,
        .worker_machines = machines + 1,
        .slots = SLOTS,
        .step_ms = STEP_MS};
}

/* Returns false if the job has ended before. It looks into the scheduler, since a person's view of
 * a short job lags too far behind. */
static bool run_to_fifth(struct world *world, uint64_t fifth, Mn__JobStatus *status) {
    uint64_t iteration = fifth * world->setup.problem.iterations / 5;
    for (int64_t end_ms = world->now_ms + PATIENCE_MS; world->now_ms < end_ms;) {
        if (!world_run_until(world, world->now_ms + 5)) return false;
        const struct process *daemon = world->machines[0].daemon;
        const struct mn_job *job =
            daemon->is_dead ? NULL : mn_scheduler_find_job(daemon->scheduler, 1);
        if (!job || job->training.stage != MN_TRAINING) continue;
        *status = mn_job_status(job);
        if (status->iteration >= iteration && status->copies == 2) return true;
    }
    world_fail(world, "the job is stuck before iteration %" PRIu64, iteration);
    return false;
}

/* Kills some tasks and a worker, then the scheduler, then a server. Returns how many of those three
 * came before the job's end. */
static int run_faults(struct world *world) {
    const struct setup *setup = &world->setup;
    Mn__JobStatus status;
    if (!run_to_fifth(world, 1, &status)) return 0;
    if (status.workers != setup->problem.workers || status.servers != setup->servers)
        world_fail(world, "the job has %u workers and %u servers", status.workers, status.servers);
    for (size_t i = MN_SCHEDULER + 1, tasks = 0; i < world->process_count; i++)
        if (world->processes[i]->role == TASK && tasks++ % TASKS_PER_KILL == 0)
            end_task(world, world->processes[i], 0, SIGKILL);
    crash(world, &world->machines[world->machine_count - 2], STEP_MS);
    if (!run_to_fifth(world, 2, &status)) return 1;
    crash(world, &world->machines[0], STEP_MS);
    if (!run_to_fifth(world, 3, &status)) return 2;
    for (struct machine *server = &world->machines[1]; server->role == SERVER; server++) {
        if (!server->has_served) continue;
        crash(world, server, STEP_MS);
        break;
    }
    return 3;
}

static bool run_once(struct large large, uint64_t seed, struct history *history,
                     struct costs *costs) {
    struct setup setup = setup_for(large);
    struct world *world = world_new(&setup, seed, history, large.traces);
    world->costs = costs;
    if (run_faults(world) < 3)
        world_fail(world, "the job ended before all faults; give more steps");
    world_run_until(world, world->now_ms + PATIENCE_MS);
    check_outcome(world);
    bool has_passed = !*world->failure;
    if (!has_passed)
        printf("seed %" PRIu64 " failed at %" PRId64 " ms: %s\n", seed, world->now_ms,
               world->failure);
    world_free(world);
    return has_passed;
}

bool run_large(struct large large, uint64_t first_seed, uint64_t seeds) {
    mn_raise_descriptor_limit(); /* each task has one for its region */
    struct costs costs = {0};
    struct history history = {0};
    for (uint64_t seed = first_seed; seed < first_seed + seeds; seed++)
        if (!run_once(large, seed, &history, &costs)) return false;
    double tickets = (double)seeds * large.workers * large.steps;
    printf("%s, %u workers, %u servers, %d chunks, for each of %.0f tickets:",
           large.is_sync ? "sync" : "async", large.workers, large.servers, CHUNKS, tickets);
    static const char *const names[] = {"scheduler", "servers", "workers", "task"};
    for (int role = SCHEDULER; role <= TASK; role++)
        printf(" %s %.1f us and %.1f messages%s", names[role],
               (double)costs.ns[role] / 1e3 / tickets, (double)costs.messages[role] / tickets,
               role == TASK ? "\n" : ";");
    return true;
}
