/* Connections between a task and a server, through Unix sockets, and TCP and TLS on loopback. */
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/transport/connection_table.h"
#include "lib/transport/tls.h"
#include "support/unit.h"

enum { TASK = 0x1280, TASK_MASK = 0x5500, SERVER_MASK = 0x770000, JOB = 42 };
enum { HEARD_AS = TASK ^ TASK_MASK ^ SERVER_MASK, PATIENCE_MS = 60000 };

enum way { NEAR, CLEAR, ENCRYPTED, CLEAR_ON_THREADS, ENCRYPTED_ON_THREADS, WAYS };

struct pair {
    struct mn_connection_table *server, *task;
    struct mn_address address;
    bool is_near;
};

static uint64_t server_id(void) {
    return (uint64_t)getpid() << 8;
}

/* The first three are of a trusted network. */
static struct mn_cluster members, tasks, neighbours, wary_members, wary_tasks;

static int make_keys(void **state) {
    (void)state;
    struct mn_error err;
    MN_TRY(mn_cluster_make_keys(&members, &err));
    wary_members = members;
    wary_tasks = mn_cluster_for_job(&members, JOB);
    MN_TRY(mn_cluster_make_token(&members, &err));
    tasks = mn_cluster_for_job(&members, JOB);
    neighbours = mn_cluster_for_job(&members, JOB + 1);
    return MN_OK;
}

static struct mn_connection_table *new_task(const struct mn_cluster *cluster) {
    return mn_connection_table_new(
        (struct mn_connection_table_config){TASK, TASK_MASK, .cluster = cluster});
}

static struct mn_zmtp_handshake call_with(uint64_t job, const char *password, uint64_t routing_id) {
    struct mn_credentials credentials = {.job = job};
    snprintf(credentials.password, sizeof credentials.password, "%s", password);
    return mn_zmtp_call(&credentials, (struct mn_caller){.routing_id = routing_id});
}

static bool is_our_job(void *context, uint64_t job) {
    (void)context;
    return job == JOB;
}

static struct pair open_pair(enum way way) {
    bool is_wary = way == ENCRYPTED || way == ENCRYPTED_ON_THREADS;
    int threads = way >= CLEAR_ON_THREADS ? 3 : 0;
    struct pair pair = {
        mn_connection_table_new((struct mn_connection_table_config){
            server_id(), SERVER_MASK, is_wary ? &wary_members : &members, threads, is_our_job,
            NULL}),
        mn_connection_table_new((struct mn_connection_table_config){
            TASK, TASK_MASK, is_wary ? &wary_tasks : &tasks, .io_threads = threads}),
        {"127.0.0.1", 0},
        way == NEAR};
    struct mn_error err;
    mn_connection_table_listen_near(pair.server);
    assert_int_equal(mn_connection_table_listen_far(pair.server, &pair.address, NULL, &err), MN_OK);
    return pair;
}

static void close_pair(struct pair pair) {
    mn_connection_table_free(pair.task);
    mn_connection_table_free(pair.server);
}

static struct mn_packet packet_to(uint64_t peer, size_t header_bytes, size_t payload_bytes) {
    struct mn_packet packet = {peer,
                               NULL,
                               mn_alloc(header_bytes, 1),
                               header_bytes,
                               mn_alloc(payload_bytes, 1),
                               .payload_bytes = payload_bytes};
    for (size_t i = 0; i < header_bytes; i++) packet.header[i] = (uint8_t)(i % 251);
    for (size_t i = 0; i < payload_bytes; i++) ((uint8_t *)packet.payload)[i] = (uint8_t)(i % 241);
    return packet;
}

/* Returns whether the packet was taken. */
static bool ask(struct pair pair, size_t header_bytes, size_t payload_bytes) {
    struct mn_packet packet = packet_to(server_id(), header_bytes, payload_bytes);
    packet.address = mn_alloc(1, 1);
    packet.is_near = pair.is_near;
    bool is_taken = mn_connection_table_send(pair.task, &packet);
    if (!pair.is_near) mn_connection_table_send_far(pair.task, &pair.address, &packet);
    mn_packet_release(&packet);
    return is_taken || !pair.is_near;
}

static bool answer(struct pair pair, size_t header_bytes, size_t payload_bytes) {
    struct mn_packet packet = packet_to(HEARD_AS, header_bytes, payload_bytes);
    bool is_taken = mn_connection_table_send(pair.server, &packet);
    mn_packet_release(&packet);
    return is_taken;
}

