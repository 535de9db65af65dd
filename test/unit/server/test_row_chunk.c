/* A row chunk beside a plain table of doubles, and the pushes that it must refuse. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/model/row_initializer.h"
#include "support/rows.h"
#include "support/unit.h"

enum { IDS = 40, WIDTH = 19, WORKERS = 3, ITERATIONS = 60 };

struct plain_row {
    bool exists;
    uint32_t pushes, idle_iterations;
    double w[WIDTH], a[WIDTH], b[WIDTH];
};

struct plain_table {
    const Mn__Table *table;
    struct plain_row rows[IDS];
    int updates;
};

/* One iteration's tickets. */
struct plain_sum {
    double gradients[IDS][WIDTH];
    uint32_t pushes[IDS], tickets;
    bool has_segment;
};

static uint64_t id_at(size_t index) {
    return index % 2 ? -(uint64_t)index : index;
}

static void reset_row(struct plain_table *plain, size_t index) {
    struct plain_row *row = &plain->rows[index];
    float first[WIDTH];
    mn_row_initialize(plain->table, id_at(index), first);
    *row = (struct plain_row){0};
    for (size_t i = 0; i < WIDTH; i++) row->w[i] = first[i];
    for (size_t i = 0; i < WIDTH && plain->table->method != MONSOON_ADAM; i++)
        row->b[i] = plain->table->initial_state;
}

static void update_row(const struct plain_table *plain, const Mn__Group *h, const double *g,
                       struct plain_row *row) {
    double t = plain->updates, d[WIDTH], mean_square = 0, *w = row->w, *a = row->a, *b = row->b;
    for (size_t i = 0; i < WIDTH; i++) {
        d[i] = g[i] + h->l2_decay * w[i];
        mean_square += d[i] * d[i] / WIDTH;
    }
    for (size_t i = 0; i < WIDTH; i++) {
        switch (plain->table->method) {
        case MONSOON_SGD: w[i] -= h->rate * d[i]; break;
        case MONSOON_ADAGRAD:
        case MONSOON_ROW_ADAGRAD:
            b[i] += plain->table->method == MONSOON_ADAGRAD ? d[i] * d[i] : mean_square;
            w[i] -= h->rate / (1 + (t - 1) * h->rate_decay) * d[i] / (sqrt(b[i]) + h->epsilon);
            break;
        case MONSOON_ADAM:
            a[i] = h->momentum * a[i] + (1 - h->momentum) * d[i];
            b[i] = h->square_decay * b[i] + (1 - h->square_decay) * d[i] * d[i];
            w[i] -= h->rate * sqrt(1 - pow(h->square_decay, t)) / (1 - pow(h->momentum, t)) * a[i] /
                    (sqrt(b[i]) + h->epsilon);
            break;
        default:
            a[i] += g[i] - (sqrt(b[i] + g[i] * g[i]) - sqrt(b[i])) / h->rate * w[i];
            b[i] += g[i] * g[i];
            w[i] = (a[i] > 0 ? -1 : 1) * fmax(fabs(a[i]) - h->l1_decay, 0) /
                   ((h->epsilon + sqrt(b[i])) / h->rate + h->l2_decay);
        }
    }
}

static void update_plain(struct plain_table *plain, const Mn__Step *step, struct plain_sum *sum) {
    plain->updates += sum->has_segment;
    for (size_t index = 0; index < IDS; index++) {
        struct plain_row *row = &plain->rows[index];
        row->pushes += sum->pushes[index];
        row->exists |= row->pushes >= MN_MAX(plain->table->admit_count, 1);
        if (!row->exists) continue;
        if (sum->pushes[index]) {
            for (size_t i = 0; i < WIDTH; i++)
                sum->gradients[index][i] *= (double)step->gradient_scale / sum->tickets;
            update_row(plain, step->groups[0], sum->gradients[index], row);
            row->idle_iterations = 0;
        } else if (++row->idle_iterations == plain->table->expiry_iterations) {
            reset_row(plain, index);
        }
    }
}

