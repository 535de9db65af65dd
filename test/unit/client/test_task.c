/* The task's protocol, as timelines: a real task and real shards, a scheduler that the test plays,
 * and a network on which each message waits until the test delivers it, loses it or delivers it
 * late.
 *
 * The model is two tensors of one chunk each. A push adds its value to a tensor's first weight. */
#include <string.h>

#include "client/exchange/peers.h"
#include "client/task/task.h"
#include "lib/base/memory.h"
#include "server/shard.h"
#include "support/unit.h"

enum node { NOBODY, SCHEDULER = MN_SCHEDULER, A, B, TASK };
enum { TENSORS = 2, MOST_MESSAGES = 256 };

struct message {
    enum node from;
    struct mn_packet packet;
    bool is_in_flight;
};

static struct {
    struct mn_task *task;
    struct mn_shard *shards[TASK];
    Mn__ShardMap *map;      /* the scheduler's latest */
    Mn__TaskReport *report; /* the task's latest */
    uint64_t sequence;
    struct message messages[MOST_MESSAGES];
    size_t message_count;
    struct mn_decoder *decoder;
    int64_t now_ms;
    struct mn_error err;
} world;

#define must(call) assert_ok(call, &world.err)

/* The network */

static const Mn__Envelope *decode(const struct mn_packet *packet) {
    const Mn__Envelope *envelope;
    must(mn_decode(world.decoder, packet->header, packet->header_bytes, &envelope, &world.err));
    return envelope;
}

static void step(enum node node, struct mn_event event) {
    struct mn_outbox outbox = {0};
    event.now_ms = world.now_ms;
    if (node == TASK) {
        mn_task_step(world.task, &event, &outbox);
    } else {
        if (event.message) must(mn_shard_receive(world.shards[node], &event, &outbox, &world.err));
        mn_shard_flush(world.shards[node], world.now_ms, &outbox);
    }
    for (struct mn_packet *each = outbox.packets; outbox.packet_count > 0; outbox.packet_count--) {
        assert_true(world.message_count < MOST_MESSAGES);
        mn_packet_settle(each, 0);
        if (each->to == SCHEDULER) {
            mn_message_free(world.report);
            world.report = mn_message_copy(decode(each)->task_report);
        }
        world.messages[world.message_count++] = (struct message){node, *each++, true};
    }
    mn_outbox_release(&outbox);
}

static struct message *oldest(enum node from, enum node to) {
    for (struct message *each = world.messages; each < world.messages + world.message_count; each++)
        if (each->is_in_flight && each->from == from && each->packet.to == to) return each;
    return NULL;
}

/* Takes the oldest message between the two off the network. It may still `arrive` later. */
static struct message *intercept(enum node from, enum node to) {
    struct message *message = oldest(from, to);
    if (!message) mn_test_abort("that message was not sent", __FILE__, __LINE__);
    message->is_in_flight = false;
    return message;
}

static void arrive(const struct message *message) {
    const struct mn_packet *packet = &message->packet;
    step((enum node)packet->to, (struct mn_event){.message = decode(packet),
                                                  .from = message->from,
                                                  .payload = packet->payload,
                                                  .payload_bytes = packet->payload_bytes});
}

#define lose(from, to) intercept(from, to)
#define deliver(from, to) arrive(intercept(from, to))
#define assert_silent(from, to) assert_null(oldest(from, to))

static void deliver_all_between(enum node one, enum node other) {
    while (oldest(one, other) || oldest(other, one))
        arrive(oldest(one, other) ? intercept(one, other) : intercept(other, one));
}

static void wait_ms(int64_t ms) {
    world.now_ms += ms;
    step(TASK, (struct mn_event){0});
}

/* The scheduler */

static void new_map(enum node primary, enum node follower) {
    Mn__ShardMap *map = world.map;
    map->generation++;
    for (size_t place = 0; place < map->n_holders; place += MN_PLACES) {
        map->holders[place] = primary - SCHEDULER;
        map->holders[place + 1] = follower ? follower - SCHEDULER : 0;
        map->tenures[place + 1] = follower ? map->generation : 0;
    }
}

static void adopt(enum node server) {
    Mn__ShardSpec spec = {MN_MESSAGE(shard_spec),
                          .model = mn_task_arrays(world.task)->layout->model, .map = world.map};
    if (!world.shards[server])
        must(mn_shard_new(&(struct mn_shard_config){.job = 1, .node = server}, &spec,
                          &world.shards[server], &world.err));
    must(mn_shard_adopt(world.shards[server], world.map, SIZE_MAX, &(size_t){0}, &world.err));
    mn_shard_activate(world.shards[server]);
    step(server, (struct mn_event){0});
}

