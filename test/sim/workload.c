/* The application in every task, and the checks on what it is given.
 *
 * Async: each ticket adds small whole numbers of its own to every value, so the sums are exact, and
 * a cut shows whether each chunk has taken each earlier ticket exactly once and no other.
 * Sync: gradients depend on the weights, and every ticket and cut must see, to the bit, the weights
 * and optimizer state that an undisturbed run saw. */
#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "sim/world.h"

enum { LEARNED, RUNNING, FROZEN, TENSORS };
enum { LEARNED_VALUES = 150, FROZEN_VALUES = 5, FIRST_WEIGHT = 7 };

void declare_model(struct world *world, struct process *task) {
    const struct problem *problem = &world->setup.problem;
    Mn__Tensor *tensors[TENSORS] = {
        &(Mn__Tensor){MN_MESSAGE(tensor), .name = "learned", .count = LEARNED_VALUES,
                      .rule = MONSOON_LEARNED, .rate_scale = 1, .decay_scale = 1, .keep = 0},
        &(Mn__Tensor){MN_MESSAGE(tensor), .name = "running", .count = problem->running_values,
                      .rule = MONSOON_RUNNING, .rate_scale = 0, .decay_scale = 0,
                      .keep = problem->is_sync ? 0.5f : 1},
        &(Mn__Tensor){MN_MESSAGE(tensor), .name = "frozen", .count = FROZEN_VALUES,
                      .rule = MONSOON_FROZEN, .rate_scale = 0, .decay_scale = 0, .keep = 0}};
    Mn__Table table = table_of(problem);
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = TENSORS,
                       .tensors = tensors,
                       .method = problem->method,
                       .first_iteration = 0,
                       .end_iteration = problem->iterations,
                       .n_cut_periods = 1,
                       .cut_periods = (uint64_t[]){problem->cut_period},
                       .cut_at_start = problem->clips,
                       .has_dense_chunks = problem->chunks > 0,
                       .dense_chunks = problem->chunks,
                       .n_tables = problem->has_table,
                       .tables = (Mn__Table *[]){&table}};
    struct mn_error err;
    if (mn_task_start(task->task, &model, &err) != MN_OK) world_fail(world, "%s", err.text);
}

static float share_of(uint64_t ticket, size_t index) {
    return (float)(1 + mn_random_bits(ticket, index) % 255);
}

static void compare_with_history(struct world *world, uint64_t *known, const float *values,
                                 size_t count, const char *what, uint64_t iteration) {
    uint64_t hash = XXH3_64bits(values, count * sizeof *values);
    if (!world->history->is_complete && !known[iteration]) known[iteration] = hash;
    if (known[iteration] && known[iteration] != hash)
        world_fail(world, "the %s of iteration %" PRIu64 " differ from an undisturbed run's", what,
                   iteration);
}

static void check_sync_weights(struct world *world, struct process *task) {
    const struct mn_arrays *arrays = mn_task_arrays(task->task);
    if (world->setup.problem.is_sync)
        compare_with_history(world, world->history->weights, arrays->region->weights,
                             arrays->layout->count, "weights", task->work.iteration);
}

static void check_sums(struct world *world, struct process *task, size_t tensor, float sign) {
    const struct mn_arrays *arrays = mn_task_arrays(task->task);
    size_t offset = arrays->layout->offsets[tensor];
    for (size_t i = offset; i < offset + arrays->layout->model->tensors[tensor]->count; i++) {
        float expected = FIRST_WEIGHT;
        for (uint64_t ticket = 0; sign != 0 && ticket < task->work.iteration; ticket++)
            expected += sign * share_of(ticket, i);
        if (arrays->region->weights[i] != expected)
            world_fail(world, "at the cut of iteration %" PRIu64 ", value %zu is %g and not %g",
                       task->work.iteration, i, arrays->region->weights[i], expected);
    }
}

