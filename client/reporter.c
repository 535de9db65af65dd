#include "client/reporter.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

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

void mn_reporter_release(struct mn_reporter *reporter) {
    forget_facts(reporter, UINT64_MAX);
    free(reporter->report.facts);
    free(reporter->leases);
}

static void drop_lease(struct mn_reporter *reporter, const Mn__Work *finished) {
    size_t kept = 0;
    for (size_t i = 0; i < reporter->lease_count; i++)
        if (!finished || !mn_work_equal(&reporter->leases[i], finished))
            reporter->leases[kept++] = reporter->leases[i];
    reporter->lease_count = kept;
}

void mn_reporter_hurry(struct mn_reporter *reporter) {
    reporter->next_report_ms = 0;
}

void mn_reporter_tell(struct mn_reporter *reporter, Mn__Fact fact) {
    Mn__TaskReport *report = &reporter->report;
    fact.serial = ++reporter->latest_fact;
    report->facts = mn_resize(report->facts, report->n_facts + 1, sizeof *report->facts);
    report->facts[report->n_facts++] = mn_message_copy(&fact);
    drop_lease(reporter, fact.finished);
    mn_reporter_hurry(reporter);
}

void mn_reporter_void_work(struct mn_reporter *reporter) {
    reporter->lease_count = 0;
    for (size_t i = 0; i < reporter->report.n_facts; i++) {
        Mn__Fact *fact = reporter->report.facts[i];
        mn_message_free(fact->finished);
        fact->finished = NULL;
        fact->has_copied_cut = false;
    }
}

bool mn_reporter_accept(struct mn_reporter *reporter, const Mn__TaskOrders *orders) {
    if (orders->sequence <= reporter->orders_sequence) return false;
    reporter->orders_sequence = orders->sequence;
    reporter->is_job_finished = orders->is_finished;
    if (orders->totals) reporter->totals = *orders->totals;
    forget_facts(reporter, orders->acknowledged_fact);

    reporter->leases = mn_resize(reporter->leases, orders->n_leases, sizeof *reporter->leases);
    reporter->lease_count = orders->n_leases;
    for (size_t i = 0; i < orders->n_leases; i++)
        reporter->leases[i] =
            (Mn__Work){MN_MESSAGE(work), orders->leases[i]->kind, orders->leases[i]->number};
    for (size_t i = 0; i < reporter->report.n_facts; i++)
        drop_lease(reporter, reporter->report.facts[i]->finished);
    return true;
}

void mn_reporter_flush(struct mn_reporter *reporter, int64_t now_ms, struct mn_outbox *outbox) {
    if (now_ms < reporter->next_report_ms) return;
    reporter->next_report_ms = now_ms + MN_HEARTBEAT_MS;
    reporter->report.sequence++;
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(TASK_REPORT, task_report, &reporter->report));
}
