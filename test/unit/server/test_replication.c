/* The forwarder and the follower, as timelines: real shards, and a network on which each message
 * waits until the test delivers it, loses it or delivers it again.
 *
 * The model is one dense chunk, and each push of a ticket adds its value to the first weight. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/layout.h"
#include "server/shard.h"
#include "support/unit.h"

enum node { NOBODY, A, B, C, TASK };
enum { COUNT = MN_CODEC_BLOCK, RESEND_MS = 500, MOST_MESSAGES = 1024, ROW = 7 };

#define ACCEPTED MN__CHUNK_REPLY__OUTCOME__ACCEPTED
#define REPEATED MN__CHUNK_REPLY__OUTCOME__REPEATED

struct message {
    enum node from;
    struct mn_packet packet;
    bool is_in_flight;
};

static struct {
    struct mn_layout *layout;
    Mn__ShardMap *map; /* the scheduler's latest */
    struct mn_shard *shards[TASK];
    struct message messages[MOST_MESSAGES];
    size_t message_count;
    struct mn_decoder *decoder;
    int64_t now_ms;
    uint64_t request;
    bool shares_memory, is_out_of_descriptors;
} world;

static struct mn_region *open_region(uint32_t pid, uint32_t descriptor, const uint8_t *token,
                                     size_t count) {
    return world.is_out_of_descriptors ? NULL : mn_region_open(pid, descriptor, token, count);
}

/* The network */

static void flush(enum node server, struct mn_outbox *outbox) {
    mn_shard_flush(world.shards[server], world.now_ms, outbox);
    for (size_t i = 0; i < outbox->packet_count; i++) {
        assert_true(world.message_count < MOST_MESSAGES);
        mn_packet_settle(&outbox->packets[i], 0);
        world.messages[world.message_count++] = (struct message){server, outbox->packets[i], true};
    }
    outbox->packet_count = 0;
    mn_outbox_release(outbox);
}

static void receive(enum node server, struct mn_event event) {
    struct mn_outbox outbox = {0};
    struct mn_error err;
    event.now_ms = world.now_ms;
    assert_ok(mn_shard_receive(world.shards[server], &event, &outbox, &err), &err);
    flush(server, &outbox);
}

