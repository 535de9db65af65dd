/* A job's chart: what it sums, how it stays bounded, and what its TensorBoard writer is told. */
#include "support/unit.h"

#include <stdlib.h>
#include <string.h>

#include "client/task/reporter.h"
#include "lib/base/file.h"
#include "lib/base/text.h"
#include "scheduler/charts/chart.h"
#include "scheduler/charts/chart_store.h"

enum { JOB = 7, SAMPLES = 8, STEP_MS = 3 };

/* A job of one task, whose loss at ticket i is i. */
struct run {
    struct mn_charts *charts;
    struct mn_chart_moment moment;
    uint64_t task;
    struct mn_reporter reporter;
};

static void report(struct run *run) {
    mn_charts_hear(run->charts, run->moment, run->task, run->reporter.report.chart_cursor);
}

static void replace_task(struct run *run) {
    mn_reporter_release(&run->reporter);
    run->reporter = (struct mn_reporter){0};
    mn_reporter_follow_chart(&run->reporter);
    run->task++;
}

static int start(void **state) {
    struct run *run = *state = calloc(1, sizeof *run);
    *run = (struct run){mn_charts_new(1000000), .moment = {.job = JOB}};
    replace_task(run);
    report(run);
    assert_int_equal(mn_charts_next_wanted(run->charts), JOB);
    mn_charts_load(run->charts, JOB, NULL);
    return 0;
}

static int stop(void **state) {
    struct run *run = *state;
    mn_reporter_release(&run->reporter);
    mn_charts_free(run->charts);
    free(run);
    return 0;
}

static void train_to(struct run *run, uint64_t iteration) {
    while (run->moment.iteration < iteration) {
        report(run);
        Mn__Work ticket = {MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET,
                           .number = run->moment.iteration++};
        Mn__Totals totals = {MN_MESSAGE(totals), .tickets = 1, .samples = SAMPLES};
        Mn__StepTimes times = {MN_MESSAGE(step_times), .data_us = 100, .compute_us = 2000,
                               .network_us = 900};
        Mn__Readings readings = {MN_MESSAGE(readings), .times = &times};
        run->moment.now_ms += STEP_MS;
        run->moment.elapsed_ms += STEP_MS;
        mn_charts_add(run->charts, run->moment, 0,
                      &(Mn__Fact){MN_MESSAGE(fact), .finished = &ticket, .totals = &totals,
                                  .has_loss = true, .loss = (float)ticket.number,
                                  .readings = &readings});
    }
}

static void cut(struct run *run, Mn__Work__Kind kind, float accuracy) {
    Mn__Work work = {MN_MESSAGE(work), .kind = kind, .number = run->moment.iteration};
    Mn__Score score = {MN_MESSAGE(score), .name = "accuracy", .value = accuracy}, *scores = &score;
    Mn__Readings readings = {MN_MESSAGE(readings), .n_scores = 1, .scores = &scores};
    report(run);
    mn_charts_add(run->charts, run->moment, 0,
                  &(Mn__Fact){MN_MESSAGE(fact), .finished = &work, .readings = &readings});
}

static const Mn__Chart *chart_of(struct run *run) {
    uint64_t job;
    bool is_final;
    run->moment.now_ms += 1000;
    const Mn__Chart *chart =
        mn_charts_next_changed(run->charts, run->moment.now_ms, &job, &is_final);
    assert_non_null(chart);
    return chart;
}

/* Each of the tickets before `end` is counted once, in its own stretch. */
static void assert_covers(const Mn__Chart *chart, uint64_t end) {
    uint64_t first = 0;
    for (size_t i = 0; i < chart->n_stretches; i++) {
        const Mn__Stretch *stretch = chart->stretches[i];
        uint64_t count = stretch->end_iteration - first;
        assert_int_equal(stretch->tickets, count);
        assert_int_equal(stretch->samples, count * SAMPLES);
        assert_int_equal(stretch->duration_ms, count * STEP_MS);
        assert_int_equal(stretch->times->compute_us, count * 2000);
        assert_int_equal((uint64_t)stretch->loss_sum,
                         count * (first + stretch->end_iteration - 1) / 2);
        first = stretch->end_iteration;
    }
    assert_int_equal(first, end);
}

static void deliver_orders(struct run *run) {
    Mn__TaskOrders orders = {MN_MESSAGE(task_orders), .sequence = run->reporter.orders_sequence + 1,
                             .chart_news = mn_charts_news(run->charts, JOB, run->task)};
    assert_true(mn_reporter_accept(&run->reporter, &orders));
}

