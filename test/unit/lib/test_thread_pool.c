#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "lib/base/thread_pool.h"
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
    struct mn_thread_pool *alone = mn_thread_pool_new(1, MN_IDLE_SPINS, NULL);
    for (int threads = 2; threads <= MOST_THREADS; threads += 3) {
        struct mn_thread_pool *pool = mn_thread_pool_new(threads, MN_IDLE_SPINS, NULL);
        for (int round = 0; round < 3000; round++) {
            struct tally got = {0}, right = {0};
            int count = round % MOST_ITEMS, shares = 1 + round % 23;
            mn_thread_pool_divide(pool, count, shares, visit, &got);
            mn_thread_pool_divide(alone, count, shares, visit, &right);
            for (int i = 0; i < MOST_ITEMS; i++) assert_int_equal(got.visits[i], i < count);
            assert_memory_equal(got.shares_of_items, right.shares_of_items,
                                sizeof got.shares_of_items);
            assert_int_equal(got.clashes, 0);
        }
        mn_thread_pool_free(pool);
    }
    mn_thread_pool_free(alone);
}

static void visit_item(void *context, size_t item, int thread) {
    visit(context, (struct mn_share){(int64_t)item, (int64_t)item + 1, .thread = thread});
}

static void test_sleeping_threads_take_each_item_once(void **state) {
    (void)state;
    struct mn_thread_pool *pool = mn_thread_pool_new(MOST_THREADS, MN_IDLE_SLEEPS, NULL);
    for (int round = 0; round < 1000; round++) {
        struct tally got = {0};
        int count = round % MOST_ITEMS;
        mn_thread_pool_each(pool, (size_t)count, round % (MOST_THREADS + 3), visit_item, &got);
        for (int i = 0; i < MOST_ITEMS; i++) assert_int_equal(got.visits[i], i < count);
        assert_int_equal(got.clashes, 0);
    }
    mn_thread_pool_free(pool);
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
    struct mn_thread_pool *pool = mn_thread_pool_new(2, MN_IDLE_SPINS, NULL);
    usleep(LONG_ENOUGH_TO_SLEEP_US);
    atomic_int begun_and_done[2] = {0};
    mn_thread_pool_divide(pool, SHARES, SHARES, hold_up_helper, begun_and_done);
    assert_int_equal(begun_and_done[0], 1);
    assert_int_equal(begun_and_done[1], SHARES);
    mn_thread_pool_free(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_items_run_once_in_shares_that_the_threads_do_not_change),
        cmocka_unit_test(test_sleeping_threads_take_each_item_once),
        cmocka_unit_test(test_the_caller_takes_the_shares_of_a_thread_that_is_held_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
