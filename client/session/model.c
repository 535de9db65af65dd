/* monsoon.h: declaring the model, and finding its arrays. */
#include "client/session/session.h"
#include "client/task/step.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/model/declaration.h"
#include "lib/model/plan.h"

static int check_declaring(struct monsoon_session *session, const char *name) {
    if (mn_task_arrays(session->task))
        return mn_fail(&session->error, MN_EINVAL, "monsoon_declare after monsoon_start");
    return name ? MN_OK : mn_fail(&session->error, MN_EINVAL, "a tensor or table needs a name");
}

static int check_entries(const struct monsoon_tensor *given, struct mn_error *err) {
    bool is_whole = given->entry_count <= (given->entries ? MN_MAX_TENSORS : 0);
    for (size_t i = 0; is_whole && i < given->entry_count; i++) {
        const struct monsoon_entry *each = &given->entries[i];
        is_whole = each->name && each->type &&
                   each->dimension_count <= (each->shape ? MN_MAX_DIMENSIONS : 0);
    }
    if (is_whole) return MN_OK;
    return mn_fail(err, MN_EINVAL, "an entry of %s lacks its name, type or shape", given->name);
}

static int declare_tensor(struct monsoon_session *session, const struct monsoon_tensor *given,
                          size_t *tensor) {
    MN_TRY(mn_check_reserved(given->reserved, "tensor", &session->error));
    MN_TRY(check_declaring(session, given->name));
    if (given->dimension_count > (given->shape ? MN_MAX_DIMENSIONS : 0))
        return mn_fail(&session->error, MN_EINVAL,
                       "the shape of %s is NULL, or has over %d dimensions", given->name,
                       MN_MAX_DIMENSIONS);
    MN_TRY(check_entries(given, &session->error));
    Mn__Tensor message = {MN_MESSAGE(tensor),
                          .name = (char *)given->name,
                          .count = given->count,
                          .rule = given->rule,
                          .rate_scale = given->rate_scale,
                          .decay_scale = given->decay_scale,
                          .keep = given->keep,
                          .has_group = given->group > 0,
                          .group = given->group,
                          .has_method = given->method > 0,
                          .method = (uint32_t)MN_MIN(given->method, UINT32_MAX),
                          .n_shape = given->dimension_count,
                          .shape = (uint64_t *)given->shape};
    Mn__Tensor *copy = mn_message_copy(&message);
    for (size_t i = 0; i < given->entry_count; i++) {
        const struct monsoon_entry *each = &given->entries[i];
        Mn__Entry entry = {MN_MESSAGE(entry), (char *)each->name, (char *)each->type,
                           each->dimension_count, (uint64_t *)each->shape};
        MN_APPEND(copy->entries, copy->n_entries, mn_message_copy(&entry));
    }
    if (tensor) *tensor = session->model.n_tensors;
    MN_APPEND(session->model.tensors, session->model.n_tensors, copy);
    return MN_OK;
}

int monsoon_declare(struct monsoon_session *session, const struct monsoon_tensor *declaration,
                    size_t *tensor) {
    MN_ENTER(session);
    if (!declaration) return mn_session_refuse_null(session, "the declaration");
    return mn_session_leave(session, declare_tensor(session, declaration, tensor));
}

static int declare_table(struct monsoon_session *session, const struct monsoon_table *given,
                         size_t *table) {
    MN_TRY(mn_check_reserved(given->reserved, "table", &session->error));
    MN_TRY(check_declaring(session, given->name));
    Mn__Table message = {MN_MESSAGE(table),
                         .name = (char *)given->name,
                         .width = given->width,
                         .method = given->method,
                         .group = given->group,
                         .initializer = given->initializer,
                         .initial_scale = given->initial_scale,
                         .seed = given->seed,
                         .initial_state = given->initial_state,
                         .admit_count = given->admit_count,
                         .expiry_iterations = given->expiry_iterations};
    MN_TRY(mn_table_check(&message, &session->error));
    Mn__Table *copy = mn_message_copy(&message);
    if (table) *table = session->model.n_tables;
    MN_APPEND(session->model.tables, session->model.n_tables, copy);
    return MN_OK;
}

