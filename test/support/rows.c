#include "support/rows.h"

#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "support/unit.h"

Mn__Table mn_test_table(uint32_t width) {
    return (Mn__Table){MN_MESSAGE(table),
                       .name = "words",
                       .width = width,
                       .method = MONSOON_SGD,
                       .initializer = MONSOON_NORMAL,
                       .initial_scale = 0.5f,
                       .seed = 11};
}

struct mn_test_tables *mn_test_tables_new(Mn__Table table, uint32_t sync_workers) {
    Mn__Table other = {MN_MESSAGE(table), .name = "other", .width = 3, .method = MONSOON_SGD};
    Mn__Model model = {MN_MESSAGE(model), .end_iteration = 1000000, .n_tables = 2,
                       .tables = (Mn__Table *[]){&table, &other}};
    struct mn_test_tables *tables = mn_alloc(1, sizeof *tables);
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &tables->layout, &err), &err);
    tables->policy = (Mn__Policy){MN_MESSAGE(policy), .workers = MN_MAX(sync_workers, 1),
                                  .is_sync = sync_workers > 0};
    tables->rules = (struct mn_job_rules){tables->layout, &tables->policy};
    tables->pool = mn_row_pool_new();
    tables->chunk = mn_row_chunk_new(&tables->rules, tables->pool, 0, 0);
    tables->group = (Mn__Group){MN_MESSAGE(group),    .has_rate = true,    .rate = 0.1,
                                .has_momentum = true, .momentum = 0.9,     .has_square_decay = true,
                                .square_decay = 0.99, .has_epsilon = true, .epsilon = 1e-3};
    tables->groups[0] = &tables->group;
    tables->step =
        (Mn__Step){MN_MESSAGE(step), .gradient_scale = 1, .n_groups = 1, .groups = tables->groups};
    return tables;
}

void mn_test_tables_spill(struct mn_test_tables *tables, const char *folder, size_t memory_bytes) {
    mn_row_chunk_free(tables->chunk);
    mn_row_pool_spill_to(tables->pool, folder);
    mn_row_pool_set_limit(tables->pool, memory_bytes);
    tables->chunk = mn_row_chunk_new(&tables->rules, tables->pool, 0, 0);
}

void mn_test_tables_free(struct mn_test_tables *tables) {
    mn_row_chunk_free(tables->chunk);
    assert_int_equal(mn_row_pool_bytes(tables->pool), 0);
    mn_row_pool_free(tables->pool);
    mn_layout_free(tables->layout);
    free(tables);
}

struct mn_segment mn_test_add_rows(struct mn_test_payload *payload, uint32_t table,
                                   const uint64_t *ids, uint32_t count, uint32_t row_values,
                                   uint64_t seed) {
    size_t start = payload->bytes;
    payload->bytes += mn_segment_bytes(count, row_values);
    payload->data = mn_resize(payload->data, payload->bytes, 1);
    struct mn_segment segment = mn_segment_begin(payload->data + start, table, count, row_values);
    for (size_t i = 0; i < count; i++) segment.ids[i] = ids[i];
    for (size_t i = 0; i < (size_t)count * row_values; i++)
        segment.values[i] = 2 * mn_random_uniform(seed, i) - 1;
    return segment;
}

Mn__ChunkReply__Outcome mn_test_push_rows(struct mn_row_chunk *chunk, uint64_t ticket,
                                          const Mn__Step *step, struct mn_test_payload payload) {
    struct mn_row_push push = {ticket, step, payload.data, .bytes = payload.bytes};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    struct mn_error err;
    assert_ok(mn_row_chunk_check_push(chunk, &push, &err), &err);
    assert_ok(mn_row_chunk_push(chunk, &push, &reply, &err), &err);
    return reply.outcome;
}

struct mn_test_payload mn_test_scan_rows(struct mn_row_chunk *chunk, bool is_cut) {
    struct mn_test_payload all = {mn_alloc(1, 1), 0};
    void *page = mn_alloc(MN_BATCH_BYTES, 1);
    uint64_t cursor = 0;
    do {
        size_t bytes = mn_row_chunk_scan(chunk, is_cut, 0, true, &cursor, page), offset = 0;
        struct mn_segment rows;
        assert_true(mn_segment_next(page, bytes, &offset, &rows));
        all.data = mn_resize(all.data, all.bytes + bytes, 1);
        for (size_t i = 0, row_bytes = rows.row_values * sizeof(float); i < rows.count; i++) {
            memcpy(mempcpy(all.data + all.bytes, &rows.ids[i], sizeof(uint64_t)),
                   rows.values + i * rows.row_values, row_bytes);
            all.bytes += sizeof(uint64_t) + row_bytes;
        }
    } while (cursor);
    free(page);
    return all;
}
