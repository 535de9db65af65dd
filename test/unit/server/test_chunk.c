/* Rounds with no-ops, skipped tensors and groups, and a follower that joins in the middle of one.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "scheduler/training/policy.h"
#include "server/dense/chunk.h"
#include "server/hyperparameters.h"
#include "support/unit.h"

/* The first chunk holds one piece of each of the first three tensors. */
enum { PIECE = MN_CODEC_BLOCK, FIRST = 0, SECOND = PIECE, BUFFER = 2 * PIECE, COUNT = 3 * PIECE };

struct rig {
    Mn__Policy policy;
    struct mn_layout *layout;
    struct mn_job_rules rules;
    struct mn_backlog *backlog; /* with no budget, so every early gradient goes to its file */
    struct mn_chunk *chunk;
    Mn__Group groups[2];
};

static struct rig *open_rig(enum monsoon_method method, uint32_t workers, bool is_sync) {
    Mn__Tensor first = {MN_MESSAGE(tensor), .name = "first", .count = PIECE};
    Mn__Tensor second = {MN_MESSAGE(tensor), .name = "second", .count = PIECE, .has_group = true,
                         .group = 1};
    Mn__Tensor buffer = {MN_MESSAGE(tensor), .name = "buffer", .count = PIECE,
                         .rule = MONSOON_SHARED};
    Mn__Tensor filling = {MN_MESSAGE(tensor), .name = "filling", .count = 63 * (uint64_t)COUNT};
    Mn__Tensor *tensors[] = {&first, &second, &buffer, &filling};
    Mn__Model model = {MN_MESSAGE(model), .n_tensors = 4, .tensors = tensors, .method = method,
                       .end_iteration = 1000};
    Mn__JobSpec spec = {MN_MESSAGE(job_spec), .workers = workers, .is_sync = is_sync};

    struct rig *rig = mn_alloc(1, sizeof *rig);
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &rig->layout, &err), &err);
    assert_int_equal(mn_layout_chunk_values(rig->layout, 0), COUNT);
    rig->policy = mn_policy_choose(&spec, &model);
    rig->rules = (struct mn_job_rules){rig->layout, &rig->policy};
    rig->backlog = mn_backlog_new(NULL);
    assert_ok(mn_chunk_new(&rig->rules, rig->backlog, 0, 0, &rig->chunk, &err), &err);
    for (size_t i = 0; i < 2; i++)
        rig->groups[i] = (Mn__Group){MN_MESSAGE(group), .has_rate = true, .rate = i ? 10 : 1};
    return rig;
}

static void close_rig(struct rig *rig) {
    mn_chunk_free(rig->chunk);
    mn_backlog_free(rig->backlog);
    mn_layout_free(rig->layout);
    free(rig);
}

static void deliver(struct rig *rig, uint64_t ticket, const Mn__Step *step, const float *gradient) {
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    assert_true(mn_hyperparameters_are_sound(&rig->rules, step));
    struct mn_push push = {.ticket = ticket,
                           .pulled_version = UINT64_MAX,
                           .rank = (uint32_t)(ticket % rig->policy.workers),
                           .step = step,
                           .gradient = gradient};
    mn_chunk_push(rig->chunk, &push, &reply);
    assert_int_equal(reply.outcome, MN__CHUNK_REPLY__OUTCOME__ACCEPTED);
}

/* NAN skips a tensor, and stays in its array as the rubbish that a task may leave there. */
static void push(struct rig *rig, uint64_t ticket, float first, float second, float buffer) {
    float gradient[COUNT] = {[FIRST] = first, [SECOND] = second, [BUFFER] = buffer};
    uint32_t skipped[3];
    Mn__Step step = {MN_MESSAGE(step), .gradient_scale = 1, .n_groups = 2,
                     .groups = (Mn__Group *[]){rig->groups, rig->groups + 1}, .skipped = skipped};
    for (uint32_t i = 0; i < 3; i++)
        if (isnan(gradient[(size_t)i * PIECE])) skipped[step.n_skipped++] = i;
    deliver(rig, ticket, &step, gradient);
}