int monsoon_declare_table(struct monsoon_session *session, const struct monsoon_table *declaration,
                          size_t *table) {
    MN_ENTER(session);
    if (!declaration) return mn_session_refuse_null(session, "the declaration");
    return mn_session_leave(session, declare_table(session, declaration, table));
}

static void beat(void *context) {
    struct monsoon_session *session = context;
    struct mn_outbox outbox = {0};
    mn_task_beat(session->task, mn_now_ms(), &outbox);
    mn_channel_send(session->channel, &outbox, false);
    mn_outbox_release(&outbox);
}

static int start(struct monsoon_session *session, const struct monsoon_plan *plan) {
    MN_TRY(mn_check_reserved(plan->reserved, "plan", &session->error));
    if (plan->cut_period_count > (plan->cut_periods ? MN_MAX_CUT_PERIODS : 0))
        return mn_fail(&session->error, MN_EINVAL, "the cut periods are NULL, or more than %d",
                       MN_MAX_CUT_PERIODS);
    bool is_open =
        plan->end_iteration == MONSOON_OPEN_END || (plan->has_own_data && plan->end_iteration == 0);
    Mn__Model model = session->model;
    model.method = plan->method;
    model.codec = plan->codec;
    model.first_iteration = plan->first_iteration;
    model.end_iteration = is_open ? MN_OPEN_END : plan->end_iteration;
    model.n_cut_periods = plan->cut_period_count;
    model.cut_periods = (uint64_t *)plan->cut_periods;
    model.cut_at_start = plan->cut_at_start;
    model.has_has_own_data = model.has_own_data = plan->has_own_data;
    MN_TRY(mn_task_start(session->task, &model, &session->error));
    struct mn_window *window = mn_task_arrays(session->task)->window;
    window->pulse = beat;
    window->pulse_context = session;
    if (plan->events_folder) {
        session->events = mn_event_file_new(plan->events_folder);
        mn_task_follow_chart(session->task);
    }
    return MN_OK;
}

int monsoon_start(struct monsoon_session *session, const struct monsoon_plan *plan) {
    MN_ENTER(session);
    if (!plan) return mn_session_refuse_null(session, "the plan");
    return mn_session_leave(session, start(session, plan));
}

/* The arrays never move once they are made, so finding them needs no lock. */
static const struct mn_arrays *arrays_with(struct monsoon_session *session, size_t tensor) {
    if (!session) return NULL;
    const struct mn_arrays *arrays = session->task ? mn_task_arrays(session->task) : NULL;
    if (arrays && tensor < session->model.n_tensors) return arrays;
    if (session->task)
        mn_error_set(&session->error, MN_EINVAL, "no tensor %zu has been declared and started",
                     tensor);
    return NULL;
}

float *monsoon_weights(struct monsoon_session *session, size_t tensor) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    return arrays ? arrays->window->weights + arrays->layout->offsets[tensor] : NULL;
}

float *monsoon_gradient(struct monsoon_session *session, size_t tensor) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    return arrays ? arrays->gradients + arrays->layout->offsets[tensor] : NULL;
}

void *monsoon_encoded_gradient(struct monsoon_session *session, size_t tensor) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    return arrays ? mn_arrays_encoded_gradient(arrays, tensor) : NULL;
}

static int find_plane(struct monsoon_session *session, size_t index, float **plane) {
    MN_ENTER(session);
    *plane = mn_task_state(session->task, index, &session->error);
    return mn_session_leave(session, MN_OK);
}

float *monsoon_state(struct monsoon_session *session, size_t tensor, size_t index) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    float *plane = NULL;
    if (!arrays || find_plane(session, index, &plane) != MN_OK || !plane) return NULL;
    return plane + arrays->layout->offsets[tensor];
}

size_t monsoon_row_size(struct monsoon_session *session, size_t table, bool with_state) {
    if (!session || !session->task) return 0;
    if (table < session->model.n_tables) {
        const Mn__Table *declared = session->model.tables[table];
        return with_state ? mn_table_row_values(declared) : declared->width;
    }
    mn_error_set(&session->error, MN_EINVAL, "no table %zu has been declared", table);
    return 0;
}
