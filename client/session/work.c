/* monsoon.h: work, and the tensors' pushes and pulls. */
#include "client/session/session.h"
#include "client/task/step.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"

static int attempt_next(struct monsoon_session *session, void *work) {
    return mn_task_next(session->task, work, &session->error);
}

static int next(struct monsoon_session *session, struct monsoon_work *work, int timeout_ms,
                Mn__ChartNews **news) {
    MN_ENTER(session);
    if (!work) return mn_session_refuse_null(session, "the place for the work");
    int code = mn_session_await(session, attempt_next, work, timeout_ms);
    if (code == MN_OK) mn_session_end_transfer(session);
    *news = mn_task_take_chart_news(session->task);
    return mn_session_leave(session, code);
}

/* Called without the lock, so that heartbeats do not wait for a slow disk. */
static void write_events(struct monsoon_session *session, const Mn__ChartNews *news) {
    jmp_buf trap;
    if (setjmp(trap)) {
        mn_set_memory_trap(NULL);
        session->events = NULL; /* it may be half changed */
        monsoon_note(session, "TensorBoard's events are not being kept: out of memory");
        return;
    }
    mn_set_memory_trap(&trap);
    struct mn_error err;
    int code = mn_event_file_write(session->events, news, &err);
    mn_set_memory_trap(NULL);
    if (code == MN_OK) return;
    mn_error_prefix(&err, "TensorBoard's events are not being kept");
    monsoon_note(session, err.text);
}

int monsoon_next(struct monsoon_session *session, struct monsoon_work *work, int timeout_ms) {
    Mn__ChartNews *news = NULL;
    int code = next(session, work, timeout_ms, &news);
    if (news && session->events) write_events(session, news);
    mn_message_free(news);
    if (code != MN_OK) return code;
    session->work_began_us = mn_now_us();
    session->busy_us = 0;
    return MN_OK;
}

int monsoon_upcoming(struct monsoon_session *session, uint64_t *tickets, size_t capacity,
                     size_t *count) {
    MN_ENTER(session);
    if (!count || (capacity && !tickets))
        return mn_session_refuse_null(session, "the place for the tickets or their count");
    mn_session_catch_up(session);
    *count = mn_task_upcoming(session->task, tickets, capacity);
    return mn_session_leave(session, MN_OK);
}

static void time_work(struct monsoon_session *session, double data_seconds) {
    int64_t own_us = MN_MAX(mn_now_us() - session->work_began_us - session->busy_us, 0);
    int64_t data_us = data_seconds > 0 ? (int64_t)MN_MIN(data_seconds * 1e6, (double)own_us) : 0;
    mn_task_time(session->task,
                 &(Mn__StepTimes){MN_MESSAGE(step_times), .data_us = (uint64_t)data_us,
                                  .compute_us = (uint64_t)(own_us - data_us),
                                  .network_us = (uint64_t)session->waited_us});
    session->waited_us = 0;
}

int monsoon_finish(struct monsoon_session *session, const struct monsoon_result *result) {
    MN_ENTER(session);
    time_work(session, result ? result->data_seconds : 0);
    mn_session_end_transfer(session);
    return mn_session_leave(session, mn_task_finish(session->task, result, &session->error));
}

int monsoon_pass(struct monsoon_session *session) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_pass(session->task, &session->error));
}

static int push(struct monsoon_session *session, size_t tensor, enum mn_push_kind kind,
                const struct monsoon_step *step) {
    MN_ENTER(session);
    int64_t start_us = mn_now_us();
    int code =
        mn_session_leave(session, mn_task_push(session->task, tensor, kind, step, &session->error));
    int64_t took_us = mn_now_us() - start_us;
    session->waited_us += took_us;
    session->busy_us += took_us;
    return code;
}

int monsoon_push(struct monsoon_session *session, size_t tensor, const struct monsoon_step *step) {
    return push(session, tensor, MN_PUSH_ALONE, step);
}

int monsoon_push_pull(struct monsoon_session *session, size_t tensor,
                      const struct monsoon_step *step) {
    return push(session, tensor, MN_PUSH_AND_PULL, step);
}

int monsoon_push_encoded(struct monsoon_session *session, size_t tensor,
                         const struct monsoon_step *step) {
    return push(session, tensor, MN_PUSH_ENCODED, step);
}

int monsoon_skip(struct monsoon_session *session, size_t tensor) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_skip(session->task, tensor, &session->error));
}

int monsoon_pull(struct monsoon_session *session, uint64_t *request) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_pull(session->task, request, &session->error));
}

static int attempt_wait(struct monsoon_session *session, void *request) {
    return mn_task_wait(session->task, *(uint64_t *)request, &session->error);
}

int monsoon_wait(struct monsoon_session *session, uint64_t request, int timeout_ms) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_session_await(session, attempt_wait, &request, timeout_ms));
}

static int attempt_pull_state(struct monsoon_session *session, void *nothing) {
    (void)nothing;
    return mn_task_pull_state(session->task, &session->error);
}