/* Leases that ticket and the next. It acknowledges no fact, so the task's report keeps them all. */
static void send_orders(uint64_t ticket, Mn__TaskOrders orders) {
    Mn__Work first = {MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET, .number = ticket};
    Mn__Work second = {MN_MESSAGE(work), .kind = MN__WORK__KIND__TICKET, .number = ticket + 1};
    orders.sequence = ++world.sequence;
    orders.map = orders.rebuild ? NULL : world.map;
    orders.n_leases = 2;
    orders.leases = (Mn__Work *[]){&first, &second};
    step(TASK, (struct mn_event){.message = MN_ENVELOPE(TASK_ORDERS, task_orders, &orders),
                                 .from = SCHEDULER});
}
#define order(ticket, ...)                                                                         \
    send_orders(ticket, (Mn__TaskOrders){MN_MESSAGE(task_orders), __VA_ARGS__})

static bool is_reported_done(uint64_t ticket) {
    for (size_t i = 0; i < world.report->n_facts; i++) {
        const Mn__Work *finished = world.report->facts[i]->finished;
        if (finished && finished->number == ticket) return true;
    }
    return false;
}

/* The application. As in a session, what a call has queued is sent after it. */

static int next(struct monsoon_work *work) {
    int code = mn_task_next(world.task, work, &world.err);
    wait_ms(0);
    return code;
}
#define assert_waiting() assert_int_equal(next(&(struct monsoon_work){0}), MN_ETIMEOUT)

static void assert_ticket(uint64_t ticket, float first_weight, float second_weight) {
    struct monsoon_work work;
    assert_int_equal(next(&work), MN_OK);
    assert_int_equal(work.ticket, ticket);
    const struct mn_arrays *arrays = mn_task_arrays(world.task);
    assert_true(arrays->region->weights[arrays->layout->offsets[0]] == first_weight);
    assert_true(arrays->region->weights[arrays->layout->offsets[1]] == second_weight);
}

static void push(size_t tensor, float value) {
    struct mn_arrays *arrays = mn_task_arrays(world.task);
    arrays->gradients[arrays->layout->offsets[tensor]] = value;
    struct monsoon_step adding = {.groups = &(struct monsoon_group){.rate = -1}, .group_count = 1};
    must(mn_task_push(world.task, tensor, MN_PUSH_AND_PULL, &adding, &world.err));
    wait_ms(0);
}

static void finish(void) {
    must(mn_task_finish(world.task, NULL, &world.err));
    wait_ms(0);
}

static void push_both_and_finish(float value) {
    push(0, value);
    push(1, value);
    finish();
}

enum data { FIXED_BY_TICKET, OWN };

/* Every timeline begins in ticket 0 of an async job, with A as the primary of both chunks. */
static void begin(enum data data, enum node follower) {
    Mn__Tensor first = {MN_MESSAGE(tensor), .name = "first", .count = MN_CODEC_BLOCK};
    Mn__Tensor second = {MN_MESSAGE(tensor), .name = "second", .count = MN_CODEC_BLOCK};
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = TENSORS,
                       .tensors = (Mn__Tensor *[]){&first, &second},
                       .method = MONSOON_SGD,
                       .end_iteration = 100,
                       .has_has_own_data = true,
                       .has_own_data = data == OWN};
    world.decoder = mn_decoder_new();
    world.task = mn_task_new(&(struct mn_task_config){.job = 1, .task = 1});
    must(mn_task_start(world.task, &model, &world.err));

    Mn__ServerAddress a = {MN_MESSAGE(server_address), .node = A, .address = "a"};
    Mn__ServerAddress b = {MN_MESSAGE(server_address), .node = B, .address = "b"};
    Mn__Policy policy = {MN_MESSAGE(policy), .workers = 1, .staleness_bound = UINT32_MAX};
    enum { PLACES = TENSORS * MN_PLACES };
    world.map = mn_message_copy(&(Mn__ShardMap){
        MN_MESSAGE(shard_map), .era = 1, .term = 1, .policy = &policy, .n_servers = 2,
        .servers = (Mn__ServerAddress *[]){&a, &b}, .n_holders = PLACES,
        .holders = (uint32_t[PLACES]){0}, .n_tenures = PLACES, .tenures = (uint64_t[PLACES]){0},
        .has_is_rebuildable = true, .is_rebuildable = data == OWN});
    new_map(A, follower);
    if (follower) adopt(follower);
    adopt(A);
    deliver_all_between(A, B);

    order(0);
    assert_waiting();
    deliver_all_between(TASK, A);
    assert_ticket(0, 0, 0);
}