static void push_noop(struct rig *rig, uint64_t ticket) {
    deliver(rig, ticket, &(Mn__Step){MN_MESSAGE(step), .has_is_noop = true, .is_noop = true}, NULL);
}

static void assert_weights(struct rig *rig, float first, float second, float buffer) {
    const float *weights = mn_chunk_storage(rig->chunk), expected[] = {first, second, buffer};
    for (size_t i = 0; i < 3; i++)
        if (weights[i * PIECE] != expected[i] &&
            !(fabsf(weights[i * PIECE] - expected[i]) <= 1e-5f * fabsf(expected[i])))
            fail_msg("tensor %zu has %.8g, not %.8g", i, weights[i * PIECE], expected[i]);
}

static void test_a_round_is_the_mean_of_the_tickets_that_are_not_noops(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_SGD, 3, true);
    push(rig, 2, 4, 1, 7);
    push_noop(rig, 0);
    push(rig, 1, 2, 3, 5);
    assert_weights(rig, -3, -20, 6);
    for (uint64_t ticket = 3; ticket < 6; ticket++) push_noop(rig, ticket);
    assert_weights(rig, -3, -20, 6);
    for (uint64_t ticket = 6; ticket < 9; ticket++) push(rig, ticket, 1, 1, -INFINITY);
    assert_weights(rig, -4, -30, -INFINITY);
    close_rig(rig);
}

/* A task died after its clipped push had reached other chunks, which wait for the total norm. */
static void test_a_chunk_that_got_only_noops_gives_a_norm(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_SGD, 1, true);
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = 1};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    assert_null(mn_chunk_pull(rig->chunk, &pull, NULL, &reply));
    assert_false(reply.has_squared_norm);
    push_noop(rig, 0);
    assert_non_null(mn_chunk_pull(rig->chunk, &pull, NULL, &reply));
    assert_true(reply.has_squared_norm && reply.squared_norm == 0);
    close_rig(rig);
}

static void test_the_lowest_ticket_that_is_not_a_noop_brings_the_numbers(void **state) {
    (void)state;
    const uint64_t orders[][2] = {{1, 2}, {2, 1}};
    for (size_t i = 0; i < MN_COUNT(orders); i++) {
        struct rig *rig = open_rig(MONSOON_SGD, 3, true);
        for (size_t j = 0; j < 2; j++) {
            rig->groups[0].rate = orders[i][j] == 1 ? 5 : 100;
            push(rig, orders[i][j], 1, 0, 0);
        }
        push_noop(rig, 0);
        assert_weights(rig, -5, 0, 0);
        close_rig(rig);
    }
}

static void test_a_skip_counts_as_zeros_unless_all_skip(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_MOMENTUM_SGD, 2, true);
    rig->groups[1].has_momentum = true;
    rig->groups[1].momentum = 0.5;
    push(rig, 0, NAN, 1, NAN);
    push(rig, 1, 4, 1, 8);
    assert_weights(rig, -2, -10, 8);
    push(rig, 2, 1, NAN, NAN);
    push(rig, 3, 1, NAN, NAN);
    assert_weights(rig, -3, -10, 8);
    push(rig, 4, 0, 0, 8);
    push(rig, 5, 0, NAN, 8);
    assert_weights(rig, -3, -15, 8);
    close_rig(rig);
}

static void test_adam_counts_each_tensors_own_updates(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_ADAM, 1, false);
    for (size_t i = 0; i < 2; i++) {
        rig->groups[i].momentum = 0.9;
        rig->groups[i].square_decay = 0.999;
        rig->groups[i].epsilon = 1e-8;
    }
    for (uint64_t ticket = 0; ticket < 5; ticket++) push(rig, ticket, 3, ticket < 4 ? NAN : 3, 1);
    assert_weights(rig, -5, -10, 1);
    assert_true(mn_chunk_copy(rig->chunk, 5));
    const float *counts = mn_chunk_copied_plane(rig->chunk, 5, 3, (float[COUNT]){0});
    assert_true(counts[FIRST] == 5 && counts[SECOND - 1] == 5 && counts[BUFFER - 1] == 1);
    close_rig(rig);
}

