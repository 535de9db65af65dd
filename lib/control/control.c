#include "lib/control/control.h"

#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/transport/channel.h"

enum { RESEND_MS = 250 };

struct mn_control {
    struct mn_channel *channel;
    struct mn_address_text address;
    bool is_personal;
    uint64_t latest_serial;
};

int mn_control_open(const struct mn_cluster *cluster, struct mn_control **out,
                    struct mn_error *err) {
    struct mn_channel *channel;
    MN_TRY(mn_channel_new(cluster, &channel, err));
    *out = mn_alloc(1, sizeof **out);
    **out = (struct mn_control){channel, .address = mn_address_text(&cluster->scheduler_address),
                                .is_personal = cluster->rights == MN_RIGHTS_PERSON};
    return MN_OK;
}

void mn_control_close(struct mn_control *control) {
    if (control) mn_channel_free(control->channel);
    free(control);
}

static bool answers(const Mn__Response *response, const Mn__Request *request) {
    switch (request->body_case) {
    case MN__REQUEST__BODY_LIST_JOBS: return response->body_case == MN__RESPONSE__BODY_JOBS;
    case MN__REQUEST__BODY_LIST_NODES:
    case MN__REQUEST__BODY_DRAIN: return response->body_case == MN__RESPONSE__BODY_NODES;
    case MN__REQUEST__BODY_LIST_QUEUES:
    case MN__REQUEST__BODY_SET_QUEUE: return response->body_case == MN__RESPONSE__BODY_QUEUES;
    case MN__REQUEST__BODY_LIST_PEOPLE:
    case MN__REQUEST__BODY_ADMIT:
    case MN__REQUEST__BODY_REVOKE: return response->body_case == MN__RESPONSE__BODY_PEOPLE;
    case MN__REQUEST__BODY_READ_MANIFEST: return response->body_case == MN__RESPONSE__BODY_MANIFEST;
    case MN__REQUEST__BODY_READ_PLANE: return response->body_case == MN__RESPONSE__BODY_PLANE;
    case MN__REQUEST__BODY_VIEW_MODEL: return response->body_case == MN__RESPONSE__BODY_VIEW;
    default: return response->body_case == MN__RESPONSE__BODY_JOB;
    }
}

int mn_control_ask(struct mn_control *control, Mn__Request *request, int64_t deadline_ms,
                   int wake_fd, const Mn__Response **response, struct mn_error *err) {
    if (!request->serial) request->serial = ++control->latest_serial;
    struct mn_event event = {.now_ms = mn_now_ms()};
    /* On a slow link, repeats of a large answer would queue up behind the first. */
    bool is_large = request->body_case == MN__REQUEST__BODY_READ_PLANE;
    int64_t resend_ms = 0, patience_ms = is_large ? 8 * RESEND_MS : RESEND_MS;
    for (bool is_woken = false; !is_woken && event.now_ms < deadline_ms;) {
        if (event.now_ms >= resend_ms) {
            struct mn_outbox outbox = {0};
            mn_outbox_send(&outbox, MN_SCHEDULER, MN_ENVELOPE(REQUEST, request, request));
            mn_channel_send(control->channel, &outbox, false);
            mn_outbox_release(&outbox);
            resend_ms = event.now_ms + patience_ms;
            if (is_large) patience_ms *= 2;
        }
        is_woken =
            mn_channel_receive(control->channel, MN_MIN(resend_ms, deadline_ms), wake_fd, &event);
        const Mn__Envelope *message = event.message;
        if (message && message->body_case == MN__ENVELOPE__BODY_REFUSAL)
            return mn_fail(err, MN_ECLUSTER, "the scheduler refused: %s", message->refusal->reason);
        if (!message || message->body_case != MN__ENVELOPE__BODY_RESPONSE ||
            message->response->serial != request->serial)
            continue;
        if (message->response->body_case == MN__RESPONSE__BODY_FAILURE)
            return mn_fail(err, MN_ECLUSTER, "%s", message->response->failure);
        if (!answers(message->response, request)) continue;
        *response = message->response;
        return MN_OK;
    }
    return mn_fail(
        err, MN_ETIMEOUT, "no answer from the scheduler at %s; it is down, out of reach, or has %s",
        control->address.text,
        control->is_personal ? "revoked this credential" : "other keys than this cluster file");
}
