/* What every part of a job needs: which job it is, what it runs, and where to tell its owner. */
#pragma once

#include <stdarg.h>
#include <stdio.h>

#include "scheduler/attempt/news.h"
#include "scheduler/charts/charts.h"
#include "scheduler/cluster/registry.h"
#include "scheduler/cluster/roster.h"

enum { MN_REASON_BYTES = 1200, MN_KEPT_NOTES = 4096 };

/* In a function that ends with `format, ...`: declares `text`, and prints the arguments into it. */
#define MN_FORMAT_REASON(text, format)                                                             \
    char text[MN_REASON_BYTES];                                                                    \
    va_list args;                                                                                  \
    va_start(args, format);                                                                        \
    vsnprintf(text, sizeof(text), format, args);                                                   \
    va_end(args)

/* The latest lines of a job's log. Starts zeroed. */
struct mn_notes {
    char **lines;   /* a ring */
    uint64_t first; /* the number of the first line that was added here */
    uint64_t count; /* and of the next */
};

/* Keeps a copy, cut to a sensible length. */
void mn_notes_add(struct mn_notes *notes, const char *line);
void mn_notes_release(struct mn_notes *notes);

/* Borrows up to `capacity` lines from number `*seen` on, and moves `*seen` past them. */
size_t mn_notes_read(const struct mn_notes *notes, uint64_t *seen, char **lines, size_t capacity);

/* What a job needs of the scheduler for the length of one step. */
struct mn_job_context {
    int64_t now_ms, timeout_ms;
    uint64_t time_ms; /* now, since 1970 */
    struct mn_roster *roster;
    uint64_t *serial; /* only rises; numbers tasks, checkpoints and orders */
    struct mn_outbox *outbox;
    struct mn_news_queue *news;
    struct mn_registry *registry;
    struct mn_charts *charts;
};

struct mn_job_info {
    uint64_t id;
    Mn__JobSpec *spec;
    uint32_t step;                /* 0 for its own command, then its follow-ups */
    Mn__JobSpec current;          /* what its tasks run in this step; borrowed from `spec` */
    char reason[MN_REASON_BYTES]; /* why it failed, or what it waits for */
    struct mn_notes notes;
    bool was_stopped;
    bool is_dirty; /* its record must be stored before anything more is sent */
};

void mn_job_enter_step(struct mn_job_info *info, uint32_t step);

/* Sets the reason. */
void mn_job_explain(struct mn_job_info *info, const char *format, ...) MN_PRINTF(2, 3);

/* Adds a line to the job's log and to the scheduler's. */
void mn_job_note(struct mn_job_info *info, const struct mn_job_context *context, const char *format,
                 ...) MN_PRINTF(3, 4);
