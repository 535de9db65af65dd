#include "scheduler/training/placement.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { NONE = -1 };

struct candidate {
    struct mn_node *server;
    size_t cost, order;
    bool lacks_room;
};

static int compare_candidates(const void *first, const void *second) {
    const struct candidate *a = first, *b = second;
    if (a->lacks_room != b->lacks_room) return a->lacks_room ? 1 : -1;
    if (a->cost != b->cost) return a->cost < b->cost ? -1 : 1;
    return a->order < b->order ? -1 : 1;
}

static bool holds_any(const struct mn_holder *holders, uint32_t chunk_count,
                      const struct mn_node *server) {
    for (size_t i = 0; holders && i < (size_t)chunk_count * MN_PLACES; i++)
        if (holders[i].server == server) return true;
    return false;
}

static bool share_host(const struct mn_node *a, const struct mn_node *b) {
    return strcmp(a->record.host, b->record.host) == 0;
}

void mn_placement_choose_servers(const struct mn_roster *roster, const struct mn_holder *holders,
                                 uint32_t chunk_count, size_t wanted,
                                 struct mn_placement_goal *goal) {
    struct candidate *candidates = mn_alloc(roster->count, sizeof *candidates);
    size_t count = 0;
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *server = roster->nodes[i];
        if (!mn_node_can_hold(server)) continue;
        /* The load of other jobs, with a tie going to a server that would need no move. */
        bool is_member = holds_any(holders, chunk_count, server);
        candidates[count++] =
            (struct candidate){server, 2 * (size_t)(server->load - is_member) + !is_member, i,
                               goal->lacks_room && goal->lacks_room[i]};
    }
    qsort(candidates, count, sizeof *candidates, compare_candidates);
    goal->server_count = MN_MIN(count, wanted);
    goal->servers = mn_alloc(goal->server_count, sizeof *goal->servers);
    bool has_two_hosts = goal->replicas == 1 || goal->server_count < 2;
    for (size_t i = 0; i < count; i++) {
        bool is_elsewhere = !share_host(candidates[i].server, candidates[0].server);
        if (i < goal->server_count || (is_elsewhere && !has_two_hosts && !candidates[i].lacks_room))
            goal->servers[MN_MIN(i, goal->server_count - 1)] = candidates[i].server;
        has_two_hosts |= is_elsewhere;
    }
    free(candidates);
}

static bool is_live_copy(const struct mn_holder *holder) {
    return holder->server && !holder->server->is_dead && holder->is_complete;
}

uint32_t mn_placement_copies(const struct mn_holder *holders, uint32_t chunk_count) {
    uint32_t fewest = MN_PLACES;
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++, holders += MN_PLACES) {
        uint32_t copies = 0;
        for (int place = 0; place < MN_PLACES; place++) copies += is_live_copy(&holders[place]);
        fewest = MN_MIN(fewest, copies);
    }
    return fewest;
}

/* Returns whether that is a change. */
static bool set_places(struct mn_holder *places, const struct mn_holder *wanted) {
    bool has_changed = false;
    for (int place = 0; place < MN_PLACES; place++) {
        has_changed |= places[place].server != wanted[place].server ||
                       places[place].tenure != wanted[place].tenure;
        places[place] = wanted[place];
    }
    return has_changed;
}

bool mn_placement_fail_over(struct mn_holder *holders, uint32_t chunk_count, bool drop_incomplete) {
    bool has_changed = false;
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++, holders += MN_PLACES) {
        int first = 0, count = 1;
        assert(mn_placement_copies(holders, 1) > 0);
        while (!is_live_copy(&holders[first])) first++;
        struct mn_holder wanted[MN_PLACES] = {{holders[first].server, 0, true}};
        for (int place = 1; first == 0 && place < MN_PLACES; place++) {
            const struct mn_holder *follower = &holders[place];
            if (follower->server && !follower->server->is_dead &&
                (follower->is_complete || !drop_incomplete))
                wanted[count++] = *follower;
        }
        has_changed |= set_places(holders, wanted);
    }
    return has_changed;
}

/* Counts of one role's chunks on each of the goal's servers. */
struct balance {
    const struct mn_placement_goal *goal;
    uint32_t *counts;
    const uint32_t *other_counts; /* the other role's, which break ties */
};

static int index_of(const struct mn_placement_goal *goal, const struct mn_node *server) {
    for (size_t i = 0; server && i < goal->server_count; i++)
        if (goal->servers[i] == server) return (int)i;
    return NONE;
}

/* The least loaded; for a backup, on another host than `primary` if there is one. */
static int best_server(const struct balance *balance, int primary) {
    struct mn_node *const *servers = balance->goal->servers;
    int best = NONE;
    uint64_t best_cost = UINT64_MAX;
    for (int i = 0; i < (int)balance->goal->server_count; i++) {
        bool is_beside = primary != NONE && share_host(servers[i], servers[primary]);
        uint64_t cost = (uint64_t)is_beside << 62 | (uint64_t)balance->counts[i] << 31 |
                        balance->other_counts[i];
        if (i == primary || cost >= best_cost) continue;
        best = i;
        best_cost = cost;
    }
    return best;
}

