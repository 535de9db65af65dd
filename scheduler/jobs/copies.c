#include "scheduler/jobs/copies.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum {
    AT_ONCE = 4,           /* to one server */
    PATIENCE_TIMEOUTS = 3, /* a server that is only restarting comes back with its parts */
    SILENCE_MS = 3000,     /* --node-timeout may be far longer than a copy should wait */
    MAX_DOUBLINGS = 7,     /* of the pause after a failure */
};

struct mn_copy {
    Mn__PartKey key;
    Mn__PartOrder *order; /* NULL between tries */
    uint64_t target;
    uint32_t failures;
    char *failure; /* the latest */
    int64_t retry_ms;
};

struct mn_surplus {
    Mn__PartKey key;
    uint64_t server;
};

struct holding {
    const Mn__PartKey *key;
    struct mn_node *server;
};

/* A part, and all the servers that have it whole, dead ones too. */
struct part {
    const struct holding *holdings;
    size_t count;
};

struct plan {
    const struct mn_history *history;
    const struct mn_job_context *context;
    size_t wanted_copies;
    bool awaits_servers, may_trim;
    size_t *busy; /* for each node of the roster, the copies to it */
};

static int compare_keys(const Mn__PartKey *a, const Mn__PartKey *b) {
    if (a->job != b->job) return a->job < b->job ? -1 : 1;
    if (a->checkpoint != b->checkpoint) return a->checkpoint < b->checkpoint ? -1 : 1;
    return (a->part > b->part) - (a->part < b->part);
}

static int compare_holdings(const void *first, const void *second) {
    const struct holding *a = first, *b = second;
    uint64_t a_id = a->server->record.id, b_id = b->server->record.id;
    int order = compare_keys(a->key, b->key);
    return order ? order : (a_id > b_id) - (a_id < b_id);
}

static bool is_away(const struct mn_node *node, const struct mn_job_context *context) {
    return !node || node->is_dead || node->heard_ms < context->now_ms - SILENCE_MS;
}

static bool is_lasting(const struct mn_node *node, const struct mn_job_context *context) {
    return !is_away(node, context) && mn_node_can_write(node);
}

static void end_try(struct mn_copy *copy) {
    mn_message_free(copy->order);
    copy->order = NULL;
}

static void free_copy(struct mn_copy *copy) {
    if (!copy) return;
    end_try(copy);
    free(copy->failure);
    free(copy);
}

void mn_copies_release(struct mn_copies *copies) {
    for (size_t i = 0; i < copies->count; i++) free_copy(copies->items[i]);
    free(copies->items);
    free(copies->surplus);
}

/* Returns whether it is still under way. */
static bool settle(struct mn_copy *copy, const struct mn_job_context *context) {
    struct mn_node *target = mn_roster_find(context->roster, copy->target),
                   *source = mn_roster_find(context->roster, copy->order->source->server->node);
    const Mn__PartState *state = target ? mn_node_find_part(target, &copy->key) : NULL;
    if (!state && is_lasting(target, context) && !is_away(source, context)) return true;
    end_try(copy);
    if (!state) return false;
    mn_replace_text(&copy->failure, mn_copy_text(state->failure));
    if (!state->failure) return false;
    copy->retry_ms = context->now_ms + (MN_HEARTBEAT_MS << MN_MIN(copy->failures, MAX_DOUBLINGS));
    copy->failures++;
    return false;
}

/* One of the servers that lack the part, on a host that lacks it if there is any; or NULL. */
static struct mn_node *pick_target(const struct plan *plan, struct part part, uint64_t turn,
                                   size_t *index) {
    const struct mn_roster *roster = plan->context->roster;
    struct mn_node *best = NULL;
    bool is_best_apart = false;
    for (size_t i = 0; i < roster->count && !is_best_apart; i++) {
        size_t at = (turn + i) % roster->count;
        struct mn_node *node = roster->nodes[at];
        bool is_fit = is_lasting(node, plan->context) && node->parts, is_apart = true;
        for (size_t j = 0; is_fit && j < part.count; j++) {
            const struct mn_node *holder = part.holdings[j].server;
            is_fit = holder != node;
            is_apart &=
                !mn_node_can_write(holder) || strcmp(holder->record.host, node->record.host) != 0;
        }
        if (!is_fit || (best && !is_apart)) continue;
        best = node;
        is_best_apart = is_apart;
        *index = at;
    }
    return best;
}

