/* Leases, on virtual time. */
#include "support/unit.h"

#include <stdlib.h>

#include "scheduler/training/ledger.h"

enum { STEP_MS = 100, STRAGGLER_MS = 1000, NOTHING = -1 };

struct job {
    uint64_t cut_period;
    Mn__Model model;
    Mn__Policy policy;
    Mn__Milestones milestones;
    struct mn_ledger *ledger;
    int64_t now_ms;
};

static void open_ledger(struct job *job) {
    job->ledger = mn_ledger_new(&(struct mn_ledger_config){&job->model,
                                                           &job->policy,
                                                           &job->milestones,
                                                           {MN_MESSAGE(ticket_range)},
                                                           .awaited_ranks = 2});
    mn_ledger_ready(job->ledger, 0, true, job->now_ms);
    mn_ledger_ready(job->ledger, 1, true, job->now_ms);
    mn_ledger_lease(job->ledger, job->now_ms);
}

static void start(struct job *job, bool is_sync, uint64_t cut_period) {
    *job = (struct job){cut_period,
                        {MN_MESSAGE(model), .end_iteration = 1000, .n_cut_periods = 1,
                         .cut_periods = &job->cut_period},
                        {MN_MESSAGE(policy), .workers = 2, .is_sync = is_sync},
                        {MN_MESSAGE(milestones), .end_iteration = 1000},
                        .now_ms = 1};
    mn_milestones_rewind(&job->milestones, &job->model, 0, true);
    open_ledger(job);
}

static Mn__Work first_lease(struct job *job, uint32_t rank) {
    size_t count;
    Mn__Work *leases = mn_ledger_read_leases(job->ledger, rank, &count);
    Mn__Work first = count ? leases[0]
                           : (Mn__Work){MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET,
                                        .number = (uint64_t)NOTHING};
    free(leases);
    return first;
}

static void pass(struct job *job, int64_t time_ms) {
    job->now_ms += time_ms;
    mn_ledger_lease(job->ledger, job->now_ms);
}

static void finish_first(struct job *job, uint32_t rank) {
    Mn__Work work = first_lease(job, rank);
    assert_true(mn_ledger_finish(job->ledger, rank, &work, job->now_ms));
    mn_ledger_lease(job->ledger, job->now_ms);
}

static void test_a_straggler_holds_up_a_round_for_one_timeout(void **state) {
    (void)state;
    struct job job;
    start(&job, true, 0);
    Mn__Work stuck = first_lease(&job, 1);
    pass(&job, STEP_MS);
    finish_first(&job, 0);
    pass(&job, STRAGGLER_MS - STEP_MS - 1);
    assert_int_equal(first_lease(&job, 0).number, 2);
    pass(&job, 1);
    assert_int_equal(first_lease(&job, 0).number, stuck.number);
    assert_int_equal(first_lease(&job, 1).number, NOTHING);
    finish_first(&job, 0);
    assert_int_equal(mn_ledger_iteration(job.ledger), 1);

    /* Its late result is no news, but earns it work again. */
    assert_false(mn_ledger_finish(job.ledger, 1, &stuck, job.now_ms));
    finish_first(&job, 0);
    finish_first(&job, 0);
    assert_int_not_equal(first_lease(&job, 1).number, NOTHING);
    mn_ledger_free(job.ledger);
}

static void test_a_straggler_holds_up_a_cut_for_one_timeout(void **state) {
    (void)state;
    struct job job;
    start(&job, false, 2);
    pass(&job, STEP_MS);
    finish_first(&job, 0);
    assert_int_equal(first_lease(&job, 0).number, NOTHING);
    pass(&job, STRAGGLER_MS - STEP_MS);
    finish_first(&job, 0);
    assert_int_equal(first_lease(&job, 0).kind, MN__WORK__KIND__CUT);
    mn_ledger_free(job.ledger);
}

static void test_tickets_resume_once_a_cut_is_copied(void **state) {
    (void)state;
    struct job job;
    start(&job, false, 2);
    finish_first(&job, 0);
    finish_first(&job, 1);
    assert_int_equal(first_lease(&job, 0).kind, MN__WORK__KIND__CUT);
    assert_int_equal(first_lease(&job, 1).number, NOTHING);
    mn_ledger_cut_copied(job.ledger, 2);
    pass(&job, 0);
    assert_int_equal(first_lease(&job, 1).number, 2);

    /* The cut outlives its holder. */
    mn_ledger_vacate(job.ledger, 0);
    pass(&job, 0);
    assert_int_equal(first_lease(&job, 1).kind, MN__WORK__KIND__CUT);
    finish_first(&job, 1);
    assert_int_equal(first_lease(&job, 1).kind, MN__WORK__KIND__TICKET);
    assert_int_equal(first_lease(&job, 1).number, 2);
    mn_ledger_free(job.ledger);
}

static size_t lease_count(struct job *job, uint32_t rank) {
    size_t count;
    free(mn_ledger_read_leases(job->ledger, rank, &count));
    return count;
}

/* Otherwise many ranks pass the same old tickets round, and hardly train. */
static void test_old_tickets_are_neither_hoarded_nor_recalled_again(void **state) {
    (void)state;
    struct job job;
    start(&job, false, 0);
    job.model.has_own_data = true;
    job.milestones.end_iteration = job.milestones.next_cut = job.model.end_iteration = UINT32_MAX;
    mn_ledger_free(job.ledger);
    open_ledger(&job);
    uint64_t oldest = first_lease(&job, 1).number;
    size_t usual = lease_count(&job, 0);
    for (int i = 0; i < MN_TICKET_SPAN / 2; i++) finish_first(&job, 0);
    assert_true(mn_ledger_is_recalled(job.ledger, 1));
    mn_ledger_give_back(job.ledger, 1);
    pass(&job, 1);
    assert_int_equal(lease_count(&job, 0), usual);
    finish_first(&job, 0);
    assert_int_equal(first_lease(&job, 0).number, oldest);
    assert_false(mn_ledger_is_recalled(job.ledger, 0));
    for (size_t i = 0; i < usual; i++) finish_first(&job, 0);
    assert_true(mn_ledger_iteration(job.ledger) > MN_TICKET_SPAN / 2);
    mn_ledger_free(job.ledger);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_old_tickets_are_neither_hoarded_nor_recalled_again),
        cmocka_unit_test(test_a_straggler_holds_up_a_round_for_one_timeout),
        cmocka_unit_test(test_a_straggler_holds_up_a_cut_for_one_timeout),
        cmocka_unit_test(test_tickets_resume_once_a_cut_is_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
