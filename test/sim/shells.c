/* What stands in for each role's shell, and for the person who submits the job. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "sim/world.h"

enum { WATCH_MS = 250, SMALL_LOG_BYTES = 8000 /* a few pushes */ };

static void wake_at(struct world *world, struct process *process, int64_t at_ms) {
    at_ms = MN_MAX(at_ms, world->now_ms);
    if (at_ms >= process->timer_ms) return;
    process->timer_ms = at_ms;
    world_schedule(world, (struct scheduled){at_ms, .what = TIMER, .process = process});
}

static struct process *spawn(struct world *world, enum role role, struct machine *machine) {
    struct process *process = mn_alloc(1, sizeof *process);
    *process = (struct process){role == SCHEDULER ? MN_SCHEDULER : world->process_count, role,
                                machine, .timer_ms = MN_NEVER, .busy_until_ms = MN_NEVER};
    wake_at(world, process, world->now_ms + (int64_t)world_draw(world, 30));
    return MN_APPEND(world->processes, world->process_count, process);
}

static const uint8_t *read_record(void *machine, uint64_t job, size_t *bytes) {
    const struct stored_record *record = &((struct machine *)machine)->records[job];
    *bytes = record->bytes;
    return record->data;
}

static void start_scheduler(struct world *world, struct process *process) {
    struct machine *machine = process->machine;
    process->scheduler = mn_scheduler_new(
        &(struct mn_scheduler_config){machine->name, machine->name, 1, world->now_ms, TIMEOUT_MS,
                                      (uint64_t)world->process_count << 32,
                                      .least_size = world->setup.is_paced ? MN_MAX_WORKERS : 0,
                                      .read_record = read_record, .reader_context = machine});
    struct mn_error err;
    for (uint64_t job = 1; job < MN_COUNT(machine->records); job++) {
        const struct stored_record *record = &machine->records[job];
        if (record->data &&
            mn_scheduler_load(process->scheduler, job, record->data, record->bytes, &err) != MN_OK)
            world_fail(world, "recall: %s", err.text);
    }
}

void start_daemon(struct world *world, struct machine *machine) {
    struct process *process = machine->daemon = spawn(world, machine->role, machine);
    struct mn_membership membership = {
        .host = machine->name, .pid = (uint32_t)process->id, .scheduler_address = "scheduler"};
    world_trace(world, "%s starts as %" PRIu64, machine->name, process->id);
    if (machine->role == SCHEDULER) start_scheduler(world, process);
    if (machine->role == WORKER) {
        process->worker = mn_worker_new(&(struct mn_worker_config){membership, world->setup.slots,
                                                                   .capacity = worker_capacity()});
        process->slots = mn_alloc(world->setup.slots, sizeof *process->slots);
    }
    if (machine->role == SERVER) {
        struct mn_server_config config = {membership, process->id,    machine->name,
                                          SIZE_MAX,   mn_region_open, .has_disk = true};
        struct mn_part_name *found = reboot_disk(machine, &config.found_part_count);
        config.found_parts = found;
        /* On these servers no row stays in memory, so their shards take turns. */
        if (world->setup.problem.has_table && (world->seed + process->id) % 3 == 0) {
            config.spill_folder = P_tmpdir;
            config.row_memory_bytes = 1;
        }
        process->server = mn_server_new(&config);
        free(found);
    }
}

static void kill_task(struct world *world, struct process *task) {
    if (!task || task->is_dead) return;
    if (task->role == TASK && world->setup.problem.has_own_data) observe_death(world, task);
    task->is_dead = true;
    if (task->role == TASK) mn_task_free(task->task);
    free(task->local);
    task->local = NULL;
}

void kill_process(struct world *world, struct process *process) {
    if (process->role == TASK || process->role == PROGRAM) kill_task(world, process);
    if (process->is_dead) return;
    process->is_dead = true;
    if (process->role == SCHEDULER) mn_scheduler_free(process->scheduler);
    if (process->role == SERVER) mn_server_free(process->server);
    if (process->role != WORKER) return;
    for (uint32_t slot = 0; slot < world->setup.slots; slot++)
        kill_task(world, process->slots[slot]);
    mn_worker_free(process->worker);
    free(process->slots);
}

