#include "scheduler/charts/charts.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "scheduler/charts/chart.h"

enum {
    LONGEST_STRETCH_MS = 2000, /* however coarse the chart, its end stays live */
    PUBLISH_MS = 250,
    SILENT_MS = 30000,
};

struct course {
    uint64_t job, first_iteration;
    Mn__Chart *chart; /* NULL until it is loaded */
    int64_t heard_ms, published_ms;
    bool has_changed, is_final;

    /* The tickets since the chart's last stretch. */
    Mn__Stretch open;
    Mn__StepTimes open_times;
    uint64_t iteration, elapsed_ms;

    uint64_t edition;
    uint64_t writer;        /* the task that keeps the TensorBoard file */
    Mn__ChartCursor cursor; /* as it last reported */
    bool writer_wants_news;
};

struct mn_charts {
    int64_t epoch_ms;
    uint64_t latest_edition;
    struct course **courses;
    size_t count;
    int64_t next_look_ms;
    Mn__ChartNews news;
    Mn__Chart news_chart;
};

struct mn_charts *mn_charts_new(int64_t epoch_ms) {
    struct mn_charts *charts = mn_alloc(1, sizeof *charts);
    charts->epoch_ms = epoch_ms;
    return charts;
}

static void drop(struct mn_charts *charts, size_t index) {
    mn_message_free(charts->courses[index]->chart);
    free(charts->courses[index]);
    charts->courses[index] = charts->courses[--charts->count];
}

void mn_charts_free(struct mn_charts *charts) {
    if (!charts) return;
    while (charts->count > 0) drop(charts, 0);
    free(charts->courses);
    free(charts);
}

static struct course *find(const struct mn_charts *charts, uint64_t job) {
    for (size_t i = 0; charts && i < charts->count; i++)
        if (charts->courses[i]->job == job) return charts->courses[i];
    return NULL;
}

static void reopen(struct course *course) {
    course->open_times = (Mn__StepTimes){MN_MESSAGE(step_times)};
    course->open = (Mn__Stretch){MN_MESSAGE(stretch), .times = &course->open_times};
}

/* Editions start from the time, so that a restarted scheduler's differ from its predecessor's. */
static void begin_edition(struct mn_charts *charts, struct course *course) {
    uint64_t now_us = (uint64_t)(charts->epoch_ms + course->heard_ms) * 1000;
    course->edition = charts->latest_edition = MN_MAX(charts->latest_edition + 1, now_us);
}

static void mark_changed(struct mn_charts *charts, struct course *course) {
    course->has_changed = true;
    charts->next_look_ms = MN_MIN(charts->next_look_ms, course->published_ms + PUBLISH_MS);
}

void mn_charts_hear(struct mn_charts *charts, struct mn_chart_moment moment, uint64_t task,
                    const Mn__ChartCursor *cursor) {
    if (!charts) return;
    struct course *course = find(charts, moment.job);
    if (!course) {
        course = MN_APPEND(charts->courses, charts->count, mn_alloc(1, sizeof *course));
        *course = (struct course){moment.job, moment.first_iteration, .published_ms = INT32_MIN};
        reopen(course);
    }
    course->heard_ms = moment.now_ms;
    course->elapsed_ms = moment.elapsed_ms;
    if (task == course->writer) {
        course->writer_wants_news = cursor != NULL;
        if (cursor) course->cursor = *cursor;
    }
    if (course->chart && moment.iteration < course->iteration) {
        mn_chart_rewind(course->chart, moment.iteration);
        reopen(course);
        begin_edition(charts, course);
        mark_changed(charts, course);
        course->iteration = moment.iteration;
    }
}

static void close_stretch(struct mn_charts *charts, struct course *course) {
    if (course->open.end_iteration <= mn_chart_end_iteration(course->chart)) return;
    mn_chart_add_stretch(course->chart, &course->open);
    reopen(course);
    mark_changed(charts, course);
}

