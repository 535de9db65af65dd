#include "client/control.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "proto/channel.h"

struct mn_control {
    struct mn_channel *channel;
    struct mn_address_text address;
    uint64_t latest_serial, unanswered_submission;
};

int mn_control_open(const struct mn_cluster *cluster, struct mn_control **out,
                    struct mn_error *err) {
    struct mn_channel *channel;
    MN_TRY(mn_channel_new(cluster, &channel, err));
    *out = mn_alloc(1, sizeof **out);
    **out = (struct mn_control){channel, .address = mn_address_text(&cluster->scheduler_address)};
    return MN_OK;
}

void mn_control_close(struct mn_control *control) {
    if (control) mn_channel_free(control->channel);
    free(control);
}

static int ask(struct mn_control *control, Mn__Request *request, struct mn_control_wait wait,
               const Mn__JobStatus **status, struct mn_error *err) {
    struct mn_event event = {.now_ms = mn_now_ms()};
    int64_t resend_ms = 0;
    for (bool is_woken = false; !is_woken && event.now_ms < wait.deadline_ms;) {
        if (event.now_ms >= resend_ms) {
            struct mn_outbox outbox = {0};
            mn_outbox_send(&outbox, MN_SCHEDULER, MN_ENVELOPE(REQUEST, request, request));
            mn_channel_send(control->channel, &outbox, false);
            mn_outbox_release(&outbox);
            resend_ms = event.now_ms + MN_HEARTBEAT_MS;
        }
        is_woken = mn_channel_receive(control->channel, MN_MIN(resend_ms, wait.deadline_ms),
                                      wait.wake_fd, &event);
        const Mn__Envelope *message = event.message;
        if (message && message->body_case == MN__ENVELOPE__BODY_REFUSAL)
            return mn_fail(err, MN_ECLUSTER, "the scheduler refused: %s", message->refusal->reason);
        if (!message || message->body_case != MN__ENVELOPE__BODY_RESPONSE ||
            message->response->serial != request->serial)
            continue;
        if (message->response->body_case == MN__RESPONSE__BODY_FAILURE)
            return mn_fail(err, MN_ECLUSTER, "%s", message->response->failure);
        if (message->response->body_case != MN__RESPONSE__BODY_JOB) continue;
        *status = message->response->job;
        return MN_OK;
    }
    return mn_fail(err, MN_ETIMEOUT, "no answer from the scheduler at %s", control->address.text);
}

int mn_control_submit(struct mn_control *control, const Mn__JobSpec *spec,
                      struct mn_control_wait wait, const Mn__JobStatus **status,
                      struct mn_error *err) {
    if (!control->unanswered_submission) control->unanswered_submission = ++control->latest_serial;
    Mn__Request request = {MN_MESSAGE(request), control->unanswered_submission,
                           MN__REQUEST__BODY_SUBMIT, .submit = (Mn__JobSpec *)spec};
    int code = ask(control, &request, wait, status, err);
    if (code != MN_ETIMEOUT) control->unanswered_submission = 0;
    return code;
}

int mn_control_watch(struct mn_control *control, uint64_t job, uint64_t notes_seen,
                     struct mn_control_wait wait, const Mn__JobStatus **status,
                     struct mn_error *err) {
    Mn__Watch watch = {MN_MESSAGE(watch), job, notes_seen};
    Mn__Request request = {MN_MESSAGE(request), ++control->latest_serial, MN__REQUEST__BODY_WATCH,
                           .watch = &watch};
    return ask(control, &request, wait, status, err);
}

int mn_control_stop(struct mn_control *control, uint64_t job, struct mn_control_wait wait,
                    const Mn__JobStatus **status, struct mn_error *err) {
    Mn__Request request = {MN_MESSAGE(request), ++control->latest_serial, MN__REQUEST__BODY_STOP,
                           .stop = job};
    return ask(control, &request, wait, status, err);
}
