/* The benchmarks behind `monsoon bench`. */
#pragma once

#include "cli/commands.h"

mn_command mn_bench_wire;
mn_command mn_bench_sparse;
mn_command mn_bench_train;
mn_command mn_bench_time;
mn_command mn_bench_faults;

/* The tasks of synthetic jobs, which a worker runs. */
mn_command mn_bench_rounds_task;
mn_command mn_bench_task;

/* What `bench wire` and `bench sparse` and their tasks agree on. A task speaks through the job's
 * log: one line as the timing begins, and one with its figures. */

enum {
    /* The lines of all tasks have to fit one status, and each line one note. */
    MN_MOST_BENCH_WORKERS = 200,
    MN_MOST_BENCH_REPEATS = 20,
    MN_LATENCY_STEPS = 100,
};

#define MN_TIMING_NOTE "The results are right; timing"

/* Followed by JSON: `peak_bytes`; `rounds`, `seconds` and `cpu_seconds`, each a list over the
 * repeats; and `latencies_us`, the slowest round in each of MN_LATENCY_STEPS equal parts. */
#define MN_FIGURES_NOTE "Figures: "

/* What a task of `bench faults` that is going to die says in the job's log. */

#define MN_FIRST_STEP_NOTE "The last rank is at work"
#define MN_LAST_STEP_NOTE "The last rank dies after this step"
