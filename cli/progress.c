#include "cli/progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { REDRAW_MS = 100, PLAIN_LINE_MS = 5000, RATE_MEMORY_MS = 10000 };
enum { DEFAULT_COLUMNS = 80, NARROWEST_BAR = 8, WIDEST_BAR = 30 };

#define ERASE_REST "\x1b[K"

struct mn_progress {
    const char *label;
    uint64_t done, total;
    char status[256];
    bool is_terminal, was_shown;
    int64_t started_ms, shown_ms;
    uint64_t shown_done;
    /* Decayed sums, whose ratio is the recent rate. */
    double recent_items, recent_ms;
};

struct mn_progress *mn_progress_new(const char *label, uint64_t done, uint64_t total) {
    const char *terminal = getenv("TERM");
    struct mn_progress *progress = mn_alloc(1, sizeof *progress);
    *progress = (struct mn_progress){
        .label = label,
        .done = done,
        .shown_done = done,
        .total = total,
        .is_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
    };
    progress->started_ms = progress->shown_ms = mn_now_ms();
    return progress;
}

struct mn_time_text mn_duration_text(uint64_t seconds) {
    struct mn_time_text out;
    unsigned long long hours = seconds / 3600, minutes = seconds / 60 % 60, rest = seconds % 60;
    if (hours)
        snprintf(out.text, sizeof out.text, "%lluh %02llum", hours, minutes);
    else if (minutes)
        snprintf(out.text, sizeof out.text, "%llum %02llus", minutes, rest);
    else
        snprintf(out.text, sizeof out.text, "%llus", rest);
    return out;
}

static void describe_time(const struct mn_progress *progress, char *text, size_t size) {
    bool is_done = progress->done >= progress->total;
    *text = '\0';
    if (progress->total == MN_NO_TOTAL || (!is_done && progress->recent_items <= 0)) return;
    double ms = is_done ? (double)(progress->shown_ms - progress->started_ms)
                        : (double)(progress->total - progress->done) * progress->recent_ms /
                              progress->recent_items;
    snprintf(text, size, is_done ? "  in %s" : "  %s left",
             mn_duration_text((uint64_t)lround(fmin(ms / 1000, 1e9))).text);
}

/* A line that wrapped could not be redrawn, so the bar gives way first and then the text is cut. */
static void draw_bar(const char *text, bool has_total, double fraction) {
    struct winsize window;
    bool has_size = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
    int room = (has_size ? window.ws_col : DEFAULT_COLUMNS) - 1;
    int width = MN_MIN(room - (int)strlen(text) - (int)strlen("[] "), WIDEST_BAR);
    char bar[WIDEST_BAR + sizeof "[] "] = "";
    if (has_total && width >= NARROWEST_BAR) {
        snprintf(bar, sizeof bar, "[%*s] ", width, "");
        memset(bar + 1, '=', (size_t)(fraction * width));
    }
    fprintf(stderr, "\r%s%.*s" ERASE_REST, bar, room, text);
}

static void show(struct mn_progress *progress) {
    double fraction =
        progress->done >= progress->total ? 1 : (double)progress->done / (double)progress->total;
    char time[48], total[24] = "", text[512];
    bool has_total = progress->total != MN_NO_TOTAL;
    if (has_total) snprintf(total, sizeof total, "/%" PRIu64, progress->total);
    describe_time(progress, time, sizeof time);
    snprintf(text, sizeof text, "%s %" PRIu64 "%s%s%s%s", progress->label, progress->done, total,
             *progress->status ? "  " : "", progress->status, time);
    if (progress->is_terminal)
        draw_bar(text, has_total, fraction);
    else
        mn_log("%s", text);
    progress->was_shown = true;
}

static void measure(struct mn_progress *progress, int64_t now_ms) {
    double elapsed_ms = (double)(now_ms - progress->shown_ms);
    double kept = exp(-elapsed_ms / RATE_MEMORY_MS);
    uint64_t items = progress->done - MN_MIN(progress->shown_done, progress->done);
    /* The wait for the first item is start-up, and says nothing of the rate. */
    if (items || progress->recent_items > 0) {
        progress->recent_items = progress->recent_items * kept + (double)items;
        progress->recent_ms = progress->recent_ms * kept + elapsed_ms;
    }
    progress->shown_ms = now_ms;
    progress->shown_done = progress->done;
}

void mn_progress_update(struct mn_progress *progress, uint64_t done) {
    int64_t now_ms = mn_now_ms();
    progress->done = done;
    if (now_ms - progress->shown_ms < (progress->is_terminal ? REDRAW_MS : PLAIN_LINE_MS)) return;
    measure(progress, now_ms);
    show(progress);
}

void mn_progress_status(struct mn_progress *progress, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(progress->status, sizeof progress->status, format, args);
    va_end(args);
    mn_make_printable(progress->status);
}

void mn_progress_log(struct mn_progress *progress, const char *format, ...) {
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    bool has_bar = progress && progress->is_terminal && progress->was_shown;
    if (has_bar) fputs("\r" ERASE_REST, stderr);
    mn_log("%s", line);
    if (has_bar) show(progress);
}

void mn_progress_free(struct mn_progress *progress) {
    if (!progress) return;
    if (progress->was_shown && (progress->is_terminal || progress->done != progress->shown_done)) {
        measure(progress, mn_now_ms());
        show(progress);
        if (progress->is_terminal) fputc('\n', stderr);
    }
    free(progress);
}
