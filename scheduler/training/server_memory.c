#include "scheduler/training/server_memory.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/model/footprint.h"

void mn_memory_measure(struct mn_memory *memory) {
    struct mn_job_rules rules = {memory->training->layout, &memory->training->policy};
    memory->array_bytes = memory->row_bytes = memory->extra_bytes = 0;
    for (uint32_t chunk = 0; chunk < rules.layout->dense_chunk_count; chunk++)
        memory->array_bytes += mn_chunk_storage_values(&rules, chunk) * sizeof(float);
}

static uint64_t divide_up(uint64_t number, uint64_t by) {
    return (number + by - 1) / by;
}

static bool has_disk(const struct mn_node *server) {
    return server->report && server->report->has_disk;
}

/* Of the largest, when the job has so many servers. Rows need no memory on one that has a disk. */
static uint64_t shard_bytes(const struct mn_memory *memory, size_t servers, bool spills) {
    struct mn_training *training = memory->training;
    const struct mn_layout *layout = training->layout;
    uint64_t dense = layout->dense_chunk_count,
             copies = MN_MIN(training->info->spec->replicas, servers);
    uint64_t led_values = MN_MIN(divide_up(dense, servers) * layout->chunk_values, layout->count);
    uint64_t held_values =
        MN_MIN(divide_up(dense * copies, servers) * layout->chunk_values, layout->count);
    return memory->array_bytes * divide_up(dense * copies, servers) / MN_MAX(dense, 1) +
           mn_backlog_bytes(&training->policy, held_values * sizeof(float)) +
           mn_queue_bytes(&training->policy, led_values * sizeof(float), copies > 1) +
           divide_up((spills ? 0 : memory->row_bytes * copies) + memory->extra_bytes, servers);
}

static uint64_t capacity_of(const struct mn_node *server) {
    return server->report ? server->report->memory_bytes : 0;
}

static uint64_t headroom_on(const struct mn_memory *memory, const struct mn_node *server) {
    return memory->training->layout->model->n_tables ? mn_row_headroom_bytes(0, capacity_of(server))
                                                     : 0;
}

/* Bookings lack what an ended job has yet to release, and reports what a new one has yet to take.
 */
static uint64_t free_bytes(const struct mn_memory *memory, const struct mn_node *server) {
    struct mn_training *training = memory->training;
    const struct mn_member *own = training->map ? mn_shard_map_member(training->map, server) : NULL;
    uint64_t booked = server->booked_bytes - (own ? own->booked_bytes : 0), reported = 0;
    for (size_t i = 0; i < server->report->n_shards; i++)
        if (server->report->shards[i]->job != training->info->id)
            reported += server->report->shards[i]->reserved_bytes;
    uint64_t taken = MN_MAX(booked, reported);
    if (taken > 0 && !training->map) taken += headroom_on(memory, server);
    return capacity_of(server) - MN_MIN(capacity_of(server), taken);
}

static size_t most_servers(const struct mn_memory *memory) {
    const struct mn_layout *layout = memory->training->layout;
    const Mn__JobSpec *spec = memory->training->info->spec;
    uint32_t dense = layout->dense_chunk_count, rows = layout->chunk_count - dense;
    return MN_MIN(spec->servers, MN_MAX(dense, rows) * spec->replicas);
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

/* What the servers of one kind have free, the most first. */
struct rooms {
    uint64_t *bytes;
    size_t count;
};

/* Takes the servers that would have the most to spare, whether they have a disk or not. */
static struct fit fit_on(const struct mn_memory *memory, const struct rooms rooms[2],
                         size_t servers) {
    uint64_t needed[] = {shard_bytes(memory, servers, false), shard_bytes(memory, servers, true)};
    size_t taken[2] = {0};
    struct fit fit = {0};
    for (size_t i = 0; i < servers; i++) {
        bool spills =
            taken[0] == rooms[0].count ||
            (taken[1] < rooms[1].count && (double)rooms[1].bytes[taken[1]] - (double)needed[1] >=
                                              (double)rooms[0].bytes[taken[0]] - (double)needed[0]);
        fit = (struct fit){servers, needed[spills], rooms[spills].bytes[taken[spills]++]};
    }
    return fit;
}

/* Lack of memory takes no replica away, nor any server of the job's minimum. */
static struct fit find_fit(const struct mn_memory *memory, const struct mn_roster *roster,
                           enum supposition supposition) {
    uint64_t *bytes = mn_alloc(2 * roster->count, sizeof *bytes);
    struct rooms rooms[] = {{bytes, 0}, {bytes + roster->count, 0}};
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        struct rooms *kind = &rooms[has_disk(node)];
        if (mn_node_can_hold(node) || (supposition == IF_ALL_RETURN_IDLE && node->report))
            kind->bytes[kind->count++] =
                supposition == AS_THEY_ARE ? free_bytes(memory, node) : capacity_of(node);
    }
    for (size_t i = 0; i < 2; i++)
        qsort(rooms[i].bytes, rooms[i].count, sizeof *bytes, compare_falling);
    size_t most = MN_MIN(rooms[0].count + rooms[1].count, most_servers(memory));
    size_t least = MN_MIN(most, MN_MAX(memory->training->info->spec->replicas,
                                       memory->training->info->spec->min_servers));
    struct fit best = {0};
    for (size_t servers = most; servers >= MN_MAX(least, 1); servers--) {
        struct fit fit = fit_on(memory, rooms, servers);
        if (servers == most || holds(fit)) best = fit;
        if (holds(fit)) break;
    }
    free(bytes);
    return best;
}

