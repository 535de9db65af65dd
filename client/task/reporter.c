#include "client/task/reporter.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { MAX_SCORES = 32 };
enum { MAX_UNTAKEN_NEWS = 4096 /* stretches, or tests; the rest comes again */ };

/* A report and its answer cost as much as a push of a megabyte. */
enum { SPARE_LEASES = 4, REPORT_GAP_MS = 50, QUICK_TICKETS = 16, QUICK_MS = 160 };

bool mn_work_equal(const Mn__Work *a, const Mn__Work *b) {
    return a->kind == b->kind && a->number == b->number;
}

static void forget_facts(struct mn_reporter *reporter, uint64_t acknowledged) {
    Mn__TaskReport *report = &reporter->report;
    size_t kept = 0;
    for (size_t i = 0; i < report->n_facts; i++) {
        if (report->facts[i]->serial <= acknowledged)
            mn_message_free(report->facts[i]);
        else
            report->facts[kept++] = report->facts[i];
    }
    report->n_facts = kept;
}

void mn_reporter_init(struct mn_reporter *reporter, uint64_t job, uint64_t task, uint64_t session) {
    *reporter = (struct mn_reporter){.report = {MN_MESSAGE(task_report), .job = job, .task = task,
                                                .has_session = session != 0, .session = session,
                                                .custody = &reporter->custody},
                                     .custody = {MN_MESSAGE(custody)},
                                     .readings = {MN_MESSAGE(readings)},
                                     .store = {MN_MESSAGE(store_report)}};
}

void mn_reporter_release(struct mn_reporter *reporter) {
    mn_reporter_clear_readings(reporter);
    mn_message_free(reporter->report.offer);
    forget_facts(reporter, UINT64_MAX);
    free(reporter->report.facts);
    free(reporter->leases);
    free(reporter->hindrance);
    mn_message_free(reporter->chart_news);
}

static void drop_leases(struct mn_reporter *reporter, const Mn__Fact *fact) {
    size_t kept = 0;
    for (size_t i = 0; i < reporter->lease_count && !fact->gives_back; i++)
        if (!fact->finished || !mn_work_equal(&reporter->leases[i], fact->finished))
            reporter->leases[kept++] = reporter->leases[i];
    reporter->lease_count = kept;
}

void mn_reporter_drop_lease(struct mn_reporter *reporter, const Mn__Work *lease) {
    drop_leases(reporter, &(Mn__Fact){.finished = (Mn__Work *)lease});
}

void mn_reporter_hurry(struct mn_reporter *reporter) {
    reporter->next_report_ms = 0;
}

void mn_reporter_tell(struct mn_reporter *reporter, Mn__Fact fact) {
    Mn__TaskReport *report = &reporter->report;
    fact.serial = ++reporter->latest_fact;
    MN_APPEND(report->facts, report->n_facts, mn_message_copy(&fact));
    drop_leases(reporter, &fact);
    mn_reporter_hurry(reporter);
}

void mn_reporter_tell_ticket(struct mn_reporter *reporter, Mn__Fact fact,
                             uint32_t quick_look_ahead) {
    int64_t due_ms = reporter->next_report_ms, latest_ms = reporter->latest_report_ms;
    mn_reporter_tell(reporter, fact);
    if (reporter->lease_count >= MN_MAX(SPARE_LEASES, reporter->granted_count / 2) ||
        (reporter->lease_count >= SPARE_LEASES && reporter->is_unanswered))
        reporter->next_report_ms = MN_MIN(due_ms, latest_ms + REPORT_GAP_MS);

    if (latest_ms > reporter->quick_since_ms + QUICK_MS) {
        reporter->quick_since_ms = latest_ms;
        reporter->quick_tickets = 0;
    }
    if (++reporter->quick_tickets == QUICK_TICKETS)
        reporter->report.look_ahead = MN_MAX(reporter->report.look_ahead, quick_look_ahead);
}

/* Work of an earlier term may have been rolled back, so a late report of it must not count. */
void mn_reporter_withdraw_work(struct mn_reporter *reporter) {
    reporter->lease_count = 0;
    for (size_t i = 0; i < reporter->report.n_facts; i++) {
        Mn__Fact *fact = reporter->report.facts[i];
        mn_message_free(fact->finished);
        fact->finished = NULL;
        fact->has_copied_cut = false;
    }
}