static void reassign(struct balance *balance, int *server, int to) {
    if (*server != NONE) balance->counts[*server]--;
    if (to != NONE) balance->counts[to]++;
    *server = to;
}

/* Chunks that have a follower where they should go are moved first, since that copies nothing. */
static void choose_primaries(const struct mn_holder *holders, uint32_t chunk_count,
                             struct balance *balance, int *primaries) {
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++) {
        primaries[chunk] = NONE;
        reassign(balance, &primaries[chunk],
                 index_of(balance->goal, holders[(size_t)chunk * MN_PLACES].server));
    }
    uint32_t share = chunk_count / (uint32_t)balance->goal->server_count;
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t chunk = 0; chunk < chunk_count; chunk++) {
            int *primary = &primaries[chunk], best = best_server(balance, NONE),
                target = pass ? best : NONE;
            uint32_t held = *primary == NONE ? UINT32_MAX : balance->counts[*primary];
            for (int place = 1; pass == 0 && place < MN_PLACES; place++) {
                int follower =
                    index_of(balance->goal, holders[(size_t)chunk * MN_PLACES + place].server);
                if (follower != NONE && (balance->counts[follower] < share ||
                                         balance->counts[follower] == balance->counts[best]))
                    target = follower;
            }
            if (target != NONE && held > MN_MAX(share, balance->counts[target] + 1))
                reassign(balance, primary, target);
        }
    }
}

static void choose_backups(const struct mn_holder *holders, uint32_t chunk_count,
                           struct balance *balance, const int *primaries, int *backups) {
    struct mn_node *const *servers = balance->goal->servers;
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++) {
        backups[chunk] = NONE;
        for (int place = 0; place < MN_PLACES && balance->goal->replicas > 1; place++) {
            int holder = index_of(balance->goal, holders[(size_t)chunk * MN_PLACES + place].server);
            if (holder != NONE && holder != primaries[chunk])
                reassign(balance, &backups[chunk], holder);
        }
    }
    for (uint32_t chunk = 0; chunk < chunk_count && balance->goal->replicas > 1; chunk++) {
        int *backup = &backups[chunk], primary = primaries[chunk],
            best = best_server(balance, primary);
        if (best == NONE) continue;
        bool is_safer = *backup == NONE || (share_host(servers[*backup], servers[primary]) &&
                                            !share_host(servers[best], servers[primary]));
        if (is_safer || balance->counts[*backup] > balance->counts[best] + 1)
            reassign(balance, backup, best);
    }
}

static int place_of(const struct mn_holder *places, const struct mn_node *server) {
    for (int place = 0; place < MN_PLACES; place++)
        if (places[place].server == server) return place;
    return NONE;
}

static bool step_chunk(struct mn_holder *places, struct mn_node *primary, struct mn_node *backup,
                       const struct mn_placement_goal *goal) {
    struct mn_holder wanted[MN_PLACES] = {places[0]};
    bool keeps_copy = goal->replicas > 1 && places[1].server;
    int primary_place = place_of(places, primary),
        backup_place = backup ? place_of(places, backup) : NONE;
    if (primary_place == NONE) {
        if (keeps_copy) wanted[1] = places[1];
        wanted[1 + keeps_copy] = (struct mn_holder){primary, goal->generation, false};
    } else if (primary_place > 0) {
        wanted[0] = (struct mn_holder){primary, 0, true};
        if (backup) wanted[1] = (struct mn_holder){backup, goal->generation, false};
    } else if (backup_place != NONE) {
        wanted[1] = places[backup_place];
    } else if (backup) {
        /* The old backup stays until the new one is complete. */
        if (keeps_copy) wanted[1] = places[1];
        wanted[1 + keeps_copy] = (struct mn_holder){backup, goal->generation, false};
    }
    return set_places(places, wanted);
}

bool mn_placement_improve(struct mn_holder *holders, uint32_t chunk_count,
                          const struct mn_placement_goal *goal) {
    if (goal->server_count == 0) return false;
    int *primaries = mn_alloc(2 * (size_t)chunk_count, sizeof *primaries),
        *backups = primaries + chunk_count;
    uint32_t *counts = mn_alloc(2 * goal->server_count, sizeof *counts);
    uint32_t *backup_counts = counts + goal->server_count;
    choose_primaries(holders, chunk_count, &(struct balance){goal, counts, backup_counts},
                     primaries);
    choose_backups(holders, chunk_count, &(struct balance){goal, backup_counts, counts}, primaries,
                   backups);
    bool has_changed = false;
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++)
        has_changed |=
            step_chunk(holders + (size_t)chunk * MN_PLACES, goal->servers[primaries[chunk]],
                       backups[chunk] == NONE ? NULL : goal->servers[backups[chunk]], goal);
    free(primaries);
    free(counts);
    return has_changed;
}

void mn_placement_spread(struct mn_holder *holders, uint32_t chunk_count,
                         const struct mn_placement_goal *goal) {
    memset(holders, 0, (size_t)chunk_count * MN_PLACES * sizeof *holders);
    for (uint32_t chunk = 0; chunk < chunk_count; chunk++)
        holders[(size_t)chunk * MN_PLACES] =
            (struct mn_holder){goal->servers[chunk % goal->server_count], 0, true};
    mn_placement_improve(holders, chunk_count, goal);
}