void end_task(struct world *world, struct process *task, uint32_t exit_status, uint32_t signal) {
    if (task->is_dead) return;
    kill_task(world, task);
    world_schedule(world, (struct scheduled){world->now_ms + 1, .what = TASK_ENDED,
                                             .process = task->parent, .slot = task->slot,
                                             .exit_status = exit_status, .signal = signal,
                                             .was_over_memory = task->was_over_memory});
}

static int64_t read_meter(const struct world *world) {
    struct timespec now = {0};
    if (world->costs) clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void charge(struct world *world, enum role role, int64_t since_ns) {
    if (world->costs) world->costs->ns[role] += read_meter(world) - since_ns;
}

static int64_t step_scheduler(struct world *world, struct process *process,
                              const struct mn_event *event) {
    mn_scheduler_step(process->scheduler, event, &world->outbox);
    uint64_t job;
    for (struct stored_record record;
         (record.data = mn_scheduler_next_record(process->scheduler, &job, &record.bytes));) {
        if (job > 1 + world->setup.rival_count) {
            world_fail(world, "a repeated submission made a second job");
            free(record.data);
            continue;
        }
        free(process->machine->records[job].data);
        process->machine->records[job] = record;
        if (world->setup.rival_count) observe_record(world, job, record);
    }
    for (struct mn_news news; mn_scheduler_next_news(process->scheduler, &news);)
        if (news.kind == MN_NEWS_NOTE && news.job == 1) observe_note(world, news.text);
    if (world->setup.rival_count) check_reservations(world);
    return mn_scheduler_deadline_ms(process->scheduler);
}

static int64_t step_server(struct world *world, struct process *process,
                           const struct mn_event *event) {
    struct machine *machine = process->machine;
    mn_server_step(process->server, event, &world->outbox);
    for (struct mn_disk_request *request;
         (request = mn_server_next_disk_request(process->server));) {
        machine->disk_busy_until_ms =
            MN_MAX(machine->disk_busy_until_ms, world->now_ms) + (int64_t)world_draw(world, 10);
        world_schedule(world, (struct scheduled){machine->disk_busy_until_ms, .what = DISK_DONE,
                                                 .process = process, .request = request});
    }
    for (struct mn_turn *turn; (turn = mn_server_next_turn(process->server));)
        world_schedule(world,
                       (struct scheduled){world->now_ms + (int64_t)world_draw(world, 5),
                                          .what = DISK_DONE, .process = process, .turn = turn});
    return mn_server_deadline_ms(process->server);
}

static int64_t step_worker(struct world *world, struct process *process,
                           const struct mn_event *event) {
    mn_worker_step(process->worker, event, &world->outbox);
    for (struct mn_worker_action action; mn_worker_next_action(process->worker, &action);) {
        if (!action.order) {
            end_task(world, process->slots[action.slot], 0, SIGKILL);
            continue;
        }
        struct process *task = process->slots[action.slot] =
            spawn(world, action.order->job == 1 ? TASK : PROGRAM, process->machine);
        task->parent = process;
        task->slot = action.slot;
        check_processes(world, process);
        if (task->role == PROGRAM) continue;
        task->task = mn_task_new(
            &(struct mn_task_config){.job = action.order->job,
                                     action.order->task,
                                     action.order->rank,
                                     (uint32_t)getpid(),
                                     .row_log_bytes = world->seed % 3 ? 0 : SMALL_LOG_BYTES});
        const struct problem *problem = &world->setup.problem;
        (problem->has_rounds     ? declare_local_model
         : problem->has_own_data ? declare_own_model
                                 : declare_model)(world, task);
    }
    return mn_worker_deadline_ms(process->worker);
}

static int64_t step_task(struct world *world, struct process *process,
                         const struct mn_event *event) {
    mn_task_step(process->task, event, &world->outbox);
    for (bool has_acted = true; has_acted;) {
        has_acted = (process->local                      ? run_local_steps
                     : world->setup.problem.has_own_data ? run_script
                                                         : run_application)(world, process);
        if (process->is_dead) return MN_NEVER;
        mn_task_step(process->task, &(struct mn_event){.now_ms = world->now_ms}, &world->outbox);
    }
    int64_t busy_until_ms =
        process->busy_until_ms > world->now_ms ? process->busy_until_ms : MN_NEVER;
    return MN_MIN(mn_task_deadline_ms(process->task), busy_until_ms);
}

void ask_scheduler(struct world *world, Mn__Request request) {
    if (!request.serial) request.serial = ++world->request_serial + 1;
    mn_outbox_send(&world->outbox, MN_SCHEDULER, MN_ENVELOPE(REQUEST, request, &request));
    world_send(world, world->machines[world->machine_count - 1].daemon);
}

static void submit(struct world *world) {
    const struct setup *setup = &world->setup;
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .name = "simulated",
                        .n_command = 1,
                        .command = (char *[]){"task"},
                        .is_builtin = !setup->is_users,
                        .workers = setup->problem.workers,
                        .min_workers = setup->problem.has_own_data ? setup->problem.workers : 1,
                        .servers = setup->servers,
                        .min_servers = setup->servers,
                        .replicas = setup->replicas,
                        .is_sync = setup->problem.is_sync,
                        .is_plain_async = setup->problem.is_plain,
                        .has_staleness_bound =
                            setup->has_tight_staleness || setup->problem.has_own_data,
                        .staleness_bound = setup->has_tight_staleness ? 1 : UINT32_MAX,
                        .allow_shared_memory = setup->shares_memory,
                        .checkpoint_period_ms = setup->checkpoint_period_ms};
    ask_scheduler(world, (Mn__Request){MN_MESSAGE(request), .serial = 1,
                                       .body_case = MN__REQUEST__BODY_SUBMIT, .submit = &spec});
}

