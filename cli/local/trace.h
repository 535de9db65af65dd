/* Tasks' records (worker/engine/trainer/recorder.h), and the timeline that --trace makes of them.
 */
#pragma once

#include <jansson.h>

#include "lib/base/error.h"
#include "proto/message.h"

/* clang-format off */
#define MN_TRACE_FLAG(path) \
    {"trace", "FILE", "Write a timeline that ui.perfetto.dev opens", .text = &(path)}
/* clang-format on */

/* Appends the records in a folder to an array, and removes their files. */
int mn_records_take(const char *folder, json_t *records, struct mn_error *err);

/* In Chrome's trace format. Each record is a process, named by its `title` if it has one. */
int mn_trace_write(const char *path, const json_t *records, struct mn_error *err);

/* Traces a job on a local cluster. With a NULL path these do nothing. */
struct mn_job_trace {
    const char *path;
    char *folder;
    char *variables[2];
};
int mn_job_trace_begin(struct mn_job_trace *trace, Mn__JobSpec *spec, struct mn_error *err);

/* Call it with the job's result, whatever that is; it gives the result of both. */
int mn_job_trace_end(struct mn_job_trace *trace, int code, struct mn_error *err);
