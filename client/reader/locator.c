#include "client/reader/locator.h"

#include "lib/base/memory.h"

enum {
    RENEW_US = 500000,
    HURRY_US = 25000,
    IDLE_US = 2 * RENEW_US,
    HOLD_US = 250000, /* then the scheduler is taken to be away, and the lease is enough */
};

void mn_locator_release(struct mn_locator *locator) {
    mn_layout_free(locator->layout);
    mn_message_free(locator->map);
    mn_message_free(locator->keys);
    mn_message_free(locator->view);
}

void mn_locator_wake(struct mn_locator *locator, int64_t now_us) {
    if (now_us - locator->asked_us < IDLE_US) return;
    locator->held_until_us = now_us + HOLD_US;
    mn_locator_doubt(locator, now_us);
}

void mn_locator_doubt(struct mn_locator *locator, int64_t now_us) {
    locator->doubted_us = MN_MAX(now_us, locator->asked_us + 1);
}

bool mn_locator_is_sure(const struct mn_locator *locator, int64_t now_us) {
    const Mn__ModelView *view = locator->view;
    bool is_held = locator->answered_us < locator->doubted_us && now_us < locator->held_until_us;
    return view && !view->hindrance && locator->keys && !is_held &&
           (uint64_t)MN_MAX(now_us - locator->answered_us, 0) / 1000 < view->lease_ms;
}

int64_t mn_locator_flush(struct mn_locator *locator, int64_t now_us, struct mn_outbox *outbox) {
    bool hurries =
        locator->answered_us < locator->doubted_us || !mn_locator_is_sure(locator, now_us);
    int64_t due_us = locator->asked_us + (hurries ? HURRY_US : RENEW_US);
    /* The first query for a doubt need not wait; later ones do, or we would spin. */
    if (locator->asked_us < locator->doubted_us && !mn_locator_awaits_answer(locator)) due_us = 0;
    if (now_us < due_us) return due_us;

    locator->asked_us = MN_MAX(now_us, locator->asked_us + 1);
    Mn__ViewQuery query = {MN_MESSAGE(view_query), .job = locator->job,
                           .knows_model = locator->layout != NULL,
                           .generation = locator->map ? locator->map->generation : 0,
                           .grant = locator->keys ? locator->keys->number : 0};
    Mn__Request request = {MN_MESSAGE(request), .serial = (uint64_t)locator->asked_us,
                           .body_case = MN__REQUEST__BODY_VIEW_MODEL, .view_model = &query};
    mn_outbox_send(outbox, MN_SCHEDULER, MN_ENVELOPE(REQUEST, request, &request));
    return now_us + HURRY_US;
}

static void replace(void *place, const void *message) {
    mn_message_free(*(void **)place);
    *(void **)place = message ? mn_message_copy(message) : NULL;
}

static int take_view(struct mn_locator *locator, Mn__ModelView view, struct mn_error *err) {
    if (view.keys) replace(&locator->keys, view.keys);
    if (view.model && !locator->layout) MN_TRY(mn_layout_new(view.model, &locator->layout, err));
    if (view.map && locator->layout) {
        MN_TRY(mn_layout_check_map(locator->layout, view.map, err));
        replace(&locator->map, view.map);
    }
    /* Otherwise it answers a query that named a map which we have since replaced. */
    if (!view.hindrance && !(locator->map && locator->map->generation == view.generation))
        return MN_OK;
    view.model = NULL;
    view.map = NULL;
    view.keys = NULL;
    replace(&locator->view, &view);
    return MN_OK;
}

int mn_locator_hear(struct mn_locator *locator, const Mn__Envelope *message, struct mn_error *err) {
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL) {
        replace(&locator->view, NULL);
        return mn_fail(err, MN_ECLUSTER, "the scheduler refused: %s", message->refusal->reason);
    }
    if (message->body_case != MN__ENVELOPE__BODY_RESPONSE) return MN_OK;
    const Mn__Response *response = message->response;
    if (response->serial <= (uint64_t)locator->answered_us ||
        response->serial > (uint64_t)locator->asked_us)
        return MN_OK;
    locator->answered_us = (int64_t)response->serial;
    replace(&locator->view, NULL);
    if (response->body_case == MN__RESPONSE__BODY_FAILURE)
        return mn_fail(err, MN_ECLUSTER, "%s", response->failure);
    return response->body_case == MN__RESPONSE__BODY_VIEW ? take_view(locator, *response->view, err)
                                                          : MN_OK;
}
