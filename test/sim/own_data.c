/* Each rank trains on its own number of batches for two epochs, with a barrier after each and long
 * pauses here and there. It then leaves, waits for the others, and reads the model.
 *
 * A rank pushes only to values and a row of its own, so the model counts each rank's pushes. None
 * may ever count twice. In async mode none that was confirmed may be missing, unless all tasks were
 * started again; in sync mode, a job that lost no task must end with exactly the means of its
 * rounds. That holds whatever becomes of the servers and the scheduler, and for the last checkpoint
 * too. The job may stop for lost steps only if it has lost a task or a disk as well.
 *
 * Whatever is lost, each push and each addition is on all of the model or on none. So in the end
 * all of a rank's values are equal, and so is its row. */
#include "sim/own_data.h"

#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <xxhash.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/plan.h"
#include "proto/state.pb-c.h"
#include "sim/world.h"

enum { EPOCHS = 2, VALUES = 192, SHARE = 6 /* which any number of ranks divides */ };

static const uint64_t ids[OWN_RANKS] = {0, 1, 2};

void give_own_data(struct setup *setup) {
    struct problem *problem = &setup->problem;
    problem->has_own_data = problem->is_plain = true;
    setup->slots = problem->workers;
    setup->rival_count = 0;
    setup->is_users = true;
}

static uint32_t batches_of(uint32_t rank) {
    return 4 + rank * 5 % 7;
}

static bool has_table(const struct world *world) {
    return world->seed % 2 == 0;
}

/* Rows take none, and one may be lost with a shard. */
static bool makes_additions(const struct world *world) {
    return world->seed % 4 == 1 && !world->setup.problem.is_sync && world->setup.replicas > 1;
}

/* Now and then a task dies just after one of its messages, which a blind kill seldom hits. */
static bool dies_in_push(struct world *world, const struct process *task) {
    bool is_pushing = mn_task_inspect(task->task).report->custody->is_pushing;
    return is_pushing && world->seed % 5 < 2 && world->own.aimed_kills < 2 &&
           world_draw(world, 60) == 0 && ++world->own.aimed_kills;
}

void declare_own_model(struct world *world, struct process *task) {
    Mn__Tensor *tensors[] = {&(Mn__Tensor){MN_MESSAGE(tensor), .name = "first", .count = VALUES / 3,
                                           .rule = MONSOON_LEARNED},
                             &(Mn__Tensor){MN_MESSAGE(tensor), .name = "second",
                                           .count = 2 * VALUES / 3, .rule = MONSOON_LEARNED}};
    Mn__Table *table =
        &(Mn__Table){MN_MESSAGE(table), .name = "rows", .width = 1, .method = MONSOON_SGD};
    Mn__Model model = {MN_MESSAGE(model),
                       .n_tensors = 2,
                       .tensors = tensors,
                       .method = MONSOON_SGD,
                       .end_iteration = MN_OPEN_END,
                       .n_tables = has_table(world),
                       .tables = &table,
                       .has_has_own_data = true,
                       .has_own_data = true};
    struct mn_error err;
    if (mn_task_start(task->task, &model, &err) != MN_OK) world_fail(world, "%s", err.text);
    world->own.tasks++;
    for (uint32_t rank = 0; rank < OWN_RANKS; rank++)
        world->own.did_one_start_late |= world->own.begun[rank] > 0;
}

static void observe_map(struct own_data *own, const Mn__ShardMap *map) {
    own->was_rebuilt |= map && map->era > 1;
    if (!map || map->term <= own->latest_term) return;
    own->terms++;
    own->latest_term = map->term;
    if (map->era != own->latest_era) memset(own->round_weights, 0, sizeof own->round_weights);
    own->latest_era = map->era;
}

static Mn__JobRecord *stored_record(const struct world *world) {
    const struct stored_record *stored = &world->machines[0].records[1];
    return mn__job_record__unpack(NULL, stored->bytes, stored->data);
}

static bool is_undisturbed(const struct world *world) {
    const struct own_data *own = &world->own;
    Mn__JobRecord *record = stored_record(world);
    bool is_one_lost = false;
    for (size_t i = 0; i < record->detail->n_tasks; i++)
        is_one_lost |= record->detail->tasks[i]->state > MN__TASK_STATUS__STATE__SUCCEEDED;
    mn_message_free(record);
    return !is_one_lost && own->tasks == world->setup.problem.workers && !own->did_one_start_late;
}