static void add_ticket(struct mn_charts *charts, struct course *course,
                       const struct mn_chart_moment *moment, uint32_t rank, const Mn__Fact *fact) {
    Mn__StepTimes none = {MN_MESSAGE(step_times)};
    Mn__Stretch ticket = {MN_MESSAGE(stretch),
                          .end_iteration = moment->iteration,
                          .end_ms = (uint64_t)(charts->epoch_ms + moment->now_ms),
                          .duration_ms =
                              moment->elapsed_ms - MN_MIN(course->elapsed_ms, moment->elapsed_ms),
                          .tickets = 1,
                          .losses = fact->has_loss != 0,
                          .loss_sum = fact->has_loss ? fact->loss : 0,
                          .times = &none};
    if (fact->totals) {
        ticket.samples = fact->totals->samples;
        ticket.updates = fact->totals->updates;
        ticket.staleness_sum = fact->totals->staleness_sum;
        ticket.staleness_max = fact->totals->staleness_max;
    }
    if (fact->readings && fact->readings->times) {
        ticket.times = fact->readings->times;
        ticket.has_rate = fact->readings->has_rate;
        ticket.rate = fact->readings->rate;
        mn_chart_add_times(course->chart, rank, ticket.times);
    }
    mn_stretch_extend(&course->open, &ticket);

    uint64_t grain = mn_chart_grain(course->chart), first = course->chart->first_iteration;
    if ((moment->iteration - first) / grain >
            (mn_chart_end_iteration(course->chart) - first) / grain ||
        course->open.duration_ms >= LONGEST_STRETCH_MS)
        close_stretch(charts, course);
}

static void add_cut(struct mn_charts *charts, struct course *course, int64_t now_ms,
                    const Mn__Fact *fact) {
    const Mn__Readings *readings = fact->readings;
    Mn__Finding finding = {MN_MESSAGE(finding), .iteration = fact->finished->number,
                           .time_ms = (uint64_t)(charts->epoch_ms + now_ms)};
    if (readings && readings->saved_model) {
        Mn__Finding save = finding;
        save.saved_model = readings->saved_model;
        mn_chart_add_save(course->chart, &save);
    }
    if (readings && readings->n_scores > 0) {
        finding.n_scores = readings->n_scores;
        finding.scores = readings->scores;
        mn_chart_add_test(course->chart, &finding);
    }
    course->is_final = fact->finished->kind == MN__WORK__KIND__LAST_CUT;
    if (course->is_final) {
        close_stretch(charts, course);
        course->published_ms = INT32_MIN;
    }
    mark_changed(charts, course);
}

void mn_charts_add(struct mn_charts *charts, struct mn_chart_moment moment, uint32_t rank,
                   const Mn__Fact *fact) {
    struct course *course = find(charts, moment.job);
    if (!course || !course->chart) return;
    if (fact->finished->kind == MN__WORK__KIND__TICKET)
        add_ticket(charts, course, &moment, rank, fact);
    else
        add_cut(charts, course, moment.now_ms, fact);
    course->iteration = moment.iteration;
    course->elapsed_ms = moment.elapsed_ms;
}

void mn_charts_log(struct mn_charts *charts, struct mn_chart_moment moment,
                   const Mn__Readings *readings) {
    struct course *course = find(charts, moment.job);
    if (!course || !course->chart || readings->n_scores == 0) return;
    const Mn__Chart *chart = course->chart;
    Mn__Finding *latest = chart->n_tests ? chart->tests[chart->n_tests - 1] : NULL;
    bool joins = latest && latest->iteration == moment.iteration;
    Mn__Finding fresh = {MN_MESSAGE(finding), .iteration = moment.iteration,
                         .time_ms = (uint64_t)(charts->epoch_ms + moment.now_ms)};
    Mn__Finding *finding = mn_message_copy(joins ? latest : &fresh);
    for (size_t i = 0; i < MN_MIN(readings->n_scores, MN_CHART_SCORES); i++) {
        size_t at = 0;
        while (at < finding->n_scores &&
               strcmp(finding->scores[at]->name, readings->scores[i]->name) != 0)
            at++;
        if (at == finding->n_scores)
            MN_APPEND(finding->scores, finding->n_scores, mn_message_copy(readings->scores[i]));
        finding->scores[at]->value = readings->scores[i]->value;
    }
    mn_chart_add_test(course->chart, finding);
    mn_message_free(finding);
    if (joins) begin_edition(charts, course); /* the TensorBoard file may have the earlier ones */
    mark_changed(charts, course);
}

