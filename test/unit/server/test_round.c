/* Rounds of local steps on one chunk: the outer step, and a task that follows by 4-bit moves. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "scheduler/training/policy.h"
#include "server/rounds/round.h"
#include "support/unit.h"

enum { COUNT = MN_CODEC_BLOCK, WORKERS = 2, STEPS = 10 };

struct rig {
    Mn__Policy policy;
    struct mn_layout *layout;
    struct mn_job_rules rules;
    struct mn_backlog *backlog;
    struct mn_chunk *chunk;
    uint64_t serial;
};

static struct rig *open_rig(enum monsoon_codec codec) {
    Mn__Tensor tensor = {MN_MESSAGE(tensor), .name = "weights", .count = COUNT};
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = 1,
                       .tensors = (Mn__Tensor *[]){&tensor},
                       .method = MONSOON_MOMENTUM_SGD,
                       .codec = codec,
                       .end_iteration = 1000,
                       .has_has_rounds = true,
                       .has_rounds = true};
    struct rig *rig = mn_alloc(1, sizeof *rig);
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &rig->layout, &err), &err);
    rig->policy =
        mn_policy_choose(&(Mn__JobSpec){MN_MESSAGE(job_spec), .workers = WORKERS}, &model);
    rig->rules = (struct mn_job_rules){rig->layout, &rig->policy};
    rig->backlog = mn_backlog_new(NULL);
    assert_ok(mn_chunk_new(&rig->rules, rig->backlog, 0, 0, &rig->chunk, &err), &err);
    return rig;
}

static void close_rig(struct rig *rig) {
    mn_chunk_free(rig->chunk);
    mn_backlog_free(rig->backlog);
    mn_layout_free(rig->layout);
    free(rig);
}

/* `owed` is left with what the codec has lost. */
static bool contribute(struct rig *rig, uint32_t rank, uint32_t steps, float *owed) {
    float encoded[COUNT], scratch[COUNT];
    mn_codec_drain(mn_round_codec(rig->layout, 0), COUNT, owed, encoded);
    Mn__Contribution contribution = {MN_MESSAGE(contribution),
                                     .task = 1 + rank,
                                     .serial = ++rig->serial,
                                     .steps = steps,
                                     .tickets = &(Mn__TicketSet){MN_MESSAGE(ticket_set)},
                                     .n_tensors = 1,
                                     .tensors = (uint32_t[]){0}};
    return mn_round_add(rig->chunk, rank, &contribution, encoded, scratch, &(uint32_t){0});
}

static void close_round(struct rig *rig, float rate, float momentum) {
    mn_round_close(rig->chunk,
                   &(Mn__OuterStep){MN_MESSAGE(outer_step), .rate = rate, .momentum = momentum,
                                    .local_steps = STEPS, .workers = WORKERS});
}

static void test_full_rounds_are_nesterovs_steps_on_the_mean(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_F32);
    float momentum = 0, expected = 0;
    for (int round = 1; round <= 5; round++) {
        assert_true(contribute(rig, 0, STEPS - 3, (float[COUNT]){1}));
        assert_true(contribute(rig, 1, STEPS + 3, (float[COUNT]){(float)round}));
        close_round(rig, 0.7f, 0.9f);
        float mean = (1 + (float)round) / 2;
        momentum = 0.9f * momentum + mean;
        expected -= 0.7f * (mean + 0.9f * momentum);
        assert_float_equal(mn_chunk_storage(rig->chunk)[0], expected, 1e-5);
    }
    close_rig(rig);
}

static void test_a_late_difference_counts_as_much_and_a_bad_one_not_at_all(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_INT4);
    assert_false(contribute(rig, 1, STEPS, (float[COUNT]){1, NAN}));
    assert_false(contribute(rig, 1, STEPS, (float[COUNT]){INFINITY}));
    for (uint32_t rank = 0; rank < WORKERS; rank++) {
        assert_true(contribute(rig, rank, STEPS, (float[COUNT]){7}));
        close_round(rig, 1, 0);
    }
    assert_float_equal(mn_chunk_storage(rig->chunk)[0], -7, 1e-6);
    close_rig(rig);
}

/* Returns the bytes that it took. */
static size_t catch_up(struct rig *rig, uint64_t *version, float *weights) {
    uint8_t form;
    float values[COUNT];
    size_t bytes = mn_round_choose_forms(rig->chunk, *version, &form);
    mn_round_write_values(rig->chunk, &form, values);
    if (form == MN_WHOLE_PIECE) memcpy(weights, values, bytes);
    for (size_t i = 0; form != MN_WHOLE_PIECE && i < form; i++)
        mn_codec_subtract(MN_CODEC_INT4, COUNT, (struct mn_int4_block *)values + i, weights);
    Mn__RoundEntry entry;
    mn_round_describe(rig->chunk, &entry);
    *version = entry.version;
    return bytes;
}

/* Most values are far below a step of the codec, so they move only through the error feedback. */
static void test_four_bits_lose_nothing_and_leave_no_drift(void **state) {
    (void)state;
    enum { ROUNDS = 400 };
    struct rig *rig = open_rig(MONSOON_INT4);
    float owed[WORKERS][COUNT] = {0}, weights[COUNT];
    uint64_t version = 0;
    for (size_t round = 0, behind = 1, gap = 1; round < ROUNDS; round++, behind++) {
        for (uint32_t rank = 0; rank < WORKERS; rank++) {
            for (size_t i = 0; i < COUNT; i++) owed[rank][i] += (i % 2 ? 1 : -1) / (float)(1 + i);
            assert_true(contribute(rig, rank, STEPS, owed[rank]));
        }
        close_round(rig, 1, 0);
        if (behind < gap) continue;
        bool gets_moves = version > 0 && behind <= MN_KEPT_MOVES;
        assert_int_equal(catch_up(rig, &version, weights),
                         gets_moves ? behind * sizeof(struct mn_int4_block) : sizeof weights);
        assert_memory_equal(weights, mn_chunk_storage(rig->chunk), sizeof weights);
        behind = 0;
        gap = gap % 5 + 1;
    }
    /* Each way holds back half a step of the codec at most, which is a fourteenth. */
    for (size_t i = 0; i < COUNT; i++)
        assert_float_equal(mn_chunk_storage(rig->chunk)[i],
                           (i % 2 ? -ROUNDS : ROUNDS) / (float)(1 + i), 2.0 / 14 + 0.01);
    close_rig(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_full_rounds_are_nesterovs_steps_on_the_mean),
        cmocka_unit_test(test_a_late_difference_counts_as_much_and_a_bad_one_not_at_all),
        cmocka_unit_test(test_four_bits_lose_nothing_and_leave_no_drift),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