static void check_round(struct world *world, struct process *task) {
    uint64_t hash =
        XXH3_64bits(mn_task_arrays(task->task)->region->weights, VALUES * sizeof(float));
    uint64_t *known = &world->own.round_weights[task->work.iteration % OWN_ROUNDS];
    if (!world->setup.problem.is_sync ||
        mn_task_inspect(task->task).map->era != world->own.latest_era)
        return;
    if (*known && *known != hash)
        world_fail(world, "tasks saw different weights in round %" PRIu64, task->work.iteration);
    *known = hash;
}

static float sum_of_means(uint32_t rank, uint32_t workers) {
    uint32_t sum = 0;
    for (uint32_t batch = 0; batch < batches_of(rank); batch++) {
        uint32_t present = 1;
        for (uint32_t other = 0; other < workers; other++)
            present += other != rank && batch < batches_of(other);
        sum += SHARE / present;
    }
    return (float)(EPOCHS * sum);
}

static void check_count(struct world *world, const uint64_t *confirmed, bool is_calm, uint32_t rank,
                        float value) {
    struct own_data *own = &world->own;
    const struct setup *setup = &world->setup;
    float least = 0, most = (float)(SHARE * own->begun[rank]);
    if (setup->problem.is_sync && is_calm && rank < setup->problem.workers)
        least = most = sum_of_means(rank, setup->problem.workers);
    if (!setup->problem.is_sync && !setup->has_tight_staleness)
        least = SHARE * (float)MN_MIN(confirmed[rank], own->confirmed[rank]);
    own->was_exact |= least == most && most > 0;
    if (!(value >= least && value <= most))
        world_fail(world, "the pushes of rank %u add up to %g, and not to between %g and %g", rank,
                   value, least, most);
}

static bool are_whole(const float *values) {
    for (uint32_t i = OWN_RANKS; i < VALUES; i++)
        if (values[i] != values[i % OWN_RANKS]) return false;
    return true;
}

/* A replacement may still be pushing during a read, but not during the last to begin. */
static void check_wholeness(struct world *world, struct process *task) {
    if (task->script.read != world->own.reads) return;
    const float *weights = mn_task_arrays(task->task)->region->weights;
    world->own.was_last_read_torn = !are_whole(weights);
    for (uint32_t rank = 0; has_table(world) && rank < OWN_RANKS; rank++)
        world->own.was_last_read_torn |= task->script.rows[rank] != weights[rank];
}

static void check_model(struct world *world, struct process *task) {
    check_wholeness(world, task);
    bool is_calm = is_undisturbed(world);
    for (uint32_t i = 0; i < VALUES; i++)
        check_count(world, task->script.least, is_calm, i % OWN_RANKS,
                    mn_task_arrays(task->task)->region->weights[i]);
    for (uint32_t rank = 0; has_table(world) && rank < OWN_RANKS; rank++)
        check_count(world, task->script.least, is_calm, rank, task->script.rows[rank]);
    world->own.was_read = true;
}

void observe_note(struct world *world, const char *note) {
    world->own.rebuilds += strstr(note, "is rebuilt from the tasks") != NULL;
    if (!strstr(note, "start again")) return;
    memset(world->own.confirmed, 0, sizeof world->own.confirmed);
    memset(world->local.is_sent, 0, sizeof world->local.is_sent);
}

/* Nobody else can know of the steps that it had yet to report. */
void observe_death(struct world *world, const struct process *task) {
    uint64_t *confirmed = &world->own.confirmed[mn_task_inspect(task->task).config->rank];
    const Mn__TaskReport *report = mn_task_inspect(task->task).report;
    for (size_t i = 0; task->local && i < LOCAL_VALUES; i++)
        if (task->local->is_own[i] && report->n_facts + report->rounds->stepped->n_offsets > 0)
            world->local.is_sent[i] = false;
    for (size_t i = 0; i < report->n_facts; i++)
        *confirmed -= report->facts[i]->totals && *confirmed > 0;
}

static void stay_busy(struct world *world, struct process *task) {
    bool evaluates = world_draw(world, 12) == 0;
    uint64_t most_ms = evaluates ? 2 * TIMEOUT_MS : (uint64_t)world->setup.step_ms;
    task->busy_until_ms = world->now_ms + 1 + (int64_t)world_draw(world, most_ms);
}

