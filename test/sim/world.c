/* The agenda and the network. */
#include "sim/world.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"

uint64_t world_draw(struct world *world, uint64_t bound) {
    return mn_random_bits(world->seed, world->draws++) % bound;
}

void world_fail(struct world *world, const char *format, ...) {
    if (*world->failure) return;
    va_list args;
    va_start(args, format);
    vsnprintf(world->failure, sizeof world->failure, format, args);
    va_end(args);
}

void world_trace(const struct world *world, const char *format, ...) {
    if (!world->traces) return;
    va_list args;
    va_start(args, format);
    printf("%7" PRId64 "  ", world->now_ms);
    vprintf(format, args);
    putchar('\n');
    va_end(args);
}

static bool is_before(const struct scheduled *a, const struct scheduled *b) {
    return a->at_ms != b->at_ms ? a->at_ms < b->at_ms : a->order < b->order;
}

void world_schedule(struct world *world, struct scheduled item) {
    if (world->agenda_count == world->agenda_capacity) {
        world->agenda_capacity = 2 * world->agenda_capacity + 64;
        world->agenda = mn_resize(world->agenda, world->agenda_capacity, sizeof item);
    }
    item.order = world->next_order++;
    size_t at = world->agenda_count++;
    for (; at > 0 && is_before(&item, &world->agenda[(at - 1) / 2]); at = (at - 1) / 2)
        world->agenda[at] = world->agenda[(at - 1) / 2];
    world->agenda[at] = item;
}

static struct scheduled take_first(struct world *world) {
    struct scheduled *agenda = world->agenda, first = agenda[0],
                     last = agenda[--world->agenda_count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < world->agenda_count; at = child) {
        child += child + 1 < world->agenda_count && is_before(&agenda[child + 1], &agenda[child]);
        if (!is_before(&agenda[child], &last)) break;
        agenda[at] = agenda[child];
    }
    agenda[at] = last;
    return first;
}

static bool can_reach(const struct world *world, const struct machine *a, const struct machine *b) {
    if (a == b) return true;
    if (MN_MAX(a->isolated_until_ms, b->isolated_until_ms) > world->now_ms) return false;
    bool is_control = a->role == SCHEDULER || b->role == SCHEDULER;
    return !is_control ||
           MN_MAX(a->cut_from_scheduler_until_ms, b->cut_from_scheduler_until_ms) <= world->now_ms;
}

static bool happens(struct world *world, uint32_t per_thousand) {
    return per_thousand && world_draw(world, 1000) < per_thousand;
}

static void post(struct world *world, const struct process *from, struct process *to,
                 struct mn_packet packet) {
    /* A healthy link has a delay of its own, and so keeps order as TCP does. */
    int64_t delay_ms = (int64_t)(mn_random_bits(from->id, to->id) % 4);
    if (happens(world, 10 * world->long_delay)) delay_ms += (int64_t)world_draw(world, 8);
    if (happens(world, world->long_delay)) delay_ms += (int64_t)world_draw(world, 2 * TIMEOUT_MS);
    world_schedule(world, (struct scheduled){world->now_ms + delay_ms, .what = PACKET,
                                             .process = to, .from = from->id, .packet = packet});
}

void world_send(struct world *world, struct process *from) {
    struct mn_outbox *outbox = &world->outbox;
    for (size_t i = 0; i < outbox->log_line_count; i++)
        world_trace(world, "%s: %s", from->machine->name, outbox->log_lines[i]);
    for (size_t i = 0; i < outbox->packet_count; i++) {
        struct mn_packet *packet = &outbox->packets[i];
        struct process *to =
            packet->to == MN_SCHEDULER ? world->machines[0].daemon : world->processes[packet->to];
        to->machine->has_served |= from->role == TASK;
        if (world->costs) world->costs->messages[from->role]++, world->costs->messages[to->role]++;
        if (!can_reach(world, from->machine, to->machine)) continue;
        if (to->is_dead && from->role == SCHEDULER)
            world_schedule(world, (struct scheduled){world->now_ms, .what = UNREACHABLE,
                                                     .process = from, .from = to->id});
        if (to->is_dead || happens(world, world->loss)) continue;
        if (happens(world, world->duplication))
            post(world, from, to,
                 (struct mn_packet){
                     packet->to, NULL, mn_copy_bytes(packet->header, packet->header_bytes),
                     packet->header_bytes, mn_copy_bytes(packet->payload, packet->payload_bytes),
                     .payload_bytes = packet->payload_bytes});
        post(world, from, to, *packet);
        *packet = (struct mn_packet){0};
    }
    mn_outbox_empty(outbox);
}