static const Mn__Envelope *decode(const struct message *message) {
    const Mn__Envelope *envelope;
    struct mn_error err;
    assert_ok(mn_decode(world.decoder, message->packet.header, message->packet.header_bytes,
                        &envelope, &err),
              &err);
    return envelope;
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

static struct message *arrive(struct message *message) {
    receive((enum node)message->packet.to,
            (struct mn_event){.message = decode(message),
                              .from = message->from,
                              .payload = message->packet.payload,
                              .payload_bytes = message->packet.payload_bytes});
    return message;
}

#define lose(from, to) intercept(from, to)
#define deliver(from, to) arrive(intercept(from, to))
#define assert_silent(from, to) assert_null(oldest(from, to))

static void deliver_all_between_servers(void) {
    for (struct message *each = world.messages; each < world.messages + world.message_count; each++)
        if (each->is_in_flight && each->packet.to != TASK)
            deliver(each->from, (enum node)each->packet.to);
}

static void wait_ms(int64_t ms) {
    world.now_ms += ms;
    for (enum node server = A; server < TASK; server++)
        if (world.shards[server]) flush(server, &(struct mn_outbox){0});
}

/* The scheduler */

/* A follower keeps its tenure for as long as it follows the same primary. */
static void new_map(enum node primary, enum node follower) {
    Mn__ShardMap *map = world.map;
    map->generation++;
    for (size_t place = 0; place < map->n_holders; place += MN_PLACES) {
        if (map->holders[place] != primary || map->holders[place + 1] != follower)
            map->tenures[place + 1] = follower ? map->generation : 0;
        map->holders[place] = primary;
        map->holders[place + 1] = follower;
    }
}

static void adopt(enum node server) {
    struct mn_error err;
    Mn__ShardSpec spec = {MN_MESSAGE(shard_spec), .model = world.layout->model, .map = world.map};
    if (!world.shards[server])
        assert_ok(
            mn_shard_new(
                &(struct mn_shard_config){.job = 1, .node = server, .open_region = open_region},
                &spec, &world.shards[server], &err),
            &err);
    assert_ok(mn_shard_adopt(world.shards[server], world.map, SIZE_MAX, &(size_t){0}, &err), &err);
}

static void activate(enum node server) {
    mn_shard_activate(world.shards[server]);
    flush(server, &(struct mn_outbox){0});
}

static void fail_over_to(enum node server) {
    new_map(server, NOBODY);
    adopt(server);
}

static Mn__ShardState state_of(enum node server) {
    Mn__ShardState state = {MN_MESSAGE(shard_state)};
    mn_shard_describe(world.shards[server], &state);
    return state;
}

/* The task */

static Mn__Sender sender(void) {
    return (Mn__Sender){MN_MESSAGE(sender), .job = 1, .generation = world.map->generation,
                        .task = 1};
}

static Mn__Group group = {MN_MESSAGE(group), .has_rate = true, .rate = -1}, *groups[] = {&group};
static Mn__Step step = {MN_MESSAGE(step), .gradient_scale = 1, .n_groups = 1, .groups = groups};
static Mn__Pull latest = {MN_MESSAGE(pull), .iteration = UINT64_MAX};

static void transfer(enum node server, Mn__Push *push, const float *gradient) {
    Mn__Sender from = sender();
    Mn__Transfer message = {
        MN_MESSAGE(transfer), .sender = &from,           .request = ++world.request,
        .n_chunks = 1,        .chunks = (uint32_t[]){0}, .push = push,
        .pull = &latest};
    receive(server, (struct mn_event){.message = MN_ENVELOPE(TRANSFER, transfer, &message),
                                      .from = TASK,
                                      .payload = gradient,
                                      .payload_bytes = push ? COUNT * sizeof(float) : 0});
}

static void push(enum node server, uint64_t ticket, float value) {
    transfer(server,
             &(Mn__Push){MN_MESSAGE(push), .ticket = ticket, .step = &step, .n_pulled_versions = 1,
                         .pulled_versions = (uint64_t[]){0}},
             (float[COUNT]){value});
}

static void assert_reply(enum node server, Mn__ChunkReply__Outcome outcome, float weight) {
    const struct message *reply = intercept(server, TASK);
    assert_int_equal(decode(reply)->transfer_reply->chunks[0]->outcome, outcome);
    assert_true(*(const float *)reply->packet.payload == weight);
}

static void assert_weight(enum node server, float weight) {
    transfer(server, NULL, NULL);
    assert_reply(server, MN__CHUNK_REPLY__OUTCOME__NOTHING, weight);
}

/* Adds to the one value of a row, and asks for it back. */
static void push_row(enum node server, uint64_t ticket, float value) {
    float payload[8];
    struct mn_segment segment = mn_segment_begin(payload, 0, 1, 1);
    segment.ids[0] = ROW;
    segment.values[0] = value;
    Mn__Sender from = sender();
    Mn__RowPush rows = {MN_MESSAGE(row_push),
                        .has_ticket = true,
                        .ticket = ticket,
                        .step = &step,
                        .n_chunks = 1,
                        .chunks = (uint32_t[]){1 + mn_row_chunk_of(ROW, MN_MIN_ROW_CHUNKS)},
                        .n_sizes = 1,
                        .sizes = (uint64_t[]){mn_segment_bytes(1, 1)},
                        .has_returns_rows = true,
                        .returns_rows = true};
    Mn__RowTransfer message = {MN_MESSAGE(row_transfer), .sender = &from,
                               .request = ++world.request, .push = &rows};
    receive(server, (struct mn_event){.message = MN_ENVELOPE(ROW_TRANSFER, row_transfer, &message),
                                      .from = TASK,
                                      .payload = payload,
                                      .payload_bytes = rows.sizes[0]});
}

static void assert_row_reply(enum node server, float value) {
    assert_true(*(const float *)intercept(server, TASK)->packet.payload == value);
}

/* Every timeline begins with A as the primary, and B as its complete follower. */
static int begin(void **state) {
    Mn__Tensor tensor = {MN_MESSAGE(tensor), .name = "weights", .count = COUNT};
    Mn__Table table = {MN_MESSAGE(table), .name = "rows", .width = 1, .method = MONSOON_SGD};
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = 1,
                       .tensors = (Mn__Tensor *[]){&tensor},
                       .method = MONSOON_SGD,
                       .end_iteration = 100,
                       .n_tables = *state != NULL,
                       .tables = (Mn__Table *[]){&table}};
    struct mn_error err;
    assert_ok(mn_layout_new(&model, &world.layout, &err), &err);
    world.decoder = mn_decoder_new();

    Mn__ServerAddress addresses[C], *servers[C];
    for (size_t i = 0; i < C; i++) {
        addresses[i] =
            (Mn__ServerAddress){MN_MESSAGE(server_address), .node = A + i, .address = "there"};
        servers[i] = &addresses[i];
    }
    enum { MOST_PLACES = (1 + MN_MIN_ROW_CHUNKS) * MN_PLACES };
    size_t places = (size_t)world.layout->chunk_count * MN_PLACES;
    Mn__Policy policy = {MN_MESSAGE(policy), .workers = 1, .staleness_bound = UINT64_MAX};
    world.map = mn_message_copy(&(Mn__ShardMap){
        MN_MESSAGE(shard_map), .era = 1, .policy = &policy, .n_servers = C, .servers = servers,
        .n_holders = places, .holders = (uint32_t[MOST_PLACES]){0}, .n_tenures = places,
        .tenures = (uint64_t[MOST_PLACES]){0}});
    world.map->allow_shared_memory = world.shares_memory;
    new_map(A, B);
    adopt(A);
    adopt(B);
    activate(A);
    deliver_all_between_servers();
    assert_true(state_of(A).is_synced);
    return 0;
}

