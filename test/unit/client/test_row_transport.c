/* Tasks' rows and servers' shards, on a network that loses, repeats and reorders packets. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/exchange/rows.h"
#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "server/shard.h"
#include "support/unit.h"

enum { TASKS = 2, SERVERS = 3, FIRST_TASK = 100, FIRST_SERVER = 200, TABLES = 2, IDS = 3000 };
static const uint32_t widths[TABLES] = {5, 1024};

struct flight {
    uint64_t from;
    struct mn_packet packet;
};

struct rig {
    uint64_t seed, draws;
    unsigned fault_percent;
    int64_t now_ms;
    struct mn_layout *layout;
    Mn__ShardMap *map;
    struct mn_rows *tasks[TASKS];
    struct mn_shard *shards[SERVERS];
    struct mn_decoder *decoder;
    struct flight *flights;
    size_t flight_count, packet_count, payload_bytes;
    struct mn_error err;
    float *expected[TABLES]; /* by the ids' numbers */
};

static uint64_t draw(struct rig *rig, uint64_t limit) {
    return mn_random_bits(rig->seed, rig->draws++) % limit;
}

static void adopt(struct rig *rig) {
    rig->map->generation++;
    for (size_t i = 0; i < SERVERS; i++) {
        assert_ok(mn_shard_adopt(rig->shards[i], rig->map, SIZE_MAX, &(size_t){0}, &rig->err),
                  &rig->err);
        mn_shard_activate(rig->shards[i]);
    }
    for (size_t i = 0; i < TASKS; i++)
        assert_ok(mn_rows_adopt(rig->tasks[i], rig->map, &rig->err), &rig->err);
}

static uint32_t row_chunks = MN_MIN_ROW_CHUNKS;

static Mn__ShardMap *deal(bool is_sync, bool is_shared) {
    Mn__ServerAddress addresses[SERVERS], *servers[SERVERS];
    for (size_t i = 0; i < SERVERS; i++) {
        addresses[i] = (Mn__ServerAddress){MN_MESSAGE(server_address), .node = FIRST_SERVER + i,
                                           .address = "there"};
        servers[i] = &addresses[i];
    }
    uint32_t holders[MN_MAX_ROW_CHUNKS * MN_PLACES] = {0};
    uint64_t tenures[MN_MAX_ROW_CHUNKS * MN_PLACES] = {0};
    for (size_t i = 0; i < row_chunks; i++) holders[i * MN_PLACES] = 1 + i % SERVERS;
    size_t places = (size_t)row_chunks * MN_PLACES;
    Mn__Policy policy = {MN_MESSAGE(policy), .workers = TASKS, .is_sync = is_sync};
    return mn_message_copy(&(Mn__ShardMap){
        MN_MESSAGE(shard_map), .generation = 0, .era = 1, .term = 1, .policy = &policy,
        .allow_shared_memory = is_shared, .n_servers = SERVERS, .servers = servers,
        .n_holders = places, .holders = holders, .n_tenures = places, .tenures = tenures});
}

static struct rig *open_rig(uint64_t seed, bool is_sync, bool is_shared, unsigned fault_percent) {
    struct rig *rig = mn_alloc(1, sizeof *rig);
    *rig = (struct rig){seed, .fault_percent = fault_percent, .map = deal(is_sync, is_shared),
                        .decoder = mn_decoder_new()};
    Mn__Table narrow = {MN_MESSAGE(table), .name = "narrow", .width = widths[0],
                        .method = MONSOON_SGD};
    Mn__Table wide = {MN_MESSAGE(table), .name = "wide", .width = widths[1], .method = MONSOON_SGD};
    Mn__Model model = {MN_MESSAGE(model),      .end_iteration = 1000,
                       .n_tables = TABLES,     .tables = (Mn__Table *[]){&narrow, &wide},
                       .has_row_chunks = true, .row_chunks = row_chunks};
    assert_ok(mn_layout_new(&model, &rig->layout, &rig->err), &rig->err);
    for (size_t i = 0; i < SERVERS; i++) {
        struct mn_shard_config config = {1, FIRST_SERVER + i, .open_region = mn_region_open};
        Mn__ShardSpec spec = {MN_MESSAGE(shard_spec), .model = &model, .map = rig->map};
        assert_ok(mn_shard_new(&config, &spec, &rig->shards[i], &rig->err), &rig->err);
    }
    for (uint32_t i = 0; i < TASKS; i++)
        rig->tasks[i] = mn_rows_new(&(struct mn_exchange_config){
            {MN_MESSAGE(sender), .job = 1, .generation = 0, .task = 1 + i, .rank = i},
            rig->layout,
            .pid = (uint32_t)getpid()});
    for (size_t i = 0; i < TABLES; i++)
        rig->expected[i] = mn_alloc((size_t)IDS * widths[i], sizeof(float));
    adopt(rig);
    return rig;
}