static void await_either(struct pair pair) {
    struct pollfd items[] = {{mn_connection_table_fd(pair.server), POLLIN, 0},
                             {mn_connection_table_fd(pair.task), POLLIN, 0}};
    if (!mn_connection_table_is_stirred(pair.server) && !mn_connection_table_is_stirred(pair.task))
        assert_true(poll(items, 2, PATIENCE_MS) > 0);
    mn_connection_table_survey(pair.server);
    mn_connection_table_survey(pair.task);
}

static void expect(struct pair pair, const struct mn_connection_table *receiver,
                   size_t header_bytes, size_t payload_bytes) {
    bool is_server = receiver == pair.server;
    struct mn_arrival arrival;
    while (!mn_connection_table_receive(is_server ? pair.server : pair.task, &arrival)) {
        assert_false(mn_connection_table_receive(is_server ? pair.task : pair.server, &arrival));
        await_either(pair);
    }
    struct mn_packet sent = packet_to(0, header_bytes, payload_bytes);
    assert_int_equal(arrival.from, is_server ? HEARD_AS : server_id());
    assert_int_equal(arrival.is_from_caller, is_server);
    assert_int_equal(arrival.job, is_server ? JOB : 0);
    assert_int_equal(arrival.frames.header_bytes, header_bytes);
    assert_int_equal(arrival.frames.payload_bytes, payload_bytes);
    assert_int_equal(memcmp(arrival.frames.header, sent.header, header_bytes), 0);
    assert_true(!payload_bytes || memcmp(arrival.frames.payload, sent.payload, payload_bytes) == 0);
    mn_frames_release(&arrival.frames);
    mn_packet_release(&sent);
}

/* Around the edges of a short frame and of a read, and more than the sockets hold. */
static void test_packets_of_any_size_arrive_whole_and_in_order(void **state) {
    (void)state;
    const size_t sizes[] = {0, 1, 255, 256, 4080, 4096, 70001, MN_MAX_FRAME_BYTES, 3};
    enum { COUNT = MN_COUNT(sizes) };
    for (enum way way = 0; way < WAYS; way++) {
        struct pair pair = open_pair(way);
        for (size_t i = 0; i < COUNT; i++) assert_true(ask(pair, sizes[i], sizes[COUNT - 1 - i]));
        assert_true(mn_connection_table_is_backed_up(pair.task));
        for (size_t i = 0; i < COUNT; i++)
            expect(pair, pair.server, sizes[i], sizes[COUNT - 1 - i]);
        assert_false(mn_connection_table_is_backed_up(pair.task));
        for (size_t i = 0; i < COUNT; i++) assert_true(answer(pair, 9, sizes[i]));
        for (size_t i = 0; i < COUNT; i++) expect(pair, pair.task, 9, sizes[i]);
        close_pair(pair);
    }
}

/* The first packets go at once, then one in part, and the rest wait. */
static void test_spans_may_change_as_soon_as_they_are_sent(void **state) {
    (void)state;
    enum { PACKETS = 40, BYTES = 500001, CUT = 70003 };
    for (enum way way = 0; way < WAYS; way++) {
        struct pair pair = open_pair(way);
        assert_true(ask(pair, 1, 0));
        expect(pair, pair.server, 1, 0);
        for (size_t i = 0; i < PACKETS; i++) {
            struct mn_packet packet = packet_to(HEARD_AS, 9, 0), whole = packet_to(0, 0, BYTES - i);
            free(packet.payload);
            packet.payload = NULL;
            char *bytes = whole.payload;
            struct mn_outbox outbox = {.takes_loans = true};
            mn_outbox_add(&outbox, &packet);
            mn_outbox_gather(
                &outbox, (struct iovec[]){{bytes, CUT}, {0}, {bytes + CUT, BYTES - i - CUT}}, 3);
            assert_true(mn_connection_table_send(pair.server, outbox.packets));
            mn_outbox_release(&outbox);
            explicit_bzero(bytes, BYTES - i);
            mn_packet_release(&whole);
        }
        assert_true(way >= CLEAR_ON_THREADS || mn_connection_table_is_backed_up(pair.server));
        for (size_t i = 0; i < PACKETS; i++) expect(pair, pair.task, 9, BYTES - i);
        close_pair(pair);
    }
}

