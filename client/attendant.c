#include "client/attendant.h"

#include <signal.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"

enum { STUCK_MS = 30000, UNHEARD_MS = 6 * MN_HEARTBEAT_MS, LOOK_MS = 1000 };
enum { SIGTERM_LAG_NS = 900000000 };

static void *take_leave(void *context) {
    struct mn_attendant *attendant = context;
    attendant->farewell(&attendant->parting_cluster, attendant->node,
                        mn_now_ms() + attendant->farewell_ms);
    kill(getpid(), SIGINT);
    return NULL;
}

bool mn_attendant_should_stop(struct mn_attendant *attendant, int signals, uint64_t node) {
    for (int number; (number = mn_signals_next(signals));) {
        bool is_ignored = number == SIGTERM && attendant->ignores_sigterm;
        attendant->has_ignored_sigterm |= is_ignored;
        if (number == SIGCHLD || is_ignored) continue;
        bool was_stopping = atomic_exchange(&attendant->is_stopping, true);
        if (number != SIGTERM || !attendant->farewell) return true;
        /* Kubernetes and systemd may repeat a SIGTERM, and mean no more by it. */
        if (was_stopping) continue;
        attendant->node = node;
        attendant->parting_cluster = attendant->cluster;
        if (pthread_create(&attendant->thread, NULL, take_leave, attendant) != 0) return true;
        pthread_detach(attendant->thread);
    }
    return false;
}

bool mn_attendant_has_ignored_sigterm(struct mn_attendant *attendant) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    if (attendant->ignores_sigterm && !attendant->has_ignored_sigterm)
        attendant->has_ignored_sigterm =
            sigtimedwait(&set, NULL, &(struct timespec){.tv_nsec = SIGTERM_LAG_NS}) == SIGTERM;
    return attendant->has_ignored_sigterm;
}

int mn_attendant_observe(struct mn_attendant *attendant, const struct mn_event *event,
                         struct mn_error *err) {
    atomic_store_explicit(&attendant->stepped_ms, event->now_ms, memory_order_relaxed);
    if (event->now_ms >= attendant->next_look_ms) {
        mn_cluster_follow(&attendant->cluster);
        attendant->scheduler = mn_address_text(&attendant->cluster.scheduler_address);
        attendant->next_look_ms = event->now_ms + LOOK_MS;
    }
    const Mn__Envelope *message = event->from == MN_SCHEDULER ? event->message : NULL;
    switch (message ? message->body_case : MN__ENVELOPE__BODY__NOT_SET) {
    case MN__ENVELOPE__BODY_SERVER_ORDERS:
        attendant->is_draining = message->server_orders->is_draining;
        break;
    case MN__ENVELOPE__BODY_WORKER_ORDERS:
        attendant->is_draining = message->worker_orders->is_draining;
        break;
    case MN__ENVELOPE__BODY_REFUSAL:
        if (!message->refusal->is_mismatch) return MN_OK;
        return mn_fail(err, MN_ECLUSTER, "the scheduler at %s refused: %s",
                       attendant->scheduler.text, message->refusal->reason);
    default: return MN_OK;
    }
    attendant->heard_ms = event->now_ms;
    /* The file may be on a shared disk, which only a silent scheduler is a reason to touch. */
    attendant->next_look_ms = event->now_ms + UNHEARD_MS;
    return MN_OK;
}

const char *mn_attendant_why_unhealthy(const struct mn_attendant *attendant) {
    int64_t stepped_ms = attendant->stepped_ms;
    return stepped_ms && stepped_ms < mn_now_ms() - STUCK_MS ? "its event loop is stuck" : NULL;
}

const char *mn_attendant_why_unready(const struct mn_attendant *attendant) {
    int64_t heard_ms = attendant->heard_ms;
    return attendant->is_stopping                ? "it is stopping"
           : attendant->is_draining              ? "it is draining"
           : heard_ms == 0                       ? "it has not joined the scheduler yet"
           : heard_ms < mn_now_ms() - UNHEARD_MS ? "the scheduler does not answer"
                                                 : NULL;
}
