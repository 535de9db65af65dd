/* The benchmarks behind `monsoon bench`. */
#pragma once

#include "cli/commands.h"

mn_command mn_bench_train;
mn_command mn_bench_time;
mn_command mn_bench_faults;

/* The task of a synthetic job, which a worker runs. */
mn_command mn_bench_task;
