/* Draws a cluster and a job from the seed, and then the faults. */
#include <inttypes.h>
#include <signal.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "sim/world.h"

/* More would rightly fail the job, as one whose tasks keep dying. */
enum { MAX_TASK_KILLS = 4 };

struct setup draw_setup(uint64_t seed) {
    uint64_t key = mn_random_key(seed, 0), index = 0;
#define DRAW(bound) (uint32_t)(mn_random_bits(key, index++) % (bound))
    struct setup setup = {.problem = {.iterations = 24, .cut_period = 10, .running_values = 100}};
    struct problem *problem = &setup.problem;
    problem->workers = 1 + DRAW(3);
    problem->is_sync = DRAW(2);
    problem->is_plain = !problem->is_sync && DRAW(2);
    problem->clips = !problem->is_plain && DRAW(2);
    problem->method = !problem->is_plain && DRAW(2) ? MONSOON_CAFFE_ADAM : MONSOON_CAFFE_SGD;
    setup.replicas = 1 + DRAW(2);
    setup.servers = setup.replicas + DRAW(4 - setup.replicas);
    setup.spare_servers = DRAW(2);
    setup.worker_machines = 1 + DRAW(2);
    setup.slots = 1 + DRAW(3);
    setup.checkpoint_period_ms = DRAW(4) ? 200 + DRAW(1000) : 0;
    setup.shares_memory = DRAW(3) == 0;
    setup.has_tight_staleness = !problem->is_sync && DRAW(4) == 0;
    setup.step_ms = 20 + DRAW(150);
    setup.rival_count = DRAW(2) ? 1 + DRAW(MAX_RIVALS) : 0;
    problem->has_table = DRAW(6) == 0;
    setup.is_users = DRAW(3) == 0 && setup.rival_count == 0;
    setup.is_paced = DRAW(3) == 0;
#undef DRAW
    return setup;
}

void crash(struct world *world, struct machine *machine, int64_t down_ms) {
    world_trace(world, "* %s crashes for %" PRId64 " ms", machine->name, down_ms);
    kill_process(world, machine->daemon);
    world_schedule(world, (struct scheduled){world->now_ms + down_ms, .what = RESTART,
                                             .process = machine->daemon});
}

static struct process *some_task(struct world *world) {
    struct process *chosen = NULL;
    uint64_t seen = 0;
    for (size_t i = MN_SCHEDULER + 1; i < world->process_count; i++)
        if (world->processes[i]->role == TASK && !world->processes[i]->is_dead &&
            world_draw(world, ++seen) == 0)
            chosen = world->processes[i];
    return chosen;
}

static void freeze(struct world *world, struct process *process, int64_t until_ms) {
    world_trace(world, "* process %" PRIu64 " on %s freezes until %" PRId64, process->id,
                process->machine->name, until_ms);
    process->frozen_until_ms = MN_MAX(process->frozen_until_ms, until_ms);
}

/* Returns the time at which the fault is over. */
static int64_t strike(struct world *world, int *task_kills, bool *drained) {
    size_t servers = world->setup.servers + world->setup.spare_servers;
    size_t index = world_draw(world, 2) ? 1 + world_draw(world, servers)
                                        : world_draw(world, world->machine_count - 1);
    struct machine *machine = &world->machines[index];
    struct process *task = some_task(world);
    int64_t length_ms = 1 + (int64_t)world_draw(world, world_draw(world, 2) ? 400 : 2 * TIMEOUT_MS);
    int64_t until_ms = world->now_ms + length_ms;
    switch (world_draw(world, 16)) {
    case 0:
    case 1:
    case 2: crash(world, machine, length_ms); break;
    case 3:
    case 4: freeze(world, machine->daemon, until_ms); break;
    case 5:
        world_trace(world, "* %s is isolated until %" PRId64, machine->name, until_ms);
        machine->isolated_until_ms = until_ms;
        break;
    case 6:
    case 7:
        world_trace(world, "* %s loses the scheduler until %" PRId64, machine->name, until_ms);
        machine->cut_from_scheduler_until_ms = until_ms;
        break;
    case 8:
        world_trace(world, "* a task is killed");
        if (task && ++*task_kills <= MAX_TASK_KILLS) end_task(world, task, 0, SIGKILL);
        break;
    case 9:
        if (task) freeze(world, task, until_ms);
        break;
    case 10:
    case 11: crash(world, &world->machines[0], length_ms); break;
    case 12:
        for (size_t i = 0; i + 1 < world->machine_count; i++)
            crash(world, &world->machines[i], 1 + (int64_t)world_draw(world, (uint64_t)length_ms));
        break;
    case 13:
        world_trace(world, "* the disk of %s is full, and damaged", machine->name);
        machine->disk_full_until_ms = until_ms;
        world->has_disk_failed = true;
        for (size_t i = 0; i < machine->plane_count; i++)
            machine->planes[i].is_damaged |= world_draw(world, 8) == 0;
        break;
    default:
        world_trace(world, "* %s is drained", machine->name);
        ask_scheduler(world, (Mn__Request){MN_MESSAGE(request), .serial = 0,
                                           .body_case = MN__REQUEST__BODY_DRAIN,
                                           .drain = machine->daemon->id});
        drained[index] = index > 0;
    }
    return until_ms;
}

void run_chaos(struct world *world) {
    if (world_draw(world, 3)) {
        world->loss = (uint32_t)world_draw(world, 40);
        world->duplication = (uint32_t)world_draw(world, 60);
        world->long_delay = (uint32_t)world_draw(world, 30);
    }
    bool drained[16] = {0};
    int task_kills = 0;
    int64_t calm_ms = 0;
    for (uint64_t faults = 1 + world_draw(world, 7); faults > 0; faults--) {
        if (!world_run_until(world, world->now_ms + (int64_t)world_draw(
                                                        world, world_draw(world, 3) ? 1200 : 60)))
            return;
        int64_t until_ms = strike(world, &task_kills, drained);
        calm_ms = MN_MAX(calm_ms, until_ms);
        if (world_draw(world, 4) == 0)
            ask_scheduler(world, (Mn__Request){MN_MESSAGE(request),
                                               .body_case = MN__REQUEST__BODY_SAVE, .save = 1});
        world->wants_stop |= world_draw(world, 50) == 0;
    }
    if (!world_run_until(world, MN_MAX(calm_ms, world->now_ms + 500))) return;
    world_trace(world, "* the network heals, and drained nodes are restarted");
    world->loss = world->duplication = world->long_delay = 0;
    for (size_t i = 0; i < world->machine_count; i++)
        if (drained[i]) crash(world, &world->machines[i], 1);
}