static void test_a_long_job_stays_bounded_and_even_and_loses_no_ticket(void **state) {
    enum { END = 1000003 };
    struct run *run = *state;
    for (uint64_t iteration = 500; iteration < END; iteration += 500) {
        train_to(run, iteration);
        cut(run, MN__WORK__KIND__CUT, 0.5f);
    }
    train_to(run, END);
    cut(run, MN__WORK__KIND__LAST_CUT, 1);

    const Mn__Chart *chart = chart_of(run);
    assert_covers(chart, END);
    assert_in_range(chart->n_stretches, MN_CHART_STRETCHES / 4, MN_CHART_STRETCHES);
    for (size_t i = 0; i < chart->n_stretches; i++)
        assert_in_range(chart->stretches[i]->tickets, 1, END / 100);
    assert_int_equal(chart->n_tests, MN_CHART_FINDINGS);
    assert_int_equal(chart->tests[0]->iteration, 500);
    assert_int_equal(chart->tests[chart->n_tests - 1]->iteration, END);
    for (size_t i = 1; i < chart->n_tests; i++)
        assert_in_range(chart->tests[i]->iteration - chart->tests[i - 1]->iteration, 1, END / 100);
}

static void test_a_rollback_takes_back_what_it_undoes(void **state) {
    struct run *run = *state;
    train_to(run, 50);
    cut(run, MN__WORK__KIND__CUT, 0.25f);
    train_to(run, 100);
    cut(run, MN__WORK__KIND__CUT, 0.5f);
    deliver_orders(run);
    uint64_t edition = run->reporter.chart_news->edition;

    run->moment.iteration = 50;
    cut(run, MN__WORK__KIND__CUT, 0.75f);
    train_to(run, 60);
    deliver_orders(run);
    assert_true(run->reporter.chart_news->edition > edition);
    const Mn__Chart *views[] = {chart_of(run), run->reporter.chart_news->chart};
    for (size_t i = 0; i < 2; i++) {
        assert_covers(views[i], 60);
        assert_int_equal(views[i]->n_tests, 1);
        assert_true(views[i]->tests[0]->scores[0]->value == 0.75f);
    }
}

static void test_the_writer_gets_everything_once_though_orders_are_lost_or_repeated(void **state) {
    struct run *run = *state;
    for (uint64_t iteration = 1; iteration <= 300; iteration++) {
        train_to(run, iteration);
        if (iteration % 25 == 0) cut(run, MN__WORK__KIND__CUT, 0.5f);
        if (iteration == 130) replace_task(run);
        for (uint64_t copy = 0; copy < (iteration + 1) % 3; copy++) deliver_orders(run);
    }
    assert_covers(run->reporter.chart_news->chart, 300);
    assert_int_equal(run->reporter.chart_news->chart->n_tests, 12);
    report(run);
    assert_null(mn_charts_news(run->charts, JOB, run->task));
}

static int read_stored(const char *image, size_t bytes, Mn__Chart **chart, struct mn_error *err) {
    char *folder;
    struct mn_chart_store *store = NULL;
    assert_int_equal(mn_make_temporary_folder("charts", &folder, err), MN_OK);
    char *path = mn_format("%s/job-1", folder);
    assert_int_equal(mn_file_write(path, image, bytes, 0600, err), MN_OK);
    assert_int_equal(mn_chart_store_open(folder, &store, err), MN_OK);
    int code = mn_chart_store_read(store, 1, chart, err);
    mn_chart_store_close(store);
    mn_remove_tree(folder);
    free(path);
    free(folder);
    return code;
}

static void test_the_first_release_s_file_opens_and_a_damaged_or_newer_one_is_named(void **state) {
    (void)state;
    char *image;
    size_t bytes;
    Mn__Chart *chart;
    struct mn_error err;
    assert_int_equal(
        mn_file_read(MN_SOURCE_DIR "/test/files/chart-v1", 1 << 20, &image, &bytes, &err), MN_OK);
    assert_int_equal(read_stored(image, bytes, &chart, &err), MN_OK);
    assert_int_equal(mn_chart_end_iteration(chart), 4);
    assert_string_equal(chart->tests[0]->scores[0]->name, "accuracy");
    assert_string_equal(chart->saves[0]->saved_model, "out/small_iter_4.caffemodel");
    mn_message_free(chart);

    assert_int_equal(read_stored(image, bytes - 1, &chart, &err), MN_EINVAL);
    assert_non_null(strstr(err.text, "damaged"));
    image[7] = MN_CHART_VERSION + 1;
    assert_int_equal(read_stored(image, bytes, &chart, &err), MN_EINVAL);
    assert_non_null(strstr(err.text, "format version 2"));
    free(image);
}

#define WITH_A_JOB(test) cmocka_unit_test_setup_teardown(test, start, stop)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_A_JOB(test_a_long_job_stays_bounded_and_even_and_loses_no_ticket),
        WITH_A_JOB(test_a_rollback_takes_back_what_it_undoes),
        WITH_A_JOB(test_the_writer_gets_everything_once_though_orders_are_lost_or_repeated),
        cmocka_unit_test(test_the_first_release_s_file_opens_and_a_damaged_or_newer_one_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
