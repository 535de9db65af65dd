/* Which tensors come back rounded, and that every way to a task gives the same bits. */
#include <math.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/random.h"
#include "lib/model/pull_format.h"
#include "support/unit.h"

enum { TENSORS = 4, COUNT = 100001, ROOM = 2 * TENSORS * COUNT };
static const enum monsoon_rule rules[TENSORS] = {MONSOON_LEARNED, MONSOON_FROZEN, MONSOON_SUMMED,
                                                 MONSOON_COPIED};
static float exact[ROOM], travelled[ROOM], rounded[ROOM], encoded[ROOM];

static struct mn_layout *new_layout(enum monsoon_codec codec) {
    static char *const names[TENSORS] = {"learned", "frozen", "summed", "copied"};
    Mn__Tensor tensors[TENSORS], *list[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) {
        tensors[i] =
            (Mn__Tensor){MN_MESSAGE(tensor), .name = names[i], .count = COUNT, .rule = rules[i]};
        list[i] = &tensors[i];
    }
    Mn__Model model = {MN_MESSAGE(model),     .n_tensors = TENSORS, .tensors = list,
                       .method = MONSOON_SGD, .codec = codec,       .end_iteration = 1};
    struct mn_layout *layout;
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &layout, &err), &err);
    return layout;
}

static void send_back(struct mn_pull_format format, const float *from, float *to) {
    for (uint32_t chunk = 0; chunk < format.layout->dense_chunk_count; chunk++) {
        size_t offset = mn_layout_chunk_offset(format.layout, chunk);
        mn_pull_format_encode(format, chunk, from + offset, encoded);
        mn_pull_format_decode(format, chunk, encoded, to + offset);
    }
}

static void check(enum monsoon_codec codec, bool is_rebuildable) {
    struct mn_layout *layout = new_layout(codec);
    struct mn_pull_format format = {layout, is_rebuildable};
    /* Each block has a magnitude of its own, down to the subnormal. */
    for (size_t i = 0; i < layout->count; i++)
        exact[i] = ldexpf((float)(int32_t)mn_random_bits(1, i), (int)(i / 64 % 200) - 175);
    send_back(format, exact, travelled);
    for (size_t i = 0; i < TENSORS; i++) {
        bool is_rounded =
            rules[i] == MONSOON_SUMMED || (rules[i] == MONSOON_LEARNED && !is_rebuildable);
        size_t at = layout->offsets[i];
        assert_int_equal(memcmp((char *)(exact + at), (char *)(travelled + at), 4L * COUNT) != 0,
                         is_rounded);
    }

    memcpy(rounded, exact, sizeof exact);
    for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++)
        mn_pull_format_round(format, chunk, rounded + mn_layout_chunk_offset(layout, chunk));
    assert_memory_equal(rounded, travelled, layout->count * sizeof(float));

    send_back(format, travelled, rounded); /* as from a server that was rebuilt from a task */
    assert_memory_equal(rounded, travelled, layout->count * sizeof(float));

    size_t plain_bytes = layout->chunk_values * sizeof(float);
    size_t coded_bytes = codec == MONSOON_BF16 ? plain_bytes / 2 : plain_bytes / 256 * 68;
    assert_int_equal(mn_pull_format_bytes(format, 0), is_rebuildable ? 0 : coded_bytes);
    mn_layout_free(layout);
}

static void test_sums_and_weights_that_no_rebuild_needs_are_rounded_once(void **state) {
    (void)state;
    for (int i = 0; i < 4; i++) check(i / 2 ? MONSOON_INT8 : MONSOON_BF16, i % 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sums_and_weights_that_no_rebuild_needs_are_rounded_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
