/* Runs seeds of the simulator, or one large cluster. A failing seed replays exactly. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/flags.h"
#include "sim/world.h"

/* Far above what the longest run of timeouts and back-offs adds up to. */
enum { PROGRESS_MS = 120000 };

struct tally {
    uint64_t rolled_back, ended_early, exact, rebuilt, lost;
};

static bool finish(struct world *world, const char *what, uint64_t seed) {
    world_run_until(world, world->now_ms + PROGRESS_MS);
    check_outcome(world);
    check_rivals(world);
    if (*world->failure)
        printf("%s %" PRIu64 " failed at %" PRId64 " ms: %s\n", what, seed, world->now_ms,
               world->failure);
    return !*world->failure;
}

/* From a run on one server with no faults, made once for each sync problem. */
static struct history *undisturbed(const struct problem *problem) {
    static struct history histories[4][2][2][MONSOON_CAFFE_ADAM + 1];
    struct history *history =
        &histories[problem->workers][problem->clips][problem->has_table][problem->method];
    if (!problem->is_sync || problem->has_own_data || history->is_complete) return history;
    struct setup setup = {
        *problem,    .servers = 1, .replicas = 1, .worker_machines = 1, .slots = problem->workers,
        .step_ms = 1};
    setup.problem.cut_period = 1;
    struct world *world = world_new(&setup, 0, history, false);
    history->is_complete = finish(world, "the undisturbed run for seed", 0);
    world_free(world);
    return history->is_complete ? history : NULL;
}

static bool run_seed(uint64_t seed, bool has_own_data, bool has_rounds, bool traces,
                     struct tally *tally) {
    struct setup setup = draw_setup(seed);
    if (has_own_data) give_own_data(&setup);
    if (has_rounds) give_local_steps(&setup);
    const struct problem *problem = &setup.problem;
    struct history *history = undisturbed(problem);
    if (!history) return false;
    struct world *world = world_new(&setup, seed, history, traces);
    world_trace(world, "%s, %u workers, %u servers, %u replicas, clipping %d, shared memory %d",
                problem->is_sync ? "sync" : "async", problem->workers, setup.servers,
                setup.replicas, problem->clips, setup.shares_memory);
    run_chaos(world);
    bool has_passed = finish(world, "seed", seed);
    tally->rolled_back += has_passed && world->status->redone_iterations > 0;
    tally->ended_early +=
        has_passed &&
        (has_own_data ? world->wants_stop : world->status->iteration < problem->iterations);
    tally->exact += has_rounds ? is_each_batch_once(world) : world->own.was_exact;
    tally->rebuilt += world->own.rebuilds > 0;
    tally->lost += world->own.has_lost_steps;
    world_free(world);
    return has_passed;
}

int main(int argc, char **argv) {
    int64_t first = 1, count = 1, workers = 0, servers = 10, steps = 20;
    bool traces = false, is_sync = false, goes_on = false, has_own_data = false, has_rounds = false;
    const struct mn_flag flags[] = {
        {"seed", "S", "The first seed (default 1)", .integer = &first, .max = INT64_MAX / 2},
        {"seeds", "N", "How many to run (default 1)", .integer = &count, .min = 1,
         .max = INT64_MAX / 2},
        {"trace", NULL, "Print the faults and the daemons' logs", .present = &traces},
        {"keep-going", NULL, "Do not stop at the first failure", .present = &goes_on},
        {"own-data", NULL, "Run jobs whose tasks have their own data", .present = &has_own_data},
        {"local-steps", NULL, "Run jobs whose tasks take local steps", .present = &has_rounds},
        {"workers", "N", "Instead, run a job of so many through faults, and print its costs",
         .integer = &workers, .min = 2, .max = MN_MAX_WORKERS},
        {"servers", "N", "Of that job (default 10)", .integer = &servers, .min = 2, .max = 256},
        {"steps", "N", "For each of its workers (default 20)", .integer = &steps, .min = 5,
         .max = MAX_ITERATIONS},
        {"sync", NULL, "Run it in sync mode", .present = &is_sync},
        {0},
    };
    const struct mn_usage usage = {.command = "simulator",
                                   .synopsis = "[FLAGS]",
                                   .about = "Runs the real cores through seeded faults.",
                                   .example = "simulator --seed 17 --trace",
                                   .flags = flags};
    struct mn_error err;
    int code = mn_flags_parse(&usage, argc - 1, argv + 1, &err);
    if (code == MN_EUSAGE) fprintf(stderr, "%s\n", err.text);
    if (code != MN_OK) return code == MN_HELP_SHOWN ? 0 : 2;
    struct large large = {(uint32_t)workers, (uint32_t)servers, (uint32_t)steps, is_sync, traces};
    if (workers) return !run_large(large, (uint64_t)first, (uint64_t)count);

    struct tally tally = {0};
    int64_t passed = 0, failed = 0;
    for (int64_t seed = first; seed < first + count && (goes_on || !failed); seed++)
        ++*(run_seed((uint64_t)seed, has_own_data, has_rounds, traces, &tally) ? &passed : &failed);
    printf("%" PRId64 " seeds passed (%" PRIu64 " with a rollback, %" PRIu64
           " stopped early), %" PRId64 " did not\n",
           passed, tally.rolled_back, tally.ended_early, failed);
    if (has_rounds && !has_own_data) printf("%" PRIu64 " stepped on no batch twice\n", tally.exact);
    if (has_own_data && !has_rounds)
        printf("%" PRIu64 " were checked to the last push, %" PRIu64 " were rebuilt, and %" PRIu64
               " stopped for lost steps\n",
               tally.exact, tally.rebuilt, tally.lost);
    return failed != 0;
}