/* Those that stay come first. */
static const struct mn_node *pick_source(const struct plan *plan, struct part part, size_t turn) {
    for (size_t i = 0; i < 2 * part.count; i++) {
        const struct mn_node *node = part.holdings[i % part.count].server;
        if (!is_away(node, plan->context) && is_lasting(node, plan->context) == (i < part.count) &&
            turn-- == 0)
            return node;
    }
    return NULL;
}

/* Each failure moves on to the next source, and after all of those, to the next target. */
static struct mn_copy *begin(const struct plan *plan, struct part part, size_t source_count,
                             struct mn_copy *copy) {
    const Mn__PartKey *key = part.holdings->key;
    uint32_t failures = copy ? copy->failures : 0;
    size_t index = 0;
    struct mn_node *target =
        pick_target(plan, part, key->job + key->part + failures / source_count, &index);
    /* It may still list the failure of an earlier try, which would pass for that of this one. */
    if (!target || plan->busy[index] >= AT_ONCE || mn_node_find_part(target, key)) return copy;
    const struct mn_node *from = pick_source(plan, part, failures % source_count);
    assert(from);

    if (!copy) copy = mn_alloc(1, sizeof *copy);
    copy->key = (Mn__PartKey){MN_MESSAGE(part_key), .job = key->job, .checkpoint = key->checkpoint,
                              .part = key->part};
    Mn__ServerAddress address = {MN_MESSAGE(server_address), .node = from->record.id,
                                 .address = from->record.address};
    Mn__PartSource source = {MN_MESSAGE(part_source), .part = key->part, .server = &address};
    Mn__PartOrder order = {MN_MESSAGE(part_order), .key = &copy->key, .source = &source};
    copy->order = mn_message_copy(&order);
    copy->target = target->record.id;
    target->needs_orders = true;
    plan->busy[index]++;
    return copy;
}

static bool is_being_written(const struct mn_history *history, const Mn__PartKey *key) {
    const struct mn_entry *entry = mn_history_find(history, key->job);
    const struct mn_pending *pending = entry && entry->job ? entry->job->checkpoints.pending : NULL;
    return pending && mn_pending_manifest(pending)->id == key->checkpoint;
}

/* Takes over the part's copy, which may be NULL, and returns the one that it has now. */
static struct mn_copy *tend(const struct plan *plan, struct part part, struct mn_copy *copy,
                            bool *is_short) {
    const Mn__PartKey *key = part.holdings->key;
    size_t lasting = 0, live = 0;
    for (size_t i = 0; i < part.count; i++) {
        lasting += is_lasting(part.holdings[i].server, plan->context);
        live += !is_away(part.holdings[i].server, plan->context);
    }
    if (lasting >= plan->wanted_copies || !mn_history_keeps_part(plan->history, key)) {
        free_copy(copy);
        return NULL;
    }
    for (size_t i = 0; i < part.count; i++) {
        struct mn_node *server = part.holdings[i].server;
        *is_short |= !server->is_dead;
        if (server->is_dead ? lasting > 0 : !server->is_draining) continue;
        server->parts_to_copy++;
        if (copy && !server->copy_failure) server->copy_failure = mn_copy_text(copy->failure);
    }
    if (live == 0) return copy;
    bool is_draining = live > lasting;
    if ((plan->awaits_servers && !is_draining) || is_being_written(plan->history, key) ||
        (copy && (copy->order || plan->context->now_ms < copy->retry_ms)))
        return copy;
    return begin(plan, part, live, copy);
}

/* Lists all but two of the part's lasting copies, and returns whether there are such. The server
 * with the lowest id always keeps its own, so no mix of late orders and new ones leaves none. The
 * second is on another host if there is one.
 *
 * A server that has restarted is two nodes with one disk, until the earlier is missed. So nothing
 * is listed until every holder has been heard well after the newest came. */
