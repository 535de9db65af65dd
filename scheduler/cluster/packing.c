#include "scheduler/cluster/packing.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

struct mn_rooms mn_rooms_empty(const struct mn_roster *roster, const char *user) {
    struct mn_rooms rooms = {mn_alloc(roster->count, sizeof *rooms.items), 0};
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *node = roster->nodes[i];
        if (!mn_node_is_server(node) && mn_node_is_usable(node) &&
            (!user || mn_node_serves(node, user)))
            rooms.items[rooms.count++] = (struct mn_room){node, .left = node->capacity};
    }
    return rooms;
}

int64_t mn_rooms_fit(const struct mn_rooms *rooms, struct mn_amount size) {
    int64_t count = 0;
    for (size_t i = 0; i < rooms->count; i++) count += mn_amount_fits(rooms->items[i].left, size);
    return count;
}

/* Tasks that want GPUs fill up one worker, which keeps others whole for tasks that want several.
 * The rest spread out, unless that has failed. */
static bool is_better(const struct mn_room *a, const struct mn_room *b, struct mn_amount size,
                      bool packs_tightly) {
    if (packs_tightly) return mn_amount_part(size, a->left) > mn_amount_part(size, b->left);
    if (size.of[MN_GPUS] && a->left.of[MN_GPUS] != b->left.of[MN_GPUS])
        return a->left.of[MN_GPUS] < b->left.of[MN_GPUS];
    return a->left.of[MN_SLOTS] > b->left.of[MN_SLOTS];
}

static bool pack_kind(struct mn_rooms *rooms, struct mn_demand demand, bool packs_tightly,
                      struct mn_node **workers) {
    for (uint32_t task = 0; task < demand.count; task++) {
        struct mn_room *best = NULL;
        for (size_t i = 0; i < rooms->count; i++) {
            struct mn_room *room = &rooms->items[i];
            if ((!best || is_better(room, best, demand.size, packs_tightly)) &&
                mn_amount_fits(room->left, demand.size))
                best = room;
        }
        if (!best) return false;
        mn_amount_add(&best->left, -1, demand.size);
        workers[task] = best->worker;
    }
    return true;
}

struct turn {
    struct mn_demand demand;
    size_t first_task;
    int64_t places;
};

static int compare_turns(const void *a, const void *b) {
    const struct turn *x = a, *y = b;
    if (x->places != y->places) return x->places < y->places ? -1 : 1;
    return x->first_task < y->first_task ? -1 : 1;
}

/* The kind with the fewest places goes first. For tasks of one size this is exact; for a mixture it
 * may miss a very tight arrangement. */
struct mn_node **mn_rooms_pack(struct mn_rooms *rooms, const struct mn_demands *demands) {
    struct turn turns[MN_COUNT(demands->kinds)];
    size_t task_count = 0, bytes = rooms->count * sizeof *rooms->items;
    for (size_t i = 0; i < demands->count; i++) {
        struct mn_demand demand = demands->kinds[i];
        turns[i] = (struct turn){demand, task_count, mn_rooms_fit(rooms, demand.size)};
        if (turns[i].places < demand.count) return NULL;
        task_count += demand.count;
    }
    qsort(turns, demands->count, sizeof *turns, compare_turns);
    struct mn_node **workers = mn_alloc(task_count, sizeof *workers);
    struct mn_room *before = mn_copy_bytes(rooms->items, bytes);
    bool fits = false;
    for (int packs_tightly = 0; !fits && packs_tightly <= 1; packs_tightly++) {
        fits = true;
        for (size_t i = 0; fits && i < demands->count; i++)
            fits = pack_kind(rooms, turns[i].demand, packs_tightly, workers + turns[i].first_task);
        if (!fits) memcpy(rooms->items, before, bytes);
    }
    free(before);
    if (fits) return workers;
    free(workers);
    return NULL;
}

bool mn_demands_can_fit(const struct mn_demands *demands, const struct mn_roster *roster) {
    struct mn_rooms rooms = mn_rooms_empty(roster, demands->user);
    struct mn_node **workers = mn_rooms_pack(&rooms, demands);
    bool fits = workers != NULL;
    free(workers);
    free(rooms.items);
    return fits;
}
