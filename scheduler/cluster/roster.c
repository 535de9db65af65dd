#include "scheduler/cluster/roster.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { FORGET_MS = 10 * 60 * 1000 };
enum { EASY_TASKS_PER_CORE = 4, TURN_MS = 200 };

/* A full link drops heartbeats with the rest. TCP sends one again after about two round trips, and
 * doubles that each time, so five losses running take some sixty. */
enum { EASY_ROUND_TRIP_MS = 50, SILENT_ROUND_TRIPS = 80, MOST_LINK_MS = 30000 };

void mn_node_note_round_trip(struct mn_node *worker, uint32_t round_trip_ms) {
    int64_t link_ms = SILENT_ROUND_TRIPS * ((int64_t)round_trip_ms - EASY_ROUND_TRIP_MS);
    worker->link_ms = MN_MAX(worker->link_ms, MN_MIN(link_ms, MOST_LINK_MS));
}

int64_t mn_node_crowding_ms(const struct mn_node *worker) {
    int64_t tasks_per_core = worker->load / MN_MAX(worker->capacity.of[MN_CORES], 1);
    return MN_MAX(tasks_per_core - EASY_TASKS_PER_CORE, 0) * TURN_MS;
}

bool mn_node_is_stopping(const struct mn_node *worker, uint64_t job) {
    for (size_t i = 0; i < worker->stopping_count; i++)
        if (worker->stopping_jobs[i] == job) return true;
    return false;
}

void mn_node_note_stopping(struct mn_node *worker, uint64_t job) {
    if (!mn_node_is_stopping(worker, job))
        MN_APPEND(worker->stopping_jobs, worker->stopping_count, job);
}

static void free_node(struct mn_node *node) {
    mn_message_free(node->report);
    mn_message_free(node->usage);
    free(node->record.host);
    free(node->record.address);
    free(node->name);
    mn_message_free(node->parts);
    free(node->copy_failure);
    free(node->fault);
    free(node->sole_user);
    free(node->tasks);
    free(node->stopping_jobs);
    free(node);
}

void mn_roster_release(struct mn_roster *roster) {
    for (size_t i = 0; i < roster->count; i++) free_node(roster->nodes[i]);
    free(roster->nodes);
    free(roster->by_id);
    *roster = (struct mn_roster){0};
}

