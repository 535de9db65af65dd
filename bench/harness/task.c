/* A synthetic task: a step sleeps, and its gradient is a tally mark for its ticket. Under plain SGD
 * the weights then count the tickets applied, and the last cut checks every one of them. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include "bench/harness/bench.h"
#include "cli/flags.h"
#include "client/monsoon.h"
#include "lib/base/clock.h"

/* Each run of values counts the tickets by their remainder under two primes. So a lost ticket and a
 * repeated one cancel out only if they lie a million apart. */
enum { FIRST_PRIME = 1021, SECOND_PRIME = 1019, RUN = FIRST_PRIME + SECOND_PRIME };
enum { WAIT_MS = 60000 };

struct options {
    int64_t values, iterations, step_ms, last_rank_step_ms, last_rank_steps;
    int64_t steps_done;
};

static void mark(float *gradient, size_t count, uint64_t ticket) {
    memset(gradient, 0, count * sizeof *gradient);
    for (size_t i = ticket % FIRST_PRIME; i < count; i += RUN) gradient[i] = -1;
    for (size_t i = FIRST_PRIME + ticket % SECOND_PRIME; i < count; i += RUN) gradient[i] = -1;
}

static int check_tally(struct monsoon_session *session, size_t count, uint64_t tickets) {
    const float *weights = monsoon_weights(session, 0);
    for (size_t i = 0; i < count; i++) {
        bool is_first = i % RUN < FIRST_PRIME;
        uint64_t prime = is_first ? FIRST_PRIME : SECOND_PRIME;
        uint64_t remainder = i % RUN - (is_first ? 0 : FIRST_PRIME);
        uint64_t expected = tickets / prime + (remainder < tickets % prime);
        if (weights[i] == (float)expected) continue;
        struct mn_error err;
        mn_error_set(&err, MN_EINVAL,
                     "a ticket was lost or applied twice: value %zu counts %g, not %" PRIu64, i,
                     weights[i], expected);
        return monsoon_abort(session, err.text);
    }
    return MONSOON_OK;
}

static int step(struct monsoon_session *session, struct options *options, uint64_t ticket) {
    struct monsoon_job job;
    MN_TRY(monsoon_job(session, &job));
    bool is_odd_one = options->last_rank_step_ms && job.rank + 1 == job.workers;
    bool is_mortal = options->last_rank_steps && job.rank + 1 == job.workers;
    if (is_mortal && options->steps_done++ == 0) MN_TRY(monsoon_note(session, MN_FIRST_STEP_NOTE));
    bool dies = is_mortal && options->steps_done == options->last_rank_steps;
    if (dies) MN_TRY(monsoon_note(session, MN_LAST_STEP_NOTE));
    int64_t end_us =
        mn_now_us() + 1000 * (is_odd_one ? options->last_rank_step_ms : options->step_ms);
    mark(monsoon_gradient(session, 0), (size_t)options->values, ticket);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                    &(struct timespec){end_us / 1000000, end_us % 1000000 * 1000}, NULL);
    if (dies) raise(SIGKILL);
    return monsoon_push_pull(session, 0, &(struct monsoon_step){.rate = 1, .gradient_scale = 1});
}

static int perform(struct monsoon_session *session, struct options *options,
                   const struct monsoon_work *work) {
    size_t count = (size_t)options->values;
    if (work->kind == MONSOON_LOAD) memset(monsoon_weights(session, 0), 0, count * sizeof(float));
    if (work->kind == MONSOON_TICKET) MN_TRY(step(session, options, work->ticket));
    if (work->kind == MONSOON_CUT) MN_TRY(check_tally(session, count, work->iteration));
    return monsoon_finish(session, &(struct monsoon_result){.samples = 1});
}

static int run(struct monsoon_session *session, struct options *options) {
    struct monsoon_tensor tally = {"tally", (uint64_t)options->values, .rate_scale = 1};
    MN_TRY(monsoon_declare(session, &tally, NULL));
    MN_TRY(monsoon_start(session,
                         &(struct monsoon_plan){.end_iteration = (uint64_t)options->iterations}));
    for (;;) {
        struct monsoon_work work;
        int code = monsoon_next(session, &work, WAIT_MS);
        if (code == MONSOON_OK && work.kind == MONSOON_END) return MONSOON_OK;
        if (code == MONSOON_OK) code = perform(session, options, &work);
        if (code != MONSOON_OK && code != MONSOON_ETIMEOUT && code != MONSOON_EWITHDRAWN)
            return code;
    }
}

int mn_bench_task(int argc, char **argv, struct mn_error *err) {
    struct options options = {.values = RUN, .iterations = INT32_MAX};
    const struct mn_flag flags[] = {
        {"values", "N", "The model's size", .integer = &options.values, .min = 1, .max = INT32_MAX},
        {"iterations", "K", "Default: until the job is stopped", .integer = &options.iterations,
         .max = INT32_MAX},
        {"step-ms", "MS", "The time of a step", .integer = &options.step_ms, .max = INT32_MAX},
        {"last-rank-step-ms", "MS", "Another time for the last rank",
         .integer = &options.last_rank_step_ms, .max = INT32_MAX},
        {"last-rank-steps", "K", "The last rank kills itself after so many",
         .integer = &options.last_rank_steps, .max = INT32_MAX},
        {0},
    };
    const struct mn_usage usage = {.command = "bench task",
                                   .synopsis = "[FLAGS]",
                                   .about = "Runs one task of a synthetic job in plain async mode.",
                                   .example = "monsoon bench faults",
                                   .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    struct monsoon_session *session;
    int code = monsoon_connect(&session);
    if (code == MONSOON_OK) code = run(session, &options);
    if (code != MONSOON_OK) mn_error_set(err, code, "%s", monsoon_error(session));
    monsoon_close(session);
    return code;
}
