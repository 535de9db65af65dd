/* Rows on the disk, under a cap, and in 16 bits. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/memory_shares.h"
#include "server/rows/row_disk.h"
#include "server/rows/row_eviction.h"
#include "support/rows.h"
#include "support/unit.h"

enum { WIDTH = 21, BATCH = 300, IDS = 6000, MEMORY_BYTES = 40000 };

static const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};

static void push(struct mn_test_tables *tables, uint64_t ticket, const uint64_t *ids,
                 size_t count) {
    struct mn_test_payload payload = {0};
    mn_test_add_rows(&payload, 0, ids, (uint32_t)count, tables->layout->model->tables[0]->width,
                     ticket);
    mn_test_add_rows(&payload, 1, ids, (uint32_t)count / 4, 3, ticket);
    assert_int_equal(mn_test_push_rows(tables->chunk, ticket, &tables->step, payload),
                     MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
    free(payload.data);
}

/* Skewed, with repeats. */
static void draw_ids(uint64_t key, uint64_t ids[BATCH]) {
    for (size_t i = 0; i < BATCH; i++)
        ids[i] = mn_random_bits(key, i) % (1 + mn_random_bits(~key, i) % IDS);
}

static void assert_same_pull(struct mn_test_tables *twins[2], Mn__Pull pull, const uint64_t *ids) {
    static float values[2][BATCH * WIDTH];
    for (size_t i = 0; i < 2; i++)
        mn_row_chunk_pull(twins[i]->chunk, &pull, 0, ids, BATCH, values[i]);
    assert_memory_equal(values[0], values[1], sizeof *values);
}

static void assert_same_scan(struct mn_test_tables *twins[2], bool is_cut) {
    struct mn_test_payload a = mn_test_scan_rows(twins[0]->chunk, is_cut),
                           b = mn_test_scan_rows(twins[1]->chunk, is_cut);
    assert_true(a.bytes > 0 && a.bytes == b.bytes && memcmp(a.data, b.data, a.bytes) == 0);
    free(a.data);
    free(b.data);
}

static Mn__TableState measure(const struct mn_test_tables *tables) {
    Mn__TableState state = {MN_MESSAGE(table_state)};
    mn_row_cache_measure(mn_row_records_cache(mn_row_chunk_records(tables->chunk)), 0, &state);
    return state;
}

static Mn__Table capped(Mn__Table table, uint64_t rows_in_chunk, enum monsoon_eviction eviction) {
    table.has_max_rows = table.has_eviction = true;
    table.max_rows = rows_in_chunk * MN_MIN_ROW_CHUNKS;
    table.eviction = eviction;
    return table;
}

static Mn__Table narrow(Mn__Table table) {
    table.has_precision = true;
    table.precision = MONSOON_ROWS_BF16;
    return table;
}