int monsoon_pull_state(struct monsoon_session *session, int timeout_ms) {
    MN_ENTER(session);
    return mn_session_leave(session,
                            mn_session_await(session, attempt_pull_state, NULL, timeout_ms));
}

static int attempt_store(struct monsoon_session *session, void *overwrites) {
    return mn_task_store(session->task, *(bool *)overwrites, &session->error);
}

int monsoon_store(struct monsoon_session *session, bool overwrites, int timeout_ms) {
    MN_ENTER(session);
    return mn_session_leave(session,
                            mn_session_await(session, attempt_store, &overwrites, timeout_ms));
}

struct addition {
    const size_t *tensors;
    size_t count;
};

static int attempt_add(struct monsoon_session *session, void *arguments) {
    const struct addition *addition = arguments;
    return mn_task_add(session->task, addition->tensors, addition->count, &session->error);
}

int monsoon_add(struct monsoon_session *session, const size_t *tensors, size_t count,
                int timeout_ms) {
    MN_ENTER(session);
    if (count && !tensors) return mn_session_refuse_null(session, "the list of tensors");
    struct addition addition = {tensors, count};
    return mn_session_leave(session, mn_session_await(session, attempt_add, &addition, timeout_ms));
}

static int attempt_barrier(struct monsoon_session *session, void *nothing) {
    (void)nothing;
    return mn_task_barrier(session->task, &session->error);
}

int monsoon_barrier(struct monsoon_session *session, int timeout_ms) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_session_await(session, attempt_barrier, NULL, timeout_ms));
}

static int attempt_gather(struct monsoon_session *session, void *gathering) {
    return mn_task_gather(session->task, gathering, &session->error);
}

int monsoon_gather(struct monsoon_session *session, const struct monsoon_gathering *gathering,
                   int timeout_ms) {
    MN_ENTER(session);
    if (!gathering) return mn_session_refuse_null(session, "the gathering");
    int code = mn_check_reserved(gathering->reserved, "gathering", &session->error);
    if (code == MN_OK)
        code = mn_session_await(session, attempt_gather, (void *)gathering, timeout_ms);
    return mn_session_leave(session, code);
}

static int find_offer(struct monsoon_session *session, uint32_t rank,
                      const ProtobufCBinaryData **offer) {
    MN_ENTER(session);
    *offer = mn_task_gathered(session->task, rank);
    return mn_session_leave(session, MN_OK);
}

const void *monsoon_gathered(struct monsoon_session *session, uint32_t rank, size_t *size) {
    const ProtobufCBinaryData *offer = NULL;
    if (find_offer(session, rank, &offer) != MN_OK || !offer) return NULL;
    if (size) *size = offer->len;
    return offer->len ? (const void *)offer->data : "";
}

static int attempt_leave(struct monsoon_session *session, void *nothing) {
    (void)nothing;
    return mn_task_leave(session->task, &session->error);
}

static int leave(struct monsoon_session *session, int timeout_ms, Mn__ChartNews **news) {
    MN_ENTER(session);
    int code = mn_session_await(session, attempt_leave, NULL, timeout_ms);
    *news = mn_task_take_chart_news(session->task);
    return mn_session_leave(session, code);
}

int monsoon_leave(struct monsoon_session *session, int timeout_ms) {
    Mn__ChartNews *news = NULL;
    int code = leave(session, timeout_ms, &news);
    if (news && session->events) write_events(session, news);
    mn_message_free(news);
    return code;
}

int monsoon_progress(struct monsoon_session *session, uint64_t steps) {
    MN_ENTER(session);
    mn_task_progress(session->task, steps);
    return mn_session_leave(session, MN_OK);
}

int monsoon_save(struct monsoon_session *session) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_save(session->task, &session->error));
}

int monsoon_score(struct monsoon_session *session, const char *name, float value) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_score(session->task, name, value, &session->error));
}

int monsoon_log(struct monsoon_session *session, const char *const *names, const float *values,
                size_t count) {
    MN_ENTER(session);
    return mn_session_leave(session,
                            mn_task_log(session->task, names, values, count, &session->error));
}

int monsoon_saved(struct monsoon_session *session, const char *path) {
    MN_ENTER(session);
    return mn_session_leave(session, mn_task_saved(session->task, path, &session->error));
}

int monsoon_job(struct monsoon_session *session, struct monsoon_job *job) {
    MN_ENTER(session);
    if (!job) return mn_session_refuse_null(session, "the place for the job");
    *job = mn_task_job(session->task);
    return mn_session_leave(session, MN_OK);
}

int monsoon_note(struct monsoon_session *session, const char *line) {
    MN_ENTER(session);
    if (!line) return mn_session_refuse_null(session, "the line");
    mn_task_note(session->task, line);
    return mn_session_leave(session, MN_OK);
}

int monsoon_abort(struct monsoon_session *session, const char *reason) {
    MN_ENTER(session);
    mn_task_abort(session->task, reason ? reason : "a task gave up, and gave no reason");
    return mn_session_leave(session, MN_OK);
}
