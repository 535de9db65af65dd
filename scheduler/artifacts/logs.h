/* The jobs' logs. Each is a series of files, log-0, log-1 and so on: a preamble, and then LogPiece
 * records. The first file and the last few are kept. A cursor is a file's number and an offset. */
#pragma once

#include "proto/message.h"
#include "scheduler/artifacts/records.h"

struct mn_logs;

struct mn_logs *mn_logs_new(const struct mn_artifact_disk *disk, uint64_t limit_bytes);
void mn_logs_free(struct mn_logs *logs);

/* A task's piece that has come before is taken as done. */
int mn_logs_append(struct mn_logs *logs, uint64_t job, bool has_ended, const Mn__LogPiece *piece,
                   struct mn_error *err);

/* Fills `response` with parts from malloc. */
int mn_logs_read(struct mn_logs *logs, uint64_t job, bool has_ended, const Mn__ReadLog *read,
                 Mn__ArtifactResponse *response, struct mn_error *err);

void mn_logs_end_job(struct mn_logs *logs, uint64_t job);

/* The task still runs, as in its grace time, so an ended job's log is not complete without it. */
void mn_logs_await_task(struct mn_logs *logs, uint64_t task);

/* Syncs the logs of ended jobs, and lets go of them. Returns when to call it again. */
int64_t mn_logs_tidy(struct mn_logs *logs);
