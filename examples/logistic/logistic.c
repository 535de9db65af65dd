/* Sparse logistic regression over 64-bit features, whose weights live in a table on the servers.
 *
 *     cc logistic.c $(pkg-config --cflags --libs monsoon) -lm -o logistic
 *     monsoon run --workers 2 --servers 2 -- ./logistic [ITERATIONS]
 */
#include <math.h>
#include <monsoon.h>
#include <stdio.h>
#include <stdlib.h>

enum { FIELDS = 8, VALUES = 2000, BATCH = 256, IDS = BATCH * FIELDS, TEST_BATCHES = 20 };

static struct monsoon_session *session;
static uint64_t ids[IDS];
static float labels[BATCH], weights[IDS], gradients[IDS];

static void check(int code) {
    if (code == MONSOON_OK) return;
    fprintf(stderr, "logistic: %s\n", monsoon_error(session));
    exit(1);
}

static uint64_t mix(uint64_t x) {
    for (int i = 0; i < 2; i++) x = (x ^ x >> 31) * 0x9e3779b97f4a7c15u;
    return x ^ x >> 29;
}

/* Stands for reading a file. The batch follows from its number, so any task can do any ticket. */
static void read_batch(uint64_t number) {
    for (int row = 0; row < BATCH; row++) {
        double truth = 0;
        for (int field = 0; field < FIELDS; field++) {
            int at = row * FIELDS + field;
            ids[at] = mix(1 + field * VALUES + mix(number * IDS + at) % VALUES);
            truth += (double)(ids[at] % 201) - 100;
        }
        labels[row] = truth > 0;
    }
}

/* Fills in the gradients, and returns the mean loss. */
static float run_batch(uint64_t number, int *correct) {
    read_batch(number);
    check(monsoon_pull_rows(session, 0, ids, IDS, weights, NULL));
    check(monsoon_wait(session, MONSOON_EVERYTHING, MONSOON_FOREVER));
    float loss = 0;
    for (int row = 0; row < BATCH; row++) {
        float sum = 0;
        for (int field = 0; field < FIELDS; field++) sum += weights[row * FIELDS + field];
        float error = 1 / (1 + expf(-sum)) - labels[row];
        for (int field = 0; field < FIELDS; field++) gradients[row * FIELDS + field] = error;
        loss += log1pf(expf(labels[row] > 0 ? -sum : sum)) / BATCH;
        *correct += (sum > 0) == (labels[row] > 0);
    }
    return loss;
}

int main(int argc, char **argv) {
    check(monsoon_has_job() ? monsoon_connect(&session) : monsoon_embed(NULL, &session));
    struct monsoon_table table = {.name = "weights", .width = 1, .method = MONSOON_ADAGRAD};
    struct monsoon_plan plan = {.end_iteration = argc > 1 ? strtoull(argv[1], NULL, 10) : 1000};
    check(monsoon_declare_table(session, &table, NULL));
    check(monsoon_start(session, &plan));

    struct monsoon_group adagrad = {.rate = 0.3, .epsilon = 1e-8};
    struct monsoon_step step = {.groups = &adagrad, .group_count = 1};
    struct monsoon_work work;
    while (check(monsoon_next(session, &work, MONSOON_FOREVER)), work.kind != MONSOON_END) {
        struct monsoon_result result = {.samples = BATCH};
        int correct = 0;
        if (work.kind == MONSOON_TICKET) {
            result.loss = run_batch(TEST_BATCHES + work.ticket, &correct);
            check(monsoon_push_rows(session, 0, ids, IDS, gradients, &step));
        } else if (work.is_last_cut) {
            int code = monsoon_export_table(session, 0, "weights", false, MONSOON_FOREVER);
            if (code != MONSOON_EWITHDRAWN) check(code);
        }
        check(monsoon_finish(session, &result));
    }

    int correct = 0;
    for (int batch = 0; batch < TEST_BATCHES; batch++) run_batch(batch, &correct);
    printf("accuracy %.4f\n", (double)correct / (TEST_BATCHES * BATCH));
    monsoon_close(session);
    return 0;
}