static void test_only_the_gradient_that_starts_a_momentum_is_not_dampened(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_MOMENTUM_SGD, 1, false);
    for (size_t i = 0; i < 2; i++) rig->groups[i].momentum = rig->groups[i].dampening = 0.5;
    push(rig, 0, 0, NAN, 0);
    push(rig, 1, 4, 4, 0);
    assert_weights(rig, -2, -40, 0);
    close_rig(rig);
}

/* Sets each plane of a new chunk to that of the rig's own, as a restore does. */
static void restore_from_snapshot(struct rig *rig) {
    struct mn_chunk *saved = rig->chunk;
    struct mn_error err;
    mn_chunk_snapshot(saved);
    assert_ok(mn_chunk_new(&rig->rules, rig->backlog, 0, 0, &rig->chunk, &err), &err);
    for (uint32_t plane = 0; plane < mn_layout_planes(rig->layout); plane++)
        mn_chunk_overwrite(rig->chunk, plane,
                           mn_chunk_copied_plane(saved, MN_ANY_COPY, plane, (float[COUNT]){0}),
                           &(Mn__ChunkReply){0});
    mn_chunk_free(saved);
}

static void test_a_momentum_that_started_with_zeros_stays_started_through_a_restore(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_MOMENTUM_SGD, 1, false);
    for (size_t i = 0; i < 2; i++) rig->groups[i].momentum = rig->groups[i].dampening = 0.5;
    push(rig, 0, 0, NAN, 0);
    restore_from_snapshot(rig);
    push(rig, 0, 4, 4, 0);
    assert_weights(rig, -2, -40, 0);
    close_rig(rig);
}

static void test_the_count_of_steps_goes_on_past_a_floats_last_integer(void **state) {
    (void)state;
    const enum monsoon_method methods[] = {MONSOON_ADAGRAD, MONSOON_ADAM, MONSOON_AMSGRAD};
    for (size_t i = 0; i < MN_COUNT(methods); i++) {
        struct rig *rig = open_rig(methods[i], 1, false);
        rig->groups[0].epsilon = rig->groups[1].epsilon = 1e-8;
        uint32_t plane = mn_layout_planes(rig->layout) - 1;
        mn_chunk_overwrite(rig->chunk, plane, (float[COUNT]){[FIRST] = 0x1p24f},
                           &(Mn__ChunkReply){0});
        for (uint64_t ticket = 0; ticket < 6; ticket++) push(rig, ticket, 1, 1, 0);
        restore_from_snapshot(rig);
        mn_chunk_snapshot(rig->chunk);
        const float *steps =
            mn_chunk_copied_plane(rig->chunk, MN_ANY_COPY, plane, (float[COUNT]){0});
        assert_true(steps[SECOND - 1] == 0x1p24f + 6 && steps[SECOND] == 6);
        close_rig(rig);
    }
}

static void test_a_round_has_the_bits_of_its_sum_in_ticket_order_however_it_comes(void **state) {
    (void)state;
    const float gradients[] = {1e8f, 3, -1e8f, 5}; /* of which ticket order loses the 3 */
    for (uint64_t code = 0; code < 256; code++) {
        uint64_t order[] = {code & 3, code >> 2 & 3, code >> 4 & 3, code >> 6};
        if ((1 << order[0] | 1 << order[1] | 1 << order[2] | 1 << order[3]) != 15) continue;
        struct rig *rig = open_rig(MONSOON_SGD, 4, true);
        for (size_t i = 0; i < 4; i++) push(rig, order[i], gradients[order[i]], NAN, NAN);
        assert_true(mn_chunk_storage(rig->chunk)[FIRST] == -5.0f / 4);
        close_rig(rig);
    }
}

