/* Entries in memory, in the file, and in the reserve when there can be no file. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/backlog.h"
#include "support/unit.h"

enum { MOST_BYTES = 40000, ENTRIES = 24, KILOBYTE = 1024 };

static const char *contents(uint64_t key, size_t bytes) {
    static char data[MOST_BYTES];
    for (size_t i = 0; i < bytes; i++) data[i] = (char)mn_random_bits(key, i);
    return data;
}

/* Returns whether it was in memory. */
static bool check_and_drop(struct mn_backlog *backlog, struct mn_backlog_entry *entry, uint64_t key,
                           size_t bytes) {
    void *buffer;
    assert_memory_equal(mn_backlog_read(backlog, entry, &buffer), contents(key, bytes), bytes);
    bool is_in_memory = !buffer;
    free(buffer);
    mn_backlog_drop(backlog, entry);
    return is_in_memory;
}

static void test_entries_of_any_size_come_back_in_any_order(void **state) {
    (void)state;
    struct mn_backlog *backlog = mn_backlog_new(NULL);
    mn_backlog_set_budget(backlog, 3 * (size_t)MOST_BYTES);
    struct {
        struct mn_backlog_entry *entry;
        uint64_t key;
        size_t bytes;
    } held[ENTRIES] = {0};
    size_t found[2] = {0};
    for (uint64_t turn = 0; turn < 1000 + ENTRIES; turn++) {
        size_t i = turn < 1000 ? mn_random_bits(1, turn) % ENTRIES : turn - 1000;
        if (held[i].entry)
            found[check_and_drop(backlog, held[i].entry, held[i].key, held[i].bytes)]++;
        if (turn >= 1000) continue;
        held[i].key = turn;
        held[i].bytes = mn_random_bits(2, turn) % MOST_BYTES;
        held[i].entry = mn_backlog_put(backlog, contents(turn, held[i].bytes), held[i].bytes);
        assert_int_equal(mn_backlog_reserve_used(backlog), 0);
    }
    assert_true(found[false] > 0 && found[true] > 0);
    assert_null(mn_backlog_failure(backlog));
    mn_backlog_free(backlog);
}

static void test_with_no_file_it_uses_its_reserve_and_then_fails_with_the_cause(void **state) {
    (void)state;
    struct mn_backlog *backlog = mn_backlog_new("/dev/null/folder");
    mn_backlog_set_budget(backlog, KILOBYTE);
    mn_backlog_set_reserve(backlog, KILOBYTE);
    struct mn_backlog_entry *entries[3];
    for (size_t i = 0; i < 3; i++) {
        assert_null(mn_backlog_failure(backlog));
        entries[i] = mn_backlog_put(backlog, contents(i, KILOBYTE), KILOBYTE);
        assert_int_equal(mn_backlog_reserve_used(backlog), i * KILOBYTE);
    }
    assert_non_null(strstr(mn_backlog_failure(backlog), "/dev/null/folder"));
    for (size_t i = 0; i < 3; i++) assert_true(check_and_drop(backlog, entries[i], i, KILOBYTE));
    assert_int_equal(mn_backlog_reserve_used(backlog), 0);
    mn_backlog_free(backlog);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_entries_of_any_size_come_back_in_any_order),
        cmocka_unit_test(test_with_no_file_it_uses_its_reserve_and_then_fails_with_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