static int begin_on_one_host(void **state) {
    world.shares_memory = true;
    return begin(state);
}

static int end(void **state) {
    (void)state;
    for (size_t i = 0; i < world.message_count; i++) mn_packet_release(&world.messages[i].packet);
    for (enum node server = A; server < TASK; server++) mn_shard_free(world.shards[server]);
    mn_decoder_free(world.decoder);
    mn_message_free(world.map);
    mn_layout_free(world.layout);
    memset(&world, 0, sizeof world);
    return 0;
}

#define TIMELINE(name) static void name(void **state __attribute__((unused)))

/* The forwarder */

TIMELINE(a_reply_waits_for_the_followers_confirmation) {
    push(A, 0, 1);
    assert_silent(A, TASK);
    deliver(A, B);
    assert_silent(A, TASK);
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
}

TIMELINE(so_do_the_answers_to_a_repeated_push_and_to_a_pull) {
    push(A, 0, 1);
    push(A, 0, 1);
    transfer(A, NULL, NULL);
    assert_silent(A, TASK);
    deliver(A, B);
    assert_silent(A, B); /* the repeat was not forwarded */
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    assert_reply(A, REPEATED, 1);
    assert_reply(A, MN__CHUNK_REPLY__OUTCOME__NOTHING, 1);
}

TIMELINE(a_lost_change_is_sent_again_ever_more_slowly) {
    push(A, 0, 1);
    for (int64_t timeout_ms = RESEND_MS; timeout_ms <= 2000; timeout_ms *= 2) {
        lose(A, B);
        assert_int_equal(mn_shard_deadline_ms(world.shards[A]), world.now_ms + timeout_ms);
        wait_ms(timeout_ms - 1);
        assert_silent(A, B);
        wait_ms(1);
    }
    deliver(A, B);
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    wait_ms(60000);
    assert_silent(A, B);
}

TIMELINE(a_later_confirmation_makes_up_for_a_lost_one_and_a_late_one_for_nothing) {
    push(A, 0, 1);
    push(A, 1, 10);
    deliver(A, B);
    struct message *first = lose(B, A);
    deliver(A, B);
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    assert_reply(A, ACCEPTED, 11);

    push(A, 2, 100);
    arrive(first);
    assert_silent(A, TASK);
}

