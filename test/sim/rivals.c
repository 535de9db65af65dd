/* Other jobs, which compete with the training for the workers: plain commands and frameworks' gangs
 * of drawn sizes, queues and priorities. What the scheduler stores must never exceed a worker's
 * capacity, nor give a job less than its minimum; and in the end every job must have run whole. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "scheduler/cluster/packing.h"
#include "sim/world.h"

enum { FIRST_SERIAL = 1 << 30, MEGABYTE = 1 << 20, LOOK_MS = 50 };

Mn__Resources worker_capacity(void) {
    return mn_resources(2, 4, 8 * MEGABYTE);
}

static int64_t places_for(const struct setup *setup, const Mn__Resources *needs) {
    Mn__Resources capacity = worker_capacity();
    return setup->worker_machines *
           mn_amount_fits(mn_amount_of(setup->slots, &capacity), mn_amount_of(1, needs));
}

void draw_rivals(struct world *world) {
    const struct setup *setup = &world->setup;
    for (struct rival *rival = world->rivals; rival < world->rivals + setup->rival_count; rival++) {
        rival->due_ms = world->now_ms + (int64_t)world_draw(world, 3000);
        rival->length_ms = 1 + (int64_t)world_draw(world, 900);
        rival->priority = (int32_t)world_draw(world, 3) - 1;
        rival->is_in_other_queue = world_draw(world, 3) == 0;
        rival->needs = mn_resources((uint32_t)world_draw(world, 3), (uint32_t)world_draw(world, 4),
                                    (1 + world_draw(world, 4)) * MEGABYTE);
        rival->flaw = world_draw(world, 2) ? SOUND : world_draw(world, 2) ? FLAKY : GREEDY;
        Mn__Resources doubled = rival->needs;
        doubled.memory_bytes *= 2;
        uint32_t places = (uint32_t)places_for(setup, &doubled);
        rival->is_gang = places > 1 && world_draw(world, 2);
        rival->min_workers = 1 + (uint32_t)world_draw(world, places - rival->is_gang);
        rival->workers = rival->min_workers + (uint32_t)world_draw(world, 3);
        rival->has_step = world_draw(world, 4) == 0;
    }
}

void submit_rivals(struct world *world) {
    for (uint32_t i = 0; i < world->setup.rival_count; i++) {
        struct rival *rival = &world->rivals[i];
        if (rival->record || rival->due_ms > world->now_ms) continue;
        char name[] = {(char)('a' + i), '\0'};
        Mn__Role role = {MN_MESSAGE(role), .name = "ps", .count = 1, .has_is_service = true,
                         .is_service = true};
        Mn__FollowUp step = {MN_MESSAGE(follow_up), .name = "step", .n_command = 1,
                             .command = (char *[]){"step"}};
        Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                            .name = name,
                            .n_command = 1,
                            .command = (char *[]){"program"},
                            .workers = rival->workers,
                            .servers = 1,
                            .min_workers = rival->min_workers,
                            .replicas = 1,
                            .queue = rival->is_in_other_queue ? "other" : NULL,
                            .has_priority = true,
                            .priority = rival->priority,
                            .needs = &rival->needs,
                            .has_attempts = true,
                            .attempts = 2,
                            .framework = rival->is_gang ? "gang" : NULL,
                            .n_roles = rival->is_gang,
                            .roles = (Mn__Role *[]){&role},
                            .n_steps = rival->has_step,
                            .steps = (Mn__FollowUp *[]){&step}};
        ask_scheduler(world, (Mn__Request){MN_MESSAGE(request), .serial = FIRST_SERIAL + i,
                                           .body_case = MN__REQUEST__BODY_SUBMIT, .submit = &spec});
    }
}

static struct rival *rival_of(struct world *world, const Mn__JobSpec *spec) {
    return &world->rivals[spec->name[0] - 'a'];
}

static bool are_addresses_whole(const Mn__TaskOrder *order, const char *own) {
    return order->n_addresses == order->workers + 1 &&
           strcmp(order->addresses[order->rank], own) == 0;
}

int64_t step_program(struct world *world, struct process *program) {
    struct mn_worker *worker = program->parent->worker;
    const Mn__TaskOrder *order = mn_worker_order(worker, program->slot);
    struct rival *rival = rival_of(world, order->spec);
    if (order->spec->framework) {
        char address[32];
        snprintf(address, sizeof address, "task:%" PRIu64, order->task);
        mn_worker_task_told(worker, program->slot,
                            &(Mn__TaskState){MN_MESSAGE(task_state), .address = address});
        if (order->n_addresses == 0) return world->now_ms + LOOK_MS;
        if (!are_addresses_whole(order, address))
            world_fail(world, "job %" PRIu64 " has wrong addresses", order->job);
        if (order->rank >= order->workers) return MN_NEVER;
    }
    program->busy_until_ms = MN_MIN(program->busy_until_ms, world->now_ms + rival->length_ms);
    if (world->now_ms < program->busy_until_ms) return program->busy_until_ms;

    bool is_first = order->rank == 0 && order->step == 0;
    program->was_over_memory = is_first && rival->flaw == GREEDY &&
                               order->needs->memory_bytes == rival->needs.memory_bytes;
    bool fails =
        program->was_over_memory || (is_first && rival->flaw == FLAKY && order->attempt == 1);
    if (!fails) rival->finished_ranks[order->step][order->workers] |= 1u << order->rank;
    end_task(world, program, fails, 0);
    return MN_NEVER;
}

static bool is_within(struct mn_amount amount, const struct setup *setup) {
    Mn__Resources capacity = worker_capacity();
    return mn_amount_fits(mn_amount_of(setup->slots, &capacity), amount) > 0;
}

void check_processes(struct world *world, const struct process *worker) {
    struct mn_amount sum = {0};
    for (uint32_t slot = 0; slot < world->setup.slots; slot++) {
        const Mn__TaskOrder *order = mn_worker_order(worker->worker, slot);
        if (order) mn_amount_add(&sum, 1, mn_amount_of(1, order->needs));
    }
    if (!is_within(sum, &world->setup))
        world_fail(world, "%s runs more than it can hold", worker->machine->name);
}

static void add_slots(const Mn__JobRecord *record, uint64_t worker, struct mn_amount *sum) {
    for (size_t rank = 0; record && rank < record->n_slots; rank++) {
        bool is_role =
            record->spec->n_roles && record->status->step == 0 && rank + 1 == record->n_slots;
        if (record->slots[rank]->worker && record->slots[rank]->worker->id == worker)
            mn_amount_add(sum, 1, mn_amount_of(1, is_role ? NULL : record->status->needs));
    }
}

void check_reservations(struct world *world) {
    for (size_t i = 0; i < world->machine_count; i++) {
        const struct machine *machine = &world->machines[i];
        if (machine->role != WORKER || !machine->daemon) continue;
        struct mn_amount sum = {0};
        add_slots(world->training_record, machine->daemon->id, &sum);
        for (uint32_t j = 0; j < world->setup.rival_count; j++)
            add_slots(world->rivals[j].record, machine->daemon->id, &sum);
        if (!is_within(sum, &world->setup))
            world_fail(world, "%s is booked beyond its capacity", machine->name);
    }
}

static size_t filled_slots(const Mn__JobRecord *record) {
    size_t count = 0;
    for (size_t rank = 0; rank < record->n_slots; rank++)
        count += record->slots[rank]->worker || record->slots[rank]->has_exited;
    return count;
}

void observe_record(struct world *world, uint64_t job, struct stored_record stored) {
    Mn__JobRecord *record = mn__job_record__unpack(NULL, stored.bytes, stored.data);
    Mn__JobRecord **latest =
        job == 1 ? &world->training_record : &rival_of(world, record->spec)->record;
    if (*latest && (*latest)->status->id != job)
        world_fail(world, "a repeated submission made a second job");
    bool is_gang = record->spec->framework && record->status->step == 0;
    bool is_new_grant = !*latest || (*latest)->n_slots == 0;
    if (record->n_slots && (is_gang || is_new_grant) &&
        filled_slots(record) < record->spec->min_workers + is_gang)
        world_fail(world, "job %" PRIu64 " was given less than its minimum", job);
    mn_message_free(*latest);
    *latest = record;
    struct mn_rooms rooms =
        mn_rooms_empty(mn_scheduler_roster(world->machines[0].daemon->scheduler), NULL);
    if (job > 1)
        rival_of(world, record->spec)->was_a_worker_away =
            rooms.count < world->setup.worker_machines;
    free(rooms.items);
}

bool have_rivals_ended(const struct world *world) {
    for (uint32_t i = 0; i < world->setup.rival_count; i++)
        if (!world->rivals[i].record ||
            world->rivals[i].record->status->state <= MN__JOB_STATUS__STATE__RUNNING)
            return false;
    return true;
}

static bool has_run_whole(const struct rival *rival, uint32_t step) {
    for (uint32_t workers = rival->min_workers; workers <= rival->workers; workers++)
        if (rival->finished_ranks[step][workers] == (1u << workers) - 1) return true;
    return false;
}

void check_rivals(struct world *world) {
    for (const struct rival *rival = world->rivals;
         rival < world->rivals + world->setup.rival_count; rival++) {
        const Mn__JobStatus *status = rival->record ? rival->record->status : NULL;
        /* More memory is given only as far as the workers of the moment have it. */
        if (status && rival->was_a_worker_away && strstr(status->reason, "no more to give"))
            continue;
        if (!status || status->state != MN__JOB_STATUS__STATE__SUCCEEDED)
            world_fail(world, "a rival did not succeed: %s",
                       status ? status->reason : "never submitted");
        else if (!has_run_whole(rival, 0) || (rival->has_step && !has_run_whole(rival, 1)))
            world_fail(world, "job %" PRIu64 " succeeded without all its ranks", status->id);
        else if (status->attempt != (rival->flaw == SOUND ? 1 : 2))
            world_fail(world, "job %" PRIu64 " took %" PRIu32 " attempts", status->id,
                       status->attempt);
    }
}