static int end(void **state) {
    (void)state;
    for (size_t i = 0; i < world.message_count; i++) mn_packet_release(&world.messages[i].packet);
    for (enum node server = A; server < TASK; server++) mn_shard_free(world.shards[server]);
    mn_task_free(world.task);
    mn_decoder_free(world.decoder);
    mn_message_free(world.map);
    mn_message_free(world.report);
    memset(&world, 0, sizeof world);
    return 0;
}

/* The timelines */

static void test_a_step_is_one_round_trip_and_each_chunk_leaves_when_complete(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, NOBODY);
    push(1, 2);
    deliver(TASK, A);
    push(0, 1);
    deliver(TASK, A);
    finish();
    deliver(A, TASK);
    assert_waiting();
    assert_false(is_reported_done(0));

    deliver(A, TASK);
    assert_true(is_reported_done(0));
    assert_ticket(1, 1, 2);
    assert_silent(TASK, A);
}

static void test_a_resent_push_is_applied_once_and_only_its_latest_reply_counts(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, NOBODY);
    push_both_and_finish(1);
    deliver(TASK, A);
    const struct message *late_reply = intercept(A, TASK);
    deliver_all_between(TASK, A);
    wait_ms(MN_RESEND_MS - 1);
    assert_silent(TASK, A);

    wait_ms(1);
    lose(TASK, A);
    arrive(late_reply);
    assert_waiting();
    wait_ms(2 * MN_RESEND_MS - 1);
    assert_silent(TASK, A);

    wait_ms(1);
    deliver(TASK, A);
    const struct message *reply = intercept(A, TASK);
    assert_int_equal(decode(&reply->packet)->transfer_reply->chunks[0]->outcome,
                     MN__CHUNK_REPLY__OUTCOME__REPEATED);
    arrive(reply);
    arrive(reply);
    assert_ticket(1, 1, 1);
}

static void test_a_new_map_in_mid_push_waits_for_the_finish_and_loses_nothing(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, B);
    push(0, 1);
    deliver(TASK, A);
    deliver_all_between(A, B);
    lose(A, TASK);

    new_map(B, NOBODY);
    adopt(B);
    order(0);
    push(1, 2);
    lose(TASK, A);
    assert_silent(TASK, B);
    assert_int_equal(world.report->generation, 1);

    finish();
    assert_int_equal(world.report->generation, 2);
    deliver_all_between(TASK, B);
    assert_ticket(1, 1, 2);
}

static void test_a_pause_holds_a_push_that_has_not_begun(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, NOBODY);
    order(0, .pause = 7);
    assert_int_equal(world.report->custody->paused, 7);
    push_both_and_finish(1);
    assert_waiting();
    assert_silent(TASK, A);
    assert_true(world.report->custody->is_held_up);

    order(0);
    deliver_all_between(TASK, A);
    assert_ticket(1, 1, 1);
}

static void test_a_pause_is_confirmed_only_after_the_push_under_way(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, NOBODY);
    push(0, 1);
    order(0, .pause = 7);
    deliver_all_between(TASK, A);
    push(1, 1);
    finish();
    deliver(TASK, A);
    wait_ms(MN_HEARTBEAT_MS);
    assert_int_equal(world.report->custody->paused, 0);

    deliver(A, TASK);
    assert_int_equal(world.report->custody->paused, 7);
    assert_ticket(1, 1, 1);
}

/* The scheduler has restarted, and leases other tickets. */
static void begin_new_term(uint64_t ticket) {
    new_map(A, NOBODY);
    world.map->term = world.map->generation;
    adopt(A);
    order(ticket);
}

static void test_a_new_term_drops_a_gradient_whose_ticket_fixed_the_data(void **state) {
    (void)state;
    begin(FIXED_BY_TICKET, NOBODY);
    begin_new_term(5);
    push_both_and_finish(1);
    order(5);
    assert_silent(TASK, A);
    assert_waiting();
    deliver_all_between(TASK, A);
    assert_ticket(5, 0, 0);
    assert_false(is_reported_done(0));
}