static void close_rig(struct rig *rig) {
    for (size_t i = 0; i < rig->flight_count; i++) mn_packet_release(&rig->flights[i].packet);
    for (size_t i = 0; i < TASKS; i++) mn_rows_free(rig->tasks[i]);
    for (size_t i = 0; i < SERVERS; i++) mn_shard_free(rig->shards[i]);
    for (size_t i = 0; i < TABLES; i++) free(rig->expected[i]);
    mn_layout_free(rig->layout);
    mn_message_free(rig->map);
    mn_decoder_free(rig->decoder);
    free(rig->flights);
    free(rig);
}

static void post(struct rig *rig, uint64_t from, struct mn_outbox *outbox) {
    for (size_t i = 0; i < outbox->packet_count; i++) {
        assert_in_range(outbox->packets[i].payload_bytes, 0, MN_BATCH_BYTES);
        rig->packet_count++;
        rig->payload_bytes += outbox->packets[i].payload_bytes;
        MN_APPEND(rig->flights, rig->flight_count, (struct flight){from, outbox->packets[i]});
    }
    outbox->packet_count = 0;
    mn_outbox_release(outbox);
}

static int deliver(struct rig *rig, struct flight flight) {
    struct mn_event event = {rig->now_ms, .from = flight.from, .payload = flight.packet.payload,
                             .payload_bytes = flight.packet.payload_bytes};
    MN_TRY(mn_decode(rig->decoder, flight.packet.header, flight.packet.header_bytes, &event.message,
                     &rig->err));
    uint64_t to = flight.packet.to;
    if (to < FIRST_SERVER)
        return mn_peers_receive(mn_rows_peers(rig->tasks[to - FIRST_TASK]), &event, &rig->err);
    struct mn_outbox outbox = {0};
    int code = mn_shard_receive(rig->shards[to - FIRST_SERVER], &event, &outbox, &rig->err);
    post(rig, to, &outbox);
    return code;
}

/* Delivers one packet, or lets a second pass. */
static int tick(struct rig *rig) {
    assert_true(rig->now_ms < 100000000);
    for (size_t i = 0; i < TASKS; i++) {
        struct mn_outbox outbox = {0};
        mn_peers_flush(mn_rows_peers(rig->tasks[i]), rig->now_ms, &outbox);
        post(rig, FIRST_TASK + i, &outbox);
    }
    if (rig->flight_count == 0 || draw(rig, 400) < rig->fault_percent) {
        rig->now_ms += 1000;
        return MN_OK;
    }
    size_t index = draw(rig, rig->flight_count);
    struct flight flight = rig->flights[index];
    int code = draw(rig, 100) < rig->fault_percent ? MN_OK : deliver(rig, flight);
    if (draw(rig, 100) < rig->fault_percent) return code; /* it comes again */
    rig->flights[index] = rig->flights[--rig->flight_count];
    mn_packet_release(&flight.packet);
    return code;
}

#define AWAIT(rig, condition)                                                                      \
    while (!(condition)) assert_ok(tick(rig), &(rig)->err)

static uint64_t id_of(size_t number) {
    return mn_random_bits(7, number);
}

static Mn__Step *plain_step(void) {
    static Mn__Group group = {MN_MESSAGE(group), .has_rate = true, .rate = 1}, *groups = &group;
    static Mn__Step step = {MN_MESSAGE(step), .gradient_scale = 1, .n_groups = 1,
                            .groups = &groups};
    return &step;
}

