#include "scheduler/training/stored_model.h"

#include "lib/base/memory.h"

enum { PATIENCE_MS = 5000 };

void mn_stored_model_hear(struct mn_stored_model *model, struct mn_slot *slot,
                          const Mn__StoreReport *report) {
    if (!report) return;
    if (report->done > slot->store.done) {
        model->stored_steps = MN_MAX(model->stored_steps, report->stored_steps);
        model->is_torn = false;
        model->training->has_news_for_tasks = true;
    }
    model->needs_recount |= report->steps < slot->store.steps;
    slot->store.wanted = report->wanted;
    slot->store.done = report->done;
    slot->store.steps = report->steps;
    model->is_used = true;
    model->steps = MN_MAX(model->steps, MN_MAX(model->stored_steps, report->steps));
    if (!model->needs_recount) return;
    model->needs_recount = false;
    model->steps = model->stored_steps;
    MN_EACH_WORKER_SLOT (other, model->training->attempt)
        model->steps = MN_MAX(model->steps, other->store.steps);
}

void mn_stored_model_drop_task(struct mn_stored_model *model, const struct mn_slot *slot) {
    model->is_torn |= mn_slot_is_storing(slot);
    model->needs_recount = true;
}

void mn_stored_model_rewind(struct mn_stored_model *model, const Mn__Checkpoint *checkpoint) {
    uint64_t steps = checkpoint ? checkpoint->steps : 0;
    *model = (struct mn_stored_model){model->training, .is_used = model->is_used,
                                      .needs_recount = true, .steps = steps, .stored_steps = steps};
}

bool mn_stored_model_is_changing(const struct mn_stored_model *model) {
    if (!model->is_used) return false;
    MN_EACH_WORKER_SLOT (slot, model->training->attempt)
        if (mn_slot_is_storing(slot)) return true;
    return false;
}

void mn_stored_model_permit(struct mn_stored_model *model) {
    if (!model->is_used || mn_stored_model_is_changing(model)) return;
    MN_EACH_WORKER_SLOT (slot, model->training->attempt) {
        if (slot->store.wanted <= slot->store.done) continue;
        slot->store.permitted = slot->store.wanted;
        model->training->has_news_for_tasks = true;
        return;
    }
}

static bool is_wanted(const struct mn_stored_model *model) {
    return model->is_torn || model->stored_steps < model->wanted_steps;
}

Mn__StoreOrders mn_stored_model_orders(const struct mn_stored_model *model,
                                       const struct mn_slot *slot) {
    return (Mn__StoreOrders){MN_MESSAGE(store_orders), .permitted = slot->store.permitted,
                             .stored_steps = model->stored_steps, .is_wanted = is_wanted(model)};
}

bool mn_stored_model_is_awaited(struct mn_stored_model *model, int64_t now_ms) {
    bool can_come = is_wanted(model) && model->training->stage != MN_FLUSHING;
    if (can_come && !model->awaited_until_ms) {
        model->awaited_until_ms = now_ms + PATIENCE_MS;
        model->training->has_news_for_tasks = true;
    }
    if (can_come && (now_ms < model->awaited_until_ms || mn_stored_model_is_changing(model)))
        return true;
    model->awaited_until_ms = 0;
    model->wanted_steps = 0;
    return false;
}