static void check_pull(struct mn_row_chunk *chunk, uint64_t iteration, bool is_cut,
                       const struct plain_table *plain) {
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = iteration, .is_cut = is_cut};
    assert_true(mn_row_chunk_has(chunk, &pull, &(Mn__ChunkReply){0}));
    mn_row_id ids[IDS];
    float values[IDS][WIDTH];
    for (size_t index = 0; index < IDS; index++) ids[index] = id_at(index);
    mn_row_chunk_pull(chunk, &pull, 0, ids, IDS, &values[0][0]);
    for (size_t index = 0; index < IDS; index++)
        for (size_t i = 0; i < WIDTH; i++)
            assert_true(fabs(values[index][i] - plain->rows[index].w[i]) <= 1e-5);
}

static void check_scan(struct mn_row_chunk *chunk, bool is_cut, const struct plain_table *plain) {
    size_t count = 0;
    for (size_t index = 0; index < IDS; index++) count += plain->rows[index].exists;
    struct mn_test_payload rows = mn_test_scan_rows(chunk, is_cut);
    assert_int_equal(rows.bytes, count * (8 + 4 * mn_table_row_values(plain->table)));
    free(rows.data);
}

/* With repeated ids, and now and then with no ids, or no gradient for the table, or as a no-op. */
static void push_ticket(struct mn_test_tables *tables, uint64_t ticket, struct plain_sum *sum) {
    uint64_t key = mn_random_key(5, ticket), ids[12], kind = mn_random_bits(key, 99) % 8;
    size_t indexes[MN_COUNT(ids)];
    uint32_t count = kind == 0 ? 0 : MN_COUNT(ids);
    for (size_t i = 0; i < count; i++) ids[i] = id_at(indexes[i] = mn_random_bits(key, i) % IDS);
    struct mn_test_payload payload = {0};
    Mn__Step step = kind == 1 ? (Mn__Step){MN_MESSAGE(step), .is_noop = true} : tables->step;
    if (kind != 1) mn_test_add_rows(&payload, 1, ids, count, 3, ticket);
    if (kind != 1 && kind != 2) {
        const float *values = mn_test_add_rows(&payload, 0, ids, count, WIDTH, key).values;
        sum->has_segment = true;
        for (size_t i = 0; i < count; i++) sum->pushes[indexes[i]]++;
        for (size_t i = 0; i < (size_t)count * WIDTH; i++)
            sum->gradients[indexes[i / WIDTH]][i % WIDTH] += values[i];
    }
    sum->tickets += kind != 1;
    assert_int_equal(mn_test_push_rows(tables->chunk, ticket, &step, payload),
                     MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
    assert_int_equal(mn_test_push_rows(tables->chunk, ticket, &step, payload),
                     MN__CHUNK_REPLY__OUTCOME__REPEATED);
    free(payload.data);
}

static void compare_with_plain(Mn__Table table, uint32_t sync_workers) {
    struct mn_test_tables *tables = mn_test_tables_new(table, sync_workers);
    tables->group.has_l2_decay = tables->group.has_l1_decay = tables->group.has_rate_decay = true;
    tables->group.l2_decay = 0.05;
    tables->group.l1_decay = 0.2;
    tables->group.rate_decay = 0.01;
    tables->step.gradient_scale = 0.5f;
    struct plain_table plain = {.table = &table}, before, at_cut;
    for (size_t index = 0; index < IDS; index++) reset_row(&plain, index);
    for (uint64_t iteration = 0, round = tables->policy.workers; iteration < ITERATIONS;
         iteration++) {
        uint64_t cut = iteration / 15 * 15;
        if (iteration == cut) {
            assert_true(mn_row_chunk_copy(tables->chunk, cut));
            at_cut = plain;
        }
        if (iteration == cut + 8)
            assert_true(mn_row_records_release_cut(mn_row_chunk_records(tables->chunk), iteration));
        struct plain_sum sum = {0};
        for (uint64_t i = 0; i < round; i++) {
            check_pull(tables->chunk, iteration, false, &plain);
            push_ticket(tables, iteration * round + (iteration + i) % round, &sum);
        }
        before = plain;
        update_plain(&plain, &tables->step, &sum);
        check_scan(tables->chunk, false, &plain);
        if (sync_workers) check_pull(tables->chunk, iteration, false, &before);
        if (iteration >= cut + 8) continue;
        check_pull(tables->chunk, cut, true, &at_cut);
        check_scan(tables->chunk, true, &at_cut);
    }
    mn_test_tables_free(tables);
}

static void every_method_matches_the_plain_table(void **state) {
    (void)state;
    const enum monsoon_method methods[] = {MONSOON_SGD, MONSOON_ADAGRAD, MONSOON_ROW_ADAGRAD,
                                           MONSOON_ADAM, MONSOON_FTRL};
    const uint32_t admit_counts[] = {0, 3}, expiries[] = {0, 1, 4};
    for (size_t i = 0; i < MN_COUNT(methods) * 6; i++) {
        Mn__Table table = mn_test_table(WIDTH);
        table.method = methods[i / 6];
        table.initial_state = 0.1f;
        table.admit_count = admit_counts[i % 2];
        table.expiry_iterations = expiries[i % 3];
        compare_with_plain(table, 0);
        compare_with_plain(table, WORKERS);
    }
}

static void a_round_is_summed_in_ticket_order(void **state) {
    (void)state;
    const float gradients[WORKERS] = {1e8f, -1e8f, 1}; /* any other order loses the 1 */
    for (uint64_t first = 0; first < WORKERS; first++) {
        Mn__Table table = mn_test_table(1);
        table.initial_scale = 0;
        struct mn_test_tables *tables = mn_test_tables_new(table, WORKERS);
        for (uint64_t i = 0; i < WORKERS; i++) {
            uint64_t ticket = (first + i) % WORKERS;
            struct mn_test_payload payload = {0};
            *mn_test_add_rows(&payload, 0, (uint64_t[]){7}, 1, 1, 0).values = gradients[ticket];
            tables->group.rate = ticket == 0 ? WORKERS : 100;
            mn_test_push_rows(tables->chunk, ticket, &tables->step, payload);
            free(payload.data);
        }
        float value;
        mn_row_chunk_pull(tables->chunk, &(Mn__Pull){.iteration = 1}, 0, (mn_row_id[]){7}, 1,
                          &value);
        assert_true(fabsf(value + 1) <= 1e-6f);
        mn_test_tables_free(tables);
    }
}

static Mn__ChunkReply__Delivery delivery_of(const struct mn_row_chunk *chunk, uint64_t iteration,
                                            bool is_cut) {
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    return mn_row_chunk_has(chunk, &(Mn__Pull){.iteration = iteration, .is_cut = is_cut}, &reply)
               ? MN__CHUNK_REPLY__DELIVERY__INLINE
               : reply.delivery;
}

static void a_pull_waits_for_its_round_and_may_come_too_late(void **state) {
    (void)state;
    struct mn_test_tables *tables = mn_test_tables_new(mn_test_table(2), 1);
    assert_true(mn_row_chunk_copy(tables->chunk, 0));
    for (uint64_t ticket = 0; ticket < 2; ticket++)
        mn_test_push_rows(tables->chunk, ticket, &tables->step, (struct mn_test_payload){0});
    assert_int_equal(delivery_of(tables->chunk, 3, false), MN__CHUNK_REPLY__DELIVERY__PENDING);
    assert_int_equal(delivery_of(tables->chunk, 0, false), MN__CHUNK_REPLY__DELIVERY__OBSOLETE);
    assert_false(mn_row_records_release_cut(mn_row_chunk_records(tables->chunk), 0));
    assert_int_equal(delivery_of(tables->chunk, 0, true), MN__CHUNK_REPLY__DELIVERY__INLINE);
    assert_true(mn_row_records_release_cut(mn_row_chunk_records(tables->chunk), 1));
    assert_int_equal(delivery_of(tables->chunk, 0, true), MN__CHUNK_REPLY__DELIVERY__OBSOLETE);
    mn_test_tables_free(tables);
}

static void nothing_of_a_push_that_is_not_finite_is_applied(void **state) {
    (void)state;
    struct mn_test_tables *tables = mn_test_tables_new(mn_test_table(2), 0);
    struct mn_test_payload payload = {0};
    mn_test_add_rows(&payload, 0, (uint64_t[]){1, 2}, 2, 2, 0);
    float *bad = &mn_test_add_rows(&payload, 1, (uint64_t[]){1, 2}, 2, 3, 0).values[5];
    for (int i = 0; i < 2; i++) {
        *bad = i ? NAN : -INFINITY;
        assert_int_equal(mn_test_push_rows(tables->chunk, 0, &tables->step, payload),
                         MN__CHUNK_REPLY__OUTCOME__NOT_FINITE);
        assert_int_equal(mn_row_pool_bytes(tables->pool), 0);
    }
    *bad = 0;
    assert_int_equal(mn_test_push_rows(tables->chunk, 0, &tables->step, payload),
                     MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
    free(payload.data);
    mn_test_tables_free(tables);
}

static void a_malformed_push_is_refused(void **state) {
    (void)state;
    struct mn_test_tables *tables = mn_test_tables_new(mn_test_table(2), 2);
    const struct {
        uint32_t table, width, missing_bytes, ticket, groups;
        const char *cause;
    } cases[] = {{2, 2, 0, 0, 1, "no table 2"},
                 {0, 3, 0, 0, 1, "do not fit table words"},
                 {0, 2, 4, 0, 1, "cut short"},
                 {0, 2, 0, 2, 1, "too early"},
                 {0, 2, 0, 0, 0, "lacks a table's group"}};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        struct mn_test_payload payload = {0};
        mn_test_add_rows(&payload, cases[i].table, (uint64_t[]){1}, 1, cases[i].width, 0);
        tables->step.n_groups = cases[i].groups;
        struct mn_row_push push = {cases[i].ticket, &tables->step, payload.data,
                                   .bytes = payload.bytes - cases[i].missing_bytes};
        struct mn_error err;
        assert_int_equal(mn_row_chunk_check_push(tables->chunk, &push, &err), MN_EINVAL);
        mn_test_assert_contains(err.text, cases[i].cause);
        free(payload.data);
    }
    /* An addition is for dense chunks, and so has no groups. */
    Mn__Step addition = {MN_MESSAGE(step), .has_addition = true};
    struct mn_test_tables *async = mn_test_tables_new(mn_test_table(2), 0);
    assert_int_equal(mn_row_chunk_check_push(async->chunk, &(struct mn_row_push){.step = &addition},
                                             &(struct mn_error){0}),
                     MN_EINVAL);
    mn_test_tables_free(async);
    mn_test_tables_free(tables);
}

static Mn__ChunkReply__Outcome store(struct mn_row_chunk *chunk, struct mn_test_payload payload) {
    return mn_test_push_rows(chunk, 0, NULL, payload);
}

static void rows_are_stored_only_before_training(void **state) {
    (void)state;
    Mn__Table table = mn_test_table(1);
    table.method = MONSOON_ADAGRAD;
    struct mn_test_tables *tables = mn_test_tables_new(table, 0);
    struct mn_test_payload payload = {0};
    struct mn_segment row = mn_test_add_rows(&payload, 0, (uint64_t[]){9}, 1, 2, 0);
    row.values[1] = -1;
    assert_int_equal(store(tables->chunk, payload), MN__CHUNK_REPLY__OUTCOME__NOT_FINITE);
    row.values[1] = 4;
    assert_int_equal(store(tables->chunk, payload), MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
    struct mn_test_payload rows = mn_test_scan_rows(tables->chunk, false);
    assert_int_equal(rows.bytes, 16);
    assert_memory_equal(rows.data, row.ids, rows.bytes);

    mn_test_push_rows(tables->chunk, 0, &tables->step, (struct mn_test_payload){0});
    assert_int_equal(store(tables->chunk, payload), MN__CHUNK_REPLY__OUTCOME__REPEATED);
    struct mn_row_chunk *restored = mn_row_chunk_new(&tables->rules, tables->pool, 0, 1);
    assert_int_equal(store(restored, payload), MN__CHUNK_REPLY__OUTCOME__REPEATED);
    mn_row_chunk_free(restored);
    free(rows.data);
    free(payload.data);
    mn_test_tables_free(tables);
}

enum { FRESH_IDS = 1000 };

/* Of ids that never come again. */
static int push_fresh_ids(struct mn_test_tables *tables, uint64_t first_ticket, uint64_t end_ticket,
                          struct mn_error *err) {
    int code = MN_OK;
    for (uint64_t ticket = first_ticket; code == MN_OK && ticket < end_ticket; ticket++) {
        uint64_t ids[FRESH_IDS];
        for (size_t i = 0; i < FRESH_IDS; i++) ids[i] = ticket * FRESH_IDS + i;
        struct mn_test_payload payload = {0};
        mn_test_add_rows(&payload, 0, ids, FRESH_IDS, 4, 0);
        struct mn_row_push push = {ticket, &tables->step, payload.data, .bytes = payload.bytes};
        code = mn_row_chunk_push(tables->chunk, &push, &(Mn__ChunkReply){0}, err);
        free(payload.data);
    }
    return code;
}

static void memory_stays_bounded_under_admission_or_expiry(void **state) {
    (void)state;
    for (int expires = 0; expires < 2; expires++) {
        Mn__Table table = mn_test_table(4);
        table.admit_count = expires ? 0 : 2;
        table.expiry_iterations = expires ? 20 : 0;
        struct mn_test_tables *tables = mn_test_tables_new(table, 0);
        mn_row_pool_set_limit(tables->pool, 1100000);
        struct mn_error err;
        assert_ok(push_fresh_ids(tables, 0, 300, &err), &err);
        struct mn_test_payload rows = mn_test_scan_rows(tables->chunk, false);
        assert_int_equal(rows.bytes, table.expiry_iterations * FRESH_IDS * 24);
        free(rows.data);
        mn_test_tables_free(tables);
    }
}

/* With repeated ids, a table in two segments, rows not yet admitted, and tickets that repeat. */
static void a_push_returns_what_a_pull_would_give(void **state) {
    (void)state;
    const uint64_t ids[] = {5, 6, 7, 5};
    const Mn__Pull latest = {MN_MESSAGE(pull), .iteration = MN_ROWS_LATEST};
    for (uint32_t shape = 0; shape < 4; shape++) {
        Mn__Table table = mn_test_table(4);
        table.admit_count = 3;
        struct mn_test_tables *tables = mn_test_tables_new(table, 0);
        struct mn_test_payload payload = {0};
        mn_test_add_rows(&payload, 1, ids, 2, 3, 1);
        mn_test_add_rows(&payload, 0, ids, 3 + shape % 2, 4, 2);
        if (shape >= 2) mn_test_add_rows(&payload, 0, ids + 1, 1, 4, 3);
        for (uint64_t turn = 0; turn < 8; turn++) {
            float returned[32] = {0}, pulled[32] = {0}, *next = pulled;
            struct mn_row_push push = {turn / 2, &tables->step, payload.data, payload.bytes,
                                       returned};
            struct mn_error err;
            assert_ok(mn_row_chunk_push(tables->chunk, &push, &(Mn__ChunkReply){0}, &err), &err);
            struct mn_segment segment;
            for (size_t at = 0; mn_segment_next(payload.data, payload.bytes, &at, &segment);) {
                mn_row_chunk_pull(tables->chunk, &latest, segment.table, segment.ids, segment.count,
                                  next);
                next += (size_t)segment.count * segment.row_values;
            }
            assert_memory_equal(returned, pulled, sizeof pulled);
        }
        free(payload.data);
        mn_test_tables_free(tables);
    }
}

static void running_out_of_memory_says_what_to_do(void **state) {
    (void)state;
    struct mn_test_tables *tables = mn_test_tables_new(mn_test_table(4), 0);
    mn_row_pool_set_limit(tables->pool, 1100000);
    struct mn_error err;
    assert_int_equal(push_fresh_ids(tables, 0, 300, &err), MN_ENOMEM);
    mn_test_assert_contains(err.text, "outgrown this server's memory, at 1.1 MB");
    mn_test_tables_free(tables);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_method_matches_the_plain_table),
        cmocka_unit_test(a_round_is_summed_in_ticket_order),
        cmocka_unit_test(a_pull_waits_for_its_round_and_may_come_too_late),
        cmocka_unit_test(nothing_of_a_push_that_is_not_finite_is_applied),
        cmocka_unit_test(a_malformed_push_is_refused),
        cmocka_unit_test(rows_are_stored_only_before_training),
        cmocka_unit_test(memory_stays_bounded_under_admission_or_expiry),
        cmocka_unit_test(a_push_returns_what_a_pull_would_give),
        cmocka_unit_test(running_out_of_memory_says_what_to_do),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