static void test_a_gradient_of_own_data_goes_under_the_next_terms_ticket(void **state) {
    (void)state;
    begin(OWN, NOBODY);
    begin_new_term(5);
    push_both_and_finish(1);
    order(5);
    deliver_all_between(TASK, A);
    assert_ticket(6, 1, 1);
    assert_true(is_reported_done(5));
    assert_false(is_reported_done(0));
}

static void test_a_rebuild_gets_the_held_weights_and_then_the_push_under_way(void **state) {
    (void)state;
    begin(OWN, NOBODY);
    push_both_and_finish(1);
    deliver_all_between(TASK, A);
    assert_ticket(1, 1, 1);
    push_both_and_finish(10);
    deliver(TASK, A);
    deliver(A, TASK); /* the task now holds 11 and 1 */
    deliver(TASK, A);
    const struct message *late_reply = intercept(A, TASK);

    new_map(B, NOBODY);
    world.map->era = world.map->generation;
    adopt(B);
    order(1, .pause = 7, .is_recovering = true,
          .rebuild = &(Mn__Rebuild){MN_MESSAGE(rebuild), .map = world.map});
    assert_false(world.report->custody->has_rebuilt);
    deliver_all_between(TASK, B);
    assert_true(world.report->custody->has_rebuilt);
    arrive(late_reply); /* A has been given up, and B lacks what A says it has */
    assert_false(is_reported_done(1));

    new_map(B, NOBODY);
    adopt(B);
    order(1, .pause = 7, .is_recovering = true);
    assert_int_equal(world.report->custody->paused, 0);
    deliver_all_between(TASK, B);
    assert_true(is_reported_done(1));
    assert_int_equal(world.report->custody->paused, 7);

    order(2);
    assert_waiting();
    deliver_all_between(TASK, B);
    assert_ticket(2, 11, 11);
}

static int await_early(size_t tensor) {
    uint64_t ticket = 0;
    int code = mn_task_await_early(world.task, tensor, &ticket, &world.err);
    assert_int_equal(ticket, code == MN_OK);
    return code;
}

/* Leaves the second tensor's reply on its way. */
static void start_early(void) {
    begin(FIXED_BY_TICKET, NOBODY);
    push_both_and_finish(3);
    assert_int_equal(await_early(0), MN_ETIMEOUT);
    deliver(TASK, A);
    deliver(A, TASK);
    assert_int_equal(await_early(0), MN_OK);
    assert_true(mn_task_arrays(world.task)->region->weights[0] == 3);
    assert_int_equal(await_early(1), MN_ETIMEOUT);
}

static void test_a_step_may_begin_when_its_first_tensor_is_back(void **state) {
    (void)state;
    start_early();
    deliver_all_between(TASK, A);
    assert_int_equal(await_early(1), MN_EWITHDRAWN);
    struct monsoon_work work;
    assert_int_equal(next(&work), MN_OK);
    assert_true(work.ticket == 1 && work.confirms_early_start);
}

static void test_an_early_start_on_a_ticket_that_is_lost_is_not_confirmed(void **state) {
    (void)state;
    start_early();
    order(2);
    assert_int_equal(await_early(1), MN_EWITHDRAWN);
    deliver_all_between(TASK, A);
    struct monsoon_work work;
    assert_int_equal(next(&work), MN_OK);
    assert_true(work.ticket == 2 && !work.confirms_early_start);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_a_step_is_one_round_trip_and_each_chunk_leaves_when_complete,
                                  end),
        cmocka_unit_test_teardown(
            test_a_resent_push_is_applied_once_and_only_its_latest_reply_counts, end),
        cmocka_unit_test_teardown(test_a_new_map_in_mid_push_waits_for_the_finish_and_loses_nothing,
                                  end),
        cmocka_unit_test_teardown(test_a_step_may_begin_when_its_first_tensor_is_back, end),
        cmocka_unit_test_teardown(test_an_early_start_on_a_ticket_that_is_lost_is_not_confirmed,
                                  end),
        cmocka_unit_test_teardown(test_a_pause_holds_a_push_that_has_not_begun, end),
        cmocka_unit_test_teardown(test_a_pause_is_confirmed_only_after_the_push_under_way, end),
        cmocka_unit_test_teardown(test_a_new_term_drops_a_gradient_whose_ticket_fixed_the_data,
                                  end),
        cmocka_unit_test_teardown(test_a_gradient_of_own_data_goes_under_the_next_terms_ticket,
                                  end),
        cmocka_unit_test_teardown(test_a_rebuild_gets_the_held_weights_and_then_the_push_under_way,
                                  end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