static int do_cut(struct world *world, struct process *task, struct mn_error *err) {
    const struct problem *problem = &world->setup.problem;
    const struct monsoon_work *work = &task->work;
    if (problem->has_table) MN_TRY(check_table(world, task, err));
    MN_TRY(mn_task_pull_state(task->task, err));
    const struct mn_arrays *arrays = mn_task_arrays(task->task);
    check_sync_weights(world, task);
    check_sums(world, task, FROZEN, 0);
    if (problem->is_sync)
        compare_with_history(world, world->history->state, arrays->state,
                             monsoon_state_count(problem->method) * arrays->layout->count,
                             "optimizer's arrays", work->iteration);
    else
        check_sums(world, task, RUNNING, 1);
    if (!problem->is_sync && problem->is_plain) check_sums(world, task, LEARNED, -1);

    if (work->iteration <= MAX_ITERATIONS) world->is_cut_done[work->iteration] = true;
    if (work->is_last_cut) world->last_cut = work->iteration;
    world->is_last_cut_done |= work->is_last_cut;
    return mn_task_finish(task->task, NULL, err);
}

/* The two tensors are pushed some time apart, so that a fault can fall between them. */
static int do_ticket(struct world *world, struct process *task, struct mn_error *err) {
    const struct problem *problem = &world->setup.problem;
    struct mn_arrays *arrays = mn_task_arrays(task->task);
    struct monsoon_step step = {.rate = 1, .gradient_scale = 1};
    if (!problem->is_plain)
        step = (struct monsoon_step){
            .rate = 0.01f, 0.9f, 0.99f, 1e-8f, 0.01f, 0, problem->clips ? 2000 : 0, 1};
    step.groups = &(struct monsoon_group){problem->is_sync ? 0.01 : 1, 0.9, 0.99, .epsilon = 1e-8};
    step.group_count = problem->has_table;
    if (task->has_pushed_first) {
        MN_TRY(mn_task_push(task->task, LEARNED, false, &step, err));
        return mn_task_finish(task->task, &(struct monsoon_result){.samples = 1}, err);
    }
    if (problem->has_table) MN_TRY(push_to_table(world, task, &step, err));
    check_sync_weights(world, task);
    for (size_t i = 0; i < arrays->layout->count; i++)
        arrays->gradients[i] = share_of(task->work.ticket, i) +
                               (problem->is_sync ? arrays->region->weights[i] / 4 : 0);
    task->has_pushed_first = true;
    task->busy_until_ms =
        world->now_ms + 1 + (int64_t)world_draw(world, (uint64_t)world->setup.step_ms);
    MN_TRY(mn_task_push(task->task, RUNNING, false, &step, err));
    return MN_ETIMEOUT;
}

static int do_load(struct world *world, struct process *task, struct mn_error *err) {
    if (world->setup.problem.has_table) MN_TRY(load_table(task, err));
    struct mn_arrays *arrays = mn_task_arrays(task->task);
    for (size_t i = 0; i < arrays->layout->count; i++) arrays->region->weights[i] = FIRST_WEIGHT;
    float *state = mn_task_state(task->task, 0, err);
    if (!state) return err->code;
    for (size_t i = 0; i < LEARNED_VALUES; i++) state[i] = 0.25f;
    return mn_task_finish(task->task, NULL, err);
}

/* After two tickets in three, it goes through the tensors as a forward pass would. */
static int await_work(struct world *world, struct process *task, struct mn_error *err) {
    const struct mn_arrays *arrays = mn_task_arrays(task->task);
    uint64_t ticket;
    bool starts_early = task->work.kind == MONSOON_TICKET && task->work.ticket % 3 != 0 &&
                        task->early != AFTER_EARLY_START;
    for (size_t i = 0; starts_early && i < arrays->layout->model->n_tensors; i++) {
        int code = mn_task_await_early(task->task, i, &ticket, err);
        if (code == MN_EWITHDRAWN) break;
        MN_TRY(code);
        if (task->early == BEFORE_EARLY_START) task->early_weight = arrays->region->weights[0];
        task->early = IN_EARLY_START;
    }
    task->early = AFTER_EARLY_START;
    MN_TRY(mn_task_next(task->task, &task->work, err));
    if (task->work.confirms_early_start && task->early_weight != arrays->region->weights[0])
        world_fail(world, "an early start was confirmed, though its weights have changed");
    task->early = BEFORE_EARLY_START;
    return MN_OK;
}

