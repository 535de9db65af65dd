/* A step on batch b adds 1 to value b of each tensor, and the outer step is a plain mean. So the
 * model shows how often each fragment has learned each batch: never more often than it was stepped
 * on, and at least once if its ticket is done. With own data, it is at least once if its task has
 * sent it.
 *
 * Half the jobs have a codec, so that the tasks follow the servers by moves. */
#include "sim/local_steps.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/plan.h"
#include "sim/world.h"

enum { OWN_STEPS = 14 };
static const float rounding = 0.04f;

void give_local_steps(struct setup *setup) {
    setup->problem.has_rounds = setup->problem.is_plain = true;
    setup->problem.is_sync = setup->has_tight_staleness = false;
    setup->problem.has_table &= !setup->problem.has_own_data;
}

static uint32_t local_steps_of(const struct world *world) {
    return 2 + world->seed % 5;
}

void declare_local_model(struct world *world, struct process *task) {
    const struct problem *problem = &world->setup.problem;
    Mn__Tensor declared[LOCAL_TENSORS], *tensors[LOCAL_TENSORS];
    for (size_t i = 0; i < LOCAL_TENSORS; i++) {
        declared[i] = (Mn__Tensor){MN_MESSAGE(tensor), .name = "counts", .count = LOCAL_VALUES};
        tensors[i] = &declared[i];
    }
    Mn__Table table = table_of(problem);
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = LOCAL_TENSORS,
                       .tensors = tensors,
                       .end_iteration = problem->has_own_data ? MN_OPEN_END : problem->iterations,
                       .n_cut_periods = !problem->has_own_data,
                       .cut_periods = (uint64_t[]){problem->cut_period},
                       .codec = world->seed / 5 % 2 ? MONSOON_BF16 : MONSOON_F32,
                       .n_tables = problem->has_table,
                       .tables = (Mn__Table *[]){&table},
                       .has_has_own_data = true,
                       .has_own_data = problem->has_own_data};
    struct monsoon_rounds rounds = {local_steps_of(world), .start_steps = world->seed % 3,
                                    .rate = 1};
    struct mn_error err;
    if (mn_task_set_rounds(task->task, &rounds, &err) != MN_OK ||
        mn_task_start(task->task, &model, &err) != MN_OK)
        world_fail(world, "%s", err.text);
    task->local = mn_alloc(1, sizeof *task->local);
}

static float *array_of(struct process *task, size_t tensor, bool is_gradient) {
    struct mn_arrays *arrays = mn_task_arrays(task->task);
    return (is_gradient ? arrays->gradients : arrays->region->weights) +
           arrays->layout->offsets[tensor];
}

/* Those below `done_below` and those that are `owed` must be in, and none from `none_from` up. */
static void check_counts(struct world *world, struct process *task, uint64_t done_below,
                         const bool *owed, uint64_t none_from) {
    const struct local_job *job = &world->local;
    for (size_t tensor = 0; tensor < LOCAL_TENSORS; tensor++)
        for (size_t batch = 0; batch < LOCAL_VALUES; batch++) {
            float value = array_of(task, tensor, false)[batch];
            bool is_due = batch < done_below || (owed && owed[batch]);
            /* A round's mean may be over a lost task and its replacement too. */
            float least = is_due ? 1 / (float)(2 * world->setup.problem.workers) : 0;
            float most = batch < none_from
                             ? (float)job->times[batch] / (float)MN_MAX(job->fewest_workers, 1)
                             : 0;
            if (!(value >= least - rounding && value <= most + rounding))
                world_fail(world, "tensor %zu has %g of batch %zu, and not between %g and %g",
                           tensor, value, batch, least, most);
        }
}

static void begin_exchange(struct process *task, int stage, enum monsoon_urgency urgency) {
    task->local->stage = stage;
    task->local->urgency = urgency;
}

static int exchange(struct world *world, struct process *task, struct mn_error *err) {
    struct local_task *local = task->local;
    for (;;) {
        struct monsoon_turn turn;
        MN_TRY(mn_task_exchange(task->task, local->urgency, &turn, err));
        if (turn.kind == MONSOON_TRAIN) break;
        for (size_t tensor = turn.first_tensor; tensor < turn.end_tensor; tensor++) {
            float *own = local->own[tensor], *gradient = array_of(task, tensor, true);
            if (turn.kind == MONSOON_GIVE) {
                memcpy(gradient, own, sizeof local->own[tensor]);
                MN_TRY(mn_task_give(task->task, tensor, err));
            } else if (turn.kind == MONSOON_MERGE) {
                for (size_t i = 0; i < LOCAL_VALUES; i++) own[i] += gradient[i];
            } else {
                memcpy(own, array_of(task, tensor, false), sizeof local->own[tensor]);
            }
        }
    }
    for (size_t i = 0; local->urgency != MONSOON_IF_DUE && i < LOCAL_VALUES; i++)
        world->local.is_sent[i] |= local->is_own[i];
    return MN_OK;
}

static void stay_busy(struct world *world, struct process *task) {
    uint64_t most_ms = world_draw(world, 60) ? (uint64_t)world->setup.step_ms : 3 * TIMEOUT_MS;
    task->busy_until_ms = world->now_ms + 1 + (int64_t)world_draw(world, most_ms);
}

