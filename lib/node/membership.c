#include "lib/node/membership.h"

#include <inttypes.h>

enum { COMPLAINT_MS = 3000 };

bool mn_membership_report(struct mn_membership *membership, int64_t now_ms, Mn__Node *node,
                          struct mn_outbox *outbox) {
    if (now_ms < membership->next_report_ms) return false;
    membership->next_report_ms = now_ms + MN_HEARTBEAT_MS;
    if (membership->next_complaint_ms == 0) {
        membership->silent_since_ms = now_ms;
        membership->next_complaint_ms = now_ms + COMPLAINT_MS;
    } else if (now_ms >= membership->next_complaint_ms) {
        mn_outbox_log(outbox,
                      "waiting for the scheduler at %s (%" PRId64 " s); it is down, out of "
                      "reach, or has other keys than this cluster file (restart this node if that "
                      "has changed)",
                      membership->scheduler_address, (now_ms - membership->silent_since_ms) / 1000);
        membership->next_complaint_ms = now_ms + COMPLAINT_MS;
        membership->is_heard = false;
    }
    *node = (Mn__Node){MN_MESSAGE(node),
                       .host = (char *)membership->host,
                       .pid = membership->pid,
                       .sequence = ++membership->report_sequence,
                       .is_leaving = membership->is_leaving,
                       .is_draining = membership->is_draining,
                       .usage = membership->usage};
    return true;
}

void mn_membership_hurry(struct mn_membership *membership) {
    membership->next_report_ms = 0;
}

bool mn_membership_accept(struct mn_membership *membership, const struct mn_event *event,
                          uint64_t sequence, struct mn_outbox *outbox) {
    if (event->from != MN_SCHEDULER || sequence <= membership->orders_sequence) return false;
    if (!membership->is_heard)
        mn_outbox_log(outbox, "joined the scheduler at %s", membership->scheduler_address);
    membership->orders_sequence = sequence;
    membership->is_heard = true;
    membership->next_complaint_ms = 0;
    return true;
}
