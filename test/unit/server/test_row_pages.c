/* Copies of a row chunk: a follower that is filled while it trains, and chains of checkpoints. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/checkpoints/part_file.h"
#include "support/rows.h"
#include "support/unit.h"

enum { WIDTH = 140, WORKERS = 2 };

/* The first two tests run in each of these. */
struct setting {
    bool is_capped, spills;
};

/* With everything that makes one row depend on more than its own gradients. */
static struct mn_test_tables *open_in(const struct setting *setting, uint32_t width,
                                      uint32_t sync_workers) {
    Mn__Table table = mn_test_table(width);
    table.method = MONSOON_ADAM;
    table.admit_count = 2;
    table.expiry_iterations = 25;
    if (setting->is_capped) {
        table.has_max_rows = table.has_eviction = table.has_precision = true;
        table.max_rows = 1500 * (uint64_t)MN_MIN_ROW_CHUNKS;
        table.eviction = MONSOON_LFU;
        table.precision = MONSOON_ROWS_BF16;
    }
    struct mn_test_tables *tables = mn_test_tables_new(table, sync_workers);
    if (setting->spills) mn_test_tables_spill(tables, P_tmpdir, 200000);
    return tables;
}

static struct mn_test_tables *open_tables(uint32_t width, uint32_t sync_workers) {
    return open_in(&(struct setting){0}, width, sync_workers);
}