static bool trim(const struct plan *plan, struct part part, struct mn_copies *next) {
    _Static_assert(MN_WRITERS == 2, "two are kept");
    const struct mn_node *first = NULL, *second = NULL;
    size_t lasting = 0;
    int64_t joined_ms = INT64_MIN, heard_ms = INT64_MAX;
    for (size_t i = 0; i < part.count; i++) {
        const struct mn_node *node = part.holdings[i].server;
        if (!is_lasting(node, plan->context)) continue;
        joined_ms = MN_MAX(joined_ms, node->joined_ms);
        heard_ms = MN_MIN(heard_ms, node->heard_ms);
        if (lasting++ == 0)
            first = node;
        else if (!second || (strcmp(second->record.host, first->record.host) == 0 &&
                             strcmp(node->record.host, first->record.host) != 0))
            second = node;
    }
    if (lasting <= MN_WRITERS) return false;
    bool are_distinct = heard_ms > joined_ms + SILENCE_MS;
    for (size_t i = 0; i < part.count && plan->may_trim && are_distinct; i++) {
        struct mn_node *node = part.holdings[i].server;
        if (!is_lasting(node, plan->context) || node == first || node == second) continue;
        MN_APPEND(next->surplus, next->surplus_count,
                  (struct mn_surplus){*part.holdings->key, node->record.id});
    }
    return true;
}

static int compare_surplus(const void *first, const void *second) {
    const struct mn_surplus *a = first, *b = second;
    int order = compare_keys(&a->key, &b->key);
    return order ? order : (a->server > b->server) - (a->server < b->server);
}

bool mn_copies_is_surplus(const struct mn_copies *copies, const struct mn_node *server,
                          const Mn__PartKey *key) {
    struct mn_surplus wanted = {*key, server->record.id};
    return copies->surplus_count &&
           bsearch(&wanted, copies->surplus, copies->surplus_count, sizeof wanted, compare_surplus);
}

/* A job that is being restored may be reading any copy. */
static bool is_any_job_restoring(const struct mn_history *history) {
    for (size_t i = 0; i < history->count; i++) {
        const struct mn_job *job = history->entries[i].job;
        if (job && job->recovery.shard_spec.restore) return true;
    }
    return false;
}

/* The ids of the checkpoints, one for each file that is to stay, in order. */
struct files {
    uint64_t *ids;
    size_t count;
};