static void the_disk_changes_no_bit(void **state) {
    (void)state;
    for (uint32_t variant = 0; variant < 16; variant++) {
        Mn__Table table = mn_test_table(WIDTH);
        table.method = MONSOON_ADAM;
        table.admit_count = variant & 1 ? 2 : 0;
        table.expiry_iterations = variant & 1 ? 12 : 0;
        if (variant & 2) table = capped(table, 900, variant & 4 ? MONSOON_LFU : MONSOON_LRU);
        if (variant & 4) table = narrow(table);
        uint32_t round = variant & 8 ? 2 : 1;
        struct mn_test_tables *twins[2];
        for (size_t i = 0; i < 2; i++) twins[i] = mn_test_tables_new(table, round > 1 ? round : 0);
        mn_test_tables_spill(twins[1], P_tmpdir, MEMORY_BYTES);
        struct mn_test_payload at_cut = {0};
        for (uint64_t ticket = 0, cut = 0; ticket < 100; ticket++) {
            uint64_t ids[BATCH];
            draw_ids(ticket, ids);
            if (ticket % 30 == 10) {
                cut = ticket / round;
                for (size_t i = 0; i < 2; i++) assert_true(mn_row_chunk_copy(twins[i]->chunk, cut));
                free(at_cut.data);
                at_cut = mn_test_scan_rows(twins[0]->chunk, false);
            }
            if (ticket % 3) assert_same_pull(twins, latest, ids);
            if (cut) assert_same_pull(twins, (Mn__Pull){.iteration = cut, .is_cut = true}, ids);
            for (size_t i = 0; i < 2; i++) push(twins[i], ticket, ids, BATCH);
            assert_true(round > 1 || mn_row_pool_bytes(twins[1]->pool) <= MEMORY_BYTES);
        }
        assert_same_scan(twins, false);
        assert_same_scan(twins, true);
        struct mn_test_payload later = mn_test_scan_rows(twins[1]->chunk, true);
        assert_true(later.bytes == at_cut.bytes && !memcmp(later.data, at_cut.data, later.bytes));
        Mn__TableState figures = measure(twins[1]);
        assert_true(figures.misses > 0 && figures.memory_bytes < figures.bytes / 3);
        assert_true(variant & 1 || figures.rows == measure(twins[0]).rows);
        assert_null(mn_row_disk_failure(mn_row_pool_disk(twins[1]->pool)));
        free(later.data);
        free(at_cut.data);
        for (size_t i = 0; i < 2; i++) mn_test_tables_free(twins[i]);
    }
}

static void push_fresh(struct mn_test_tables *tables, uint64_t ticket) {
    uint64_t ids[BATCH];
    for (size_t i = 0; i < BATCH; i++) ids[i] = ticket * BATCH + i;
    push(tables, ticket, ids, BATCH);
}

static void expired_rows_leave_the_disk_too(void **state) {
    (void)state;
    Mn__Table table = mn_test_table(WIDTH);
    table.expiry_iterations = 10;
    struct mn_test_tables *tables = mn_test_tables_new(table, 0);
    mn_test_tables_spill(tables, P_tmpdir, MEMORY_BYTES);
    for (uint64_t ticket = 0; ticket < 200; ticket++) push_fresh(tables, ticket);
    assert_in_range(measure(tables).rows, 10 * BATCH, 15 * BATCH);
    mn_test_tables_free(tables);
}

static void hot_rows_stay_in_memory(void **state) {
    (void)state;
    enum { HOT = 100, COLD = 20, TICKETS = 500 };
    struct mn_test_tables *tables = mn_test_tables_new(mn_test_table(WIDTH), 0);
    mn_test_tables_spill(tables, P_tmpdir, 2 * (size_t)MEMORY_BYTES);
    for (uint64_t ticket = 0; ticket < TICKETS; ticket++) {
        uint64_t ids[HOT + COLD];
        for (size_t i = 0; i < HOT + COLD; i++) ids[i] = i < HOT ? i : ticket * COLD + i;
        push(tables, ticket, ids, HOT + COLD);
    }
    assert_true(measure(tables).bytes > 10 * mn_row_pool_limit(tables->pool));
    assert_true(measure(tables).misses <= 2 * (uint64_t)HOT);
    mn_test_tables_free(tables);
}

/* A limit on the size of files stands in for the end of the disk. */
static void a_full_disk_loses_nothing_and_is_tried_again(void **state) {
    (void)state;
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    struct mn_test_tables *twins[2];
    for (size_t i = 0; i < 2; i++) twins[i] = mn_test_tables_new(mn_test_table(WIDTH), 0);
    mn_test_tables_spill(twins[1], P_tmpdir, MEMORY_BYTES);
    struct mn_row_disk *disk = mn_row_pool_disk(twins[1]->pool);
    struct mn_error why;
    uint64_t ticket = 0;
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){2 << 20, before.rlim_max});
    for (; ticket < 200; ticket++)
        for (size_t i = 0; i < 2; i++) push_fresh(twins[i], ticket);
    bool is_stalled = mn_row_disk_is_stalled(disk, &why);
    assert_same_scan(twins, false);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_true(is_stalled);
    mn_test_assert_contains(why.text, "cannot write rows to " P_tmpdir ": File too large");

    while (mn_row_disk_is_stalled(disk, NULL)) usleep(1000);
    for (size_t i = 0; i < 2; i++) push_fresh(twins[i], ticket);
    assert_true(mn_row_pool_bytes(twins[1]->pool) <= MEMORY_BYTES);
    assert_same_scan(twins, false);
    for (size_t i = 0; i < 2; i++) mn_test_tables_free(twins[i]);
}