void mn_reporter_note_change(struct mn_reporter *reporter, uint64_t era) {
    if (reporter->custody.changes++ > 0) return;
    reporter->custody.first_era = era;
    mn_reporter_hurry(reporter);
}

void mn_reporter_progress(struct mn_reporter *reporter, uint64_t steps) {
    reporter->report.store = &reporter->store;
    reporter->store.steps = steps;
}

void mn_reporter_ask_to_store(struct mn_reporter *reporter) {
    if (!reporter->report.store) return;
    reporter->store.wanted++;
    mn_reporter_hurry(reporter);
}

/* Stores are numbered, so a late permission for an earlier one permits nothing. */
bool mn_reporter_may_store(const struct mn_reporter *reporter) {
    return reporter->store.wanted <= MN_MAX(reporter->store.done, reporter->store_orders.permitted);
}

void mn_reporter_note_stored(struct mn_reporter *reporter) {
    if (reporter->store.done == reporter->store.wanted) return;
    reporter->store.done = reporter->store.wanted;
    reporter->store.stored_steps = reporter->store.steps;
    mn_reporter_hurry(reporter);
}

int mn_reporter_score(struct mn_reporter *reporter, const char *name, float value,
                      struct mn_error *err) {
    if (!name) return mn_fail(err, MN_EINVAL, "a score needs a name");
    Mn__Score score = {MN_MESSAGE(score), .name = mn_format("%.100s", name), .value = value};
    if (reporter->readings.n_scores < MAX_SCORES)
        MN_APPEND(reporter->readings.scores, reporter->readings.n_scores, mn_message_copy(&score));
    free(score.name);
    return MN_OK;
}

void mn_reporter_saved(struct mn_reporter *reporter, const char *path) {
    mn_replace_text(&reporter->readings.saved_model, path ? mn_format("%.4096s", path) : NULL);
}

int mn_reporter_log(struct mn_reporter *reporter, const char *const *names, const float *values,
                    size_t count, struct mn_error *err) {
    if (count > MAX_SCORES)
        return mn_fail(err, MN_EINVAL, "at most %d figures can be logged at once", MAX_SCORES);
    Mn__Score scores[MAX_SCORES], *list[MAX_SCORES];
    for (size_t i = 0; i < count; i++) {
        if (!names || !values || !names[i] || strlen(names[i]) > 100)
            return mn_fail(err, MN_EINVAL,
                           "a figure needs a value, and a name of 100 bytes at most");
        scores[i] = (Mn__Score){MN_MESSAGE(score), .name = (char *)names[i], .value = values[i]};
        list[i] = &scores[i];
    }
    Mn__Readings readings = {MN_MESSAGE(readings), .n_scores = count, .scores = list};
    mn_reporter_tell(reporter, (Mn__Fact){MN_MESSAGE(fact), .readings = &readings});
    return MN_OK;
}

void mn_reporter_clear_readings(struct mn_reporter *reporter) {
    Mn__Readings *readings = &reporter->readings;
    for (size_t i = 0; i < readings->n_scores; i++) mn_message_free(readings->scores[i]);
    free(readings->scores);
    free(readings->saved_model);
    mn__readings__init(readings);
}

void mn_reporter_follow_chart(struct mn_reporter *reporter) {
    mn__chart_cursor__init(&reporter->chart_cursor);
    reporter->report.chart_cursor = &reporter->chart_cursor;
}

/* News is repeated until our cursor has reached the scheduler. */
static void keep_chart_news(struct mn_reporter *reporter, const Mn__ChartNews *news) {
    Mn__ChartCursor *cursor = &reporter->chart_cursor;
    if (news->edition != cursor->edition) {
        *cursor = (Mn__ChartCursor){MN_MESSAGE(chart_cursor), .edition = news->edition};
        mn_message_free(reporter->chart_news);
        reporter->chart_news = NULL;
    }
    const Mn__Chart *chart = news->chart;
    if (!reporter->chart_news)
        reporter->chart_news = mn_message_copy(&(Mn__ChartNews){
            MN_MESSAGE(chart_news), .edition = news->edition,
            .chart = &(Mn__Chart){MN_MESSAGE(chart), .first_iteration = chart->first_iteration}});
    Mn__Chart *kept = reporter->chart_news->chart;
    for (size_t i = 0; i < chart->n_stretches && kept->n_stretches < MAX_UNTAKEN_NEWS; i++) {
        if (chart->stretches[i]->end_iteration <= cursor->stretches_until) continue;
        cursor->stretches_until = chart->stretches[i]->end_iteration;
        MN_APPEND(kept->stretches, kept->n_stretches, mn_message_copy(chart->stretches[i]));
    }
    for (size_t i = 0; i < chart->n_tests && kept->n_tests < MAX_UNTAKEN_NEWS; i++) {
        if (chart->tests[i]->iteration < cursor->tests_below) continue;
        cursor->tests_below = chart->tests[i]->iteration + 1;
        MN_APPEND(kept->tests, kept->n_tests, mn_message_copy(chart->tests[i]));
    }
}

