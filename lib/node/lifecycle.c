#include "lib/node/lifecycle.h"

#include <signal.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/process.h"

enum { STUCK_MS = 30000, UNHEARD_MS = 6 * MN_HEARTBEAT_MS, LOOK_MS = 1000 };
enum { SIGTERM_LAG_NS = 900000000 };

static void *run_shutdown(void *context) {
    struct mn_lifecycle *lifecycle = context;
    lifecycle->shutdown(&lifecycle->parting_cluster, lifecycle->node,
                        mn_now_ms() + lifecycle->shutdown_ms);
    kill(getpid(), SIGINT);
    return NULL;
}

bool mn_lifecycle_should_stop(struct mn_lifecycle *lifecycle, int signals, uint64_t node) {
    for (int number; (number = mn_signals_next(signals));) {
        bool is_ignored = number == SIGTERM && lifecycle->ignores_sigterm;
        lifecycle->has_ignored_sigterm |= is_ignored;
        if (number == SIGCHLD || is_ignored) continue;
        bool was_stopping = atomic_exchange(&lifecycle->is_stopping, true);
        if (number != SIGTERM || !lifecycle->shutdown) return true;
        /* Kubernetes and systemd may repeat a SIGTERM, and mean no more by it. */
        if (was_stopping) continue;
        lifecycle->node = node;
        lifecycle->parting_cluster = lifecycle->cluster;
        if (pthread_create(&lifecycle->thread, NULL, run_shutdown, lifecycle) != 0) return true;
        pthread_detach(lifecycle->thread);
    }
    return false;
}

bool mn_lifecycle_has_ignored_sigterm(struct mn_lifecycle *lifecycle) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    if (lifecycle->ignores_sigterm && !lifecycle->has_ignored_sigterm)
        lifecycle->has_ignored_sigterm =
            sigtimedwait(&set, NULL, &(struct timespec){.tv_nsec = SIGTERM_LAG_NS}) == SIGTERM;
    return lifecycle->has_ignored_sigterm;
}

int mn_lifecycle_observe(struct mn_lifecycle *lifecycle, const struct mn_event *event,
                         struct mn_error *err) {
    atomic_store_explicit(&lifecycle->stepped_ms, event->now_ms, memory_order_relaxed);
    if (event->now_ms >= lifecycle->next_look_ms) {
        mn_cluster_follow(&lifecycle->cluster);
        lifecycle->scheduler = mn_address_text(&lifecycle->cluster.scheduler_address);
        lifecycle->next_look_ms = event->now_ms + LOOK_MS;
    }
    const Mn__Envelope *message = event->from == MN_SCHEDULER ? event->message : NULL;
    switch (message ? message->body_case : MN__ENVELOPE__BODY__NOT_SET) {
    case MN__ENVELOPE__BODY_SERVER_ORDERS:
        lifecycle->is_draining = message->server_orders->is_draining;
        break;
    case MN__ENVELOPE__BODY_WORKER_ORDERS:
        lifecycle->is_draining = message->worker_orders->is_draining;
        break;
    case MN__ENVELOPE__BODY_REFUSAL:
        if (!message->refusal->is_mismatch) return MN_OK;
        return mn_fail(err, MN_ECLUSTER, "the scheduler at %s refused: %s",
                       lifecycle->scheduler.text, message->refusal->reason);
    default: return MN_OK;
    }
    lifecycle->heard_ms = event->now_ms;
    /* The file may be on a shared disk, which only a silent scheduler is a reason to touch. */
    lifecycle->next_look_ms = event->now_ms + UNHEARD_MS;
    return MN_OK;
}

const char *mn_lifecycle_why_unhealthy(const struct mn_lifecycle *lifecycle) {
    int64_t stepped_ms = lifecycle->stepped_ms;
    return stepped_ms && stepped_ms < mn_now_ms() - STUCK_MS ? "its event loop is stuck" : NULL;
}

const char *mn_lifecycle_why_unready(const struct mn_lifecycle *lifecycle) {
    int64_t heard_ms = lifecycle->heard_ms;
    return lifecycle->is_stopping                ? "it is stopping"
           : lifecycle->is_draining              ? "it is draining"
           : heard_ms == 0                       ? "it has not joined the scheduler yet"
           : heard_ms < mn_now_ms() - UNHEARD_MS ? "the scheduler does not answer"
                                                 : NULL;
}