static int64_t step_person(struct world *world, const struct mn_event *event) {
    const Mn__Response *response = event->message ? event->message->response : NULL;
    if (response && response->body_case == MN__RESPONSE__BODY_JOB && response->job->id == 1 &&
        response->serial > world->status_serial) {
        world->status_serial = response->serial;
        mn_message_free(world->status);
        world->status = mn_message_copy(response->job);
    }
    if (response) return MN_NEVER;
    Mn__Watch watch = {MN_MESSAGE(watch), .job = 1, .notes_seen = UINT64_MAX};
    if (world->status) submit_rivals(world);
    if (!world->status)
        submit(world);
    else if (world->wants_stop)
        ask_scheduler(world, (Mn__Request){MN_MESSAGE(request), .serial = 0,
                                           .body_case = MN__REQUEST__BODY_STOP, .stop = 1});
    else
        ask_scheduler(world, (Mn__Request){MN_MESSAGE(request), .serial = 0,
                                           .body_case = MN__REQUEST__BODY_WATCH, .watch = &watch});
    return world->now_ms + WATCH_MS;
}

void step_process(struct world *world, struct process *process, const struct mn_event *event) {
    int64_t deadline_ms = MN_NEVER, since_ns = read_meter(world);
    switch (process->role) {
    case SCHEDULER: deadline_ms = step_scheduler(world, process, event); break;
    case SERVER: deadline_ms = step_server(world, process, event); break;
    case WORKER: deadline_ms = step_worker(world, process, event); break;
    case TASK: deadline_ms = step_task(world, process, event); break;
    case PROGRAM: deadline_ms = step_program(world, process); break;
    case PERSON: deadline_ms = step_person(world, event); break;
    }
    charge(world, process->role, since_ns);
    world_send(world, process);
    if (!process->is_dead) wake_at(world, process, deadline_ms);
}
