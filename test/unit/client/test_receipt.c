/* Whether a chunk that is rebuilt at some version has a contribution. */
#include "client/exchange/receipt.h"
#include "support/unit.h"

static void test_another_tasks_tickets_do_not_pass_for_the_contribution(void **state) {
    (void)state;
    struct mn_round_receipt unsent = {false, 4, UINT64_MAX}, open_at_6 = {true, 6, 7};
    assert_int_equal(mn_receipt_judge(unsent, 9, true, true), MN_LACKS_IT);
    assert_int_equal(mn_receipt_judge(open_at_6, 6, true, true), MN_LACKS_IT);
    assert_int_equal(mn_receipt_judge(open_at_6, 7, true, true), MN_HAS_IT);
}

static void test_without_an_answer_only_tickets_of_its_own_can_show_it(void **state) {
    (void)state;
    struct mn_round_receipt unanswered = {true, 4, UINT64_MAX};
    assert_int_equal(mn_receipt_judge(unanswered, 4, true, true), MN_LACKS_IT);
    assert_int_equal(mn_receipt_judge(unanswered, 5, false, true), MN_LACKS_IT);
    assert_int_equal(mn_receipt_judge(unanswered, 5, true, false), MN_HAS_IT);
    assert_int_equal(mn_receipt_judge(unanswered, 5, true, true), MN_CANNOT_TELL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_another_tasks_tickets_do_not_pass_for_the_contribution),
        cmocka_unit_test(test_without_an_answer_only_tickets_of_its_own_can_show_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
