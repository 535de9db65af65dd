/* The processes of bench/serving.py. Each measuring mode prints one JSON object.
 *
 *     serving train ROWS WIDTH EPOCH_US          a task: fills a table, then trains it without end
 *     serving idle ROWS WIDTH EPOCH_US           likewise, but it only fills it
 *     serving race CLUSTER JOB ROWS WIDTH PORT   reads beside Redis's MGET, in turns
 *     serving lag CLUSTER JOB EPOCH_US           from a push to the read that shows it
 *     serving load CLUSTER JOB ROWS WIDTH RATE SECONDS BURN_US
 *                                                reads RATE times a second, or only burns as long
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"

enum { BATCH = 1000, WAIT_MS = 60000, TURNS = 10, READS_IN_TURN = 300, LAGS = 300 };
enum { ITEMS, MARKS };       /* the tables */
enum { STEPS, CLOCK };       /* the rows of the second: a count, and rank 0's latest push */
enum { CLOCK_UNIT_US = 10 }; /* so that a float is exact for two minutes */

static struct monsoon_session *session;
static struct monsoon_reader *reader;
static size_t row_count, width;

static _Noreturn void die(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    exit(1);
}

static void check(int code) {
    if (code != MONSOON_OK) die(session ? monsoon_error(session) : monsoon_reader_error(reader));
}

static uint64_t number(const char *text) {
    return strtoull(text, NULL, 10);
}

static void draw_ids(uint64_t *ids) {
    static uint64_t drawn;
    uint64_t key = mn_random_key((uint64_t)getpid(), 0);
    for (size_t i = 0; i < BATCH; i++) ids[i] = mn_random_bits(key, ++drawn) % row_count;
}

static void make_row(uint64_t id, float *row) {
    for (size_t i = 0; i < width; i++) row[i] = (float)((id + 7 * i) % 1000);
}

static int64_t cpu_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (int64_t)time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void burn(int64_t us) {
    for (int64_t end_us = cpu_us() + us; cpu_us() < end_us;) continue;
}

/* The task */

static void fill_table(uint64_t *ids, float *rows) {
    for (size_t first = 0; first < row_count; first += BATCH) {
        size_t count = MN_MIN(BATCH, row_count - first);
        for (size_t i = 0; i < count; i++) make_row(ids[i] = first + i, rows + i * width);
        check(monsoon_store_rows(session, ITEMS, ids, count, rows, false, MONSOON_FOREVER));
    }
}

/* A pull and a push of a batch, around half a millisecond of computing. */
static void take_step(uint64_t *ids, float *rows, int64_t epoch_us, bool keeps_clock) {
    static const struct monsoon_group group = {.rate = 1};
    static const struct monsoon_step step = {.groups = &group, .group_count = 1};
    static float pushed_clock;
    uint64_t request;
    draw_ids(ids);
    check(monsoon_pull_rows(session, ITEMS, ids, BATCH, rows, &request));
    check(monsoon_wait(session, request, MONSOON_FOREVER));
    burn(500);
    for (size_t i = 0; i < BATCH * width; i++) rows[i] *= 1e-6f;
    check(monsoon_push_rows(session, ITEMS, ids, BATCH, rows, &step));
    int64_t units = (mn_now_us() - epoch_us) / CLOCK_UNIT_US;
    float marks[] = {-1, pushed_clock - (float)units};
    pushed_clock = (float)units;
    check(monsoon_push_rows(session, MARKS, (uint64_t[]){STEPS, CLOCK}, 1 + keeps_clock, marks,
                            &step));
}

static void run_task(bool trains, int64_t epoch_us) {
    uint64_t ids[BATCH];
    float *rows = mn_alloc(BATCH, width * sizeof(float));
    struct monsoon_job job;
    check(monsoon_connect(&session));
    check(monsoon_job(session, &job));
    struct monsoon_table tables[] = {{"items", (uint32_t)width, .method = MONSOON_SGD},
                                     {"marks", 1, .method = MONSOON_SGD}};
    for (size_t i = 0; i < MN_COUNT(tables); i++)
        check(monsoon_declare_table(session, &tables[i], NULL));
    check(monsoon_start(session, &(struct monsoon_plan){.end_iteration = MONSOON_OPEN_END}));
    for (struct monsoon_work work;; check(monsoon_finish(session, NULL))) {
        check(monsoon_next(session, &work, MONSOON_FOREVER));
        if (work.kind == MONSOON_END) break;
        if (work.kind == MONSOON_LOAD) fill_table(ids, rows);
        if (work.kind != MONSOON_TICKET) continue;
        if (!trains) pause();
        take_step(ids, rows, epoch_us, job.rank == 0);
    }
    monsoon_close(session);
    free(rows);
}