static bool has_row(struct mn_test_tables *tables, uint64_t id) {
    return mn_row_cache_find(mn_row_records_cache(mn_row_chunk_records(tables->chunk)), 0, id);
}

/* Id 0 is updated often and early, and then each ticket brings one new id. */
static void a_cap_evicts_the_least_lately_or_least_often_used(void **state) {
    (void)state;
    enum { CAP = 10, OFTEN = 5, END = 40 };
    for (int is_lfu = 0; is_lfu < 2; is_lfu++) {
        Mn__Table table = capped(mn_test_table(WIDTH), CAP, is_lfu ? MONSOON_LFU : MONSOON_LRU);
        struct mn_test_tables *tables = mn_test_tables_new(table, 0);
        float first[WIDTH], now[WIDTH];
        mn_row_chunk_pull(tables->chunk, &latest, 0, &(mn_row_id){OFTEN}, 1, first);
        for (uint64_t ticket = 0; ticket < END; ticket++) {
            push(tables, ticket, &(uint64_t){ticket < OFTEN ? 0 : ticket}, 1);
            mn_row_chunk_pull(tables->chunk, &latest, 0, &(mn_row_id){OFTEN}, 1, now);
        }
        for (uint64_t id = 0; id < END; id++)
            assert_int_equal(has_row(tables, id),
                             id ? id >= (uint64_t)(END - CAP + is_lfu) : is_lfu);
        assert_memory_equal(first, now, sizeof now);
        assert_int_equal(measure(tables).evictions, END - OFTEN + 1 - CAP);
        mn_test_tables_free(tables);
    }
}

static void a_large_cap_holds_exactly_and_spares_the_recent(void **state) {
    (void)state;
    enum { TICKETS = 100, KEPT_TICKETS = 30 };
    struct mn_test_tables *tables = mn_test_tables_new(
        capped(mn_test_table(WIDTH), (uint64_t)KEPT_TICKETS * BATCH, MONSOON_LRU), 0);
    for (uint64_t ticket = 0; ticket < TICKETS; ticket++) {
        push_fresh(tables, ticket);
        assert_int_equal(measure(tables).rows, MN_MIN(ticket + 1, KEPT_TICKETS) * BATCH);
    }
    for (uint64_t id = (uint64_t)(TICKETS - KEPT_TICKETS / 2) * BATCH; id / BATCH < TICKETS; id++)
        assert_true(has_row(tables, id));
    mn_test_tables_free(tables);
    uint64_t sum = 0;
    for (uint32_t slice = 0; slice < 68; slice++) sum += mn_row_quota(1001, slice, 68);
    assert_int_equal(sum, 1001);
}

/* A task that does a round again must see the rows that the others saw. */
static void the_round_before_has_its_evicted_rows(void **state) {
    (void)state;
    struct mn_test_tables *tables =
        mn_test_tables_new(capped(mn_test_table(WIDTH), BATCH / 2, MONSOON_LRU), 1);
    static float before[BATCH * WIDTH], after[BATCH * WIDTH];
    for (uint64_t ticket = 0; ticket < 10; ticket++) {
        uint64_t ids[BATCH], earlier[BATCH];
        draw_ids(ticket, ids);
        draw_ids(ticket - 1, earlier);
        Mn__Pull pull = {.iteration = ticket};
        mn_row_chunk_pull(tables->chunk, &pull, 0, earlier, BATCH, before);
        push(tables, ticket, ids, BATCH);
        mn_row_chunk_pull(tables->chunk, &pull, 0, earlier, BATCH, after);
        assert_memory_equal(before, after, sizeof after);
    }
    mn_test_tables_free(tables);
}

