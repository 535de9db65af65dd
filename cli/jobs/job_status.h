/* A job's status, for programs and for people. */
#pragma once

#include "cli/progress.h"
#include "lib/control/job_json.h"

void mn_job_status_print(const Mn__JobStatus *status, bool as_json);

/* Whether to say now why the job waits, which is due after each `period_ms` that it has waited.
 * `*due_ms` keeps that time between calls. */
bool mn_job_is_held_up(const Mn__JobStatus *status, int64_t *due_ms, int64_t period_ms);

/* "2026-03-01 14:05", in local time; "-" for 0. */
struct mn_time_text mn_time_text(uint64_t time_ms);

/* "3m 07s": how long it has run, or "-" if it has not started. */
struct mn_time_text mn_run_time_text(uint64_t started_ms, uint64_t ended_ms);