/* Random ids, with repeats. `share` of each gradient is due to reach the weights. */
static void add_random(struct rig *rig, size_t task, uint32_t table, size_t count, float share) {
    size_t width = widths[table];
    uint64_t *ids = mn_alloc(count, sizeof *ids);
    float *gradients = mn_alloc(count * width, sizeof *gradients);
    for (size_t i = 0; i < count; i++) {
        size_t number = draw(rig, IDS), start = draw(rig, 100);
        ids[i] = id_of(number);
        for (size_t j = 0; j < width; j++) {
            gradients[i * width + j] = (float)(start + j);
            rig->expected[table][number * width + j] -= share * gradients[i * width + j];
        }
    }
    assert_ok(mn_rows_add(rig->tasks[task], table, count, ids, gradients, &rig->err), &rig->err);
    free(ids);
    free(gradients);
}

struct reading {
    size_t task, count;
    uint32_t table;
    size_t *numbers;
    float *values;
    struct mn_row_pull *pull;
};

static struct reading begin_reading(struct rig *rig, size_t task, uint32_t table, size_t count,
                                    uint64_t iteration) {
    struct reading reading = {task, count, table, mn_alloc(count, sizeof(size_t)),
                              .values = mn_alloc(count * widths[table], sizeof(float))};
    uint64_t *ids = mn_alloc(count, sizeof *ids);
    for (size_t i = 0; i < count; i++) ids[i] = id_of(reading.numbers[i] = draw(rig, IDS));
    assert_ok(mn_rows_pull(rig->tasks[task], &(Mn__Pull){MN_MESSAGE(pull), .iteration = iteration},
                           table, count, ids, reading.values, &reading.pull, &rig->err),
              &rig->err);
    free(ids);
    return reading;
}

static void end_reading(struct rig *rig, struct reading reading) {
    mn_rows_end_pull(rig->tasks[reading.task], reading.pull);
    free(reading.numbers);
    free(reading.values);
}

static void check_reading(struct rig *rig, struct reading reading) {
    AWAIT(rig, mn_row_pull_progress(reading.pull) == MN_ROWS_DONE);
    size_t width = widths[reading.table];
    for (size_t i = 0; i < reading.count; i++)
        assert_true(memcmp(reading.values + i * width,
                           rig->expected[reading.table] + reading.numbers[i] * width,
                           width * sizeof(float)) == 0);
    end_reading(rig, reading);
}

static void test_pulls_see_earlier_pushes_through_faults_and_new_maps(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 6; seed++) {
        struct rig *rig = open_rig(seed, false, seed % 2, 10);
        for (uint64_t ticket = 0; ticket < 8; ticket++) {
            for (size_t calls = draw(rig, 5); calls > 0; calls--)
                add_random(rig, 0, (uint32_t)draw(rig, TABLES), draw(rig, 3) * draw(rig, 400), 1);
            mn_rows_push(rig->tasks[0], 1, ticket, plain_step());
            struct reading narrow = begin_reading(rig, 0, 0, 5000, 0);
            struct reading dropped = begin_reading(rig, 0, 1, 500, 0);
            struct reading wide = begin_reading(rig, 0, 1, 1000, 0);
            for (size_t ticks = draw(rig, 60); ticks > 0; ticks--) assert_ok(tick(rig), &rig->err);
            end_reading(rig, dropped);
            if (draw(rig, 3) == 0) adopt(rig);
            check_reading(rig, wide);
            check_reading(rig, narrow);
            AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[0]));
        }
        close_rig(rig);
    }
}

static void test_only_distinct_rows_travel_in_one_message_a_server(void **state) {
    (void)state;
    struct rig *rig = open_rig(1, false, false, 0);
    mn_rows_push(rig->tasks[0], 1, 0, plain_step());
    AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[0]));
    assert_int_equal(rig->packet_count, 2 * SERVERS);
    assert_int_equal(rig->payload_bytes, 0);

    uint64_t ids[] = {UINT64_MAX, 0, UINT64_MAX, UINT64_MAX};
    float values[MN_COUNT(ids) * 5] = {0};
    struct mn_row_pull *pull;
    assert_ok(mn_rows_pull(rig->tasks[0], &(Mn__Pull){MN_MESSAGE(pull)}, 0, MN_COUNT(ids), ids,
                           values, &pull, &rig->err),
              &rig->err);
    AWAIT(rig, mn_row_pull_progress(pull) == MN_ROWS_DONE);
    assert_int_equal(rig->payload_bytes, 2 * (sizeof *ids + 5 * sizeof(float)));
    close_rig(rig);
}

