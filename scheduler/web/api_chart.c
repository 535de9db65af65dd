/* A job's chart as JSON. */
#include <math.h>

#include "lib/control/job_json.h"
#include "lib/control/measures.h"
#include "scheduler/web/parts.h"

static json_t *number(bool is_known, double value) {
    return is_known && isfinite(value) ? json_real(value) : json_null();
}

static json_t *point_json(const Mn__Stretch *stretch) {
    json_t *point =
        json_pack("{sI sI sI}", "iteration", (json_int_t)stretch->end_iteration - 1, "time_ms",
                  (json_int_t)stretch->end_ms, "steps", (json_int_t)stretch->tickets);
    struct mn_measures measures = mn_measures_of(stretch);
    for (const struct mn_measure *item = measures.items; item < measures.items + MN_MEASURES;
         item++)
        json_object_set_new(point, item->field, number(item->is_known, item->value));
    return point;
}

static json_t *test_json(const Mn__Finding *test) {
    json_t *scores = json_object();
    for (size_t i = 0; i < test->n_scores; i++) {
        json_t *name = mn_json_text(test->scores[i]->name);
        json_object_set_new(scores, json_string_value(name), number(true, test->scores[i]->value));
        json_decref(name);
    }
    return json_pack("{sI sI so}", "iteration", (json_int_t)test->iteration, "time_ms",
                     (json_int_t)test->time_ms, "scores", scores);
}

static json_t *rank_json(size_t rank, const Mn__RankTimes *spent) {
    double per_ms = 1000.0 * (double)spent->tickets;
    return json_pack("{sI sI sf sf sf}", "rank", (json_int_t)rank, "steps",
                     (json_int_t)spent->tickets, "data_ms", (double)spent->times->data_us / per_ms,
                     "compute_ms", (double)spent->times->compute_us / per_ms, "network_ms",
                     (double)spent->times->network_us / per_ms);
}

int mn_api_chart(struct mn_visit *visit) {
    const Mn__JobStatus *status;
    Mn__Chart *chart;
    MN_TRY(mn_access_find_job(visit, false, &status));
    MN_TRY(mn_chart_store_read(visit->site->charts, visit->job, &chart, &visit->err));
    json_t *points = json_array(), *tests = json_array(), *ranks = json_array();
    for (size_t i = 0; chart && i < chart->n_stretches; i++)
        json_array_append_new(points, point_json(chart->stretches[i]));
    for (size_t i = 0; chart && i < chart->n_tests; i++)
        json_array_append_new(tests, test_json(chart->tests[i]));
    for (size_t i = 0; chart && i < chart->n_ranks; i++)
        if (chart->ranks[i]->tickets) json_array_append_new(ranks, rank_json(i, chart->ranks[i]));
    mn_message_free(chart);
    return mn_visit_reply(
        visit, json_pack("{so so so}", "points", points, "tests", tests, "ranks", ranks));
}
