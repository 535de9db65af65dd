/* The tasks of large_model.py and server_memory.py. Each prints a line of JSON for each thing that
 * it has shown.
 *
 *     large_model table ROWS SERVER_PID   grows a table, then trains it through two checkpoints
 *     large_model tensor VALUES           trains a tensor, saves it, and waits for a rollback
 *     large_model momentum|adam VALUES STEPS own|tickets   takes so many steps, and times them */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <time.h>

#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/error.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/base/usage.h"

enum { WIDTH = 64, BATCH = 10000 };

static const struct monsoon_group group = {.rate = 1};
static const struct monsoon_step step = {.groups = &group, .group_count = 1};

struct run {
    struct monsoon_session *session;
    struct monsoon_work work;
    pid_t server_pid;
    uint64_t ids[BATCH];
    float rows[BATCH][WIDTH];
};

static double now_ms(void) {
    return (double)mn_now_us() / 1e3;
}

static int next_ticket(struct run *run) {
    for (;;) {
        MN_TRY(monsoon_next(run->session, &run->work, MONSOON_FOREVER));
        if (run->work.kind == MONSOON_TICKET || run->work.kind == MONSOON_END) return MONSOON_OK;
        MN_TRY(monsoon_finish(run->session, NULL));
    }
}

static int checkpoint_of(struct run *run, uint64_t *iteration) {
    struct monsoon_job job;
    MN_TRY(monsoon_job(run->session, &job));
    *iteration = job.has_checkpoint ? job.checkpoint_iteration : 0;
    return MONSOON_OK;
}

/* Of the server's greatest resident size so far: the whole process, less the rows' own values. */
static double overhead_bytes(const struct run *run, uint64_t rows) {
    return (double)mn_peak_bytes(run->server_pid) / (double)rows - WIDTH * sizeof(float);
}

struct phase {
    const char *name;
    double *times_ms, started_ms, overhead_bytes;
    size_t count;
};

/* Takes 1 from every value of the rows with these numbers, and times it up to the acknowledgement.
 */