static void confirm_push(struct world *world, struct process *task) {
    /* A task that has been given up, and does not know it yet, pushes tickets that are no-ops. */
    Mn__JobRecord *record = stored_record(world);
    const struct mn_task_config *config = mn_task_inspect(task->task).config;
    if (config->rank < record->n_slots && record->slots[config->rank]->task == config->task)
        world->own.confirmed[config->rank] += task->script.has_unconfirmed_push;
    mn_message_free(record);
    task->script.has_unconfirmed_push = false;
}

static void end_batch(struct world *world, struct process *task) {
    struct script *script = &task->script;
    uint32_t rank = mn_task_inspect(task->task).config->rank;
    script->stage = script->batch < batches_of(rank) ? FETCHING : MEETING;
    /* Some come to the barrier with a ticket in hand, and some straight from their last push. */
    if ((world->seed + rank) % 2) script->stage = FETCHING;
    if (world_draw(world, 8) == 0) stay_busy(world, task);
}

static int fetch(struct world *world, struct process *task, struct mn_error *err) {
    struct script *script = &task->script;
    MN_TRY(mn_task_next(task->task, &task->work, err));
    if (task->work.kind == MONSOON_END) {
        script->stage = LEAVING;
        return MN_OK;
    }
    if (task->work.kind == MONSOON_LOAD)
        memset(mn_task_arrays(task->task)->region->weights, 0, VALUES * sizeof(float));
    if (task->work.kind != MONSOON_TICKET) return mn_task_finish(task->task, NULL, err);
    confirm_push(world, task);
    check_round(world, task);
    script->stage =
        script->batch < batches_of(mn_task_inspect(task->task).config->rank) ? COMPUTING : MEETING;
    if (script->stage == COMPUTING && makes_additions(world) && script->batch % 2) {
        uint32_t rank = mn_task_inspect(task->task).config->rank;
        for (uint32_t i = 0; i < VALUES; i++)
            mn_task_arrays(task->task)->gradients[i] = i % OWN_RANKS == rank ? SHARE : 0;
        world->own.begun[rank]++;
        script->stage = ADDING;
    }
    stay_busy(world, task);
    return MN_OK;
}

/* The two tensors are pushed some time apart, so that a fault can fall between them. */
static int push(struct world *world, struct process *task, struct mn_error *err) {
    struct script *script = &task->script;
    uint32_t rank = mn_task_inspect(task->task).config->rank;
    struct monsoon_step step = {.groups = &(struct monsoon_group){.rate = 1}, .group_count = 1};
    enum mn_push_kind kind = script->batch % 3 ? MN_PUSH_AND_PULL : MN_PUSH_ALONE;
    if (script->stage == COMPUTING) {
        for (uint32_t i = 0; i < VALUES; i++)
            mn_task_arrays(task->task)->gradients[i] = i % OWN_RANKS == rank ? -SHARE : 0;
        world->own.begun[rank]++;
        script->stage = PUSHING;
        task->busy_until_ms = world->now_ms + 1 + (int64_t)world_draw(world, 20);
        return mn_task_push(task->task, 1, kind, &step, err);
    }
    MN_TRY(mn_task_push(task->task, 0, kind, &step, err));
    if (has_table(world))
        MN_TRY(mn_task_push_rows(task->task, (struct mn_task_ids){0, &ids[rank], 1},
                                 &(float){-SHARE}, &step, err));
    script->batch++;
    script->has_unconfirmed_push = true;
    end_batch(world, task);
    return mn_task_finish(task->task, NULL, err);
}

static int meet(struct world *world, struct process *task, struct mn_error *err) {
    struct script *script = &task->script;
    uint32_t *arrivals = world->own.arrivals, rank = mn_task_inspect(task->task).config->rank;
    arrivals[rank] = MN_MAX(arrivals[rank], script->epoch + 1);
    MN_TRY(mn_task_barrier(task->task, err));
    confirm_push(world, task);
    for (uint32_t other = 0; other < world->setup.problem.workers; other++)
        if (arrivals[other] <= script->epoch && !world->wants_stop && is_undisturbed(world))
            world_fail(world, "rank %u passed a barrier before rank %u came to it", rank, other);
    script->batch = 0;
    script->stage = ++script->epoch < EPOCHS ? FETCHING : LEAVING;
    return MN_OK;
}