static void test_a_backlog_for_a_frozen_server_is_dropped(void **state) {
    (void)state;
    struct pair pair = open_pair(NEAR);
    for (int i = 0; i < 4; i++) assert_true(ask(pair, 1, MN_MAX_FRAME_BYTES));
    mn_connection_table_tidy(pair.task, mn_now_ms());
    assert_true(mn_connection_table_is_backed_up(pair.task));
    mn_connection_table_tidy(pair.task, mn_now_ms() + PATIENCE_MS);
    assert_false(mn_connection_table_is_backed_up(pair.task));
    close_pair(pair);
}

static int connect_to(const struct mn_address *address) {
    struct mn_socket_name name;
    struct mn_error err;
    assert_int_equal(mn_address_look_up(address, &name, &err), MN_OK);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&name.storage, name.size), 0);
    return fd;
}

static void test_a_handshake_and_a_message_may_come_a_byte_at_a_time(void **state) {
    (void)state;
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    struct mn_connection *connection = mn_connection_accept(
        &(struct mn_connection_config){fds[0], &members, .server = server_id()});
    struct mn_zmtp_handshake handshake = call_with(0, members.tensor_token, 77);
    size_t opens_at = handshake.size - 1;
    const uint8_t message[] = {1, 1, 'h', 2, 0, 0, 0, 0, 0, 0, 0, 2, 'p', 'q'};
    memcpy(handshake.bytes + handshake.size, message, sizeof message);
    handshake.size += sizeof message;
    struct mn_frames frames = {0};
    for (size_t i = 0; i < handshake.size; i++) {
        assert_int_equal(write(fds[1], handshake.bytes + i, 1), 1);
        assert_int_equal(mn_connection_read(connection, &frames),
                         i == opens_at             ? MN_CONNECTION_OPENED
                         : i + 1 == handshake.size ? MN_CONNECTION_MESSAGE
                                                   : MN_CONNECTION_QUIET);
    }
    assert_int_equal(mn_connection_caller(connection).routing_id, 77);
    assert_memory_equal(frames.payload, "pq", 2);
    mn_frames_release(&frames);
    mn_connection_free(connection);
    close(fds[1]);
}

/* Serves until the server has disconnected, and fails if it takes a message. */
static void expect_disconnect(struct pair pair, int fd) {
    for (ssize_t size = 1; size != 0;) {
        struct pollfd items[] = {{mn_connection_table_fd(pair.server), POLLIN, 0}, {fd, POLLIN, 0}};
        assert_true(poll(items, 2, PATIENCE_MS) > 0);
        mn_connection_table_survey(pair.server);
        assert_false(mn_connection_table_receive(pair.server, &(struct mn_arrival){0}));
        if (items[1].revents) size = read(fd, (char[256]){0}, 256) > 0;
    }
    close(fd);
}

static void test_callers_that_are_not_admitted_are_cut_off(void **state) {
    (void)state;
    struct pair pair = open_pair(CLEAR);
    struct mn_zmtp_handshake early = mn_zmtp_greeting(), boastful = early;
    boastful.size += mn_zmtp_write_head((struct mn_zmtp_head){1 << 20, .is_command = true},
                                        boastful.bytes + boastful.size);
    const struct mn_zmtp_handshake speeches[] = {
        call_with(0, members.tensor_token + 1, TASK),
        call_with(0, "", TASK),
        call_with(0, members.tensor_token, MN_SCHEDULER ^ SERVER_MASK),
        call_with(0, tasks.tensor_token, TASK),
        call_with(JOB + 1, tasks.tensor_token, TASK),
        call_with(0, mn_credentials_for(&tasks, server_id(), 0).password, TASK),
        call_with(JOB + 1, mn_credentials_for(&tasks, server_id(), 0).password, TASK),
        call_with(JOB, mn_credentials_for(&tasks, server_id() + 1, 0).password, TASK),
        call_with(JOB, mn_credentials_for(&tasks, server_id(), mn_host_id()).password, TASK),
        early,
        boastful,
        {"GET / HTTP/1.1", MN_ZMTP_GREETING_BYTES},
    };
    for (size_t i = 0; i < MN_COUNT(speeches); i++) {
        struct mn_zmtp_handshake handshake = speeches[i];
        memcpy(handshake.bytes + handshake.size, (uint8_t[]){0, 1, 'h'}, 3);
        int fd = connect_to(&pair.address);
        assert_int_equal(write(fd, handshake.bytes, handshake.size + 3), handshake.size + 3);
        expect_disconnect(pair, fd);
    }
    int silent = connect_to(&pair.address);
    await_either(pair);
    mn_connection_table_tidy(pair.server, mn_now_ms() + PATIENCE_MS);
    expect_disconnect(pair, silent);
    close_pair(pair);
}

