/* A task of `bench wire` or `bench sparse`: it does nothing but push and pull, through the public
 * library. All numbers are small integers, so plain SGD has one exact result under every codec. */
#include <stdlib.h>

#include "bench/harness/bench.h"
#include "bench/harness/report.h"
#include "cli/flags.h"
#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/base/text.h"
#include "lib/base/usage.h"
#include "worker/engine/net/timeline.h"

enum { CHECKED_ROUNDS = 2 };

struct driver {
    int64_t values, rows, width, batches, codec, repeats, repeat_ms;
    struct monsoon_session *session;
    struct monsoon_job job;
    bool has_ticket;
    uint64_t *ids; /* batch after batch */
    float *row_gradients, *row_values;
    size_t next_batch;
    double *latencies_us;
    size_t round_count;
};

static const struct monsoon_step step = {.groups = &(struct monsoon_group){.rate = 1},
                                         .group_count = 1};

/* Each block of a codec reaches 127, and so has a scale of 1. */
static float descent(uint64_t index) {
    return index % 64 == 0 ? 127 : (float)(index % 61);
}

static float first_weight(uint64_t index) {
    return (float)(index % 1048573);
}

static int take_ticket(struct driver *driver) {
    while (!driver->has_ticket) {
        struct monsoon_work work;
        MN_TRY(monsoon_next(driver->session, &work, MONSOON_FOREVER));
        if (work.kind == MONSOON_END)
            return monsoon_abort(driver->session, "the benchmark was stopped"), MONSOON_ECLUSTER;
        driver->has_ticket = work.kind == MONSOON_TICKET;
        if (work.kind == MONSOON_LOAD && driver->values) {
            float *weights = monsoon_weights(driver->session, 0);
            for (int64_t i = 0; i < driver->values; i++) weights[i] = first_weight((uint64_t)i);
        }
        if (!driver->has_ticket) MN_TRY(monsoon_finish(driver->session, NULL));
    }
    return MONSOON_OK;
}

static int meet(struct driver *driver) {
    MN_TRY(monsoon_barrier(driver->session, MONSOON_FOREVER));
    driver->has_ticket = false;
    return take_ticket(driver);
}

/* Ends with the fresh values here, and the next ticket at hand. */
static int do_round(struct driver *driver, size_t batch) {
    struct monsoon_session *session = driver->session;
    size_t rows = (size_t)driver->rows;
    uint64_t request;
    if (rows)
        MN_TRY(monsoon_push_pull_rows(session, 0, driver->ids + batch * rows, rows,
                                      driver->row_gradients, &step, driver->row_values, &request));
    else
        MN_TRY(monsoon_push_pull(session, 0, &step));
    MN_TRY(monsoon_finish(session, &(struct monsoon_result){.samples = 1}));
    driver->has_ticket = false;
    if (rows) MN_TRY(monsoon_wait(session, request, MONSOON_FOREVER));
    return take_ticket(driver);
}

static int fail_check(struct driver *driver, size_t index, float found, float expected) {
    struct mn_error err;
    mn_error_set(&err, MN_EINVAL, "a wrong result: value %zu came back as %g, not %g", index, found,
                 expected);
    monsoon_abort(driver->session, err.text);
    return MONSOON_ECLUSTER;
}

static int check_tensor(struct driver *driver) {
    size_t count = (size_t)driver->values;
    float *gradient = monsoon_gradient(driver->session, 0);
    for (size_t i = 0; i < count; i++) gradient[i] = -descent(i);
    for (int i = 0; i < CHECKED_ROUNDS; i++) MN_TRY(do_round(driver, 0));
    MN_TRY(meet(driver));
    MN_TRY(monsoon_pull(driver->session, NULL));
    MN_TRY(monsoon_wait(driver->session, MONSOON_EVERYTHING, MONSOON_FOREVER));
    const float *weights = monsoon_weights(driver->session, 0);
    float pushes = (float)(CHECKED_ROUNDS * driver->job.workers);
    for (size_t i = 0; i < count; i++)
        if (weights[i] != first_weight(i) + pushes * descent(i))
            return fail_check(driver, i, weights[i], first_weight(i) + pushes * descent(i));
    return MONSOON_OK;
}

/* Each batch is pushed by one rank, which makes its rows, and read by the next. */
static int check_table(struct driver *driver) {
    size_t rows = (size_t)driver->rows, count = rows * (size_t)driver->width;
    size_t batches = (size_t)driver->batches, workers = driver->job.workers;
    for (size_t batch = driver->job.rank; batch < batches; batch += workers) {
        for (size_t i = 0; i < count; i++) driver->row_gradients[i] = -first_weight(batch + i);
        for (int i = 0; i < CHECKED_ROUNDS; i++) MN_TRY(do_round(driver, batch));
    }
    MN_TRY(meet(driver));
    for (size_t batch = (driver->job.rank + 1) % workers; batch < batches; batch += workers) {
        MN_TRY(monsoon_pull_rows(driver->session, 0, driver->ids + batch * rows, rows,
                                 driver->row_values, NULL));
        MN_TRY(monsoon_wait(driver->session, MONSOON_EVERYTHING, MONSOON_FOREVER));
        for (size_t i = 0; i < count; i++)
            if (driver->row_values[i] != CHECKED_ROUNDS * first_weight(batch + i))
                return fail_check(driver, batch * count + i, driver->row_values[i],
                                  CHECKED_ROUNDS * first_weight(batch + i));
    }
    for (size_t i = 0; i < count; i++) driver->row_gradients[i] = -descent(i);
    driver->next_batch = batches * driver->job.rank / workers;
    return MONSOON_OK;
}

