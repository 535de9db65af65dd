#include "scheduler/training/server_memory.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/footprint.h"
#include "scheduler/jobs/job_parts.h"

void mn_memory_measure(struct mn_job *job) {
    struct mn_job_rules rules = {job->layout, &job->policy};
    job->size = (struct mn_job_size){0};
    for (uint32_t chunk = 0; chunk < job->layout->dense_chunk_count; chunk++)
        job->size.array_bytes += mn_chunk_storage_values(&rules, chunk) * sizeof(float);
}

static uint64_t divide_up(uint64_t number, uint64_t by) {
    return (number + by - 1) / by;
}

/* Of the largest, when the job has so many servers. */
static uint64_t shard_bytes(const struct mn_job *job, size_t servers) {
    const struct mn_layout *layout = job->layout;
    uint64_t dense = layout->dense_chunk_count, copies = MN_MIN(job->spec->replicas, servers);
    uint64_t led_values = MN_MIN(divide_up(dense, servers) * layout->chunk_values, layout->count);
    return job->size.array_bytes * divide_up(dense * copies, servers) / MN_MAX(dense, 1) +
           mn_queue_bytes(&job->policy, led_values * sizeof(float), copies > 1) +
           divide_up(job->size.row_bytes * copies + job->size.extra_bytes, servers);
}

static uint64_t capacity_of(const struct mn_node *server) {
    return server->report ? server->report->memory_bytes : 0;
}

static uint64_t headroom_on(const struct mn_job *job, const struct mn_node *server) {
    return job->layout->model->n_tables ? mn_row_headroom_bytes(0, capacity_of(server)) : 0;
}

/* Bookings lack what an ended job has yet to release, and reports what a new one has yet to take.
 */
static uint64_t free_bytes(const struct mn_job *job, const struct mn_node *server) {
    const struct mn_member *own = job->map ? mn_shard_map_member(job->map, server) : NULL;
    uint64_t booked = server->booked_bytes - (own ? own->booked_bytes : 0), reported = 0;
    for (size_t i = 0; i < server->report->n_shards; i++)
        if (server->report->shards[i]->job != job->id)
            reported += server->report->shards[i]->reserved_bytes;
    uint64_t taken = MN_MAX(booked, reported);
    if (taken > 0 && !job->map) taken += headroom_on(job, server);
    return capacity_of(server) - MN_MIN(capacity_of(server), taken);
}

static bool is_usable_server(const struct mn_node *node) {
    return mn_node_is_server(node) && mn_node_is_usable(node);
}

static size_t most_servers(const struct mn_job *job) {
    uint32_t dense = job->layout->dense_chunk_count, rows = job->layout->chunk_count - dense;
    return MN_MIN(job->spec->servers, MN_MAX(dense, rows) * job->spec->replicas);
}

static int compare_falling(const void *a, const void *b) {
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x < y) - (x > y);
}

struct fit {
    size_t servers; /* the most that have the room; or if none do, as many as it could have */
    uint64_t needed_bytes, free_bytes; /* on the tightest of those */
};

static bool holds(struct fit fit) {
    return fit.needed_bytes <= fit.free_bytes;
}

enum supposition { AS_THEY_ARE, IF_IDLE, IF_ALL_RETURN_IDLE };

/* Lack of memory takes no replica away, nor any server of the job's minimum. */
static struct fit find_fit(const struct mn_job *job, const struct mn_roster *roster,
                           enum supposition supposition) {
    uint64_t *rooms = mn_alloc(roster->count, sizeof *rooms);
    size_t count = 0;
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        if (is_usable_server(node) || (supposition == IF_ALL_RETURN_IDLE && node->report))
            rooms[count++] = supposition == AS_THEY_ARE ? free_bytes(job, node) : capacity_of(node);
    }
    qsort(rooms, count, sizeof *rooms, compare_falling);
    size_t most = MN_MIN(count, most_servers(job));
    size_t least = MN_MIN(most, MN_MAX(job->spec->replicas, job->spec->min_servers));
    struct fit best = {0};
    for (size_t servers = most; servers >= MN_MAX(least, 1); servers--) {
        struct fit fit = {servers, shard_bytes(job, servers), rooms[servers - 1]};
        if (servers == most || holds(fit)) best = fit;
        if (holds(fit)) break;
    }
    free(rooms);
    return best;
}