static void test_a_near_caller_with_another_jobs_key_is_left_to_tcp_for_a_while(void **state) {
    (void)state;
    struct pair pair = open_pair(NEAR);
    mn_connection_table_free(pair.task);
    struct mn_cluster mislabelled = neighbours;
    mislabelled.job = JOB;
    pair.task = new_task(&mislabelled);
    while (ask(pair, 3, 0)) {
        mn_connection_table_survey(pair.server); /* on one host a send is there at once */
        assert_false(mn_connection_table_receive(pair.server, &(struct mn_arrival){0}));
        mn_connection_table_survey(pair.task);
        assert_false(mn_connection_table_receive(pair.task, &(struct mn_arrival){0}));
    }
    mn_connection_table_tidy(pair.task, mn_now_ms() + PATIENCE_MS);
    assert_true(ask(pair, 3, 0));
    close_pair(pair);
}

static void test_no_packet_goes_to_a_listener_without_the_servers_proof(void **state) {
    (void)state;
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    struct mn_credentials credentials = mn_credentials_for(&tasks, server_id(), 0);
    struct mn_caller caller = {.routing_id = TASK};
    struct mn_connection *connection = mn_connection_dial(
        &(struct mn_connection_config){fds[0], &tasks, .server = server_id()}, caller);
    struct mn_packet packet = packet_to(server_id(), 9, 99);
    mn_connection_queue(connection, &packet);
    const struct mn_zmtp_handshake answers[] = {
        mn_zmtp_greeting(), mn_zmtp_welcome(),
        mn_zmtp_ready(mn_credentials_for(&neighbours, server_id(), 0).proof)};
    for (size_t i = 0; i < MN_COUNT(answers); i++) {
        assert_int_equal(write(fds[1], answers[i].bytes, answers[i].size), answers[i].size);
        assert_int_equal(mn_connection_read(connection, &(struct mn_frames){0}),
                         i + 1 < MN_COUNT(answers) ? MN_CONNECTION_QUIET : MN_CONNECTION_BROKEN);
        assert_true(mn_connection_write(connection));
    }
    assert_int_equal(read(fds[1], (char[1024]){0}, 1024), mn_zmtp_call(&credentials, caller).size);
    mn_packet_release(&packet);
    mn_connection_free(connection);
    close(fds[1]);
}

static void test_answers_go_to_a_callers_newest_connection(void **state) {
    (void)state;
    struct pair pair = open_pair(CLEAR);
    assert_false(answer(pair, 1, 0));
    ask(pair, 1, 0);
    expect(pair, pair.server, 1, 0);
    struct mn_connection_table *vanished = pair.task;
    pair.task = new_task(&tasks);
    ask(pair, 2, 0);
    expect(pair, pair.server, 2, 0);
    assert_true(answer(pair, 3, 4));
    expect(pair, pair.task, 3, 4);

    mn_connection_table_disconnect_far(pair.task, server_id());
    ask(pair, 5, 0);
    expect(pair, pair.server, 5, 0);
    mn_connection_table_free(vanished);
    close_pair(pair);
}

static void test_a_server_out_of_descriptors_answers_earlier_callers_and_recovers(void **state) {
    (void)state;
    struct pair early = open_pair(NEAR), late = early;
    late.task = new_task(&tasks);
    assert_true(ask(early, 1, 0));
    expect(early, early.server, 1, 0);

    assert_true(ask(late, 2, 0));
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}), 0);
    mn_connection_table_survey(early.server);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(poll(&(struct pollfd){mn_connection_table_fd(early.server), POLLIN, 0}, 1, 0),
                     0);
    assert_non_null(strstr(mn_connection_table_take_trouble(early.server), "file descriptors"));
    assert_true(answer(early, 3, 0));
    expect(early, early.task, 3, 0);

    mn_connection_table_tidy(late.server, mn_now_ms());
    expect(late, late.server, 2, 0);
    mn_connection_table_free(late.task);
    close_pair(early);
}