TIMELINE(when_the_follower_is_given_up_the_task_asks_again) {
    push(A, 0, 1);
    lose(A, B);
    new_map(A, NOBODY);
    adopt(A);
    wait_ms(60000);
    assert_silent(A, B);
    assert_silent(A, TASK);
    push(A, 0, 1);
    assert_reply(A, REPEATED, 1);
}

TIMELINE(a_confirmation_from_an_earlier_tenure_counts_for_nothing) {
    push(A, 0, 1);
    deliver(A, B);
    struct message *old = intercept(B, A);
    new_map(A, NOBODY);
    new_map(A, B);
    adopt(A);
    activate(A);
    arrive(old); /* its position is past all of the new tenure's */
    assert_false(state_of(A).is_synced);
}

TIMELINE(a_new_follower_gets_the_whole_chunk_and_then_its_changes) {
    new_map(A, C);
    adopt(A);
    push(A, 0, 1);
    assert_reply(A, ACCEPTED, 1); /* C cannot be promoted yet, so nothing waits for it */
    assert_silent(A, C);

    adopt(C);
    activate(A);
    push(A, 1, 10);
    assert_false(state_of(A).is_synced);
    deliver_all_between_servers();
    assert_true(state_of(A).is_synced);
    assert_reply(A, ACCEPTED, 11);

    fail_over_to(C);
    push(C, 0, 1);
    assert_reply(C, REPEATED, 11);
}

/* The follower */

TIMELINE(a_repeated_change_is_made_once_and_confirmed_again) {
    push(A, 0, 1);
    deliver(A, B);
    lose(B, A);
    wait_ms(RESEND_MS);
    deliver(A, B);
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    fail_over_to(B);
    assert_weight(B, 1);
}

TIMELINE(a_change_after_a_gap_is_not_made_until_the_gap_is_filled) {
    push(A, 0, 1);
    push(A, 1, 10);
    struct message *first = intercept(A, B);
    deliver(A, B);
    deliver(B, A);
    assert_silent(A, TASK);

    arrive(first);
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    assert_silent(A, TASK);

    wait_ms(RESEND_MS);
    deliver_all_between_servers();
    assert_reply(A, ACCEPTED, 11);
    fail_over_to(B);
    assert_weight(B, 11);
}

TIMELINE(a_promoted_follower_takes_each_unanswered_ticket_once) {
    push(A, 0, 1);
    deliver(A, B);
    push(A, 1, 10);
    lose(A, B); /* and A dies */
    fail_over_to(B);
    push(B, 0, 1);
    assert_reply(B, REPEATED, 1);
    push(B, 1, 10);
    assert_reply(B, ACCEPTED, 11);
}

TIMELINE(a_primary_that_was_replaced_can_acknowledge_nothing) {
    push(A, 0, 1);
    fail_over_to(B); /* A was only cut off, and does not know */
    deliver(A, B);
    assert_silent(B, A);
    assert_silent(A, TASK);
    assert_weight(B, 0);
}

TIMELINE(a_follower_that_is_behind_on_the_map_catches_up) {
    new_map(B, A);
    adopt(B);
    activate(B);
    deliver(B, A); /* A still takes itself for the primary */
    assert_silent(A, B);
    adopt(A);
    wait_ms(RESEND_MS);
    deliver_all_between_servers();
    assert_true(state_of(B).is_synced);
}

TIMELINE(a_tenure_goes_on_through_a_new_generation) {
    push(A, 0, 1);
    lose(A, B);
    new_map(A, B);
    adopt(A);
    push(A, 0, 1);
    assert_silent(A, TASK);
    deliver(A, B); /* B has yet to hear of that map */
    deliver(B, A);
    assert_reply(A, REPEATED, 1);
}

/* Rows take the same path */

TIMELINE(rows_are_confirmed_before_their_reply_and_taken_once) {
    push_row(A, 0, 1);
    assert_silent(A, TASK);
    deliver_all_between_servers();
    assert_row_reply(A, 1);
    fail_over_to(B);
    push_row(B, 0, 1);
    assert_row_reply(B, 1);
}

