/* For how long a reader goes by what the scheduler has said. */
#include <stdlib.h>

#include "client/monsoon.h"
#include "client/reader/locator.h"
#include "lib/base/memory.h"
#include "support/unit.h"

#define SECOND INT64_C(1000000)

/* Returns the query's serial, or 0 if none was due. */
static uint64_t ask(struct mn_locator *locator, int64_t now_us) {
    struct mn_outbox outbox = {0};
    mn_locator_flush(locator, now_us, &outbox);
    uint64_t serial = outbox.packet_count ? (uint64_t)locator->asked_us : 0;
    mn_outbox_release(&outbox);
    return serial;
}

/* With a lease of ten seconds. Generation 0 is a hindrance. */
static void answer(struct mn_locator *locator, uint64_t serial, uint64_t generation) {
    Mn__Tensor tensor = {MN_MESSAGE(tensor), .name = "w", .count = 1};
    Mn__Model model = {MN_MESSAGE(model), .n_tensors = 1, .tensors = (Mn__Tensor *[]){&tensor}};
    Mn__ServerAddress server = {MN_MESSAGE(server_address), .node = 9, .address = "server:1"};
    Mn__ShardMap map = {MN_MESSAGE(shard_map),
                        .generation = generation,
                        .era = generation,
                        .term = generation,
                        .policy = &(Mn__Policy){MN_MESSAGE(policy), .workers = 1},
                        .n_servers = 1,
                        .servers = (Mn__ServerAddress *[]){&server},
                        .n_holders = MN_PLACES,
                        .holders = (uint32_t[MN_PLACES]){1},
                        .n_tenures = MN_PLACES,
                        .tenures = (uint64_t[MN_PLACES]){0}};
    Mn__ModelView view = {MN_MESSAGE(model_view),
                          .hindrance = generation ? NULL : "restoring",
                          .model = &model,
                          .map = generation ? &map : NULL,
                          .keys = &(Mn__GrantKeys){MN_MESSAGE(grant_keys), .number = 5},
                          .generation = generation,
                          .lease_ms = 10000};
    Mn__Response response = {MN_MESSAGE(response), .serial = serial,
                             .body_case = MN__RESPONSE__BODY_VIEW, .view = &view};
    struct mn_error err;
    assert_int_equal(mn_locator_hear(locator, MN_ENVELOPE(RESPONSE, response, &response), &err),
                     MN_OK);
}

static void test_a_lease_counts_from_the_question(void **state) {
    (void)state;
    struct mn_locator locator = {.job = 1};
    uint64_t serial = ask(&locator, SECOND);
    assert_false(mn_locator_is_sure(&locator, SECOND));
    assert_true(ask(&locator, 9 * SECOND) > serial);
    answer(&locator, serial, 1);
    assert_true(mn_locator_is_sure(&locator, 10 * SECOND));
    assert_false(mn_locator_is_sure(&locator, 11 * SECOND));
    mn_locator_release(&locator);
}

static void test_a_late_answer_brings_no_old_map_back(void **state) {
    (void)state;
    struct mn_locator locator = {.job = 1};
    uint64_t first = ask(&locator, SECOND), second = ask(&locator, 2 * SECOND),
             third = ask(&locator, 3 * SECOND);
    answer(&locator, second, 0);
    answer(&locator, first, 1);
    assert_false(mn_locator_is_sure(&locator, 3 * SECOND));
    answer(&locator, third, 2);
    answer(&locator, first, 1);
    assert_true(mn_locator_is_sure(&locator, 3 * SECOND));
    assert_int_equal(locator.map->generation, 2);
    mn_locator_release(&locator);
}

static void test_after_a_pause_it_asks_first_but_outlasts_a_silent_scheduler(void **state) {
    (void)state;
    struct mn_locator locator = {.job = 1};
    answer(&locator, ask(&locator, SECOND), 1);
    mn_locator_wake(&locator, SECOND + 1000);
    assert_true(mn_locator_is_sure(&locator, SECOND + 1000));
    assert_int_equal(ask(&locator, SECOND + 1000), 0);

    mn_locator_wake(&locator, 4 * SECOND);
    assert_false(mn_locator_is_sure(&locator, 4 * SECOND));
    answer(&locator, ask(&locator, 4 * SECOND), 1);
    assert_true(mn_locator_is_sure(&locator, 4 * SECOND));

    mn_locator_wake(&locator, 8 * SECOND);
    assert_true(ask(&locator, 8 * SECOND) > 0);
    assert_false(mn_locator_is_sure(&locator, 8 * SECOND));
    assert_true(mn_locator_is_sure(&locator, 9 * SECOND));
    mn_locator_release(&locator);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_lease_counts_from_the_question),
        cmocka_unit_test(test_a_late_answer_brings_no_old_map_back),
        cmocka_unit_test(test_after_a_pause_it_asks_first_but_outlasts_a_silent_scheduler),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