static int ask(struct world *world, struct process *task, struct mn_error *err) {
    struct local_task *local = task->local;
    MN_TRY(mn_task_next(task->task, &task->work, err));
    task->table_work = (struct table_work){0};
    local->stage = STEPPING;
    if (task->work.kind == MONSOON_END) local->stage = GOING;
    if (task->work.kind == MONSOON_EXCHANGE) begin_exchange(task, SENDING, MONSOON_SEND);
    if (task->work.kind != MONSOON_TICKET) return MN_OK;
    if (world->setup.problem.has_own_data && local->steps == OWN_STEPS)
        begin_exchange(task, ENDING, MONSOON_SEND);
    else
        begin_exchange(task, EXCHANGING, world_draw(world, 16) ? MONSOON_IF_DUE : MONSOON_SEND);
    return MN_OK;
}

static int do_ticket(struct world *world, struct process *task, struct mn_error *err) {
    struct local_task *local = task->local;
    struct monsoon_step step = {.groups = &(struct monsoon_group){.rate = 1}, .group_count = 1};
    if (world->setup.problem.has_table) MN_TRY(push_to_table(world, task, &step, err));
    uint64_t batch = world->setup.problem.has_own_data ? world->local.batches++ : task->work.ticket;
    if (batch < LOCAL_VALUES) {
        for (size_t tensor = 0; tensor < LOCAL_TENSORS; tensor++) local->own[tensor][batch]++;
        world->local.times[batch]++;
        local->is_own[batch] = true;
    }
    local->steps++;
    MN_TRY(mn_task_stepped(task->task, err));
    return mn_task_finish(task->task, &(struct monsoon_result){.samples = 1}, err);
}

static int do_cut(struct world *world, struct process *task, struct mn_error *err) {
    const struct monsoon_work *work = &task->work;
    if (world->setup.problem.has_table) MN_TRY(check_table(world, task, err));
    MN_TRY(mn_task_pull_state(task->task, err));
    /* A ticket that is withdrawn before its rows are sent is dealt again, but its step stays. */
    uint64_t none_from = world->setup.problem.has_table ? LOCAL_VALUES : work->iteration;
    if (!world->setup.problem.has_own_data)
        check_counts(world, task, work->iteration, NULL, none_from);
    if (work->iteration <= MAX_ITERATIONS) world->is_cut_done[work->iteration] = true;
    if (work->is_last_cut) world->last_cut = work->iteration;
    world->is_last_cut_done |= work->is_last_cut;
    return mn_task_finish(task->task, NULL, err);
}

static int do_load(struct world *world, struct process *task, struct mn_error *err) {
    if (world->setup.problem.has_table) MN_TRY(load_table(task, err));
    /* The job begins anew, so steps that waited for its first checkpoint are forfeited. */
    for (size_t i = 0; i < LOCAL_VALUES; i++) world->local.is_sent[i] &= !task->local->is_own[i];
    memset(task->local->is_own, 0, sizeof task->local->is_own);
    const struct mn_arrays *arrays = mn_task_arrays(task->task);
    memset(arrays->region->weights, 0, arrays->layout->count * sizeof(float));
    return mn_task_finish(task->task, NULL, err);
}

static int advance(struct world *world, struct process *task, struct mn_error *err) {
    struct local_task *local = task->local;
    int code = MN_OK;
    switch (local->stage) {
    case ASKING: return ask(world, task, err);
    case SENDING:
        MN_TRY(exchange(world, task, err));
        local->stage = ASKING;
        return MN_OK;
    case EXCHANGING:
        MN_TRY(exchange(world, task, err));
        local->stage = STEPPING;
        stay_busy(world, task);
        return MN_OK;
    case STEPPING:
        code = task->work.kind == MONSOON_LOAD     ? do_load(world, task, err)
               : task->work.kind == MONSOON_TICKET ? do_ticket(world, task, err)
                                                   : do_cut(world, task, err);
        if (code != MN_OK && code != MN_EWITHDRAWN) return code;
        local->stage = ASKING;
        return MN_OK;
    case ENDING:
        MN_TRY(exchange(world, task, err));
        local->stage = MEETING_UP;
        return MN_OK;
    case MEETING_UP:
        MN_TRY(mn_task_barrier(task->task, err));
        memcpy(local->is_owed, world->local.is_sent, sizeof local->is_owed);
        begin_exchange(task, CHECKING, MONSOON_SEND_AND_FETCH);
        return MN_OK;
    case CHECKING:
        MN_TRY(exchange(world, task, err));
        for (size_t i = 0; i < LOCAL_VALUES; i++) local->is_owed[i] &= world->local.is_sent[i];
        check_counts(world, task, 0, local->is_owed, LOCAL_VALUES);
        world->local.was_read = true;
        local->stage = GOING;
        return MN_OK;
    case GOING: MN_TRY(mn_task_leave(task->task, err));
    }
    end_task(world, task, 0, 0);
    return MN_ETIMEOUT;
}

bool run_local_steps(struct world *world, struct process *task) {
    uint32_t workers = mn_task_inspect(task->task).report->rounds->period / local_steps_of(world);
    uint32_t *fewest = &world->local.fewest_workers;
    if (task->local->steps > 0 && (*fewest == 0 || workers < *fewest)) *fewest = workers;
    if (task->busy_until_ms != MN_NEVER && task->busy_until_ms > world->now_ms) return false;
    struct mn_error err;
    int code = advance(world, task, &err);
    if (code == MN_OK || code == MN_ETIMEOUT) return code == MN_OK;
    if (!strstr(err.text, "given up") && !strstr(err.text, "were safe") &&
        !strstr(err.text, "is kept"))
        world_fail(world, "a task on %s failed: %s", task->machine->name, err.text);
    end_task(world, task, 1, 0);
    return false;
}

bool is_each_batch_once(const struct world *world) {
    for (size_t i = 0; i < LOCAL_VALUES; i++)
        if (world->local.times[i] > 1) return false;
    return true;
}