/* Where the node is in `by_id`, or would be. */
static size_t place_of(const struct mn_roster *roster, uint64_t id) {
    size_t low = 0;
    for (size_t high = roster->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (roster->by_id[middle].id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct mn_node *mn_roster_find(const struct mn_roster *roster, uint64_t id) {
    size_t at = place_of(roster, id);
    return at < roster->count && roster->by_id[at].id == id ? roster->by_id[at].node : NULL;
}

struct mn_node *mn_roster_load(struct mn_roster *roster, const Mn__NodeRecord *record,
                               int64_t now_ms) {
    struct mn_node *node = mn_roster_find(roster, record->id);
    if (node) return node;
    node = mn_alloc(1, sizeof *node);
    node->record =
        (Mn__NodeRecord){MN_MESSAGE(node_record), .id = record->id,
                         .host = mn_format("%.255s", record->host), .pid = record->pid,
                         .address = record->address ? mn_format("%.300s", record->address) : NULL};
    node->name = mn_format("%s %" PRIu32 " on %s", record->address ? "server" : "worker",
                           record->pid, node->record.host);
    node->joined_ms = node->heard_ms = now_ms;
    node->unreachable_ms = INT64_MIN;
    size_t at = place_of(roster, record->id);
    roster->by_id = mn_resize(roster->by_id, roster->count + 1, sizeof *roster->by_id);
    memmove(&roster->by_id[at + 1], &roster->by_id[at],
            (roster->count - at) * sizeof *roster->by_id);
    roster->by_id[at] = (struct mn_node_index){record->id, node};
    return MN_APPEND(roster->nodes, roster->count, node);
}

static void set_dead(struct mn_roster *roster, struct mn_node *node, bool is_dead, const char *how,
                     struct mn_outbox *outbox) {
    node->is_dead = is_dead;
    if (is_dead) node->stopping_count = 0;
    roster->supply++;
    roster->version += mn_node_is_server(node);
    mn_outbox_log(outbox, "%s %s", node->name, how);
}

/* A report has all of a node's state, so one that is late or repeated can be dropped. */
struct mn_node *mn_roster_hear(struct mn_roster *roster, const struct mn_event *event,
                               const Mn__Node *report, const char *address,
                               struct mn_outbox *outbox) {
    Mn__NodeRecord record = {MN_MESSAGE(node_record), .id = event->from, .host = report->host,
                             .pid = report->pid, .address = (char *)address};
    struct mn_node *node = mn_roster_load(roster, &record, event->now_ms);
    if (report->sequence <= node->report_sequence || mn_node_is_server(node) != (address != NULL))
        return NULL;
    if (node->report_sequence == 0 || node->is_dead != (bool)report->is_leaving)
        set_dead(roster, node, report->is_leaving, report->is_leaving ? "left" : "joined", outbox);
    if (report->is_draining) mn_roster_drain(roster, node);
    mn_message_free(node->usage);
    node->usage = report->usage ? mn_message_copy(report->usage) : NULL;
    node->report_sequence = report->sequence;
    node->heard_ms = event->now_ms;
    node->unreachable_ms = INT64_MIN;
    node->needs_orders = true;
    return node;
}

/* Returns whether that is a change. Either may be NULL. */
static bool replace_text(char **text, const char *latest) {
    if (*text && latest ? strcmp(*text, latest) == 0 : *text == latest) return false;
    mn_replace_text(text, mn_copy_text(latest));
    return true;
}

bool mn_roster_hear_offer(struct mn_roster *roster, struct mn_node *worker,
                          const Mn__WorkerReport *report, struct mn_outbox *outbox) {
    if (report->fault && !worker->fault)
        mn_outbox_log(outbox, "%s takes no tasks: %s", worker->name, report->fault);
    if (worker->fault && !report->fault)
        mn_outbox_log(outbox, "%s takes tasks again", worker->name);
    bool has_changed = worker->capacity.of[MN_SLOTS] == 0;
    has_changed |= replace_text(&worker->fault, report->fault);
    has_changed |= replace_text(&worker->sole_user, report->sole_user);
    worker->capacity = mn_amount_of(MN_MIN(report->slots, MN_MAX_WORKERS), report->capacity);
    roster->supply += has_changed;
    return has_changed;
}

void mn_roster_miss(struct mn_roster *roster, const struct mn_event *event,
                    struct mn_outbox *outbox) {
    struct mn_node *node = mn_roster_find(roster, event->from);
    if (!node || node->is_dead || node->report_sequence == 0) return;
    /* A live node dials again within 0.2 s, unless its link is slow. */
    if (node->link_ms > 0 && node->heard_ms + node->link_ms / 2 > event->now_ms) return;
    if (node->unreachable_ms < event->now_ms - 4 * MN_PROBE_MS)
        node->unreachable_ms = event->now_ms;
    else if (node->unreachable_ms <= event->now_ms - 2 * MN_PROBE_MS)
        set_dead(roster, node, true, "has closed its connection, and is taken for dead", outbox);
}

static int64_t host_crowding_ms(const struct mn_roster *roster, const char *host) {
    int64_t most_ms = 0;
    for (size_t i = 0; i < roster->count; i++) {
        const struct mn_node *node = roster->nodes[i];
        if (!mn_node_is_server(node) && strcmp(node->record.host, host) == 0)
            most_ms = MN_MAX(most_ms, mn_node_crowding_ms(node));
    }
    return most_ms;
}

void mn_roster_sweep(struct mn_roster *roster, int64_t heard_since_ms, struct mn_outbox *outbox) {
    for (size_t i = roster->count; i-- > 0;) {
        struct mn_node *node = roster->nodes[i];
        if (node->load == 0) node->link_ms = 0;
        int64_t excused_ms = node->heard_ms + node->link_ms;
        if (!node->is_dead && excused_ms < heard_since_ms &&
            excused_ms + host_crowding_ms(roster, node->record.host) < heard_since_ms) {
            set_dead(roster, node, true, "is silent, and taken for dead", outbox);
        } else if (node->load == 0 && node->heard_ms < heard_since_ms - FORGET_MS) {
            size_t at = place_of(roster, node->record.id);
            memmove(&roster->by_id[at], &roster->by_id[at + 1],
                    (roster->count - 1 - at) * sizeof *roster->by_id);
            free_node(node);
            roster->nodes[i] = roster->nodes[--roster->count];
        }
    }
}

void mn_roster_drain(struct mn_roster *roster, struct mn_node *node) {
    roster->supply += !node->is_draining;
    roster->version += !node->is_draining;
    node->is_draining = node->needs_orders = true;
}

uint32_t mn_roster_usable_servers(const struct mn_roster *roster) {
    uint32_t count = 0;
    for (size_t i = 0; i < roster->count; i++) count += mn_node_can_hold(roster->nodes[i]);
    return count;
}