/* The task's side is backed up until its connection has opened or been closed. */
static void test_tls_admits_only_a_listed_job_with_its_own_key(void **state) {
    (void)state;
    struct mn_cluster unlisted = mn_cluster_for_job(&wary_members, JOB + 1), mislabelled = unlisted;
    struct mn_cluster promoted = wary_tasks, foreign = {0};
    struct mn_error err;
    mislabelled.job = JOB;
    promoted.job = 0;
    assert_int_equal(mn_cluster_make_keys(&foreign, &err), MN_OK);
    struct mn_cluster informed = foreign;
    memcpy(informed.member.public_key, members.member.public_key, sizeof members.member.public_key);
    const struct mn_cluster *callers[] = {&unlisted, &mislabelled, &promoted,
                                          &foreign,  &informed,    &tasks};
    struct pair pair = open_pair(ENCRYPTED), stranger = pair;
    for (size_t i = 0; i < MN_COUNT(callers); i++) {
        stranger.task = new_task(callers[i]);
        ask(stranger, 3, 0);
        while (mn_connection_table_is_backed_up(stranger.task)) {
            await_either(stranger);
            assert_false(mn_connection_table_receive(pair.server, &(struct mn_arrival){0}));
            assert_false(mn_connection_table_receive(stranger.task, &(struct mn_arrival){0}));
        }
        assert_false(answer(stranger, 1, 0));
        mn_connection_table_free(stranger.task);
    }
    ask(pair, 4, 0);
    expect(pair, pair.server, 4, 0);
    close_pair(pair);
}

/* Two ends of TLS, with the test as the network between them. */
struct tunnel {
    int fds[2][2];
    struct mn_tls *caller, *server;
};

static struct tunnel open_tunnel(const struct mn_cluster *server, uint64_t id) {
    struct tunnel tunnel;
    for (int i = 0; i < 2; i++)
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, tunnel.fds[i]), 0);
    tunnel.caller = mn_tls_dial(tunnel.fds[0][0], &wary_tasks, server_id());
    tunnel.server = mn_tls_accept(tunnel.fds[1][0], server, id);
    struct mn_tls *ends[] = {tunnel.caller, tunnel.server};
    for (int turn = 0; turn < 4; turn++) {
        char bytes[4096];
        mn_tls_read(ends[turn % 2], NULL, 0);
        mn_tls_write(ends[turn % 2], NULL, 0);
        ssize_t size = read(tunnel.fds[turn % 2][1], bytes, sizeof bytes);
        if (size > 0)
            assert_int_equal(write(tunnel.fds[1 - turn % 2][1], bytes, (size_t)size), size);
    }
    return tunnel;
}

static void close_tunnel(struct tunnel tunnel) {
    mn_tls_free(tunnel.caller);
    mn_tls_free(tunnel.server);
    for (int i = 0; i < 4; i++) close(tunnel.fds[i / 2][i % 2]);
}

static void test_only_the_server_that_was_dialled_can_answer_tls(void **state) {
    (void)state;
    /* A task of the same job knows the caller's key, and the servers' public one. */
    struct mn_cluster colleague = wary_tasks;
    colleague.rights = MN_RIGHTS_MEMBER;
    memcpy(colleague.member.secret_key, colleague.own.secret_key, sizeof colleague.own.secret_key);
    struct tunnel tunnels[] = {open_tunnel(&wary_members, server_id()),
                               open_tunnel(&wary_members, server_id() + 1),
                               open_tunnel(&colleague, server_id())};
    assert_int_equal(mn_tls_job(tunnels[0].server), JOB);
    for (size_t i = 0; i < MN_COUNT(tunnels); i++) {
        assert_int_equal(mn_tls_is_open(tunnels[i].caller), i == 0);
        assert_int_equal(mn_tls_is_open(tunnels[i].server), i == 0);
        close_tunnel(tunnels[i]);
    }
}

static void test_tls_hides_values_changes_its_keys_and_notices_a_flipped_bit(void **state) {
    (void)state;
    enum { RECORDS = 70000 };
    struct tunnel tunnel = open_tunnel(&wary_members, server_id());
    char secret[] = "these are the weights", heard[sizeof secret], bytes[256];
    size_t longer_count = 0;
    for (ssize_t i = 0, usual = 0; i <= RECORDS; i++) {
        assert_int_equal(mn_tls_write(tunnel.caller, &(struct iovec){secret, sizeof secret}, 1),
                         sizeof secret);
        ssize_t size = read(tunnel.fds[0][1], bytes, sizeof bytes);
        assert_true(size > (ssize_t)sizeof secret);
        assert_null(memmem(bytes, (size_t)size, secret, 8));
        if (i == 0) usual = size;
        longer_count += size > usual;
        if (i == RECORDS) bytes[size / 2] ^= 1;
        assert_int_equal(write(tunnel.fds[1][1], bytes, (size_t)size), size);
        assert_int_equal(mn_tls_read(tunnel.server, &(struct iovec){heard, sizeof heard}, 1),
                         i < RECORDS ? (ssize_t)sizeof secret : -1);
        if (i < RECORDS) assert_string_equal(heard, secret);
    }
    assert_int_equal(longer_count, 1); /* the key update */
    close_tunnel(tunnel);
}

