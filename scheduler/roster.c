#include "scheduler/roster.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

enum { FORGET_MS = 10 * 60 * 1000 };

static void free_node(struct mn_node *node) {
    free(node->name);
    free(node->address);
    free(node);
}

void mn_roster_release(struct mn_roster *roster) {
    for (size_t i = 0; i < roster->count; i++) free_node(roster->nodes[i]);
    free(roster->nodes);
    *roster = (struct mn_roster){0};
}

static struct mn_node *find_or_add(struct mn_roster *roster, enum mn_role role, uint64_t id,
                                   const Mn__Node *report) {
    for (size_t i = 0; i < roster->count; i++)
        if (roster->nodes[i]->id == id && roster->nodes[i]->role == role) return roster->nodes[i];
    struct mn_node *node = mn_alloc(1, sizeof *node);
    *node = (struct mn_node){id, role, .is_dead = true};
    node->name = mn_format("%s %" PRIu32 " on %.255s", role == MN_ROLE_SERVER ? "server" : "worker",
                           report->pid, report->host);
    roster->nodes = mn_resize(roster->nodes, roster->count + 1, sizeof *roster->nodes);
    return roster->nodes[roster->count++] = node;
}

struct mn_node *mn_roster_hear(struct mn_roster *roster, enum mn_role role,
                               const struct mn_event *event, const Mn__Node *report,
                               struct mn_outbox *outbox) {
    struct mn_node *node = find_or_add(roster, role, event->from, report);
    if (report->sequence <= node->report_sequence) return NULL;
    node->report_sequence = report->sequence;
    node->heard_ms = event->now_ms;
    if (node->is_dead != (bool)report->is_leaving)
        mn_outbox_log(outbox, "%s %s", node->name, report->is_leaving ? "left" : "joined");
    node->is_dead = report->is_leaving;
    node->needs_orders = !node->is_dead;
    return node;
}

void mn_roster_sweep(struct mn_roster *roster, int64_t heard_since_ms, struct mn_outbox *outbox) {
    for (size_t i = roster->count; i-- > 0;) {
        struct mn_node *node = roster->nodes[i];
        if (!node->is_dead && node->heard_ms < heard_since_ms) {
            node->is_dead = true;
            mn_outbox_log(outbox, "%s is silent, and taken for dead", node->name);
        } else if (node->load == 0 && node->heard_ms < heard_since_ms - FORGET_MS) {
            free_node(node);
            roster->nodes[i] = roster->nodes[--roster->count];
        }
    }
}

static uint32_t free_slots(const struct mn_node *node) {
    return node->is_dead || node->load > node->slots ? 0 : node->slots - node->load;
}

static bool is_live_server(const struct mn_node *node) {
    return node->role == MN_ROLE_SERVER && !node->is_dead;
}

uint32_t mn_roster_free_slots(const struct mn_roster *roster) {
    uint32_t count = 0;
    for (size_t i = 0; i < roster->count; i++) count += free_slots(roster->nodes[i]);
    return count;
}

uint32_t mn_roster_live_servers(const struct mn_roster *roster) {
    uint32_t count = 0;
    for (size_t i = 0; i < roster->count; i++) count += is_live_server(roster->nodes[i]);
    return count;
}

struct mn_node *mn_roster_pick_worker(const struct mn_roster *roster) {
    struct mn_node *best = NULL;
    for (size_t i = 0; i < roster->count; i++)
        if (free_slots(roster->nodes[i]) > (best ? free_slots(best) : 0)) best = roster->nodes[i];
    return best;
}

void mn_roster_pick_servers(const struct mn_roster *roster, size_t count, struct mn_node **out) {
    size_t picked = 0;
    for (uint32_t load = 0; picked < count; load++)
        for (size_t i = 0; i < roster->count && picked < count; i++)
            if (is_live_server(roster->nodes[i]) && roster->nodes[i]->load == load)
                out[picked++] = roster->nodes[i];
}
