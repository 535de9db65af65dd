/* How long a worker may be silent. */
#include "scheduler/cluster/roster.h"
#include "support/unit.h"

enum { WORKER = 7, TIMEOUT_MS = 3000 };

/* When a worker that was last heard at 0 is taken for dead, to the next probe. */
static int64_t time_of_death(uint32_t round_trip_ms, uint32_t tasks, bool has_closed) {
    struct mn_roster roster = {0};
    struct mn_outbox outbox = {0};
    struct mn_event event = {.from = WORKER};
    struct mn_node *worker =
        mn_roster_hear(&roster, &event,
                       &(Mn__Node){MN_MESSAGE(node), .host = "host", .sequence = 1}, NULL, &outbox);
    worker->load = tasks;
    mn_node_note_round_trip(worker, round_trip_ms);
    mn_node_note_round_trip(worker, 0); /* a task that has yet to use the link */
    while (!worker->is_dead) {
        event.now_ms += MN_PROBE_MS;
        if (has_closed) mn_roster_miss(&roster, &event, &outbox);
        mn_roster_sweep(&roster, event.now_ms - TIMEOUT_MS, &outbox);
    }
    mn_outbox_release(&outbox);
    mn_roster_release(&roster);
    return event.now_ms;
}

static void test_a_quick_link_earns_no_time(void **state) {
    (void)state;
    assert_int_equal(time_of_death(50, 1, false), 3040);
    assert_int_equal(time_of_death(50, 1, true), 3 * MN_PROBE_MS);
}

static void test_a_full_link_may_lose_a_heartbeat_five_times_and_be_dialled_again(void **state) {
    (void)state;
    assert_int_equal(time_of_death(300, 1, false), 23040);
    assert_int_equal(time_of_death(300, 1, true), 10000 + 2 * MN_PROBE_MS);
}

static void test_that_time_is_bounded_and_ends_with_the_tasks(void **state) {
    (void)state;
    assert_int_equal(time_of_death(UINT32_MAX, 1, false), 33040);
    assert_int_equal(time_of_death(300, 0, false), 3040);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_quick_link_earns_no_time),
        cmocka_unit_test(test_a_full_link_may_lose_a_heartbeat_five_times_and_be_dialled_again),
        cmocka_unit_test(test_that_time_is_bounded_and_ends_with_the_tasks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