/* Pushes random rows of both tables, and then asks for the same ones. */
static void push_and_read_back(struct rig *rig, uint64_t ticket, size_t count,
                               struct reading readings[TABLES]) {
    uint64_t *ids[TABLES];
    for (uint32_t table = 0; table < TABLES; table++) {
        size_t width = widths[table];
        struct reading *reading = &readings[table];
        *reading = (struct reading){0, count, table, mn_alloc(count, sizeof(size_t)),
                                    .values = mn_alloc(count * width, sizeof(float))};
        ids[table] = mn_alloc(count, sizeof **ids);
        for (size_t i = 0; i < count; i++) {
            size_t number = reading->numbers[i] = draw(rig, IDS), start = draw(rig, 100);
            ids[table][i] = id_of(number);
            for (size_t j = 0; j < width; j++)
                rig->expected[table][number * width + j] -= reading->values[i * width + j] =
                    (float)(start + j);
        }
        assert_ok(mn_rows_add(rig->tasks[0], table, count, ids[table], reading->values, &rig->err),
                  &rig->err);
    }
    mn_rows_push(rig->tasks[0], 1, ticket, plain_step());
    for (uint32_t table = 0; table < TABLES; table++) {
        assert_ok(mn_rows_pull(rig->tasks[0], &(Mn__Pull){MN_MESSAGE(pull)}, table, count,
                               ids[table], readings[table].values, &readings[table].pull,
                               &rig->err),
                  &rig->err);
        free(ids[table]);
    }
}

static void test_the_rows_of_a_push_come_back_with_its_reply(void **state) {
    (void)state;
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        struct rig *rig = open_rig(1, false, is_shared, 0);
        struct reading readings[TABLES];
        push_and_read_back(rig, 0, 200, readings);
        for (size_t i = 0; i < TABLES; i++) check_reading(rig, readings[i]);
        size_t attachments = is_shared ? TASKS * SERVERS : 0;
        assert_int_equal(rig->packet_count, 2 * (attachments + SERVERS));
        close_rig(rig);
    }
}

static void test_rows_come_back_through_faults_though_other_pulls_end(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 6; seed++) {
        struct rig *rig = open_rig(seed, false, seed % 2, 10);
        for (uint64_t ticket = 0; ticket < 8; ticket++) {
            struct reading readings[TABLES];
            push_and_read_back(rig, ticket, draw(rig, 3) * draw(rig, 500), readings);
            for (size_t ticks = draw(rig, 20); ticks > 0; ticks--) assert_ok(tick(rig), &rig->err);
            size_t dropped = draw(rig, (uint64_t)2 * TABLES);
            if (dropped < TABLES) end_reading(rig, readings[dropped]);
            if (draw(rig, 3) == 0) adopt(rig);
            for (size_t i = 0; i < TABLES; i++)
                if (i != dropped) check_reading(rig, readings[i]);
            AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[0]));
        }
        close_rig(rig);
    }
}

/* 1,200 wide rows outgrow both a frame and a chunk's place in shared memory. */
static void test_a_large_push_to_one_chunk_goes_in_frames(void **state) {
    (void)state;
    size_t count = 1200, width = widths[1];
    uint64_t *ids = mn_alloc(count, sizeof *ids);
    float *gradients = mn_alloc(count * width, sizeof(float));
    float *values = mn_alloc(count * width, sizeof(float));
    for (size_t found = 0, number = 0; found < count; number++)
        if (mn_row_chunk_of(number, row_chunks) == 9) ids[found++] = number;
    for (size_t i = 0; i < count * width; i++) gradients[i] = -(float)i;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct rig *rig = open_rig(seed, false, seed % 2, 15);
        struct mn_rows *task = rig->tasks[0];
        for (size_t first = 0; first < count; first += count / 2)
            assert_ok(
                mn_rows_add(task, 1, count / 2, ids + first, gradients + first * width, &rig->err),
                &rig->err);
        mn_rows_push(task, 1, 0, plain_step());
        struct mn_row_pull *pull;
        assert_ok(mn_rows_pull(task, &(Mn__Pull){MN_MESSAGE(pull)}, 1, count, ids, values, &pull,
                               &rig->err),
                  &rig->err);
        AWAIT(rig, rig->payload_bytes > (size_t)3 * MN_BATCH_BYTES);
        adopt(rig);
        AWAIT(rig, mn_row_pull_progress(pull) == MN_ROWS_DONE);
        for (size_t i = 0; i < count * width; i++) assert_true(values[i] == (float)i);
        close_rig(rig);
    }
    free(ids);
    free(gradients);
    free(values);
}