/* `count` ids out of ten times as many. */
static void push(struct mn_test_tables *tables, struct mn_row_chunk *chunk, uint64_t ticket,
                 uint32_t count) {
    uint64_t *ids = mn_alloc(count, sizeof *ids);
    for (size_t i = 0; i < count; i++) ids[i] = mn_random_bits(ticket, i) % (10 * (size_t)count);
    struct mn_test_payload payload = {0};
    mn_test_add_rows(&payload, 0, ids, count, tables->layout->model->tables[0]->width, ticket);
    assert_int_equal(mn_test_push_rows(chunk, ticket, &tables->step, payload),
                     MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
    free(payload.data);
    free(ids);
}

static void assert_same_rows(struct mn_row_chunk *a, struct mn_row_chunk *b, bool is_cut) {
    struct mn_test_payload first = mn_test_scan_rows(a, is_cut),
                           second = mn_test_scan_rows(b, is_cut);
    assert_true(first.bytes > 0);
    assert_int_equal(first.bytes, second.bytes);
    assert_true(memcmp(first.data, second.data, first.bytes) == 0);
    free(first.data);
    free(second.data);
}

static void assert_same_round(struct mn_row_chunk *a, struct mn_row_chunk *b, uint64_t iteration) {
    mn_row_id ids[100];
    static float first[MN_COUNT(ids) * WIDTH], second[MN_COUNT(ids) * WIDTH];
    for (size_t i = 0; i < MN_COUNT(ids); i++) ids[i] = i;
    mn_row_chunk_pull(a, &(Mn__Pull){.iteration = iteration}, 0, ids, MN_COUNT(ids), first);
    mn_row_chunk_pull(b, &(Mn__Pull){.iteration = iteration}, 0, ids, MN_COUNT(ids), second);
    assert_true(memcmp((char *)first, (char *)second, sizeof first) == 0);
}

static void load(struct mn_row_chunk *chunk, const void *page, size_t bytes) {
    struct mn_error err;
    assert_ok(mn_row_chunk_load_page(chunk, page, bytes, false, &err), &err);
}

/* One ticket after each page, and a cut among them. Returns the next ticket. */
static uint64_t fill(struct mn_test_tables *tables, struct mn_row_chunk *follower,
                     uint64_t ticket) {
    struct mn_row_cursor cursor = {0};
    void *page = mn_alloc(MN_BATCH_BYTES, 1);
    size_t bytes, pages = 0;
    mn_row_records_begin_filling(mn_row_chunk_records(follower));
    for (; cursor.store != MN_NO_MORE_PAGES; pages++) {
        load(follower, page,
             mn_row_records_fill_page(mn_row_chunk_records(tables->chunk), &cursor, page));
        uint64_t iteration = ticket / tables->policy.workers;
        if (pages == 2 && mn_row_chunk_copy(tables->chunk, iteration))
            mn_row_chunk_copy(follower, iteration);
        mn_row_records_begin_journal(mn_row_chunk_records(tables->chunk));
        push(tables, tables->chunk, ticket++, 200);
        void *journal = mn_row_records_end_journal(mn_row_chunk_records(tables->chunk), &bytes);
        load(follower, journal, bytes);
        free(journal);
    }
    assert_true(pages > 4);
    Mn__ChunkImage image;
    struct mn_error err;
    void *payload = mn_row_chunk_image(tables->chunk, &image, &bytes);
    assert_ok(mn_row_chunk_set_image(follower, &image, payload, bytes, &err), &err);
    free(payload);
    free(page);
    return ticket;
}

static void a_follower_filled_in_training_stays_the_same(void **state) {
    for (uint32_t variant = 0; variant < 3; variant++) {
        struct mn_test_tables *tables = open_in(*state, WIDTH, variant ? WORKERS : 0);
        struct mn_row_chunk *primary = tables->chunk;
        struct mn_row_chunk *follower = mn_row_chunk_new(&tables->rules, tables->pool, 0, 0);
        push(tables, follower, 0, 500); /* from an earlier tenure */
        uint64_t ticket = 0, round = tables->policy.workers;
        for (; ticket < 60 + variant; ticket++) {
            if (ticket == 50) assert_true(mn_row_chunk_copy(primary, ticket / round));
            push(tables, primary, ticket, 200);
        }
        ticket = fill(tables, follower, ticket);
        assert_same_round(primary, follower, ticket / round - 1);
        for (uint64_t end = ticket + 30; ticket < end; ticket++) {
            push(tables, primary, ticket, 200);
            push(tables, follower, ticket, 200);
        }
        assert_same_rows(primary, follower, false);
        assert_same_rows(primary, follower, true);
        mn_row_chunk_free(follower);
        mn_test_tables_free(tables);
    }
}

struct saved {
    struct mn_test_payload *pages;
    size_t page_count;
};

/* Of the cut at `*ticket`, with one more ticket before each page. From the second page on the cut
 * is the checkpoint's alone, and costs only a few tickets' rows. Returns the bytes. */
static size_t save(struct mn_test_tables *tables, uint64_t *ticket, const uint64_t *since,
                   struct saved *saved) {
    struct mn_row_chunk *chunk = tables->chunk;
    uint64_t cut = *ticket;
    assert_true(mn_row_chunk_copy(chunk, cut));
    size_t total = 0;
    for (struct mn_row_cursor cursor = {0}; cursor.store != MN_NO_MORE_PAGES;) {
        push(tables, chunk, (*ticket)++, 200);
        struct mn_test_payload page = {mn_alloc(MN_BATCH_BYTES, 1), 0};
        page.bytes =
            mn_row_records_save_page(mn_row_chunk_records(chunk), cut, since, cursor, page.data);
        mn_row_records_save_alone(mn_row_chunk_records(chunk), cut, since);
        mn_row_records_saved_up_to(mn_row_chunk_records(chunk), cursor);
        assert_true(mn_row_records_backlog_bytes(mn_row_chunk_records(chunk)) <= MN_BATCH_BYTES);
        struct mn_error err;
        assert_ok(mn_row_page_next(page.data, page.bytes, &cursor, &err), &err);
        MN_APPEND(saved->pages, saved->page_count, page);
        total += page.bytes;
    }
    assert_int_equal(mn_row_records_save_page(mn_row_chunk_records(chunk), cut, since,
                                              (struct mn_row_cursor){0}, NULL),
                     0);
    return total;
}

static void a_chain_restores_in_any_order_and_trains_on_alike(void **state) {
    const struct setting *setting = *state;
    struct mn_test_tables *tables = open_in(setting, WIDTH, 0);
    uint64_t ticket = 0, cut = 40;
    while (ticket < cut) push(tables, tables->chunk, ticket++, 200);
    struct saved saved = {0};
    size_t full_bytes = save(tables, &ticket, NULL, &saved), base_pages = 0;
    for (int link = 0; link < 4; link++) {
        uint64_t since = cut;
        cut = ticket;
        base_pages = saved.page_count;
        size_t bytes = save(tables, &ticket, &since, &saved);
        assert_true(setting->is_capped || bytes < full_bytes);
    }
    for (int backwards = 0; backwards < 2; backwards++) {
        struct mn_row_chunk *restored = mn_row_chunk_new(&tables->rules, tables->pool, 0, cut);
        for (size_t i = 0; i < saved.page_count; i++) {
            size_t at = backwards ? saved.page_count - 1 - i : i;
            struct mn_error err;
            assert_ok(mn_row_chunk_load_page(restored, saved.pages[at].data, saved.pages[at].bytes,
                                             at < base_pages, &err),
                      &err);
        }
        for (uint64_t again = cut; again < ticket; again++) push(tables, restored, again, 200);
        assert_same_rows(tables->chunk, restored, false);
        mn_row_chunk_free(restored);
    }
    for (size_t i = 0; i < saved.page_count; i++) free(saved.pages[i].data);
    free(saved.pages);
    mn_test_tables_free(tables);
}

enum { SAMPLE_ITERATION = 6, SAMPLE_IDS = 3 };

static void *read_sample(size_t *bytes) {
    struct mn_part_reader *reader;
    struct mn_error err;
    void *page;
    assert_ok(mn_part_reader_open(MN_SOURCE_DIR "/test/files/rows-v1",
                                  (struct mn_part_name){1, 2, 0}, SAMPLE_ITERATION, &reader, &err),
              &err);
    assert_ok(mn_part_reader_read(reader, 0, 0, &page, bytes, &err), &err);
    mn_part_reader_free(reader);
    return page;
}

/* This also holds the hash and the initializer to what they were. */
static void a_part_of_version_1_still_restores(void **state) {
    (void)state;
    struct mn_test_tables *tables = open_tables(2, 0);
    struct mn_row_chunk *restored =
        mn_row_chunk_new(&tables->rules, tables->pool, 0, SAMPLE_ITERATION);
    size_t bytes;
    void *page = read_sample(&bytes);
    load(restored, page, bytes);
    for (uint64_t ticket = 0; ticket < 20; ticket++) {
        push(tables, tables->chunk, ticket, SAMPLE_IDS);
        if (ticket >= SAMPLE_ITERATION) push(tables, restored, ticket, SAMPLE_IDS);
    }
    assert_same_rows(tables->chunk, restored, false);
    free(page);
    mn_row_chunk_free(restored);
    mn_test_tables_free(tables);
}

static void check_refusal(uint32_t width, uint64_t iteration, const void *page, size_t bytes,
                          const char *cause) {
    struct mn_test_tables *tables = open_tables(width, 0);
    struct mn_row_chunk *chunk = mn_row_chunk_new(&tables->rules, tables->pool, 0, iteration);
    struct mn_error err;
    assert_int_equal(mn_row_chunk_load_page(chunk, page, bytes, false, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, cause);
    mn_row_chunk_free(chunk);
    mn_test_tables_free(tables);
}

static void a_page_that_does_not_fit_is_refused(void **state) {
    (void)state;
    size_t bytes;
    char *page = read_sample(&bytes);
    check_refusal(3, SAMPLE_ITERATION, page, bytes, "fit none of the model's tables");
    check_refusal(2, 1, page, bytes, "from a later iteration");
    check_refusal(2, SAMPLE_ITERATION, page, bytes - 4, "cut short");
    check_refusal(2, SAMPLE_ITERATION, page, 8, "cut short");
    page[0] = 2;
    check_refusal(2, SAMPLE_ITERATION, page, bytes, "format version 2");
    free(page);
}

#define IN_EACH_SETTING(test)                                                                      \
    cmocka_unit_test_prestate(test, &settings[0]), cmocka_unit_test_prestate(test, &settings[1]),  \
        cmocka_unit_test_prestate(test, &settings[2]),                                             \
        cmocka_unit_test_prestate(test, &settings[3])

int main(void) {
    static struct setting settings[] = {{false, false}, {true, false}, {false, true}, {true, true}};
    const struct CMUnitTest tests[] = {
        IN_EACH_SETTING(a_follower_filled_in_training_stays_the_same),
        IN_EACH_SETTING(a_chain_restores_in_any_order_and_trains_on_alike),
        cmocka_unit_test(a_part_of_version_1_still_restores),
        cmocka_unit_test(a_page_that_does_not_fit_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