static int copy_early_gradients(const struct rig *from, struct rig *to) {
    int count = 0;
    for (uint32_t place = 0; place < from->policy.workers; place++) {
        void *buffer;
        const float *gradient = mn_chunk_early_gradient(from->chunk, place, &buffer);
        count += gradient && mn_chunk_set_early_gradient(to->chunk, place, gradient);
        free(buffer);
    }
    return count;
}

static void test_a_follower_that_joins_late_ends_with_the_same_bits(void **state) {
    (void)state;
    for (int is_sync = 0; is_sync <= 1; is_sync++) {
        struct rig *rig = open_rig(MONSOON_MOMENTUM_SGD, 6, is_sync);
        struct rig *follower = open_rig(MONSOON_MOMENTUM_SGD, 6, is_sync);
        size_t bytes = mn_chunk_storage_values(&rig->rules, 0) * sizeof(float);
        for (uint64_t ticket = 0; ticket < 60; ticket++) {
            if (ticket == 21) {
                Mn__ChunkImage image = mn_chunk_image(rig->chunk);
                assert_true(mn_chunk_set_image(follower->chunk, &image));
                memcpy(mn_chunk_storage(follower->chunk), mn_chunk_storage(rig->chunk), bytes);
                assert_int_equal(copy_early_gradients(rig, follower), is_sync ? 3 : 0);
            }
            for (int copy = 0; copy <= (ticket >= 21); copy++) {
                uint64_t sent = ticket / 6 * 6 + 5 - ticket % 6; /* each round backwards */
                float value = sinf((float)sent);
                if (sent % 9 == 0)
                    push_noop(copy ? follower : rig, sent);
                else
                    push(copy ? follower : rig, sent, value, sent % 4 ? value : NAN, value);
            }
        }
        assert_true(mn_chunk_storage(rig->chunk)[FIRST] != 0);
        assert_memory_equal(mn_chunk_storage(rig->chunk), mn_chunk_storage(follower->chunk), bytes);
        close_rig(rig);
        close_rig(follower);
    }
}

static void test_a_step_that_lacks_a_group_or_would_divide_by_zero_is_refused(void **state) {
    (void)state;
    struct rig *rig = open_rig(MONSOON_ADAM, 1, false);
    Mn__Step step = {MN_MESSAGE(step), .n_groups = 1,
                     .groups = (Mn__Group *[]){rig->groups, rig->groups + 1}};
    assert_false(mn_hyperparameters_are_sound(&rig->rules, &step));
    step.n_groups = 2;
    assert_true(mn_hyperparameters_are_sound(&rig->rules, &step));
    rig->groups[1].momentum = 1;
    assert_false(mn_hyperparameters_are_sound(&rig->rules, &step));
    rig->groups[1].momentum = 0;
    rig->groups[1].rate = 1e300;
    assert_false(mn_hyperparameters_are_sound(&rig->rules, &step));
    close_rig(rig);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_round_is_the_mean_of_the_tickets_that_are_not_noops),
        cmocka_unit_test(test_a_chunk_that_got_only_noops_gives_a_norm),
        cmocka_unit_test(test_the_lowest_ticket_that_is_not_a_noop_brings_the_numbers),
        cmocka_unit_test(test_a_skip_counts_as_zeros_unless_all_skip),
        cmocka_unit_test(test_adam_counts_each_tensors_own_updates),
        cmocka_unit_test(test_only_the_gradient_that_starts_a_momentum_is_not_dampened),
        cmocka_unit_test(test_a_momentum_that_started_with_zeros_stays_started_through_a_restore),
        cmocka_unit_test(test_the_count_of_steps_goes_on_past_a_floats_last_integer),
        cmocka_unit_test(test_a_round_has_the_bits_of_its_sum_in_ticket_order_however_it_comes),
        cmocka_unit_test(test_a_follower_that_joins_late_ends_with_the_same_bits),
        cmocka_unit_test(test_a_step_that_lacks_a_group_or_would_divide_by_zero_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
