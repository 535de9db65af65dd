/* Two writers that take a checkpoint's pages at their own pace, while the rows go on changing. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/checkpoints/saving.h"
#include "support/rows.h"
#include "support/unit.h"

enum { WIDTH = 250, ROWS = 16000, CUT = 1, CHECKPOINT = 7, WRITERS = 2, FIRST_WRITER = 100 };

struct writer {
    Mn__Fetch fetch;
    struct mn_row_chunk *restored;
};

struct rig {
    struct mn_test_tables *tables;
    struct mn_row_records *chunks[MN_MIN_ROW_CHUNKS];
    struct mn_test_payload at_cut;
    struct mn_saving *saving;
    Mn__PartKey key;
    struct writer writers[WRITERS];
    uint64_t ticket;
};

/* Of all the rows, or else of some at random. */
static void push(struct rig *rig, uint32_t count) {
    static uint64_t ids[ROWS];
    for (size_t i = 0; i < count; i++)
        ids[i] = count == ROWS ? i : mn_random_bits(rig->ticket, i) % (ROWS + ROWS / 10);
    struct mn_test_payload payload = {0};
    mn_test_add_rows(&payload, 0, ids, count, WIDTH, rig->ticket);
    mn_test_push_rows(rig->tables->chunk, rig->ticket++, &rig->tables->step, payload);
    free(payload.data);
}

static int open_rig(void **state) {
    struct rig *rig = *state = mn_alloc(1, sizeof *rig);
    rig->tables = mn_test_tables_new(mn_test_table(WIDTH), 0);
    rig->chunks[0] = mn_row_chunk_records(rig->tables->chunk);
    push(rig, ROWS);
    assert_true(mn_row_chunk_copy(rig->tables->chunk, CUT));
    rig->at_cut = mn_test_scan_rows(rig->tables->chunk, true);
    rig->saving = mn_saving_new(MN_MIN_ROW_CHUNKS);
    rig->key = (Mn__PartKey){MN_MESSAGE(part_key), .checkpoint = CHECKPOINT};
    for (size_t i = 0; i < WRITERS; i++)
        rig->writers[i] =
            (struct writer){{MN_MESSAGE(fetch), .key = &rig->key, .iteration = CUT},
                            mn_row_chunk_new(&rig->tables->rules, rig->tables->pool, 0, CUT)};
    return 0;
}

static int close_rig(void **state) {
    struct rig *rig = *state;
    for (size_t i = 0; i < WRITERS; i++) mn_row_chunk_free(rig->writers[i].restored);
    mn_saving_free(rig->saving);
    mn_test_tables_free(rig->tables);
    free(rig->at_cut.data);
    free(rig);
    return 0;
}

static void await_writers(struct rig *rig, size_t count) {
    Mn__Saving order = {MN_MESSAGE(saving), .checkpoint = CHECKPOINT, .iteration = CUT,
                        .n_writers = count,
                        .writers = (uint64_t[]){FIRST_WRITER, FIRST_WRITER + 1}};
    mn_saving_obey(rig->saving, rig->chunks, &order);
}

static void *ask(struct rig *rig, size_t writer, size_t *bytes) {
    return mn_saving_fetch(rig->saving, rig->chunks, 0, FIRST_WRITER + writer,
                           &rig->writers[writer].fetch, bytes);
}

/* Returns whether there are more. Every third is lost on the way, and asked for again. */
static bool take_page(struct rig *rig, size_t writer) {
    Mn__Fetch *fetch = &rig->writers[writer].fetch;
    if (fetch->store == MN_NO_MORE_PAGES) return false;
    size_t bytes;
    if (fetch->plane % 3 == 0) free(ask(rig, writer, &bytes));
    void *page = ask(rig, writer, &bytes);
    assert_non_null(page);
    struct mn_row_cursor next;
    struct mn_error err;
    assert_ok(mn_row_page_next(page, bytes, &next, &err), &err);
    assert_ok(mn_row_chunk_load_page(rig->writers[writer].restored, page, bytes, false, &err),
              &err);
    free(page);
    fetch->plane++;
    fetch->store = next.store;
    fetch->position = next.position;
    fetch->backlog = next.backlog;
    return true;
}

static void check_restored(const struct rig *rig, size_t writer) {
    struct mn_test_payload rows = mn_test_scan_rows(rig->writers[writer].restored, false);
    assert_int_equal(rows.bytes, rig->at_cut.bytes);
    assert_true(memcmp(rows.data, rig->at_cut.data, rows.bytes) == 0);
    free(rows.data);
}

static void both_get_the_cut_at_little_cost(void **state) {
    struct rig *rig = *state;
    for (size_t turn = 0; take_page(rig, 0) + (turn % 2 || take_page(rig, 1)); turn++) {
        if (turn == 3) await_writers(rig, WRITERS);
        push(rig, 40);
        assert_true(mn_row_records_backlog_bytes(mn_row_chunk_records(rig->tables->chunk)) <
                    MN_BATCH_BYTES);
    }
    for (size_t writer = 0; writer < WRITERS; writer++) check_restored(rig, writer);
}

static int64_t pause_at(struct rig *rig, int64_t now_ms) {
    return mn_saving_pause_until_ms(rig->saving, rig->chunks, 0, now_ms);
}

static void replies_wait_for_a_slow_writer_but_not_for_a_dead_one(void **state) {
    struct rig *rig = *state;
    await_writers(rig, WRITERS);
    assert_int_equal(pause_at(rig, 0), 0);
    push(rig, ROWS);
    int64_t until_ms = pause_at(rig, 1000);
    assert_true(until_ms > 1000);
    for (size_t page = 0; page < 4; page++) take_page(rig, page % WRITERS);
    assert_true(pause_at(rig, until_ms) > until_ms);
    while (take_page(rig, 0)) continue;
    assert_int_equal(pause_at(rig, 100000), 0);
    check_restored(rig, 0);

    await_writers(rig, 1);
    assert_int_equal(mn_row_records_backlog_bytes(mn_row_chunk_records(rig->tables->chunk)), 0);
    await_writers(rig, WRITERS);
    assert_null(ask(rig, 1, &(size_t){0}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(both_get_the_cut_at_little_cost, open_rig, close_rig),
        cmocka_unit_test_setup_teardown(replies_wait_for_a_slow_writer_but_not_for_a_dead_one,
                                        open_rig, close_rig),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
