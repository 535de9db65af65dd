/* Turns what a task prints into lines fit for a log: no credentials, no colours, and of a line
 * that redraws itself, only a state now and then. It does no I/O. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MN_LINE_BYTES = 16 << 10 /* a longer line is broken */ };

/* One of a task's streams. Set the first three; the rest starts as zeros. */
struct mn_log_filter {
    void (*emit)(void *context, const char *line);
    void *context;
    char **secrets;

    bool has_progress; /* from a line "report:progress:0.42", which is not emitted */
    float progress;
    char last_words[400]; /* the latest line that was not blank */

    char line[MN_LINE_BYTES + 1];
    size_t line_bytes;
    enum { MN_IN_TEXT, MN_AFTER_RETURN, MN_AFTER_ESCAPE, MN_IN_CONTROL } mode;
    int64_t next_redraw_ms;
};

/* The values of this process's secret variables, ending with NULL. They are never freed. */
char **mn_log_filter_find_secrets(void);

void mn_log_filter_feed(struct mn_log_filter *filter, const char *bytes, size_t count,
                        int64_t now_ms);

/* Emits a last line that has no newline. */
void mn_log_filter_end(struct mn_log_filter *filter);
