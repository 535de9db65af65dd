/* The application's table, in the jobs that have one.
 *
 * Async: each ticket adds whole numbers to some rows, so a cut shows whether every earlier ticket
 * has been taken exactly once. Sync: gradients depend on the rows, which are admitted, expire
 * and may be evicted, and a cut must have, to the bit, the rows and state that an undisturbed run
 * had. */
#include <inttypes.h>
#include <xxhash.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "sim/world.h"

enum { IDS = 40, STORED_ID = 5, STORED_VALUE = 9 };

Mn__Table table_of(const struct problem *problem) {
    Mn__Table table = {MN_MESSAGE(table), .name = "rows", .width = TABLE_WIDTH,
                       .method = MONSOON_SGD};
    if (!problem->is_sync) return table;
    table.method = MONSOON_ADAM;
    table.initializer = MONSOON_NORMAL;
    table.initial_scale = 1;
    table.admit_count = 2;
    table.expiry_iterations = 6;
    if (problem->workers % 2) return table;
    table.has_max_rows = table.has_eviction = table.has_precision = true;
    table.max_rows = MN_MIN_ROW_CHUNKS - 4;
    table.eviction = MONSOON_LFU;
    table.precision = MONSOON_ROWS_BF16;
    return table;
}

static uint64_t id_of(uint64_t ticket, size_t index) {
    return mn_random_bits(ticket, index) % IDS;
}

static float share_of(uint64_t ticket, size_t index) {
    return (float)(1 + mn_random_bits(~ticket, index) % 255);
}

int load_table(struct process *task, struct mn_error *err) {
    static const uint64_t id = STORED_ID;
    static const float values[TABLE_WIDTH] = {STORED_VALUE, STORED_VALUE};
    return mn_task_store_rows(task->task, (struct mn_task_ids){0, &id, 1}, values, false, err);
}

int push_to_table(struct world *world, struct process *task, const struct monsoon_step *step,
                  struct mn_error *err) {
    struct table_work *work = &task->table_work;
    uint64_t ids[TABLE_BATCH];
    for (size_t i = 0; i < TABLE_BATCH; i++) ids[i] = id_of(task->work.ticket, i);
    struct mn_task_ids batch = {0, ids, TABLE_BATCH};
    if (!work->request)
        MN_TRY(mn_task_pull_rows(task->task, batch, false, work->rows, &work->request, err));
    MN_TRY(mn_task_wait(task->task, work->request, err));
    for (size_t i = 0; i < MN_COUNT(work->rows); i++)
        work->rows[i] =
            share_of(task->work.ticket, i) + (world->setup.problem.is_sync ? work->rows[i] : 0);
    return mn_task_push_rows(task->task, batch, work->rows, step, err);
}

/* A sum over rows, so that their order does not matter. */
static uint64_t digest_of(uint64_t id, const float *values, size_t count) {
    return XXH3_64bits_withSeed(values, count * sizeof *values, id);
}

static uint64_t digest_of_sums(uint64_t end_ticket) {
    float rows[IDS][TABLE_WIDTH] = {[STORED_ID] = {STORED_VALUE, STORED_VALUE}};
    bool exists[IDS] = {[STORED_ID] = true};
    for (uint64_t ticket = 0; ticket < end_ticket; ticket++)
        for (size_t i = 0; i < (size_t)TABLE_BATCH * TABLE_WIDTH; i++) {
            uint64_t id = id_of(ticket, i / TABLE_WIDTH);
            rows[id][i % TABLE_WIDTH] -= share_of(ticket, i);
            exists[id] = true;
        }
    uint64_t digest = 0;
    for (uint64_t id = 0; id < IDS; id++)
        if (exists[id]) digest += digest_of(id, rows[id], TABLE_WIDTH);
    return digest;
}

int check_table(struct world *world, struct process *task, struct mn_error *err) {
    struct table_work *work = &task->table_work;
    while (!work->is_read) {
        struct mn_segment page;
        MN_TRY(mn_task_read_rows(task->task, 0, true, &page, err));
        for (size_t i = 0; i < page.count; i++)
            work->digest +=
                digest_of(page.ids[i], page.values + i * page.row_values, page.row_values);
        work->is_read = page.count == 0;
    }
    uint64_t iteration = task->work.iteration, *known = &world->history->rows[iteration];
    bool is_sync = world->setup.problem.is_sync;
    if (is_sync && !world->history->is_complete && !*known) *known = work->digest;
    uint64_t expected = is_sync ? *known : digest_of_sums(iteration);
    if (expected && work->digest != expected)
        world_fail(world, "the cut of iteration %" PRIu64 " has the wrong rows", iteration);
    return MN_OK;
}
