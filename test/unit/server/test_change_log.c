/* The log of updated ids gives all of them, or says that it cannot. */
#include "server/serving/change_log.h"
#include "support/unit.h"

enum { ROOM = 64, ENTRY_BYTES = 16, TABLES = 2, IDS = 3, STAMPS = 40 };

/* Each stamp updates three ids of its own in each table, and id 0. */
static uint64_t id_of(uint64_t stamp, uint32_t table, uint64_t index) {
    return 1000 * stamp + 10 * table + index;
}

static struct mn_change_log *filled_log(uint64_t last_stamp) {
    struct mn_change_log *log = mn_change_log_new(ROOM * ENTRY_BYTES, 5);
    for (uint64_t stamp = 5; stamp <= last_stamp; stamp++)
        for (uint32_t table = 0; table < TABLES; table++) {
            mn_change_log_add(log, table, 0, stamp);
            for (uint64_t i = 0; i < IDS; i++)
                mn_change_log_add(log, table, id_of(stamp, table, i), stamp);
        }
    return log;
}

static void test_it_lists_each_id_once_for_as_far_back_as_it_reaches(void **state) {
    (void)state;
    for (uint64_t last = 5; last < STAMPS; last++) {
        struct mn_change_log *log = filled_log(last);
        for (uint64_t first = 0; first <= last; first++) {
            uint64_t ids[ROOM];
            struct mn_change_list list = {ids, .room = ROOM};
            bool reaches = first >= 5 && (last - first + 1) * TABLES * (IDS + 1) <= ROOM;
            assert_int_equal(mn_change_log_list(log, 1, first, &list), reaches);
            if (!reaches) continue;
            assert_int_equal(list.cut_stamp, 0);
            assert_int_equal(list.count, 1 + (last - first + 1) * IDS);
            for (size_t i = 1; i < list.count; i++)
                assert_int_equal(ids[i], id_of(first + (i - 1) / IDS, 1, (i - 1) % IDS));
        }
        mn_change_log_free(log);
    }
}

static void test_a_full_list_says_where_to_go_on(void **state) {
    (void)state;
    struct mn_change_log *log = filled_log(9);
    uint64_t ids[ROOM];
    struct mn_change_list list = {ids, .room = 1 + 2 * IDS + 1};
    assert_true(mn_change_log_list(log, 0, 5, &list));
    assert_int_equal(list.cut_stamp, 7);
    list.room = IDS;
    assert_false(mn_change_log_list(log, 0, 5, &list));
    mn_change_log_free(log);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_it_lists_each_id_once_for_as_far_back_as_it_reaches),
        cmocka_unit_test(test_a_full_list_says_where_to_go_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