static int advance(struct world *world, struct process *task, struct mn_error *err) {
    if (task->busy_until_ms == MN_NEVER) {
        MN_TRY(await_work(world, task, err));
        task->busy_until_ms =
            world->now_ms + 1 + (int64_t)world_draw(world, (uint64_t)world->setup.step_ms);
        task->has_pushed_first = false;
        task->table_work = (struct table_work){0};
        if (task->work.kind == MONSOON_END) end_task(world, task, 0, 0);
        return MN_ETIMEOUT;
    }
    if (task->busy_until_ms > world->now_ms) return MN_ETIMEOUT;
    int code = task->work.kind == MONSOON_LOAD     ? do_load(world, task, err)
               : task->work.kind == MONSOON_TICKET ? do_ticket(world, task, err)
                                                   : do_cut(world, task, err);
    if (code != MN_OK && code != MN_EWITHDRAWN) return code;
    task->busy_until_ms = MN_NEVER;
    return MN_OK;
}

bool run_application(struct world *world, struct process *task) {
    struct mn_error err;
    int code = advance(world, task, &err);
    if (code == MN_OK || code == MN_ETIMEOUT) return code == MN_OK;
    if (!strstr(err.text, "given up") && !strstr(err.text, "were safe"))
        world_fail(world, "a task on %s failed: %s", task->machine->name, err.text);
    end_task(world, task, 1, 0);
    return false;
}

static void trace_tasks(const struct world *world) {
    for (size_t i = MN_SCHEDULER + 1; i < world->process_count; i++) {
        const struct process *task = world->processes[i];
        struct mn_error wait;
        if (task->role != TASK || task->is_dead) continue;
        mn_task_explain_wait(task->task, &wait);
        world_trace(world, "task %zu, at stage %d, is %s", i, (int)task->script.stage, wait.text);
    }
}

void check_outcome(struct world *world) {
    const struct problem *problem = &world->setup.problem;
    const Mn__JobStatus *status = world->status;
    if (!status || status->state <= MN__JOB_STATUS__STATE__RUNNING) {
        trace_tasks(world);
        world_fail(world, "no progress: stuck at iteration %" PRIu64 " (%s)",
                   status ? status->iteration : 0, status ? status->reason : "never submitted");
        return;
    }
    if (status->state == MN__JOB_STATUS__STATE__CANCELLED && world->wants_stop) return;
    /* What a user's task does after the training cannot be done again by another; and until a model
     * is declared, nothing shows that the command can be run twice. */
    if (world->setup.is_users && (strstr(status->reason, "before its outputs were safe") ||
                                  (status->end_iteration == 0 && status->iteration == 0 &&
                                   strstr(status->reason, "was killed"))))
        return;
    if (problem->has_own_data) {
        check_scripts(world);
        return;
    }
    if (status->state != MN__JOB_STATUS__STATE__SUCCEEDED)
        world_fail(world, "the job failed: %s", status->reason);
    if (!status->model_loss && !(status->has_checkpoint && status->checkpoint == status->iteration))
        world_fail(world, "the job has no checkpoint of its last iteration");
    if (!world->is_last_cut_done ||
        (!world->wants_stop &&
         (world->last_cut != problem->iterations || status->iteration != problem->iterations)))
        world_fail(world, "the job ended without its last cut");
    for (uint64_t cut = problem->cut_period; cut && cut < status->iteration;
         cut += problem->cut_period)
        if (!world->is_cut_done[cut])
            world_fail(world, "the cut of iteration %" PRIu64 " was skipped", cut);
}