static void test_pulls_for_the_next_round_wait_and_do_not_block_this_one(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 4; seed++) {
        struct rig *rig = open_rig(seed, true, seed % 2, 5);
        for (uint64_t round = 0; round < 2; round++) {
            struct reading early[10]; /* more than there are lanes */
            for (size_t i = 0; i < MN_COUNT(early); i++)
                early[i] = begin_reading(rig, 0, 0, 300, round + 1);
            for (int i = 0; i < 100; i++) assert_ok(tick(rig), &rig->err);
            check_reading(rig, begin_reading(rig, 0, 0, 300, round));

            Mn__Pull next = {MN_MESSAGE(pull), .iteration = round + 1};
            for (size_t task = 0; task < TASKS; task++) {
                for (int i = 0; i < 100; i++) {
                    assert_int_equal(mn_rows_reach(rig->tasks[0], &next), MN_ROWS_WAITING);
                    assert_ok(tick(rig), &rig->err);
                }
                add_random(rig, task, 0, 2000, 1.0f / TASKS);
                mn_rows_push(rig->tasks[task], 1, round * TASKS + task, plain_step());
                AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[task]));
            }
            for (size_t task = 0; task < TASKS; task++)
                AWAIT(rig, mn_rows_reach(rig->tasks[task], &next) == MN_ROWS_DONE);
            for (size_t i = 0; i < MN_COUNT(early); i++) check_reading(rig, early[i]);
        }
        close_rig(rig);
    }
}

static void test_a_new_term_cancels_pulls_and_pushes(void **state) {
    (void)state;
    struct rig *rig = open_rig(1, false, true, 0);
    struct reading reading = begin_reading(rig, 0, 0, 10, 0);
    rig->map->term = 2;
    adopt(rig);
    assert_int_equal(mn_row_pull_progress(reading.pull), MN_ROWS_OBSOLETE);
    end_reading(rig, reading);
    add_random(rig, 0, 0, 5000, 0);
    mn_rows_push(rig->tasks[0], 1, 0, plain_step());
    check_reading(rig, begin_reading(rig, 0, 0, 100, 0));
    close_rig(rig);
}

static void test_a_new_term_keeps_a_store_and_rows_that_are_not_sent(void **state) {
    (void)state;
    struct rig *rig = open_rig(1, false, true, 0);
    struct mn_rows *task = rig->tasks[0];
    uint64_t ids[IDS];
    for (size_t i = 0; i < IDS; i++) {
        ids[i] = id_of(i);
        rig->expected[0][i * widths[0]] = (float)i + 1;
    }
    assert_ok(mn_rows_set(task, 0, IDS, ids, rig->expected[0], false, &rig->err), &rig->err);
    mn_rows_store(task, 1);
    rig->map->term = 2;
    adopt(rig);
    AWAIT(rig, mn_rows_is_acknowledged(task));
    check_reading(rig, begin_reading(rig, 0, 0, 100, 0));

    add_random(rig, 0, 0, 5000, 0);
    mn_rows_push(task, 2, 0, plain_step());
    rig->map->term = 3;
    adopt(rig);
    add_random(rig, 0, 0, 5000, 1);
    rig->map->term = 4;
    adopt(rig);
    mn_rows_push(task, 4, 0, plain_step());
    check_reading(rig, begin_reading(rig, 0, 0, 100, 0));
    close_rig(rig);
}

static void test_a_noop_keeps_the_rows_for_the_next(void **state) {
    (void)state;
    struct rig *rig = open_rig(1, false, true, 0);
    add_random(rig, 0, 0, 5000, 1);
    mn_rows_push(rig->tasks[0], 1, 0,
                 &(Mn__Step){MN_MESSAGE(step), .has_is_noop = true, .is_noop = true});
    AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[0]));
    mn_rows_push(rig->tasks[0], 1, 1, plain_step());
    check_reading(rig, begin_reading(rig, 0, 0, 100, 0));
    close_rig(rig);
}