Mn__ChartNews *mn_charts_news(struct mn_charts *charts, uint64_t job, uint64_t task) {
    struct course *course = find(charts, job);
    if (!course || !course->chart) return NULL;
    if (task != course->writer) {
        /* It has yet to say whether it keeps a file, and may have no later chance: the job can be
         * ending. So it is told all, once at least. */
        course->writer = task;
        course->writer_wants_news = true;
        begin_edition(charts, course);
    }
    if (!course->writer_wants_news) return NULL;

    const Mn__Chart *chart = course->chart;
    const Mn__ChartCursor *cursor = &course->cursor;
    bool is_current = cursor->edition == course->edition;
    size_t stretch = is_current ? chart->n_stretches : 0, test = is_current ? chart->n_tests : 0;
    while (stretch > 0 && chart->stretches[stretch - 1]->end_iteration > cursor->stretches_until)
        stretch--;
    while (test > 0 && chart->tests[test - 1]->iteration >= cursor->tests_below) test--;
    if (stretch == chart->n_stretches && test == chart->n_tests) return NULL;
    charts->news_chart =
        (Mn__Chart){MN_MESSAGE(chart),
                    .first_iteration = chart->first_iteration,
                    .n_stretches = chart->n_stretches - stretch,
                    .stretches = stretch ? chart->stretches + stretch : chart->stretches,
                    .n_tests = chart->n_tests - test,
                    .tests = test ? chart->tests + test : chart->tests};
    charts->news = (Mn__ChartNews){MN_MESSAGE(chart_news), .edition = course->edition,
                                   .chart = &charts->news_chart};
    return &charts->news;
}

uint64_t mn_charts_next_wanted(const struct mn_charts *charts) {
    for (size_t i = 0; i < charts->count; i++)
        if (!charts->courses[i]->chart) return charts->courses[i]->job;
    return 0;
}

void mn_charts_load(struct mn_charts *charts, uint64_t job, Mn__Chart *stored) {
    struct course *course = find(charts, job);
    course->chart = stored ? stored : mn_chart_new(course->first_iteration);
    course->iteration = mn_chart_end_iteration(course->chart);
}

const Mn__Chart *mn_charts_next_changed(struct mn_charts *charts, int64_t now_ms, uint64_t *job,
                                        bool *is_final) {
    if (now_ms < charts->next_look_ms) return NULL;
    int64_t next_look_ms = now_ms + SILENT_MS;
    for (size_t i = charts->count; i-- > 0;) {
        struct course *course = charts->courses[i];
        if (!course->has_changed) {
            if (course->heard_ms < now_ms - SILENT_MS) drop(charts, i);
        } else if (course->published_ms + PUBLISH_MS > now_ms) {
            next_look_ms = MN_MIN(next_look_ms, course->published_ms + PUBLISH_MS);
        } else {
            course->has_changed = false;
            course->published_ms = now_ms;
            *job = course->job;
            *is_final = course->is_final;
            return course->chart;
        }
    }
    charts->next_look_ms = next_look_ms;
    return NULL;
}

void mn_charts_end(struct mn_charts *charts, uint64_t job) {
    struct course *course = find(charts, job);
    if (!course) return;
    course->heard_ms = INT64_MIN;
    charts->next_look_ms = INT64_MIN;
}

void mn_charts_forget(struct mn_charts *charts, uint64_t job) {
    for (size_t i = charts->count; i-- > 0;)
        if (charts->courses[i]->job == job) drop(charts, i);
}