/* Redis. This client does the least that any could: it knows the answer's size, and makes no object
 * for a row. Keys are the ids' eight bytes. */

struct redis {
    int fd;
    char *request, *answer;
};

static void exchange(const struct redis *redis, const char *end, size_t answer_bytes) {
    for (const char *at = redis->request; at < end;) {
        ssize_t sent = write(redis->fd, at, (size_t)(end - at));
        if (sent <= 0) die("cannot write to Redis");
        at += sent;
    }
    for (size_t done = 0; done < answer_bytes;) {
        ssize_t got = read(redis->fd, redis->answer + done, answer_bytes - done);
        if (got <= 0 || *redis->answer == '-') die("Redis has failed");
        done += (size_t)got;
    }
}

static char *put_key(char *at, uint64_t id) {
    return mempcpy(mempcpy(mempcpy(at, "$8\r\n", 4), &id, sizeof id), "\r\n", 2);
}

static struct redis fill_redis(uint16_t port, float *row) {
    size_t row_bytes = width * sizeof(float), room = BATCH * (row_bytes + 64);
    struct redis redis = {socket(AF_INET, SOCK_STREAM, 0), mn_alloc(room, 1), mn_alloc(room, 1)};
    struct sockaddr_in address = {AF_INET, htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (redis.fd < 0 || connect(redis.fd, (struct sockaddr *)&address, sizeof address) != 0)
        die("cannot connect to Redis");
    setsockopt(redis.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    for (size_t first = 0; first < row_count; first += BATCH) {
        size_t count = MN_MIN(BATCH, row_count - first);
        char *at = redis.request + sprintf(redis.request, "*%zu\r\n$4\r\nMSET\r\n", 2 * count + 1);
        for (size_t i = 0; i < count; i++) {
            make_row(first + i, row);
            at = put_key(at, first + i);
            at += sprintf(at, "$%zu\r\n", row_bytes);
            at = mempcpy(mempcpy(at, row, row_bytes), "\r\n", 2);
        }
        exchange(&redis, at, strlen("+OK\r\n"));
    }
    return redis;
}

static void read_redis(const struct redis *redis, const uint64_t *ids, float *rows) {
    size_t row_bytes = width * sizeof(float);
    char *at = redis->request + sprintf(redis->request, "*%d\r\n$4\r\nMGET\r\n", BATCH + 1);
    for (size_t i = 0; i < BATCH; i++) at = put_key(at, ids[i]);
    size_t head = (size_t)snprintf(NULL, 0, "*%d\r\n", BATCH),
           lead = (size_t)snprintf(NULL, 0, "$%zu\r\n", row_bytes), each = lead + row_bytes + 2;
    exchange(redis, at, head + BATCH * each);
    for (size_t i = 0; i < BATCH; i++)
        memcpy(rows + i * width, redis->answer + head + i * each + lead, row_bytes);
}

/* Measuring */

static int compare_times(const void *first, const void *second) {
    int64_t a = *(const int64_t *)first, b = *(const int64_t *)second;
    return (a > b) - (a < b);
}

static void print_times(const char *name, int64_t *times_us, size_t count) {
    qsort(times_us, count, sizeof *times_us, compare_times);
    printf("\"%s\": {\"median_us\": %" PRId64 ", \"p99_us\": %" PRId64 ", \"most_us\": %" PRId64
           "}",
           name, times_us[count / 2], times_us[count * 99 / 100], times_us[count - 1]);
}

static void race(uint16_t port) {
    static int64_t times_us[2][TURNS * READS_IN_TURN];
    uint64_t ids[BATCH];
    float *rows = mn_alloc(BATCH + 1, width * sizeof(float)), *right = rows + BATCH * width;
    struct redis redis = fill_redis(port, right);
    check(monsoon_reader_model(reader, &(struct monsoon_model){0}, WAIT_MS));
    for (size_t turn = 0; turn < 2 * TURNS; turn++)
        for (size_t i = 0; i < READS_IN_TURN; i++) {
            draw_ids(ids);
            int64_t began_us = mn_now_us();
            if (turn % 2)
                read_redis(&redis, ids, rows);
            else
                check(monsoon_reader_rows(reader, "items", ids, BATCH, rows, width, WAIT_MS));
            times_us[turn % 2][turn / 2 * READS_IN_TURN + i] = mn_now_us() - began_us;
            for (size_t row = i % 10; row < BATCH; row += 10) {
                make_row(ids[row], right);
                if (memcmp(rows + row * width, right, width * sizeof(float)) != 0)
                    die("a wrong row");
            }
        }
    printf("{");
    print_times("monsoon", times_us[0], MN_COUNT(times_us[0]));
    printf(", ");
    print_times("redis", times_us[1], MN_COUNT(times_us[1]));
    printf("}\n");
    close(redis.fd);
    free(redis.request);
    free(redis.answer);
    free(rows);
}

static float read_mark(uint64_t id) {
    float value;
    check(monsoon_reader_rows(reader, "marks", &id, 1, &value, 1, WAIT_MS));
    return value;
}

static void measure_lag(int64_t epoch_us) {
    int64_t times_us[LAGS];
    float seen = read_mark(CLOCK);
    for (size_t count = 0; count < LAGS; usleep(100)) {
        float clock = read_mark(CLOCK);
        if (clock != seen)
            times_us[count++] = mn_now_us() - epoch_us - (int64_t)clock * CLOCK_UNIT_US;
        seen = clock;
    }
    printf("{");
    print_times("lag", times_us, LAGS);
    printf("}\n");
}

static void load(int64_t rate, int64_t seconds, int64_t burn_us) {
    uint64_t ids[BATCH];
    float *rows = mn_alloc(BATCH, width * sizeof(float)), steps = read_mark(STEPS);
    int64_t began_us = mn_now_us(), first_cpu_us = cpu_us();
    for (int64_t i = 1; i <= rate * seconds; i++) {
        if (burn_us) {
            burn(burn_us);
        } else {
            draw_ids(ids);
            check(monsoon_reader_rows(reader, "items", ids, BATCH, rows, width, WAIT_MS));
        }
        int64_t early_us = began_us + i * 1000000 / rate - mn_now_us();
        if (early_us > 0) usleep((useconds_t)early_us);
    }
    if (rate == 0) sleep((unsigned)seconds);
    steps = read_mark(STEPS) - steps;
    double elapsed_s = (double)(mn_now_us() - began_us) / 1e6;
    printf("{\"steps_per_second\": %.1f, \"seconds\": %.3f, \"cpu_seconds\": %.3f}\n",
           steps / elapsed_s, elapsed_s, (double)(cpu_us() - first_cpu_us) / 1e6);
    free(rows);
}

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "";
    bool is_task = count == 5 && (strcmp(mode, "train") == 0 || strcmp(mode, "idle") == 0);
    bool races = count == 7 && strcmp(mode, "race") == 0;
    bool loads = count == 9 && strcmp(mode, "load") == 0;
    if (!is_task && !races && !loads && !(count == 5 && strcmp(mode, "lag") == 0))
        die("run bench/serving.py");
    if (is_task || races || loads) {
        row_count = number(words[is_task ? 2 : 4]);
        width = number(words[is_task ? 3 : 5]);
    }
    if (is_task) {
        run_task(strcmp(mode, "train") == 0, (int64_t)number(words[4]));
        return 0;
    }
    check(monsoon_reader_open(words[2], number(words[3]), &reader));
    if (races)
        race((uint16_t)number(words[6]));
    else if (loads)
        load((int64_t)number(words[6]), (int64_t)number(words[7]), (int64_t)number(words[8]));
    else
        measure_lag((int64_t)number(words[4]));
    monsoon_reader_close(reader);
    return 0;
}