static size_t open_descriptors(void) {
    size_t count = 0;
    for (int fd = 0; fd < 256; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

/* Each packet's header has a size of its own. The odd ones may overtake. */
static void send_burst(struct pair pair, bool is_answer) {
    enum { PACKETS = 24 };
    for (size_t i = 0; i < PACKETS; i++) {
        struct mn_packet packet = packet_to(is_answer ? HEARD_AS : server_id(), i, MN_BULK_BYTES);
        packet.may_overtake = i % 2;
        if (is_answer)
            assert_true(mn_connection_table_send(pair.server, &packet));
        else
            mn_connection_table_send_far(pair.task, &pair.address, &packet);
        mn_packet_release(&packet);
    }
    struct mn_packet sent = packet_to(0, 0, MN_BULK_BYTES);
    for (size_t seen = 0, next_even = 0; seen != (1 << PACKETS) - 1;) {
        struct mn_arrival arrival;
        if (!mn_connection_table_receive(is_answer ? pair.task : pair.server, &arrival)) {
            assert_false(
                mn_connection_table_receive(is_answer ? pair.server : pair.task, &arrival));
            await_either(pair);
            continue;
        }
        size_t number = arrival.frames.header_bytes;
        assert_int_equal(arrival.from, is_answer ? server_id() : HEARD_AS);
        assert_int_equal(seen >> number & 1, 0);
        seen |= (size_t)1 << number;
        if (number % 2 == 0) assert_int_equal(number, 2 * next_even++);
        assert_int_equal(arrival.frames.payload_bytes, MN_BULK_BYTES);
        assert_int_equal(memcmp(arrival.frames.payload, sent.payload, MN_BULK_BYTES), 0);
        mn_frames_release(&arrival.frames);
    }
    mn_packet_release(&sent);
}

static void test_large_packets_take_a_stream_for_each_thread_and_the_rest_keep_order(void **state) {
    (void)state;
    struct pair pair = open_pair(ENCRYPTED_ON_THREADS);
    send_burst(pair, false);
    send_burst(pair, true);
    size_t before = open_descriptors();
    do {
        send_burst(pair, false);
        send_burst(pair, true);
    } while (open_descriptors() < before + 4);
    for (int i = 0; i < 8; i++) send_burst(pair, i % 2);
    assert_int_equal(open_descriptors(), before + 4); /* both ends of two more streams */

    /* A caller that dials afresh is answered on none of its old streams. */
    struct mn_connection_table *vanished = pair.task;
    pair.task = new_task(&wary_tasks);
    send_burst(pair, false);
    send_burst(pair, true);
    mn_connection_table_free(vanished);
    close_pair(pair);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_packets_of_any_size_arrive_whole_and_in_order),
        cmocka_unit_test(test_spans_may_change_as_soon_as_they_are_sent),
        cmocka_unit_test(test_tls_admits_only_a_listed_job_with_its_own_key),
        cmocka_unit_test(test_only_the_server_that_was_dialled_can_answer_tls),
        cmocka_unit_test(test_tls_hides_values_changes_its_keys_and_notices_a_flipped_bit),
        cmocka_unit_test(test_large_packets_take_a_stream_for_each_thread_and_the_rest_keep_order),
        cmocka_unit_test(test_a_backlog_for_a_frozen_server_is_dropped),
        cmocka_unit_test(test_a_handshake_and_a_message_may_come_a_byte_at_a_time),
        cmocka_unit_test(test_callers_that_are_not_admitted_are_cut_off),
        cmocka_unit_test(test_a_near_caller_with_another_jobs_key_is_left_to_tcp_for_a_while),
        cmocka_unit_test(test_no_packet_goes_to_a_listener_without_the_servers_proof),
        cmocka_unit_test(test_answers_go_to_a_callers_newest_connection),
        cmocka_unit_test(test_a_server_out_of_descriptors_answers_earlier_callers_and_recovers),
    };
    return cmocka_run_group_tests(tests, make_keys, NULL);
}