TIMELINE(rows_with_no_room_fail_the_job_only_on_a_complete_follower) {
    mn_shard_limit(world.shards[B], 0);
    push_row(A, 0, 1);
    deliver_all_between_servers();
    assert_silent(A, TASK);
    assert_non_null(state_of(B).failure);

    new_map(A, C);
    adopt(A);
    adopt(C);
    mn_shard_limit(world.shards[C], 0);
    activate(A);
    deliver_all_between_servers();
    assert_non_null(state_of(C).overflow);
    assert_null(state_of(C).failure);
    assert_false(state_of(A).is_synced);
}

/* The ring */

TIMELINE(values_reach_a_follower_on_this_host_with_no_payload) {
    for (uint64_t ticket = 0; ticket < 3; ticket++) {
        push(A, 2 * ticket, 1);
        push(A, 2 * ticket + 1, 10);
        struct message *first = deliver(A, B);
        assert_int_equal(first->packet.payload_bytes, 0);
        deliver_all_between_servers();
        arrive(first);
    }
    fail_over_to(B);
    assert_weight(B, 33);
}

TIMELINE(a_dropped_change_that_comes_late_has_its_own_values) {
    push(A, 0, 1);
    struct message *late = intercept(A, B);
    new_map(A, NOBODY);
    adopt(A);
    new_map(A, B);
    adopt(A);
    activate(A);
    push(A, 1, 10);
    arrive(late);
    fail_over_to(B);
    assert_weight(B, 1);
}

TIMELINE(a_follower_that_loses_the_ring_gets_the_values_in_a_message) {
    push(A, 0, 1);
    world.is_out_of_descriptors = true;
    new_map(A, B);
    adopt(B);
    deliver(A, B);
    deliver(B, A);
    assert_silent(A, TASK);
    assert_int_equal(deliver(A, B)->packet.payload_bytes, COUNT * sizeof(float));
    deliver(B, A);
    assert_reply(A, ACCEPTED, 1);
    fail_over_to(B);
    assert_weight(B, 1);
}

#define ON_ONE_HOST(name) cmocka_unit_test_setup_teardown(name, begin_on_one_host, end)
#define DENSE(name) cmocka_unit_test_setup_teardown(name, begin, end)
#define WITH_A_TABLE(name) cmocka_unit_test_prestate_setup_teardown(name, begin, end, &world)

int main(void) {
    const struct CMUnitTest tests[] = {
        DENSE(a_reply_waits_for_the_followers_confirmation),
        DENSE(so_do_the_answers_to_a_repeated_push_and_to_a_pull),
        DENSE(a_lost_change_is_sent_again_ever_more_slowly),
        DENSE(a_later_confirmation_makes_up_for_a_lost_one_and_a_late_one_for_nothing),
        DENSE(when_the_follower_is_given_up_the_task_asks_again),
        DENSE(a_confirmation_from_an_earlier_tenure_counts_for_nothing),
        DENSE(a_new_follower_gets_the_whole_chunk_and_then_its_changes),
        DENSE(a_repeated_change_is_made_once_and_confirmed_again),
        DENSE(a_change_after_a_gap_is_not_made_until_the_gap_is_filled),
        DENSE(a_promoted_follower_takes_each_unanswered_ticket_once),
        DENSE(a_primary_that_was_replaced_can_acknowledge_nothing),
        DENSE(a_follower_that_is_behind_on_the_map_catches_up),
        DENSE(a_tenure_goes_on_through_a_new_generation),
        ON_ONE_HOST(values_reach_a_follower_on_this_host_with_no_payload),
        ON_ONE_HOST(a_dropped_change_that_comes_late_has_its_own_values),
        ON_ONE_HOST(a_follower_that_loses_the_ring_gets_the_values_in_a_message),
        WITH_A_TABLE(rows_are_confirmed_before_their_reply_and_taken_once),
        WITH_A_TABLE(rows_with_no_room_fail_the_job_only_on_a_complete_follower),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