static void test_pulls_of_several_tables_share_one_message_a_server(void **state) {
    (void)state;
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        struct rig *rig = open_rig(1, false, is_shared, 0);
        add_random(rig, 0, 0, 2000, 1);
        add_random(rig, 0, 1, 2000, 1);
        mn_rows_push(rig->tasks[0], 1, 0, plain_step());
        AWAIT(rig, mn_rows_is_acknowledged(rig->tasks[0]));
        rig->packet_count = 0;
        struct reading readings[] = {begin_reading(rig, 0, 0, 900, 0),
                                     begin_reading(rig, 0, 1, 150, 0),
                                     begin_reading(rig, 0, 0, 7, 0)};
        for (size_t i = 0; i < MN_COUNT(readings); i++) check_reading(rig, readings[i]);
        assert_int_equal(rig->packet_count, 2 * SERVERS);
        close_rig(rig);
    }
}

static void test_a_gradient_that_is_not_finite_names_its_table(void **state) {
    (void)state;
    struct rig *rig = open_rig(1, false, true, 0);
    assert_ok(mn_rows_add(rig->tasks[0], 0, 1, &(uint64_t){3}, (float[5]){0, NAN}, &rig->err),
              &rig->err);
    mn_rows_push(rig->tasks[0], 1, 0, plain_step());
    while (tick(rig) == MN_OK) assert_false(mn_rows_is_acknowledged(rig->tasks[0]));
    mn_test_assert_contains(rig->err.text, "the gradient of narrow is NaN");
    close_rig(rig);
}

/* Each server then leads more chunks than one message can name. */
static int use_many_chunks(void **state) {
    (void)state;
    row_chunks = 1000;
    return 0;
}

static int use_few_chunks(void **state) {
    (void)state;
    row_chunks = MN_MIN_ROW_CHUNKS;
    return 0;
}

static void test_every_server_of_a_new_job_gets_its_share_of_rows(void **state) {
    (void)state;
    for (uint32_t servers = 17; servers <= MN_MAX_SERVERS; servers++) {
        assert_int_equal(mn_row_chunks_for(servers) % servers, 0);
        assert_in_range(mn_row_chunks_for(servers), MN_MIN_ROW_CHUNKS, MN_MAX_ROW_CHUNKS);
    }
    size_t counts[1000] = {0};
    for (uint64_t id = 0; id < 1000 * MN_COUNT(counts); id++) {
        counts[mn_row_chunk_of(id, MN_COUNT(counts))]++;
        /* As in the checkpoints of earlier releases. */
        assert_true(mn_row_chunk_of(id, 64) == mn_row_hash(id) >> 58);
    }
    for (size_t i = 0; i < MN_COUNT(counts); i++) assert_in_range(counts[i], 850, 1150);
}

#define WITH_MANY_CHUNKS(test)                                                                     \
    cmocka_unit_test_setup_teardown(test, use_many_chunks, use_few_chunks)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pulls_see_earlier_pushes_through_faults_and_new_maps),
        cmocka_unit_test(test_only_distinct_rows_travel_in_one_message_a_server),
        cmocka_unit_test(test_pulls_of_several_tables_share_one_message_a_server),
        cmocka_unit_test(test_the_rows_of_a_push_come_back_with_its_reply),
        cmocka_unit_test(test_rows_come_back_through_faults_though_other_pulls_end),
        cmocka_unit_test(test_a_large_push_to_one_chunk_goes_in_frames),
        cmocka_unit_test(test_pulls_for_the_next_round_wait_and_do_not_block_this_one),
        cmocka_unit_test(test_a_new_term_cancels_pulls_and_pushes),
        cmocka_unit_test(test_a_new_term_keeps_a_store_and_rows_that_are_not_sent),
        cmocka_unit_test(test_a_noop_keeps_the_rows_for_the_next),
        cmocka_unit_test(test_a_gradient_that_is_not_finite_names_its_table),
        cmocka_unit_test(test_every_server_of_a_new_job_gets_its_share_of_rows),
        WITH_MANY_CHUNKS(test_pulls_see_earlier_pushes_through_faults_and_new_maps),
        WITH_MANY_CHUNKS(test_rows_come_back_through_faults_though_other_pulls_end),
        WITH_MANY_CHUNKS(test_pulls_for_the_next_round_wait_and_do_not_block_this_one),
        WITH_MANY_CHUNKS(test_a_new_term_keeps_a_store_and_rows_that_are_not_sent),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
