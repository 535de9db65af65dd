/* From the tasks' records of some runs to a row of the report. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "bench/harness/limit.h"
#include "bench/harness/report.h"
#include "bench/harness/train.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "worker/engine/trainer/recorder.h"

/* What is measured once a run; the row has the median of each. */
enum figure {
    RATE,
    COMPUTE,
    DATA,
    WAIT,
    LEAST_WAIT,
    WORKER_CORES,
    SERVER_CORES,
    BUSIEST_SERVER_CORES,
    HOST_BUSY,
    FIGURE_COUNT
};

static const double full_host = 0.85;

struct tally {
    double *step_ms; /* of all runs */
    size_t step_count;
    double task_bytes, server_bytes;
};

/* Sums each field over a task's timed tickets, and returns their duration. */
static double sum_tickets(const struct mn_train_run *run, const json_t *record, double *sums,
                          struct tally *tally) {
    const json_t *tickets = json_object_get(record, "tickets");
    double total_us = 0;
    for (size_t i = 0; i < json_array_size(tickets); i++) {
        const json_t *ticket = json_array_get(tickets, i);
        double number = mn_ticket_field(ticket, MN_TICKET_NUMBER), us = 0;
        if (number < (double)run->first_ticket || number >= (double)run->end_ticket) continue;
        for (int field = 0; field < MN_TICKET_FIELD_COUNT; field++)
            sums[field] += mn_ticket_field(ticket, field);
        for (int field = MN_TICKET_DATA; field <= MN_TICKET_WAIT; field++)
            us += mn_ticket_field(ticket, field);
        MN_APPEND(tally->step_ms, tally->step_count, us / 1000);
        total_us += us;
    }
    return total_us;
}

static int measure_run(const struct mn_train_run *run, double *figures, struct tally *tally,
                       struct mn_error *err) {
    size_t earlier_count = tally->step_count, tasks = 0;
    figures[LEAST_WAIT] = 1;
    for (size_t i = 0; i < json_array_size(run->records); i++) {
        const json_t *record = json_array_get(run->records, i);
        double sums[MN_TICKET_FIELD_COUNT] = {0}, us = sum_tickets(run, record, sums, tally);
        tally->task_bytes = fmax(tally->task_bytes, mn_row_get(record, "peak_bytes"));
        if (us <= 0) continue;
        double wait = (sums[MN_TICKET_PUSH] + sums[MN_TICKET_WAIT]) / us;
        figures[RATE] += sums[MN_TICKET_SAMPLES] / us * 1e6;
        figures[COMPUTE] += sums[MN_TICKET_COMPUTE] / us;
        figures[DATA] += sums[MN_TICKET_DATA] / us;
        figures[WAIT] += wait;
        figures[LEAST_WAIT] = fmin(figures[LEAST_WAIT], wait);
        figures[WORKER_CORES] += sums[MN_TICKET_CPU] / us;
        tasks++;
    }
    uint64_t applied = run->end_ticket - run->first_ticket;
    size_t computed = tally->step_count - earlier_count;
    if (computed < applied || tasks == 0)
        return mn_fail(err, MN_ECLUSTER,
                       "the tasks' records have %zu of the %" PRIu64
                       " timed steps; did a worker die?",
                       computed, applied);
    /* A ticket that was computed twice counts once. */
    figures[RATE] *= (double)applied / (double)computed;
    for (int figure = COMPUTE; figure <= WAIT; figure++) figures[figure] /= (double)tasks;
    figures[SERVER_CORES] = run->load.cores;
    figures[BUSIEST_SERVER_CORES] = run->load.busiest_cores;
    figures[HOST_BUSY] = run->load.host_busy;
    tally->server_bytes = fmax(tally->server_bytes, run->load.peak_bytes);
    return MN_OK;
}

static json_t *make_row(const struct mn_train_run *run, double (*figures)[FIGURE_COUNT],
                        size_t count, bool is_local, struct tally *tally) {
    json_t *row = json_pack("{sI sI so sO?}", "workers", (json_int_t)run->workers, "servers",
                            (json_int_t)run->servers, "threads",
                            run->threads ? json_integer(run->threads) : json_null(), "device",
                            json_object_get(json_array_get(run->records, 0), "device"));
    double medians[FIGURE_COUNT], *values = mn_alloc(count, sizeof *values);
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        for (size_t i = 0; i < count; i++) values[i] = figures[i][figure];
        medians[figure] = mn_percentile(values, count, 0.5);
        if (figure == RATE) mn_row_set_spread(row, "samples_per_second", values, count);
    }
    free(values);
    mn_row_set(row, "p50_ms", mn_percentile(tally->step_ms, tally->step_count, 0.5));
    mn_row_set(row, "p99_ms", mn_percentile(tally->step_ms, tally->step_count, 0.99));
    mn_row_set(row, "compute_ratio", medians[COMPUTE]);
    mn_row_set(row, "data_ratio", medians[DATA]);
    mn_row_set(row, "wait_ratio", medians[WAIT]);
    mn_row_set(row, "worker_cores", medians[WORKER_CORES]);
    mn_row_set(row, "server_cores", medians[SERVER_CORES]);
    json_object_set_new(row, "task_peak_bytes", json_integer((json_int_t)tally->task_bytes));
    json_object_set_new(row, "server_peak_bytes", json_integer((json_int_t)tally->server_bytes));
    double cores = medians[WORKER_CORES] + medians[SERVER_CORES];
    double busy = fmax(medians[HOST_BUSY], cores / mn_core_count());
    /* In sync mode all but the slowest task also wait for that one. */
    struct mn_job_profile profile = {run->workers,
                                     run->servers,
                                     medians[DATA],
                                     medians[run->is_sync ? LEAST_WAIT : WAIT],
                                     medians[WORKER_CORES],
                                     medians[SERVER_CORES],
                                     medians[BUSIEST_SERVER_CORES],
                                     is_local && busy >= full_host,
                                     is_local && run->allows_shared_memory};
    json_object_set_new(row, "limit", json_string(mn_limit_names[mn_job_limit(&profile)]));
    json_object_set_new(row, "servers_needed", json_integer(mn_servers_needed(&profile)));
    return row;
}

int mn_train_bench_analyse(const struct mn_train_run *runs, size_t count, bool is_local,
                           json_t **row, struct mn_error *err) {
    double(*figures)[FIGURE_COUNT] = mn_alloc(count, sizeof *figures);
    struct tally tally = {0};
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < count; i++)
        code = measure_run(&runs[i], figures[i], &tally, err);
    if (code == MN_OK) *row = make_row(runs, figures, count, is_local, &tally);
    free(tally.step_ms);
    free(figures);
    return code;
}