static int compare_ids(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static size_t count_files(const void *context, uint64_t checkpoint) {
    const struct files *files = context;
    const uint64_t *first = bsearch(&checkpoint, files->ids, files->count, sizeof checkpoint,
                                    compare_ids),
                   *end = first;
    if (!first) return 0;
    while (first > files->ids && first[-1] == checkpoint) first--;
    while (end < files->ids + files->count && *end == checkpoint) end++;
    return (size_t)(end - first);
}

static void list_files(struct part part, struct files *files) {
    for (size_t i = 0, live = 0; i < part.count && live < MN_WRITERS; i++) {
        if (part.holdings[i].server->is_dead) continue;
        files->ids[files->count++] = part.holdings->key->checkpoint;
        live++;
    }
}

/* Sorted. Free it. */
static struct holding *list_holdings(const struct mn_roster *roster, size_t *count) {
    size_t room = 0;
    for (size_t i = 0; i < roster->count; i++)
        if (roster->nodes[i]->parts) room += roster->nodes[i]->parts->n_parts;
    struct holding *all = mn_alloc(room, sizeof *all);
    *count = 0;
    for (size_t i = 0; i < roster->count; i++) {
        struct mn_node *node = roster->nodes[i];
        for (size_t j = 0; node->parts && j < node->parts->n_parts; j++)
            if (!node->parts->parts[j]->failure)
                all[(*count)++] = (struct holding){node->parts->parts[j]->key, node};
    }
    if (*count) qsort(all, *count, sizeof *all, compare_holdings);
    return all;
}

/* What a draining server has yet to list, or to write, may turn out to be on it alone. */
static uint32_t unlisted_parts(const struct mn_history *history, const struct mn_node *server) {
    if (!server->is_draining || !mn_node_has_disk(server)) return 0;
    if (!server->parts) return 1;
    Mn__ServerOrders orders = {MN_MESSAGE(server_orders)};
    for (size_t i = 0; i < history->count; i++) {
        const struct mn_job *job = history->entries[i].job;
        if (job && job->checkpoints.pending)
            mn_pending_order_writer(job->checkpoints.pending, server, &orders);
    }
    uint32_t count = 0;
    for (size_t i = 0; i < orders.n_parts; i++)
        count += !mn_node_find_part(server, orders.parts[i]->key);
    free(orders.parts);
    return count;
}

static void survey_servers(struct plan *plan, int64_t listening_since_ms) {
    const struct mn_job_context *context = plan->context;
    int64_t lately_ms = context->now_ms - PATIENCE_TIMEOUTS * context->timeout_ms;
    size_t writers = 0;
    plan->awaits_servers = listening_since_ms > lately_ms;
    for (size_t i = 0; i < context->roster->count; i++) {
        struct mn_node *node = context->roster->nodes[i];
        writers += is_lasting(node, context);
        plan->awaits_servers |= is_away(node, context) && node->parts && node->heard_ms > lately_ms;
        node->parts_to_copy = unlisted_parts(plan->history, node);
        mn_replace_text(&node->copy_failure, NULL);
    }
    plan->wanted_copies = MN_MAX(MN_MIN(writers, MN_WRITERS), 1);
}

void mn_copies_plan(struct mn_copies *copies, struct mn_history *history,
                    int64_t listening_since_ms, const struct mn_job_context *context) {
    const struct mn_roster *roster = context->roster;
    if (context->now_ms < copies->due_ms && copies->roster_version == roster->version) return;
    struct plan plan = {history, context, .busy = mn_alloc(roster->count, sizeof *plan.busy)};
    survey_servers(&plan, listening_since_ms);
    plan.may_trim = !plan.awaits_servers && !is_any_job_restoring(history);
    for (size_t i = 0; i < copies->count; i++) {
        struct mn_copy *copy = copies->items[i];
        if (!copy->order || !settle(copy, context)) continue;
        for (size_t j = 0; j < roster->count; j++)
            plan.busy[j] += roster->nodes[j]->record.id == copy->target;
    }

    size_t count, old = 0;
    struct holding *all = list_holdings(roster, &count);
    struct mn_copies next = {.roster_version = roster->version};
    struct files files = {.ids = mn_alloc(count, sizeof *files.ids)};
    bool is_short = false; /* of copies, or over */
    for (size_t first = 0, end = 0; first < count; first = end) {
        const Mn__PartKey *key = all[first].key;
        while (end < count && compare_keys(all[end].key, key) == 0) end++;
        while (old < copies->count && compare_keys(&copies->items[old]->key, key) < 0)
            free_copy(copies->items[old++]);
        bool has_copy = old < copies->count && compare_keys(&copies->items[old]->key, key) == 0;
        struct mn_copy *copy = tend(&plan, (struct part){all + first, end - first},
                                    has_copy ? copies->items[old++] : NULL, &is_short);
        if (copy) MN_APPEND(next.items, next.count, copy);
        is_short |= trim(&plan, (struct part){all + first, end - first}, &next);
        list_files((struct part){all + first, end - first}, &files);
    }
    qsort(files.ids, files.count, sizeof *files.ids, compare_ids);
    mn_history_count_copies(history, count_files, &files);
    free(files.ids);
    free(copies->surplus);
    while (old < copies->count) free_copy(copies->items[old++]);
    next.due_ms = is_short ? context->now_ms + MN_HEARTBEAT_MS : MN_NEVER;
    free(copies->items);
    *copies = next;
    free(all);
    free(plan.busy);
}

/* The target gives up a copy that its orders no longer list, and reports one that is whole among
 * its parts. So a lost or repeated order does no harm. */
void mn_copies_order_server(struct mn_copies *copies, const struct mn_node *server,
                            Mn__ServerOrders *orders) {
    for (size_t i = 0; i < copies->count; i++)
        if (copies->items[i]->order && copies->items[i]->target == server->record.id)
            MN_APPEND(orders->parts, orders->n_parts, copies->items[i]->order);
}