static int advance(struct world *world, struct process *task, struct mn_error *err) {
    struct script *script = &task->script;
    switch (script->stage) {
    case FETCHING: return fetch(world, task, err);
    case ADDING:
        MN_TRY(mn_task_add(task->task, (size_t[]){0, 1}, 2, err));
        script->stage = COMPUTING;
        return MN_OK;
    case COMPUTING:
    case PUSHING: return push(world, task, err);
    case MEETING: return meet(world, task, err);
    case LEAVING:
        MN_TRY(mn_task_leave(task->task, err));
        script->stage = PARTING;
        return MN_OK;
    case PARTING:
        MN_TRY(mn_task_barrier(task->task, err));
        if (world->wants_stop) break;
        memcpy(script->least, world->own.confirmed, sizeof script->least);
        script->stage = READING;
        script->read = ++world->own.reads;
        if (has_table(world))
            MN_TRY(mn_task_pull_rows(task->task, (struct mn_task_ids){0, ids, OWN_RANKS}, false,
                                     script->rows, NULL, err));
        return mn_task_pull(task->task, NULL, err);
    case READING:
        MN_TRY(mn_task_wait(task->task, MONSOON_EVERYTHING, err));
        check_model(world, task);
    }
    end_task(world, task, 0, 0);
    return MN_ETIMEOUT;
}

bool run_script(struct world *world, struct process *task) {
    if (dies_in_push(world, task)) {
        world_trace(world, "* a task is killed in its push");
        world_send(world, task);
        end_task(world, task, 0, SIGKILL);
        return false;
    }
    observe_map(&world->own, mn_task_inspect(task->task).map);
    observe_map(&world->own, mn_task_inspect(task->task).next_map);
    if (task->busy_until_ms != MN_NEVER && task->busy_until_ms > world->now_ms) return false;
    struct mn_error err;
    int code = advance(world, task, &err);
    if (code == MN_OK || code == MN_ETIMEOUT) return code == MN_OK;
    if (code != MN_ECLUSTER || !(strstr(err.text, "given up") || strstr(err.text, "were safe") ||
                                 strstr(err.text, "is kept")))
        world_fail(world, "a task on %s failed: %s", task->machine->name, err.text);
    end_task(world, task, 1, 0);
    return false;
}

static const struct stored_plane *find_weights(const struct world *world,
                                               const Mn__Checkpoint *checkpoint, uint32_t chunk) {
    for (size_t i = 0; i < world->machine_count; i++)
        for (size_t j = 0; j < world->machines[i].plane_count; j++) {
            const struct stored_plane *plane = &world->machines[i].planes[j];
            if (plane->name.checkpoint == checkpoint->id && plane->is_committed &&
                plane->chunk == chunk && plane->plane == 0)
                return plane;
        }
    return NULL;
}

static void check_last_checkpoint(struct world *world) {
    Mn__JobRecord *record = stored_record(world);
    bool is_calm = is_undisturbed(world) && !world->wants_stop;
    float values[VALUES] = {0};
    for (uint32_t chunk = 0, at = 0; at < VALUES && !*world->failure; chunk++) {
        const struct stored_plane *plane =
            record->n_checkpoints ? find_weights(world, record->checkpoints[0], chunk) : NULL;
        if (!plane) world_fail(world, "the job has succeeded, and no disk has its last weights");
        for (size_t i = 0; plane && i < plane->bytes / sizeof(float); i++, at++) {
            values[at] = ((const float *)plane->data)[i];
            check_count(world, world->own.confirmed, is_calm, at % OWN_RANKS, values[at]);
        }
    }
    if (!are_whole(values)) world_fail(world, "its last checkpoint has only part of a push");
    mn_message_free(record);
}

void check_scripts(struct world *world) {
    const Mn__JobStatus *status = world->status;
    bool has_lost_steps = strstr(status->reason, "is kept") || strstr(status->reason, "were lost");
    world->own.has_lost_steps = has_lost_steps;
    if (strstr(status->reason, "only part of the model") && !world->own.was_rebuilt)
        world_fail(world, "the job failed, though it lost no shard: %s", status->reason);
    if (has_lost_steps && (world->has_disk_failed || !is_undisturbed(world))) return;
    if (status->state != MN__JOB_STATUS__STATE__SUCCEEDED)
        world_fail(world, "the job failed: %s", status->reason);
    if (!world->own.was_read && !world->local.was_read && !world->wants_stop)
        world_fail(world, "nobody read the model");
    if (world->own.was_last_read_torn && !world->wants_stop)
        world_fail(world, "it has succeeded with a push on only part of the model");
    if (status->model_loss && !world->has_disk_failed)
        world_fail(world, "its last weights were not kept: %s", status->model_loss);
    if (!status->model_loss && world->own.was_read) check_last_checkpoint(world);
}