static void deliver(struct world *world, const struct scheduled *item) {
    struct process *process = item->process;
    struct mn_event event = {
        world->now_ms, .from = item->from, .is_unreachable = item->what == UNREACHABLE,
        .payload = item->packet.payload, .payload_bytes = item->packet.payload_bytes};
    struct mn_error err;
    if (item->what == PACKET) {
        if (mn_decode(world->decoder, item->packet.header, item->packet.header_bytes,
                      &event.message, &err) != MN_OK) {
            world_fail(world, "%s", err.text);
            return;
        }
        if (event.message->body_case == MN__ENVELOPE__BODY_REFUSAL)
            world_fail(world, "a message from %s was refused: %s", process->machine->name,
                       event.message->refusal->reason);
    } else if (item->what == TIMER) {
        if (item->at_ms < process->timer_ms) return; /* a later call has replaced it */
        process->timer_ms = MN_NEVER;
    } else if (item->what == TASK_ENDED) {
        mn_worker_task_ended(process->worker, item->slot,
                             &(Mn__TaskEnd){MN_MESSAGE(task_end), .exit_status = item->exit_status,
                                            .signal = item->signal,
                                            .was_over_memory = item->was_over_memory,
                                            .has_was_over_memory = true});
    }
    step_process(world, process, &event);
}

static void handle(struct world *world, struct scheduled item) {
    struct process *process = item.process;
    if (item.what == RESTART && process->machine->daemon == process) {
        start_daemon(world, process->machine);
    } else if (!process->is_dead && process->frozen_until_ms > world->now_ms) {
        item.at_ms = process->frozen_until_ms;
        world_schedule(world, item);
        return;
    } else if (!process->is_dead) {
        if (item.request) {
            perform_disk_request(world, process->machine, item.request);
            mn_server_disk_request_done(process->server, item.request, &world->outbox);
            item.request = NULL;
        }
        if (item.turn) {
            mn_turn_run(item.turn);
            mn_server_turn_done(process->server, item.turn, &world->outbox);
        }
        deliver(world, &item);
    }
    mn_packet_release(&item.packet);
    mn_disk_request_free(item.request);
}

bool world_run_until(struct world *world, int64_t until_ms) {
    while (!*world->failure &&
           !(world->status && world->status->state > MN__JOB_STATUS__STATE__RUNNING &&
             have_rivals_ended(world))) {
        if (world->agenda[0].at_ms > until_ms) {
            world->now_ms = until_ms;
            return true;
        }
        struct scheduled item = take_first(world);
        world->now_ms = item.at_ms;
        handle(world, item);
    }
    return false;
}

struct world *world_new(const struct setup *setup, uint64_t seed, struct history *history,
                        bool traces) {
    static struct mn_decoder *decoder; /* kept, since its arena is slow to map */
    if (!decoder) decoder = mn_decoder_new();
    struct world *world = mn_alloc(1, sizeof *world);
    *world = (struct world){*setup,           history,        mn_random_key(seed, 1),
                            .traces = traces, .now_ms = 1000, .decoder = decoder};
    size_t servers = setup->servers + setup->spare_servers;
    world->machine_count = 2 + servers + setup->worker_machines;
    world->machines = mn_alloc(world->machine_count, sizeof *world->machines);
    world->process_count = MN_SCHEDULER + 1;
    world->processes = mn_alloc(world->process_count, sizeof *world->processes);
    static const char *const names[] = {"scheduler", "server", "worker", "task", "person"};
    for (size_t i = 0; i < world->machine_count; i++) {
        struct machine *machine = &world->machines[i];
        machine->role = i == 0                         ? SCHEDULER
                        : i <= servers                 ? SERVER
                        : i + 1 < world->machine_count ? WORKER
                                                       : PERSON;
        snprintf(machine->name, sizeof machine->name, "%s-%zu", names[machine->role], i);
        start_daemon(world, machine);
    }
    draw_rivals(world);
    return world;
}

void world_free(struct world *world) {
    for (size_t i = MN_SCHEDULER + 1; i < world->process_count; i++)
        kill_process(world, world->processes[i]);
    for (size_t i = MN_SCHEDULER + 1; i < world->process_count; i++) free(world->processes[i]);
    for (size_t i = 0; i < world->agenda_count; i++) {
        mn_packet_release(&world->agenda[i].packet);
        mn_disk_request_free(world->agenda[i].request);
    }
    for (struct machine *machine = world->machines;
         machine < world->machines + world->machine_count; machine++) {
        for (size_t i = 0; i < machine->plane_count; i++) free(machine->planes[i].data);
        free(machine->planes);
        for (size_t i = 0; i < MN_COUNT(machine->records); i++) free(machine->records[i].data);
    }
    mn_outbox_release(&world->outbox);
    mn_message_free(world->status);
    mn_message_free(world->training_record);
    for (size_t i = 0; i < MAX_RIVALS; i++) mn_message_free(world->rivals[i].record);
    free(world->agenda);
    free(world->processes);
    free(world->machines);
    free(world);
}
