/* The hash table behind a table's rows, and the rows' first values. */
#include <math.h>
#include <stdlib.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/model/row_initializer.h"
#include "server/rows/row_store.h"
#include "support/rows.h"
#include "support/unit.h"

/* 0, 2^64 - 1, and ids that differ only in their low bits, or only in their high ones. */
static uint64_t id_at(uint64_t index) {
    return index % 3 == 0 ? index : index % 3 == 1 ? -index : index << 40;
}

static void add_rows(struct mn_row_store *store, uint32_t first, uint32_t end) {
    for (uint32_t i = first; i < end; i++) {
        assert_null(mn_row_store_find(store, id_at(i)));
        struct mn_row *row = mn_row_store_add(store, id_at(i));
        row->values[0] = (float)i;
        mn_row_set_stamp(row, i);
    }
}

static void every_id_has_its_own_row(void **state) {
    (void)state;
    enum { ROWS = 100000 };
    struct mn_row_pool *pool = mn_row_pool_new();
    struct mn_row_store store = mn_row_store_empty(pool, 1);
    add_rows(&store, 0, ROWS);
    enum { RUN = MN_ROWS_AT_ONCE - 3 };
    for (uint32_t first = 0; first < 2 * ROWS; first += RUN) {
        mn_row_id ids[RUN];
        struct mn_row *rows[RUN];
        for (uint32_t i = 0; i < RUN; i++) ids[i] = id_at(first + i);
        assert_int_equal(mn_row_store_find_many(&store, ids, RUN, rows),
                         MN_MIN(RUN, ROWS - MN_MIN(first, ROWS)));
        for (uint32_t i = first; i < first + RUN; i++) {
            const struct mn_row *row = rows[i - first];
            assert_true(i < ROWS ? row && row->values[0] == (float)i && mn_row_stamp(row) == i
                                 : !row);
        }
    }
    mn_row_store_clear(&store);
    mn_row_pool_free(pool);
}

static void a_row_costs_20_bytes_at_every_size(void **state) {
    (void)state;
    enum { WIDTH = 64, UNFINISHED_BLOCK_BYTES = 40 << 10 };
    struct mn_row_pool *pool = mn_row_pool_new();
    struct mn_row_store store = mn_row_store_empty(pool, WIDTH);
    for (uint32_t i = 0; i < 70000; i++) {
        add_rows(&store, i, i + 1);
        assert_true(mn_row_pool_bytes(pool) <=
                    store.count * (WIDTH * sizeof(float) + 20) + UNFINISHED_BLOCK_BYTES);
    }
    mn_row_store_clear(&store);
    mn_row_pool_free(pool);
}

static void a_store_is_never_much_larger_than_its_rows(void **state) {
    (void)state;
    enum { ROWS = 5000, WIDTH = 16 };
    struct mn_row_pool *pool = mn_row_pool_new();
    struct mn_row_store store = mn_row_store_empty(pool, WIDTH);
    for (uint32_t i = 0; i < 2 * ROWS; i++) {
        if (i < ROWS) {
            add_rows(&store, i, i + 1);
        } else {
            uint32_t index = i * 7 % ROWS;
            struct mn_row *row = mn_row_store_find(&store, id_at(index));
            assert_true(row && row->values[0] == (float)index && mn_row_stamp(row) == index);
            mn_row_store_remove(&store, row);
            assert_null(mn_row_store_find(&store, id_at(index)));
        }
        size_t bucket_bytes = i < ROWS ? 64 : 4096;
        assert_true(mn_row_pool_bytes(pool) <=
                    2 * (size_t)store.count * (store.row_bytes + 4) + bucket_bytes);
    }
    assert_int_equal(mn_row_pool_bytes(pool), 0);
    mn_row_pool_free(pool);
}

