/* A job's status, for programs and for people. */
#pragma once

#include "lib/control/job_json.h"

void mn_job_status_print(const Mn__JobStatus *status, bool as_json);

/* "2026-03-01 14:05", in local time; "-" for 0. */
struct mn_time_text {
    char text[32];
};
struct mn_time_text mn_time_text(uint64_t time_ms);

/* "3m 07s": how long it has run, or "-" if it has not started. */
struct mn_time_text mn_run_time_text(uint64_t started_ms, uint64_t ended_ms);
