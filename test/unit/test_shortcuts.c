/* Unix sockets between a task and a server. On one host a send is there at once. */
#include <sys/resource.h>
#include <unistd.h>

#include "proto/shortcuts.h"
#include "support/unit.h"

enum { TASK = 0x1280, TASK_MASK = 0x5500, SERVER_MASK = 0x770000, SECRET = 42 };

static uint64_t server_id(void) {
    return (uint64_t)getpid() << 8;
}

static struct mn_shortcuts *open_server(void) {
    struct mn_shortcuts *server =
        mn_shortcuts_new((struct mn_shortcuts_config){server_id(), SERVER_MASK, SECRET});
    mn_shortcuts_listen(server);
    return server;
}

static struct mn_letter request(void) {
    return (struct mn_letter){server_id(), "there", (uint8_t *)"ask", 3, .is_near = true};
}

/* A call, its hello and a header take a survey each. */
static bool receive(struct mn_shortcuts *shortcuts, struct mn_near_header *header) {
    for (int i = 0; i < 3; i++) {
        mn_shortcuts_survey(shortcuts);
        if (mn_shortcuts_receive(shortcuts, header)) return true;
    }
    return false;
}

static void test_a_task_is_heard_under_its_usual_id_and_answered(void **state) {
    (void)state;
    struct mn_shortcuts *server = open_server();
    struct mn_shortcuts *task =
        mn_shortcuts_new((struct mn_shortcuts_config){TASK, TASK_MASK, SECRET});
    struct mn_letter letter = request();
    struct mn_near_header header;
    assert_true(mn_shortcuts_send(task, &letter));
    assert_true(receive(server, &header));
    assert_int_equal(header.from, TASK ^ TASK_MASK ^ SERVER_MASK);

    struct mn_letter answer = {header.from, .header = (uint8_t *)"answer", .header_bytes = 6};
    assert_true(mn_shortcuts_send(server, &answer));
    assert_true(receive(task, &header));
    assert_int_equal(header.from, server_id());
    assert_int_equal(header.size, 6);
    assert_memory_equal(header.bytes, "answer", 6);

    answer.payload_bytes = 4;
    letter.is_near = false;
    assert_false(mn_shortcuts_send(server, &answer));
    assert_false(mn_shortcuts_send(task, &letter));
    mn_shortcuts_free(task);
    mn_shortcuts_free(server);
}

static void test_a_caller_with_another_secret_is_left_to_the_usual_way(void **state) {
    (void)state;
    struct mn_shortcuts *server = open_server();
    struct mn_shortcuts *task = mn_shortcuts_new((struct mn_shortcuts_config){TASK, TASK_MASK, 43});
    struct mn_letter letter = request();
    struct mn_near_header header;
    assert_true(mn_shortcuts_send(task, &letter));
    assert_false(receive(server, &header));
    assert_false(receive(task, &header));
    assert_false(mn_shortcuts_send(task, &letter));
    mn_shortcuts_free(task);
    mn_shortcuts_free(server);
}

static void test_a_server_out_of_descriptors_still_answers_earlier_callers(void **state) {
    (void)state;
    struct mn_shortcuts *server = open_server();
    struct mn_shortcuts *early =
        mn_shortcuts_new((struct mn_shortcuts_config){TASK, TASK_MASK, SECRET});
    struct mn_shortcuts *late =
        mn_shortcuts_new((struct mn_shortcuts_config){TASK + 1, TASK_MASK, SECRET});
    struct mn_letter letter = request();
    struct mn_near_header header;
    assert_true(mn_shortcuts_send(early, &letter));
    assert_true(receive(server, &header));
    struct mn_letter answer = {header.from, .header = (uint8_t *)"answer", .header_bytes = 6};

    assert_true(mn_shortcuts_send(late, &letter));
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}), 0);
    bool hears_late = receive(server, &header);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_false(hears_late);

    assert_true(mn_shortcuts_send(server, &answer));
    assert_true(receive(early, &header));
    mn_shortcuts_free(late);
    mn_shortcuts_free(early);
    mn_shortcuts_free(server);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_task_is_heard_under_its_usual_id_and_answered),
        cmocka_unit_test(test_a_caller_with_another_secret_is_left_to_the_usual_way),
        cmocka_unit_test(test_a_server_out_of_descriptors_still_answers_earlier_callers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