static void a_scan_gives_each_row_once_while_others_come_and_go(void **state) {
    (void)state;
    enum { LEAVING = 1000, STAYING = 5000 };
    struct mn_row_pool *pool = mn_row_pool_new();
    struct mn_row_store store = mn_row_store_empty(pool, 1);
    uint32_t end = LEAVING + STAYING, *seen = mn_alloc(LEAVING + STAYING, sizeof *seen);
    add_rows(&store, 0, end);
    uint64_t cursor = 0;
    size_t limit = 0;
    do {
        struct mn_row_run run;
        mn_row_run_start(&run, cursor, UINT64_MAX, 1 + limit % 40);
        mn_row_store_scan(&store, &run);
        cursor = run.last + 1;
        for (size_t i = 0; i < run.count; i++)
            if (run.rows[i]->values[0] < LEAVING + STAYING) seen[(size_t)run.rows[i]->values[0]]++;
        add_rows(&store, end, end + 30);
        end += 30;
        for (size_t i = 10 * limit++; i < MN_MIN(10 * limit, LEAVING); i++)
            mn_row_store_remove(&store, mn_row_store_find(&store, id_at(i)));
    } while (cursor);
    assert_int_equal(store.count, end - LEAVING);
    assert_true(store.count > 4 * STAYING);
    for (size_t i = 0; i < LEAVING + STAYING; i++) assert_in_range(seen[i], i >= LEAVING, 1);
    free(seen);
    mn_row_store_clear(&store);
    mn_row_pool_free(pool);
}

static void trimming_spares_the_blocks_that_are_out(void **state) {
    (void)state;
    enum { BLOCKS = 1000, BYTES = 30000 };
    struct mn_row_pool *pool = mn_row_pool_new();
    char *blocks[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        blocks[i] = mn_row_pool_take(pool, BYTES);
        blocks[i][0] = blocks[i][BYTES / 2] = blocks[i][BYTES - 1] = 1;
    }
    for (size_t i = 0; i < BLOCKS; i += 2) mn_row_pool_give(pool, blocks[i], BYTES);
    while (mn_row_pool_trim(pool)) continue;
    assert_int_equal(blocks[0][BYTES / 2], 0);
    for (size_t i = 1; i < BLOCKS; i += 2) assert_true(blocks[i][0] && blocks[i][BYTES - 1]);
    mn_row_pool_free(pool);
}

static void check_moments(enum monsoon_initializer initializer, double square, double fourth) {
    enum { ROWS = 8000, WIDTH = 50 };
    Mn__Table table = mn_test_table(WIDTH);
    table.initializer = initializer;
    table.initial_scale = 2;
    float rows[2][WIDTH] = {0};
    double sums[5] = {0};
    for (uint64_t id = 0; id < ROWS; id++) {
        mn_row_initialize(&table, id, rows[id % 2]);
        for (size_t i = 0; i < WIDTH; i++) {
            double x = rows[id % 2][i] / 2;
            const double terms[] = {x, x * x, x * x * x * x, x * rows[id % 2][(i + 1) % WIDTH] / 2,
                                    x * rows[1 - id % 2][i] / 2};
            for (size_t j = 0; j < MN_COUNT(sums); j++) sums[j] += terms[j] / (ROWS * WIDTH);
        }
    }
    /* Five standard errors or so. The last two are the correlations along a row and between rows.
     */
    assert_true(fabs(sums[0]) <= 0.008 && fabs(sums[3]) <= 0.008 && fabs(sums[4]) <= 0.008);
    assert_true(fabs(sums[1] / square - 1) <= 0.012 && fabs(sums[2] / fourth - 1) <= 0.03);
}

static void first_values_have_their_distribution(void **state) {
    (void)state;
    check_moments(MONSOON_UNIFORM, 1.0 / 3, 1.0 / 5);
    check_moments(MONSOON_NORMAL, 1, 3);
}

static void the_seed_and_the_id_fix_the_first_values(void **state) {
    (void)state;
    Mn__Table narrow = mn_test_table(3), wide = mn_test_table(67);
    wide.name = "another";
    float few[3], many[67];
    mn_row_initialize(&narrow, UINT64_MAX, few);
    mn_row_initialize(&wide, UINT64_MAX, many);
    assert_memory_equal(few, many, sizeof few);
    wide.seed++;
    mn_row_initialize(&wide, UINT64_MAX, many);
    assert_memory_not_equal(few, many, sizeof few);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_id_has_its_own_row),
        cmocka_unit_test(a_row_costs_20_bytes_at_every_size),
        cmocka_unit_test(a_store_is_never_much_larger_than_its_rows),
        cmocka_unit_test(a_scan_gives_each_row_once_while_others_come_and_go),
        cmocka_unit_test(trimming_spares_the_blocks_that_are_out),
        cmocka_unit_test(first_values_have_their_distribution),
        cmocka_unit_test(the_seed_and_the_id_fix_the_first_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