static int push(struct run *run, struct phase *phase, uint16_t *pushes) {
    for (size_t i = 0; i < BATCH; i++) {
        pushes[run->ids[i]]++;
        run->ids[i] = mn_random_bits(0, run->ids[i]); /* one to one */
    }
    MN_TRY(next_ticket(run));
    double started_ms = now_ms();
    MN_TRY(monsoon_push_rows(run->session, 0, run->ids, BATCH, run->rows[0], &step));
    MN_TRY(monsoon_finish(run->session, NULL));
    MN_TRY(monsoon_wait(run->session, MONSOON_EVERYTHING, MONSOON_FOREVER));
    MN_APPEND(phase->times_ms, phase->count, now_ms() - started_ms);
    return MONSOON_OK;
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void report(struct phase *phase) {
    if (!phase->times_ms) return;
    qsort(phase->times_ms, phase->count, sizeof(double), compare_times);
    printf("{\"phase\": \"%s\", \"seconds\": %.1f, \"pushes\": %zu, \"median_ms\": %.3f, "
           "\"longest_ms\": %.1f, \"overhead_bytes_per_row\": %.1f}\n",
           phase->name, (now_ms() - phase->started_ms) / 1e3, phase->count,
           phase->times_ms[phase->count / 2], phase->times_ms[phase->count - 1],
           phase->overhead_bytes);
    fflush(stdout);
    free(phase->times_ms);
}

/* The overhead is the worst over the last doubling, which has every state of the hash table. */
static int grow(struct run *run, uint64_t rows, uint16_t *pushes) {
    struct phase phase = {"growing", .started_ms = now_ms()};
    int code = MONSOON_OK;
    for (uint64_t made = 0; code == MONSOON_OK && made < rows;) {
        for (size_t i = 0; i < BATCH; i++) run->ids[i] = made++;
        code = push(run, &phase, pushes);
        double bytes = 2 * made >= rows ? overhead_bytes(run, made) : 0;
        phase.overhead_bytes = MN_MAX(phase.overhead_bytes, bytes);
    }
    report(&phase);
    return code;
}

/* With rows drawn evenly from the whole table, which is the worst case for a checkpoint. */
static int train_through_checkpoint(struct run *run, const char *name, uint64_t rows,
                                    uint16_t *pushes) {
    struct phase phase = {name, .started_ms = now_ms()};
    uint64_t before, latest;
    MN_TRY(checkpoint_of(run, &before));
    int code = monsoon_save(run->session);
    for (latest = before; code == MONSOON_OK && latest == before;) {
        for (size_t i = 0; i < BATCH; i++) run->ids[i] = mn_random_bits(run->work.ticket, i) % rows;
        code = push(run, &phase, pushes);
        if (code == MONSOON_OK) code = checkpoint_of(run, &latest);
    }
    phase.overhead_bytes = overhead_bytes(run, rows);
    report(&phase);
    return code;
}

static int check_rows(struct run *run, uint64_t rows, const uint16_t *pushes) {
    for (uint64_t first = 0; first < rows; first += BATCH) {
        for (size_t i = 0; i < BATCH; i++) run->ids[i] = mn_random_bits(0, first + i);
        MN_TRY(monsoon_pull_rows(run->session, 0, run->ids, BATCH, run->rows[0], NULL));
        MN_TRY(monsoon_wait(run->session, MONSOON_EVERYTHING, MONSOON_FOREVER));
        size_t wrong = 0;
        for (size_t i = 0; i < BATCH; i++)
            for (size_t j = 0; j < WIDTH; j++)
                wrong += run->rows[i][j] != -(float)pushes[first + i];
        if (wrong) return monsoon_abort(run->session, "a row has the wrong values") + 1;
    }
    printf("{\"exact_rows\": %" PRIu64 "}\n", rows);
    return MONSOON_OK;
}

static int run_table(struct run *run, uint64_t rows) {
    struct monsoon_table table = {.name = "rows", .width = WIDTH, .method = MONSOON_SGD};
    MN_TRY(monsoon_declare_table(run->session, &table, NULL));
    MN_TRY(monsoon_start(run->session, &(struct monsoon_plan){.has_own_data = true}));
    for (size_t i = 0; i < BATCH; i++)
        for (size_t j = 0; j < WIDTH; j++) run->rows[i][j] = 1;
    uint16_t *pushes = mn_alloc(rows, sizeof *pushes);
    int code = grow(run, rows, pushes);
    if (code == MONSOON_OK) code = train_through_checkpoint(run, "first checkpoint", rows, pushes);
    if (code == MONSOON_OK) code = train_through_checkpoint(run, "second checkpoint", rows, pushes);
    if (code == MONSOON_OK) code = check_rows(run, rows, pushes);
    free(pushes);
    return code;
}

/* Whole numbers that differ from place to place, far past the 2^31st byte too. */
static float gradient_at(size_t index) {
    return (float)(mn_random_bits(1, index) >> 44);
}

static int check_tensor(struct run *run, size_t count, const char *when) {
    const float *weights = monsoon_weights(run->session, 0);
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        if (weights[i] != -gradient_at(i) && wrong++ == 0)
            fprintf(stderr, "value %zu is %g, not %g\n", i, weights[i], -gradient_at(i));
    if (wrong)
        fprintf(stderr, "%zu values are wrong at ticket %" PRIu64 "\n", wrong, run->work.ticket);
    if (wrong) return monsoon_abort(run->session, "the tensor has wrong values") + 1;
    printf("{\"exact_values\": %zu, \"when\": \"%s\"}\n", count, when);
    fflush(stdout);
    return MONSOON_OK;
}

static int idle(struct run *run) {
    thrd_sleep(&(struct timespec){.tv_nsec = 500000000}, NULL);
    MN_TRY(monsoon_pass(run->session));
    return next_ticket(run);
}

static int run_tensor(struct run *run, size_t count) {
    struct monsoon_session *session = run->session;
    MN_TRY(
        monsoon_declare(session, &(struct monsoon_tensor){.name = "large", .count = count}, NULL));
    MN_TRY(monsoon_start(session, &(struct monsoon_plan){MONSOON_SGD, .has_own_data = true}));
    MN_TRY(next_ticket(run));
    float *gradient = monsoon_gradient(session, 0);
    for (size_t i = 0; i < count; i++) gradient[i] = gradient_at(i);
    MN_TRY(monsoon_push_pull(session, 0, &step));
    MN_TRY(monsoon_finish(session, NULL));
    MN_TRY(next_ticket(run));
    MN_TRY(check_tensor(run, count, "pulled"));

    MN_TRY(monsoon_save(session));
    for (uint64_t saved = 0; saved == 0;) {
        MN_TRY(idle(run));
        MN_TRY(checkpoint_of(run, &saved));
    }
    puts("{\"is_saved\": true}");
    fflush(stdout);
    /* The server is killed now. A rollback shows as a ticket that was done before. */
    for (uint64_t latest = 0; run->work.ticket > latest;) {
        latest = run->work.ticket;
        MN_TRY(idle(run));
    }
    memset(monsoon_weights(session, 0), 0, count * sizeof(float));
    MN_TRY(monsoon_pull(session, NULL));
    MN_TRY(monsoon_wait(session, MONSOON_EVERYTHING, MONSOON_FOREVER));
    return check_tensor(run, count, "restored");
}

static int run_steps(struct run *run, bool is_adam, size_t count, uint64_t steps, bool is_own) {
    struct monsoon_session *session = run->session;
    struct monsoon_job job;
    MN_TRY(monsoon_job(session, &job));
    MN_TRY(monsoon_declare(session, &(struct monsoon_tensor){.name = "all", .count = count}, NULL));
    struct monsoon_plan plan = {is_adam ? MONSOON_ADAM : MONSOON_MOMENTUM_SGD,
                                .has_own_data = is_own};
    if (!is_own) plan.end_iteration = job.is_sync ? steps : steps * job.workers;
    MN_TRY(monsoon_start(session, &plan));
    MN_TRY(next_ticket(run));
    float *gradient = monsoon_gradient(session, 0);
    for (size_t i = 0; i < count; i++) gradient[i] = 1;
    struct monsoon_group numbers = {
        .rate = 0.01, .momentum = 0.9, .square_decay = 0.99, .epsilon = 1e-8};
    struct phase phase = {"steps", .started_ms = now_ms()};
    int code = MONSOON_OK;
    while (code == MONSOON_OK && run->work.kind != MONSOON_END &&
           !(is_own && phase.count == steps)) {
        double started_ms = now_ms();
        code = monsoon_push_pull(session, 0,
                                 &(struct monsoon_step){.groups = &numbers, .group_count = 1});
        if (code == MONSOON_OK) code = monsoon_finish(session, NULL);
        if (code == MONSOON_OK) code = next_ticket(run);
        MN_APPEND(phase.times_ms, phase.count, now_ms() - started_ms);
    }
    report(&phase);
    return code == MONSOON_OK ? monsoon_leave(session, MONSOON_FOREVER) : code;
}

int main(int count, char **arguments) {
    bool is_table = count == 4 && strcmp(arguments[1], "table") == 0;
    if (!is_table && count != 5 && (count != 3 || strcmp(arguments[1], "tensor") != 0)) {
        fputs("Run bench/large_model.py, which starts this.\n", stderr);
        return 2;
    }
    struct run *run = mn_alloc(1, sizeof *run);
    run->server_pid = is_table ? (pid_t)strtol(arguments[3], NULL, 10) : 0;
    uint64_t size = strtoull(arguments[2], NULL, 10);
    int code = monsoon_connect(&run->session);
    if (code == MONSOON_OK && count == 5)
        code = run_steps(run, strcmp(arguments[1], "adam") == 0, size,
                         strtoull(arguments[3], NULL, 10), strcmp(arguments[4], "own") == 0);
    else if (code == MONSOON_OK)
        code = is_table ? run_table(run, mn_round_up(size, BATCH)) : run_tensor(run, size);
    if (code != MONSOON_OK) fprintf(stderr, "%s\n", monsoon_error(run->session));
    monsoon_close(run->session);
    free(run);
    return code != MONSOON_OK;
}
