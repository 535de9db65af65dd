/* What tasks and the scheduler agree on about a job's plan. */
#pragma once

#include <stdint.h>

/* The end_iteration of a job that goes on until its last task has exited. */
#define MN_OPEN_END (UINT64_C(1) << 48)

enum { MN_MAX_LOOK_AHEAD = 60 };
