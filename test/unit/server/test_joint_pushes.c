/* Pushes that a server takes together, on its threads, give the bits of those taken one by one. */
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/model/layout.h"
#include "scheduler/training/policy.h"
#include "server/shard.h"
#include "support/unit.h"

enum { JOB = 7, SERVER = 5, FIRST_TASK = 10, WORKERS = 2, ROUNDS = 3 };
enum { CHUNKS = 64, USED_CHUNKS = 4, VALUES = MN_BATCH_BYTES / sizeof(float) };
enum { EVENTS = WORKERS * USED_CHUNKS };

static Mn__Group group = {MN_MESSAGE(group),    .has_rate = true,    .rate = 0.01,
                          .has_momentum = true, .momentum = 0.9,     .has_square_decay = true,
                          .square_decay = 0.99, .has_epsilon = true, .epsilon = 1e-8};
static Mn__Group *groups[] = {&group};
static Mn__Step step = {MN_MESSAGE(step), .gradient_scale = 1, .n_groups = 1, .groups = groups};

static struct mn_shard *new_shard(bool is_sync, struct mn_update_threads *threads) {
    Mn__Tensor tensor = {MN_MESSAGE(tensor), .name = "weights", .count = (size_t)CHUNKS * VALUES};
    Mn__Model model = {MN_MESSAGE(model), .n_tensors = 1, .tensors = (Mn__Tensor *[]){&tensor},
                       .method = MONSOON_ADAM, .end_iteration = 100};
    Mn__Policy policy = mn_policy_choose(
        &(Mn__JobSpec){MN_MESSAGE(job_spec), .workers = WORKERS, .is_sync = is_sync}, &model);
    Mn__ServerAddress server = {MN_MESSAGE(server_address), .node = SERVER, .address = "here"};
    uint32_t holders[CHUNKS * MN_PLACES] = {0};
    for (size_t i = 0; i < CHUNKS; i++) holders[i * MN_PLACES] = 1;
    Mn__ShardMap map = {MN_MESSAGE(shard_map),
                        .generation = 1,
                        .era = 1,
                        .policy = &policy,
                        .n_servers = 1,
                        .servers = (Mn__ServerAddress *[]){&server},
                        .n_holders = MN_COUNT(holders),
                        .holders = holders,
                        .n_tenures = MN_COUNT(holders),
                        .tenures = (uint64_t[MN_COUNT(holders)]){0}};
    struct mn_shard *shard;
    struct mn_error err;
    assert_ok(mn_shard_new(&(struct mn_shard_config){JOB, SERVER, .threads = threads},
                           &(Mn__ShardSpec){MN_MESSAGE(shard_spec), .model = &model, .map = &map},
                           &shard, &err),
              &err);
    assert_ok(mn_shard_adopt(shard, &map, SIZE_MAX, &(size_t){0}, &err), &err);
    return shard;
}

static struct mn_event push_of(uint64_t round, uint32_t rank, uint32_t chunk) {
    Mn__Sender sender = {MN_MESSAGE(sender), .job = JOB, .generation = 1, .task = 1, .rank = rank};
    Mn__Push push = {MN_MESSAGE(push), .ticket = round * WORKERS + rank, .step = &step,
                     .n_pulled_versions = 1, .pulled_versions = (uint64_t[]){round * WORKERS}};
    Mn__Pull pull = {MN_MESSAGE(pull), .iteration = round + 1};
    Mn__Transfer transfer = {MN_MESSAGE(transfer), .sender = &sender, .request = round + 1,
                             .n_chunks = 1,        .chunks = &chunk,  .push = &push,
                             .pull = &pull};
    float *gradient = mn_alloc(VALUES, sizeof *gradient);
    for (size_t i = 0; i < VALUES; i++)
        gradient[i] = (float)(int8_t)mn_random_bits(push.ticket * CHUNKS + chunk, i);
    return (struct mn_event){.message = mn_message_copy(MN_ENVELOPE(TRANSFER, transfer, &transfer)),
                             .from = FIRST_TASK + rank,
                             .payload = gradient,
                             .payload_bytes = MN_BATCH_BYTES,
                             .rights = MN_RIGHTS_TASK,
                             .job = JOB};
}

static void release_event(struct mn_event event) {
    mn_message_free((void *)event.message);
    free((void *)event.payload);
}

static bool has_packet(const struct mn_outbox *outbox, const struct mn_packet *wanted) {
    for (size_t i = 0; i < outbox->packet_count; i++) {
        const struct mn_packet *each = &outbox->packets[i];
        if (each->to == wanted->to && each->header_bytes == wanted->header_bytes &&
            memcmp(each->header, wanted->header, each->header_bytes) == 0 &&
            each->payload_bytes == wanted->payload_bytes &&
            (!each->payload_bytes ||
             memcmp(each->payload, wanted->payload, each->payload_bytes) == 0))
            return true;
    }
    return false;
}

/* Each chunk's two pushes come side by side, so a step has to pass over every other one. */
static void compare(bool is_sync) {
    struct mn_update_threads *threads = mn_update_threads_new();
    struct mn_shard *single = new_shard(is_sync, NULL), *joint = new_shard(is_sync, threads);
    struct mn_error err;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        struct mn_event events[EVENTS];
        struct mn_outbox expected = {0}, found = {0};
        for (uint32_t i = 0; i < EVENTS; i++) {
            events[i] = push_of(round, i % WORKERS, i / WORKERS);
            assert_ok(mn_shard_receive(single, &events[i], &expected, &err), &err);
        }
        for (size_t done = 0, taken; done < EVENTS; done += MN_MAX(taken, 1)) {
            taken = mn_shard_receive_together(joint, events + done, EVENTS - done, &found);
            if (round > 0) assert_int_equal(taken, USED_CHUNKS);
            if (taken == 0) assert_ok(mn_shard_receive(joint, &events[done], &found, &err), &err);
        }
        assert_true(expected.packet_count >= EVENTS);
        assert_int_equal(found.packet_count, expected.packet_count);
        for (size_t i = 0; i < expected.packet_count; i++)
            assert_true(has_packet(&found, &expected.packets[i]));
        for (size_t i = 0; i < EVENTS; i++) release_event(events[i]);
        mn_outbox_release(&expected);
        mn_outbox_release(&found);
    }

    struct mn_event events[] = {push_of(ROUNDS, 0, 0), push_of(ROUNDS, 0, 1)};
    events[1].job = JOB + 1;
    assert_int_equal(mn_shard_receive_together(joint, events, 2, &(struct mn_outbox){0}), 0);
    for (size_t i = 0; i < MN_COUNT(events); i++) release_event(events[i]);
    mn_shard_free(single);
    mn_shard_free(joint);
    mn_update_threads_free(threads);
}

static void test_the_replies_are_the_same_and_other_jobs_keys_are_left_out(void **state) {
    (void)state;
    compare(false);
    compare(true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_replies_are_the_same_and_other_jobs_keys_are_left_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
