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
