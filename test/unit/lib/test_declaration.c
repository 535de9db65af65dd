/* What a task may declare, and how two declarations are told apart. */
#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/model/layout.h"
#include "support/unit.h"

static Mn__Model *example(void) {
    Mn__Tensor tensor = {MN_MESSAGE(tensor), .name = "w", .count = 6, .n_shape = 2,
                         .shape = (uint64_t[]){2, 3}};
    Mn__Table users = {MN_MESSAGE(table), .name = "users", .width = 8, .method = MONSOON_ADAGRAD};
    Mn__Table items = {MN_MESSAGE(table), .name = "items", .width = 4, .method = MONSOON_FTRL};
    return mn_message_copy(&(Mn__Model){MN_MESSAGE(model), .n_tensors = 1,
                                        .tensors = (Mn__Tensor *[]){&tensor}, .n_tables = 2,
                                        .tables = (Mn__Table *[]){&users, &items}});
}

static void add_entry(Mn__Model *model, char *type, uint64_t count) {
    Mn__Entry entry = {MN_MESSAGE(entry), .name = "bits", .type = type, .n_shape = 1,
                       .shape = &count};
    MN_APPEND(model->tensors[0]->entries, model->tensors[0]->n_entries, mn_message_copy(&entry));
}

#define ASSERT_FAILS(call, change, words)                                                          \
    do {                                                                                           \
        Mn__Model *known = example(), *model = example();                                          \
        struct mn_error err;                                                                       \
        assert_ok(call, &err);                                                                     \
        change;                                                                                    \
        assert_int_equal(call, MN_EINVAL);                                                         \
        mn_test_assert_contains(err.text, words);                                                  \
        mn_message_free(known);                                                                    \
        mn_message_free(model);                                                                    \
    } while (0)
#define ASSERT_DIFFERS(...) ASSERT_FAILS(mn_declaration_compare(known, model, &err), __VA_ARGS__)
#define ASSERT_REFUSED(...) ASSERT_FAILS(mn_declaration_check(model, &err), __VA_ARGS__)

static void test_a_difference_is_named(void **state) {
    (void)state;
    ASSERT_DIFFERS((model->tensors[0]->shape[0] = 3, model->tensors[0]->shape[1] = 2),
                   "w with shape 2 x 3, and w with shape 3 x 2");
    ASSERT_DIFFERS(model->tensors[0]->group = 1, "the group of w");
    ASSERT_DIFFERS(model->tables[1]->width = 5,
                   "items with rows of 4 values, and items with rows of 5");
    ASSERT_DIFFERS(model->tables[0]->seed = 1, "the seed of users");
    ASSERT_DIFFERS(model->has_own_data = true, "own data");
    ASSERT_DIFFERS(model->codec = MONSOON_BF16, "different codecs");
}

static void test_a_stored_table_keeps_the_seed_of_its_release(void **state) {
    (void)state;
    Mn__Model *stored = example(), *model = example();
    struct mn_error err;
    model->tables[0]->seed = 77;
    model->tables[0]->is_seed_from_name = true;
    assert_ok(mn_declaration_compare(stored, model, &err), &err);
    mn_declaration_keep_seeds(stored, model);
    assert_int_equal(model->tables[0]->seed, 0);
    stored->tables[0]->seed = 5;
    assert_int_equal(mn_declaration_compare(stored, model, &err), MN_EINVAL);
    mn_message_free(stored);
    mn_message_free(model);
}

static void test_a_wrong_declaration_is_refused(void **state) {
    (void)state;
    ASSERT_REFUSED(model->tensors[0]->shape[0] = UINT64_C(1) << 63 | 2, "the shape of tensor w");
    ASSERT_REFUSED(model->tables[0]->method = MONSOON_RMSPROP, "table users");
    ASSERT_REFUSED(model->method = MONSOON_FTRL, "for tables alone");
    ASSERT_REFUSED(add_entry(model, "I64", 4), "larger than tensor w");
    ASSERT_REFUSED(add_entry(model, "I64", UINT64_C(1) << 61), "larger than tensor w");
    ASSERT_REFUSED(add_entry(model, "int", 1), "unknown type");
    ASSERT_REFUSED(__builtin_memcpy(model->tables[0]->name, "items", 5),
                   "two tables are named items");
}

/* The largest step, beside the longest list of chunks. */
static void test_any_step_fits_a_header(void **state) {
    (void)state;
    Mn__Group group = {
        MN_MESSAGE(group),    .has_rate = 1,         .rate = 1,         .has_momentum = 1,
        .momentum = 1,        .has_square_decay = 1, .square_decay = 1, .has_epsilon = 1,
        .epsilon = 1,         .has_l2_decay = 1,     .l2_decay = 1,     .has_l1_decay = 1,
        .l1_decay = 1,        .has_dampening = 1,    .dampening = 1,    .has_rate_decay = 1,
        .rate_decay = 1,      .has_is_nesterov = 1,  .is_nesterov = 1,  .has_decouples_decay = 1,
        .decouples_decay = 1, .has_is_centered = 1,  .is_centered = 1,  .has_maximizes = 1,
        .maximizes = 1};
    static Mn__Group *groups[MN_MAX_GROUPS];
    static uint32_t skipped[MN_MAX_TENSORS], chunks[MN_BATCH_CHUNKS];
    for (size_t i = 0; i < MN_MAX_GROUPS; i++) groups[i] = &group;
    for (uint32_t i = 0; i < MN_MAX_TENSORS; i++) skipped[i] = i;
    Mn__Step step = {MN_MESSAGE(step), .n_groups = MN_COUNT(groups), .groups = groups,
                     .n_skipped = MN_COUNT(skipped), .skipped = skipped};
    Mn__Transfer transfer = {MN_MESSAGE(transfer), .sender = &(Mn__Sender){MN_MESSAGE(sender)},
                             .n_chunks = MN_COUNT(chunks), .chunks = chunks,
                             .push = &(Mn__Push){MN_MESSAGE(push), .step = &step}};
    struct mn_outbox outbox = {0};
    struct mn_packet *packet =
        mn_outbox_send(&outbox, 2, MN_ENVELOPE(TRANSFER, transfer, &transfer));
    assert_in_range(packet->header_bytes, 0, MN_MAX_FRAME_BYTES);
    struct mn_decoder *decoder = mn_decoder_new();
    const Mn__Envelope *message;
    struct mn_error err;
    assert_ok(mn_decode(decoder, packet->header, packet->header_bytes, &message, &err), &err);
    assert_true(mn_message_equal(message->transfer->push->step, &step));
    mn_decoder_free(decoder);
    mn_outbox_release(&outbox);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_difference_is_named),
        cmocka_unit_test(test_a_stored_table_keeps_the_seed_of_its_release),
        cmocka_unit_test(test_a_wrong_declaration_is_refused),
        cmocka_unit_test(test_any_step_fits_a_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
