/* table_task FOLDER OUTPUT ITERATIONS BATCH KIND: trains one table, and exports it to OUTPUT at the
 * last cut. FOLDER has the `ids` to draw from (uint64), and perhaps a table `first` to start with.
 *
 * The KIND `sums` adds whole numbers that follow from the ticket, so its result is exact in any
 * order. `adam` has gradients that depend on the rows, with admission and expiry. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>
#include <unistd.h>

#include "client/monsoon.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { WIDTH = 16 };

struct task {
    struct monsoon_session *session;
    const uint64_t *pool;
    size_t pool_count, batch;
    bool is_adam;
    uint64_t *ids;
    float *rows;
    char *first, *first_ids;
    const char *output;
};

static int do_ticket(const struct task *task, uint64_t ticket) {
    size_t count = ticket % 7 == 3 ? 0 : task->batch;
    for (size_t i = 0; i < count; i++)
        task->ids[i] = task->pool[(ticket * 7919 + i * i) % task->pool_count];
    uint64_t request;
    MN_TRY(monsoon_pull_rows(task->session, 0, task->ids, count, task->rows, &request));
    MN_TRY(monsoon_wait(task->session, request, MONSOON_FOREVER));
    for (size_t i = 0; i < count * WIDTH; i++)
        task->rows[i] = (float)((ticket + i) % 5) - 2 + (task->is_adam ? task->rows[i] : 0);
    thrd_sleep(&(struct timespec){.tv_nsec = 4000000}, NULL); /* to leave the CPU to the test */
    struct monsoon_group group = {.rate = task->is_adam ? 0.01 : 1, 0.9, 0.999, 1e-8};
    return monsoon_push_rows(task->session, 0, task->ids, count, task->rows,
                             &(struct monsoon_step){.groups = &group, .group_count = 1});
}

static int do_work(const struct task *task, const struct monsoon_work *work) {
    if (work->kind == MONSOON_TICKET) return do_ticket(task, work->ticket);
    if (work->kind == MONSOON_LOAD && access(task->first_ids, F_OK) == 0)
        return monsoon_import_table(task->session, 0, task->first, MONSOON_FOREVER);
    if (work->kind == MONSOON_CUT && work->is_last_cut)
        return monsoon_export_table(task->session, 0, task->output, true, MONSOON_FOREVER);
    return MONSOON_OK;
}

static int train(struct task *task, uint64_t iterations) {
    struct monsoon_table table = {.name = "words", .width = WIDTH, .method = MONSOON_SGD};
    if (task->is_adam)
        table = (struct monsoon_table){"words",
                                       WIDTH,
                                       MONSOON_ADAM,
                                       0,
                                       MONSOON_NORMAL,
                                       0.1f,
                                       .seed = 3,
                                       .admit_count = 2,
                                       .expiry_iterations = 40};
    MN_TRY(monsoon_connect(&task->session));
    MN_TRY(monsoon_declare_table(task->session, &table, NULL));
    MN_TRY(monsoon_start(task->session, &(struct monsoon_plan){.end_iteration = iterations}));
    for (;;) {
        struct monsoon_work work;
        MN_TRY(monsoon_next(task->session, &work, MONSOON_FOREVER));
        if (work.kind == MONSOON_END) return MONSOON_OK;
        int code = do_work(task, &work);
        if (code == MONSOON_OK || code == MONSOON_EWITHDRAWN)
            code = monsoon_finish(task->session, NULL);
        if (code != MONSOON_EWITHDRAWN) MN_TRY(code);
    }
}

int main(int count, char **arguments) {
    if (count != 6) return 2;
    char *pool_path = mn_format("%s/ids", arguments[1]), *pool = NULL;
    size_t pool_bytes = 0, batch = strtoull(arguments[4], NULL, 10);
    struct mn_error err;
    int code = mn_file_read(pool_path, 1 << 30, &pool, &pool_bytes, &err);
    struct task task = {.pool = (const uint64_t *)pool,
                        .pool_count = pool_bytes / sizeof(uint64_t),
                        .batch = batch,
                        .is_adam = strcmp(arguments[5], "adam") == 0,
                        .ids = mn_alloc(batch, sizeof(uint64_t)),
                        .rows = mn_alloc(batch, WIDTH * sizeof(float)),
                        .first = mn_format("%s/first", arguments[1]),
                        .first_ids = mn_format("%s/first.ids.npy", arguments[1]),
                        .output = arguments[2]};
    if (code == MN_OK) code = train(&task, strtoull(arguments[3], NULL, 10));
    if (code != MN_OK)
        fprintf(stderr, "%s\n", task.session ? monsoon_error(task.session) : err.text);
    monsoon_close(task.session);
    free(task.ids);
    free(task.rows);
    free(task.first);
    free(task.first_ids);
    free(pool);
    free(pool_path);
    return code != MN_OK;
}