/* Each step is a fortieth of the gap below 1, which rounding to the nearest would lose. */
static void small_updates_of_narrow_rows_add_up(void **state) {
    (void)state;
    enum { WIDE = 2001, STEPS = 1000 };
    Mn__Table table = narrow(mn_test_table(WIDE));
    table.initializer = MONSOON_CONSTANT;
    table.initial_scale = 1.001f;
    struct mn_test_tables *tables = mn_test_tables_new(table, 0);
    static float row[WIDE];
    mn_row_chunk_pull(tables->chunk, &latest, 0, &(mn_row_id){7}, 1, row);
    assert_true(row[0] == 1 && row[WIDE - 1] == 1);
    struct mn_test_payload payload = {0};
    struct mn_segment gradient = mn_test_add_rows(&payload, 0, &(uint64_t){7}, 1, WIDE, 0);
    for (size_t i = 0; i < WIDE; i++) gradient.values[i] = 1e-3f;
    for (uint64_t ticket = 0; ticket < STEPS; ticket++)
        mn_test_push_rows(tables->chunk, ticket, &tables->step, payload);
    mn_row_chunk_pull(tables->chunk, &latest, 0, &(mn_row_id){7}, 1, row);
    double mean = 0;
    for (size_t i = 0; i < WIDE; i++) {
        assert_true(row[i] * 256 == roundf(row[i] * 256) && fabsf(row[i] - 0.9f) < 0.12f);
        mean += row[i] / WIDE;
    }
    assert_true(fabs(mean - 0.9) < 0.002); /* five standard errors */
    assert_true(measure(tables).bytes < 2 * WIDE + 100);
    free(payload.data);
    mn_test_tables_free(tables);
}

static const struct mn_memory_claim *claim_at(const void *claims, size_t index) {
    return (const struct mn_memory_claim *)claims + index;
}

static void jobs_share_the_memory_that_nobody_has_reserved(void **state) {
    (void)state;
    const size_t mb = 1 << 20, rows = 1024 * mb - mn_server_overhead_bytes(1024 * mb) - 300 * mb;
    struct mn_memory_claim jobs[] = {{100 * mb, 64 * mb, .wanted_bytes = 9000 * mb},
                                     {200 * mb, .least_bytes = 0},
                                     {0, 64 * mb, .wanted_bytes = 70 * mb},
                                     {0, 64 * mb, .wanted_bytes = 400 * mb}};
    struct mn_memory_claims claims = {1024 * mb, 0, 2, claim_at, jobs};
    assert_int_equal(mn_memory_share(&claims, &jobs[0]), rows);
    jobs[0].used_bytes = rows;
    assert_false(mn_memory_is_owed(&claims, &jobs[1]));
    jobs[0].used_bytes += 200 * mb;
    assert_true(mn_memory_is_owed(&claims, &jobs[1]));

    claims.count = 4;
    assert_int_equal(mn_memory_share(&claims, &jobs[2]), 70 * mb);
    assert_int_equal(mn_memory_share(&claims, &jobs[0]), (rows - 70 * mb) / 2);
    assert_int_equal(mn_memory_share(&claims, &jobs[3]), (rows - 70 * mb) / 2);
    claims.row_memory_bytes = 30 * mb;
    assert_int_equal(mn_memory_share(&claims, &jobs[2]), 10 * mb);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_disk_changes_no_bit),
        cmocka_unit_test(expired_rows_leave_the_disk_too),
        cmocka_unit_test(hot_rows_stay_in_memory),
        cmocka_unit_test(a_full_disk_loses_nothing_and_is_tried_again),
        cmocka_unit_test(a_cap_evicts_the_least_lately_or_least_often_used),
        cmocka_unit_test(a_large_cap_holds_exactly_and_spares_the_recent),
        cmocka_unit_test(the_round_before_has_its_evicted_rows),
        cmocka_unit_test(small_updates_of_narrow_rows_add_up),
        cmocka_unit_test(jobs_share_the_memory_that_nobody_has_reserved),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