void mn_memory_choose_servers(const struct mn_memory *memory, const struct mn_roster *roster,
                              bool begins_era, struct mn_placement_goal *goal) {
    struct mn_training *training = memory->training;
    size_t wanted = begins_era ? find_fit(memory, roster, AS_THEY_ARE).servers
                               : MN_MIN(mn_roster_usable_servers(roster), most_servers(memory));
    bool *lacks_room = mn_alloc(roster->count, sizeof *lacks_room);
    for (size_t i = 0; wanted > 0 && i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        bool holds_it = !begins_era && mn_shard_map_member(training->map, node);
        lacks_room[i] = mn_node_can_hold(node) && !holds_it &&
                        free_bytes(memory, node) < shard_bytes(memory, wanted, has_disk(node));
    }
    goal->lacks_room = lacks_room;
    mn_placement_choose_servers(roster, training->map ? training->map->holders : NULL,
                                training->layout->chunk_count, wanted, goal);
    goal->lacks_room = NULL;
    free(lacks_room);
}

static void explain(const struct mn_memory *memory, const char *start, struct fit fit,
                    const char *end) {
    mn_job_explain(
        memory->training->info,
        "%s: with %zu server%s the shard needs %.1f MB, with its optimizer state and buffers, "
        "and %.1f MB are free%s",
        start, fit.servers, fit.servers == 1 ? "" : "s", (double)fit.needed_bytes / 1e6,
        (double)fit.free_bytes / 1e6, end);
}

enum mn_memory_verdict mn_memory_judge(const struct mn_memory *memory,
                                       const struct mn_roster *roster) {
    struct mn_training *training = memory->training;
    struct fit now = find_fit(memory, roster, AS_THEY_ARE);
    if (holds(now)) {
        if (training->map || !roster->memory_claimant ||
            roster->memory_claimant == training->info->id)
            return MN_MEMORY_FREE;
        mn_job_explain(training->info, "waiting behind job %" PRIu64 " for the servers' memory",
                       roster->memory_claimant);
        return MN_MEMORY_TAKEN;
    }
    struct fit idle = find_fit(memory, roster, IF_IDLE);
    if (holds(idle)) {
        explain(memory, "waiting for memory that other jobs hold on the servers", now, "");
        return MN_MEMORY_TAKEN;
    }
    explain(memory, "waiting for a server, since it can never fit on the present ones", idle,
            " when they are idle");
    return MN_MEMORY_SHORT;
}

bool mn_memory_can_never_fit(const struct mn_memory *memory, const struct mn_job_context *context) {
    struct fit idle = find_fit(memory, context->roster, IF_IDLE);
    if (holds(idle) || idle.servers != most_servers(memory) ||
        context->now_ms < context->roster->whole_ms ||
        holds(find_fit(memory, context->roster, IF_ALL_RETURN_IDLE)))
        return false;
    explain(memory, "it can never fit on these servers", idle,
            " when they are idle; use more --servers, or give them more --memory");
    return true;
}

static void book(struct mn_member *member, uint64_t bytes) {
    member->server->booked_bytes += bytes - member->booked_bytes;
    member->booked_bytes = bytes;
}

void mn_memory_book(struct mn_memory *memory) {
    const struct mn_shard_map *map = memory->training->map;
    size_t servers = map->message.n_servers;
    for (struct mn_member *member = map->members; member < map->members + servers; member++)
        book(member, shard_bytes(memory, servers, has_disk(member->server)) +
                         headroom_on(memory, member->server));
}

void mn_memory_hear(struct mn_memory *memory, struct mn_member *member, const Mn__ShardState *state,
                    bool lacks_memory) {
    struct mn_training *training = memory->training;
    struct mn_shard_map *map = training->map;
    size_t servers = map->message.n_servers;
    book(member, state->reserved_bytes);
    member->row_bytes = state->row_bytes;
    if (lacks_memory) {
        uint64_t reckoned = shard_bytes(memory, servers, has_disk(member->server));
        memory->extra_bytes +=
            servers * (state->needed_bytes - MN_MIN(state->needed_bytes, reckoned));
        for (size_t i = 0; i < servers; i++) book(&map->members[i], 0); /* the era is given up */
    }
    if (!training->milestones.is_loaded || !mn_shard_map_is_synced(map)) return;
    double row_bytes = 0, chunks = 0;
    for (size_t i = 0; i < servers; i++) {
        row_bytes += (double)map->members[i].row_bytes;
        chunks += map->members[i].chunks;
    }
    memory->row_bytes = (uint64_t)(row_bytes * training->layout->chunk_count / chunks);
    memory->extra_bytes = 0;
}