void mn_memory_choose_servers(const struct mn_job *job, const struct mn_roster *roster,
                              bool begins_era, struct mn_placement_goal *goal) {
    size_t wanted = begins_era ? find_fit(job, roster, AS_THEY_ARE).servers
                               : MN_MIN(mn_roster_usable_servers(roster), most_servers(job));
    bool *lacks_room = mn_alloc(roster->count, sizeof *lacks_room);
    for (size_t i = 0; wanted > 0 && i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        bool holds_it = !begins_era && mn_shard_map_member(job->map, node);
        lacks_room[i] =
            is_usable_server(node) && !holds_it && free_bytes(job, node) < shard_bytes(job, wanted);
    }
    goal->lacks_room = lacks_room;
    mn_placement_choose_servers(roster, job->map ? job->map->holders : NULL,
                                job->layout->chunk_count, wanted, goal);
    goal->lacks_room = NULL;
    free(lacks_room);
}

static void explain(struct mn_job *job, const char *start, struct fit fit, const char *end) {
    snprintf(job->reason, sizeof job->reason,
             "%s: with %zu server%s the shard needs %.1f MB, with its optimizer state and buffers, "
             "and %.1f MB are free%s",
             start, fit.servers, fit.servers == 1 ? "" : "s", (double)fit.needed_bytes / 1e6,
             (double)fit.free_bytes / 1e6, end);
}

enum mn_memory_verdict mn_memory_judge(struct mn_job *job, const struct mn_roster *roster) {
    struct fit now = find_fit(job, roster, AS_THEY_ARE);
    if (holds(now)) {
        if (job->map || !roster->memory_claimant || roster->memory_claimant == job->id)
            return MN_MEMORY_FREE;
        snprintf(job->reason, sizeof job->reason,
                 "waiting behind job %" PRIu64 " for the servers' memory", roster->memory_claimant);
        return MN_MEMORY_TAKEN;
    }
    struct fit idle = find_fit(job, roster, IF_IDLE);
    if (holds(idle)) {
        explain(job, "waiting for memory that other jobs hold on the servers", now, "");
        return MN_MEMORY_TAKEN;
    }
    explain(job, "waiting for a server, since it can never fit on the present ones", idle,
            " when they are idle");
    return MN_MEMORY_SHORT;
}

bool mn_memory_admit(struct mn_job *job, const struct mn_job_context *context) {
    const struct mn_roster *roster = context->roster;
    enum mn_memory_verdict verdict = mn_memory_judge(job, roster);
    if (verdict == MN_MEMORY_FREE) return true;
    if (job->milestones.is_loaded || job->checkpoints.kept_count > 0 ||
        job->iteration > job->first_iteration)
        return false;
    struct fit idle = find_fit(job, roster, IF_IDLE);
    if (verdict == MN_MEMORY_SHORT && idle.servers == most_servers(job) &&
        context->now_ms >= roster->whole_ms && !holds(find_fit(job, roster, IF_ALL_RETURN_IDLE))) {
        explain(job, "it can never fit on these servers", idle,
                " when they are idle; use more --servers, or give them more --memory");
        mn_job_fail(job, context, "%s", job->reason);
    } else if (!job->map) {
        mn_job_note(job, context, "Back in the queue, %s", job->reason);
        mn_seats_release(job, context);
        job->state = MN__JOB_STATUS__STATE__QUEUED;
    }
    return false;
}

static void book(struct mn_member *member, uint64_t bytes) {
    member->server->booked_bytes += bytes - member->booked_bytes;
    member->booked_bytes = bytes;
}

void mn_memory_book(struct mn_job *job) {
    size_t servers = job->map->message.n_servers;
    for (struct mn_member *member = job->map->members; member < job->map->members + servers;
         member++)
        book(member, shard_bytes(job, servers) + headroom_on(job, member->server));
}

void mn_memory_hear(struct mn_job *job, struct mn_member *member, const Mn__ShardState *state) {
    struct mn_shard_map *map = job->map;
    size_t servers = map->message.n_servers;
    book(member, state->reserved_bytes);
    member->row_bytes = state->row_bytes;
    if (state->has_needed_bytes && !mn_shards_are_moving(job)) {
        uint64_t reckoned = shard_bytes(job, servers);
        job->size.extra_bytes +=
            servers * (state->needed_bytes - MN_MIN(state->needed_bytes, reckoned));
        for (size_t i = 0; i < servers; i++) book(&map->members[i], 0); /* the era is given up */
    }
    if (!job->milestones.is_loaded || !mn_shard_map_is_synced(map)) return;
    double row_bytes = 0, chunks = 0;
    for (size_t i = 0; i < servers; i++) {
        row_bytes += (double)map->members[i].row_bytes;
        chunks += map->members[i].chunks;
    }
    job->size.row_bytes = (uint64_t)(row_bytes * job->layout->chunk_count / chunks);
    job->size.extra_bytes = 0;
}