bool mn_reporter_accept(struct mn_reporter *reporter, const Mn__TaskOrders *orders) {
    if (orders->sequence <= reporter->orders_sequence) return false;
    reporter->orders_sequence = orders->sequence;
    reporter->iteration = orders->iteration;
    reporter->starting_workers = orders->starting_workers;
    reporter->missing_workers = orders->missing_workers;
    reporter->is_job_finished |= orders->is_finished;
    if (orders->has_model) reporter->report.model = NULL;
    reporter->is_recalled = orders->is_recalled;
    reporter->is_patient = orders->is_patient;
    reporter->is_known_to_have_left = orders->has_left;
    reporter->has_checkpoint = orders->checkpoint != NULL;
    if (orders->checkpoint) reporter->checkpoint = *orders->checkpoint;
    if (orders->has_answered_checkpoints)
        reporter->answered_checkpoints = orders->answered_checkpoints;
    if (orders->store) reporter->store_orders = *orders->store;
    reporter->pause = orders->pause;
    reporter->is_recovering = orders->is_recovering;
    reporter->can_checkpoint = orders->can_checkpoint;
    reporter->is_model_lost = orders->is_model_lost;
    reporter->unanswered_beats = 0;
    if (orders->passed_barriers > reporter->report.passed_barriers) {
        reporter->report.passed_barriers = orders->passed_barriers;
        reporter->report.main_rank = orders->main_rank;
    }
    mn_replace_text(&reporter->hindrance, mn_copy_text(orders->hindrance));
    if (orders->totals) reporter->totals = *orders->totals;
    if (orders->chart_news && reporter->report.chart_cursor)
        keep_chart_news(reporter, orders->chart_news);
    forget_facts(reporter, orders->acknowledged_fact);

    reporter->leases = mn_resize(reporter->leases, orders->n_leases, sizeof *reporter->leases);
    reporter->lease_count = reporter->granted_count = orders->n_leases;
    reporter->is_unanswered = false;
    for (size_t i = 0; i < orders->n_leases; i++) {
        const Mn__Work *lease = orders->leases[i];
        reporter->leases[i] = (Mn__Work){MN_MESSAGE(work),        .kind = lease->kind,
                                         .number = lease->number, .has_save = lease->has_save,
                                         .save = lease->save,     .is_noop = lease->is_noop};
    }
    /* These orders may be older than a fact of ours, and still list what that has ended. */
    for (size_t i = 0; i < reporter->report.n_facts; i++)
        drop_leases(reporter, reporter->report.facts[i]);
    return true;
}

void mn_reporter_flush(struct mn_reporter *reporter, int64_t now_ms, struct mn_outbox *outbox) {
    if (now_ms < reporter->next_report_ms) return;
    reporter->latest_report_ms = now_ms;
    reporter->is_unanswered = true;
    reporter->next_report_ms = now_ms + MN_HEARTBEAT_MS;
    if (now_ms >= reporter->next_beat_ms) {
        reporter->unanswered_beats++;
        reporter->next_beat_ms = reporter->next_report_ms;
    }
    Mn__TaskReport *report = &reporter->report;
    report->sequence++;
    report->has_look_ahead = report->look_ahead > 0;
    report->has_reached_barriers = report->reached_barriers > 0;
    report->has_passed_barriers = report->passed_barriers > 0;
    report->has_main_rank = report->main_rank > 0;
    report->has_asked_checkpoints = report->asked_checkpoints > 0;
    report->has_has_left = report->has_left;
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(TASK_REPORT, task_report, report));
}