static void add_number(json_t *figures, const char *list, double value) {
    if (!json_object_get(figures, list)) json_object_set_new(figures, list, json_array());
    json_array_append_new(json_object_get(figures, list), json_real(value));
}

static int time_repeat(struct driver *driver, json_t *figures) {
    MN_TRY(meet(driver));
    size_t rounds_before = driver->round_count;
    double cpu_before = mn_cpu_seconds(0), first_us = mn_timeline_now_us(), latest_us = first_us;
    while (latest_us < first_us + 1000 * (double)driver->repeat_ms) {
        MN_TRY(do_round(driver, driver->next_batch++ % (size_t)driver->batches));
        double before_us = latest_us;
        latest_us = mn_timeline_now_us();
        MN_APPEND(driver->latencies_us, driver->round_count, latest_us - before_us);
    }
    add_number(figures, "rounds", (double)(driver->round_count - rounds_before));
    add_number(figures, "seconds", (latest_us - first_us) / 1e6);
    add_number(figures, "cpu_seconds", mn_cpu_seconds(0) - cpu_before);
    return MONSOON_OK;
}

static int measure(struct driver *driver, json_t *figures) {
    MN_TRY(meet(driver));
    if (driver->job.rank == 0) MN_TRY(monsoon_note(driver->session, MN_TIMING_NOTE));
    for (int64_t i = 0; i < driver->repeats; i++) MN_TRY(time_repeat(driver, figures));
    MN_TRY(monsoon_barrier(driver->session, MONSOON_FOREVER));
    mn_percentile(driver->latencies_us, driver->round_count, 1); /* sorts them */
    for (size_t part = 1; part <= MN_LATENCY_STEPS; part++)
        add_number(figures, "latencies_us",
                   driver->latencies_us[(driver->round_count * part - 1) / MN_LATENCY_STEPS]);
    mn_row_set(figures, "peak_bytes", (double)mn_peak_bytes(0));
    char *text = json_dumps(figures, JSON_COMPACT | JSON_REAL_PRECISION(6));
    char *line = mn_format(MN_FIGURES_NOTE "%s", text);
    int code = monsoon_note(driver->session, line);
    free(line);
    free(text);
    return code;
}

static int declare(struct driver *driver) {
    if (driver->values)
        return monsoon_declare(
            driver->session,
            &(struct monsoon_tensor){.name = "weights", .count = (uint64_t)driver->values}, NULL);
    size_t ids = (size_t)(driver->rows * driver->batches);
    size_t values = (size_t)(driver->rows * driver->width);
    driver->ids = calloc(ids, sizeof *driver->ids);
    driver->row_gradients = calloc(values, sizeof(float));
    driver->row_values = calloc(values, sizeof(float));
    if (!driver->ids || !driver->row_gradients || !driver->row_values)
        return monsoon_abort(driver->session, "a task is out of memory"), MONSOON_ENOMEM;
    for (size_t i = 0; i < ids; i++) driver->ids[i] = mn_random_bits(0, i); /* all distinct */
    struct monsoon_table table = {"rows", (uint32_t)driver->width, .method = MONSOON_SGD};
    return monsoon_declare_table(driver->session, &table, NULL);
}

static int run(struct driver *driver, json_t *figures) {
    MN_TRY(monsoon_connect(&driver->session));
    MN_TRY(declare(driver));
    struct monsoon_plan plan = {MONSOON_SGD, (enum monsoon_codec)driver->codec,
                                .has_own_data = true, .rounds_weights = true};
    MN_TRY(monsoon_start(driver->session, &plan));
    MN_TRY(take_ticket(driver));
    MN_TRY(monsoon_job(driver->session, &driver->job));
    MN_TRY(driver->rows ? check_table(driver) : check_tensor(driver));
    MN_TRY(measure(driver, figures));
    return monsoon_leave(driver->session, MONSOON_FOREVER);
}

int mn_bench_rounds_task(int argc, char **argv, struct mn_error *err) {
    struct driver driver = {.width = 1, .batches = 1, .repeats = 1, .repeat_ms = 1};
    const struct mn_flag flags[] = {
        {"values", "N", "Of the tensor", .integer = &driver.values, .max = INT64_MAX},
        {"rows", "N", "Instead, of a table in a round", .integer = &driver.rows, .max = INT32_MAX},
        {"width", "N", "Of a row", .integer = &driver.width, .min = 1, .max = INT32_MAX},
        {"batches", "N", "Rounds until rows come again", .integer = &driver.batches, .min = 1,
         .max = INT32_MAX},
        {"codec", "N", "By its number", .integer = &driver.codec, .max = MONSOON_INT8},
        {"repeats", "N", "Of the timing", .integer = &driver.repeats, .min = 1,
         .max = MN_MOST_BENCH_REPEATS},
        {"repeat-ms", "MS", "The length of each", .integer = &driver.repeat_ms, .min = 1,
         .max = INT32_MAX},
        {0},
    };
    const struct mn_usage usage = {.command = "bench rounds",
                                   .synopsis = "[FLAGS]",
                                   .about = "Runs one task of a benchmark.",
                                   .example = "monsoon bench wire",
                                   .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    if (!driver.values == !driver.rows) return mn_fail(err, MN_EUSAGE, "give --values or --rows");
    json_t *figures = json_object();
    int code = run(&driver, figures);
    if (code != MONSOON_OK) mn_error_set(err, MN_ECLUSTER, "%s", monsoon_error(driver.session));
    monsoon_close(driver.session);
    json_decref(figures);
    free(driver.ids);
    free(driver.row_gradients);
    free(driver.row_values);
    free(driver.latencies_us);
    return code == MONSOON_OK ? MN_OK : MN_ECLUSTER;
}
