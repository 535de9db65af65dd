#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kernels/cpu/team.h"
#include "support/nets.h"

enum { MOST_ITEMS = 70, MOST_THREADS = 5 };

struct tally {
    int shares_of_items[MOST_ITEMS], visits[MOST_ITEMS];
    atomic_int threads_in_use[MOST_THREADS], clashes;
};

static void visit(const void *context, struct mn_share share) {
    struct tally *tally = (struct tally *)context;
    tally->clashes += tally->threads_in_use[share.thread]++ != 0;
    for (int64_t i = share.first; i < share.end; i++) {
        tally->visits[i]++;
        tally->shares_of_items[i] = share.index;
    }
    tally->threads_in_use[share.thread]--;
}

static void test_items_run_once_in_shares_that_the_threads_do_not_change(void **state) {
    (void)state;
    struct mn_team *alone = mn_team_new(1);
    for (int threads = 2; threads <= MOST_THREADS; threads += 3) {
        struct mn_team *team = mn_team_new(threads);
        for (int round = 0; round < 3000; round++) {
            struct tally got = {0}, right = {0};
            int count = round % MOST_ITEMS, shares = 1 + round % 23;
            mn_team_divide(team, count, shares, visit, &got);
            mn_team_divide(alone, count, shares, visit, &right);
            for (int i = 0; i < MOST_ITEMS; i++) assert_int_equal(got.visits[i], i < count);
            assert_memory_equal(got.shares_of_items, right.shares_of_items,
                                sizeof got.shares_of_items);
            assert_int_equal(got.clashes, 0);
        }
        mn_team_free(team);
    }
    mn_team_free(alone);
}

enum { SHARES = 12, LONG_ENOUGH_TO_SLEEP_US = 5000 };

/* A helper's first share lasts until the caller has run all the others, so this ends only if a
 * sleeping helper is woken, its shares are taken from it, and it then wakes the caller. */
static void hold_up_helper(const void *context, struct mn_share share) {
    atomic_int *begun_and_done = (atomic_int *)context;
    if (share.thread == 0) {
        while (!begun_and_done[0]) sched_yield();
        begun_and_done[1]++;
        return;
    }
    begun_and_done[0]++;
    while (begun_and_done[1] < SHARES - 1) sched_yield();
    usleep(LONG_ENOUGH_TO_SLEEP_US);
    begun_and_done[1]++;
}

static void test_the_caller_takes_the_shares_of_a_thread_that_is_held_up(void **state) {
    (void)state;
    struct mn_team *team = mn_team_new(2);
    usleep(LONG_ENOUGH_TO_SLEEP_US);
    atomic_int begun_and_done[2] = {0};
    mn_team_divide(team, SHARES, SHARES, hold_up_helper, begun_and_done);
    assert_int_equal(begun_and_done[0], 1);
    assert_int_equal(begun_and_done[1], SHARES);
    mn_team_free(team);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_items_run_once_in_shares_that_the_threads_do_not_change),
        cmocka_unit_test(test_the_caller_takes_the_shares_of_a_thread_that_is_held_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
