/* monsoon.h: the shell around a task's core.
 *
 * A calling thread drives the sockets itself, under the lock, so that a push or a reply costs no
 * hop between threads. The keeper thread gets the lock only between calls, while the application
 * computes, and then sends the heartbeats. */
#include "client/monsoon.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "client/event_file.h"
#include "client/task.h"
#include "proto/channel.h"

_Static_assert((int)MONSOON_EWITHDRAWN == (int)MN_EWITHDRAWN,
               "the public codes are the internal ones");

enum { KEEPER_IDLE_MS = 100, KEEPER_BUSY_MS = 1, CLOSE_MS = 2000 };

struct monsoon_session {
    struct mn_error error;
    struct mn_task *task; /* NULL if connecting failed */
    struct mn_channel *channel;
    struct mn_outbox outbox;
    Mn__Model model;              /* as declared so far */
    struct mn_event_file *events; /* may be NULL */
    int64_t work_began_us;
    int64_t waited_us, pushing_us; /* before the work at hand, and within it */

    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t keeper;
    bool has_keeper, is_closing;
};

static void advance(struct monsoon_session *session, const struct mn_event *event) {
    mn_task_step(session->task, event, &session->outbox);
    mn_channel_send(session->channel, &session->outbox, false);
    char *complaint = mn_channel_take_complaint(session->channel);
    if (complaint) mn_task_note(session->task, complaint);
    free(complaint);
}

static void send_now(struct monsoon_session *session) {
    advance(session, &(struct mn_event){.now_ms = mn_now_ms()});
}

/* Handles one message, waiting until the deadline at most. Returns whether there was one. */
static bool pump(struct monsoon_session *session, int64_t deadline_ms) {
    struct mn_event event;
    deadline_ms = MN_MIN(deadline_ms, mn_task_deadline_ms(session->task));
    mn_channel_receive(session->channel, deadline_ms, -1, &event);
    advance(session, &event);
    return event.message != NULL;
}

static void *keep_alive(void *context) {
    struct monsoon_session *session = context;
    pthread_mutex_lock(&session->lock);
    while (!session->is_closing) {
        while (pump(session, 0)) continue;
        int64_t at_ms = mn_now_ms() + 1 +
                        (mn_task_is_backed_up(session->task) ? KEEPER_BUSY_MS : KEEPER_IDLE_MS);
        struct timespec at = {at_ms / 1000, at_ms % 1000 * 1000000};
        pthread_cond_clockwait(&session->wake, &session->lock, CLOCK_MONOTONIC, &at);
    }
    pthread_mutex_unlock(&session->lock);
    return NULL;
}

static int read_variable(const char *name, int64_t *value, struct mn_error *err) {
    const char *text = getenv(name);
    if (text && mn_parse_integer(text, value) && *value >= 0) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s is not set: this process was not started by a monsoon worker", name);
}

static int open_session(struct monsoon_session *session, struct mn_error *err) {
    int64_t job, task, rank;
    MN_TRY(read_variable("MONSOON_JOB", &job, err));
    MN_TRY(read_variable("MONSOON_TASK", &task, err));
    MN_TRY(read_variable("MONSOON_RANK", &rank, err));
    const char *path = getenv("MONSOON_CLUSTER");
    if (!path) return mn_fail(err, MN_EINVAL, "MONSOON_CLUSTER is not set");
    struct mn_cluster cluster;
    MN_TRY(mn_cluster_read(path, &cluster, err));
    MN_TRY(mn_channel_new(&cluster, &session->channel, err));
    session->task = mn_task_new(&(struct mn_task_config){(uint64_t)job, (uint64_t)task,
                                                         (uint32_t)rank, (uint32_t)getpid()});

    /* Signals are the application's: they should not land on our thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    session->has_keeper = pthread_create(&session->keeper, NULL, keep_alive, session) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return session->has_keeper ? MN_OK : mn_fail(err, MN_EIO, "cannot start a thread");
}

int monsoon_connect(struct monsoon_session **out) {
    struct monsoon_session *session = *out = mn_alloc(1, sizeof *session);
    mn__model__init(&session->model);
    pthread_mutex_init(&session->lock, NULL);
    pthread_cond_init(&session->wake, NULL);
    return open_session(session, &session->error);
}

/* Called without the lock, so that heartbeats do not wait for a slow disk. Takes over the news. */
static void write_events(struct monsoon_session *session, Mn__ChartNews *news) {
    struct mn_error err;
    if (news && mn_event_file_write(session->events, news, &err) != MN_OK) {
        mn_error_prefix(&err, "TensorBoard's events are not being kept");
        monsoon_note(session, err.text);
    }
    mn_message_free(news);
}

void monsoon_close(struct monsoon_session *session) {
    if (!session) return;
    if (session->has_keeper) {
        pthread_mutex_lock(&session->lock);
        int64_t deadline_ms = mn_now_ms() + CLOSE_MS;
        while (!mn_task_has_reported(session->task) && mn_now_ms() < deadline_ms)
            pump(session, deadline_ms);
        session->is_closing = true;
        pthread_cond_signal(&session->wake);
        pthread_mutex_unlock(&session->lock);
        pthread_join(session->keeper, NULL);
    }
    mn_event_file_free(session->events);
    mn_channel_free(session->channel);
    mn_task_free(session->task);
    mn_outbox_release(&session->outbox);
    for (size_t i = 0; i < session->model.n_tensors; i++)
        mn_message_free(session->model.tensors[i]);
    free(session->model.tensors);
    pthread_mutex_destroy(&session->lock);
    pthread_cond_destroy(&session->wake);
    free(session);
}

const char *monsoon_error(const struct monsoon_session *session) {
    return session->error.text;
}

/* A session that never connected keeps the error that says why. */
static int enter(struct monsoon_session *session) {
    if (!session->has_keeper) return session->error.code;
    pthread_mutex_lock(&session->lock);
    return MN_OK;
}

static int leave(struct monsoon_session *session, int code) {
    send_now(session);
    if (mn_task_is_backed_up(session->task)) pthread_cond_signal(&session->wake);
    pthread_mutex_unlock(&session->lock);
    return code;
}

int monsoon_declare(struct monsoon_session *session, const struct monsoon_tensor *declaration,
                    size_t *tensor) {
    MN_TRY(enter(session));
    if (mn_task_arrays(session->task))
        return leave(session,
                     mn_fail(&session->error, MN_EINVAL, "monsoon_declare after monsoon_start"));
    Mn__Tensor message = {MN_MESSAGE(tensor), (char *)declaration->name, declaration->count,
                          declaration->rule,  declaration->rate_scale,   declaration->decay_scale,
                          declaration->keep};
    Mn__Model *model = &session->model;
    if (tensor) *tensor = model->n_tensors;
    model->tensors = mn_resize(model->tensors, model->n_tensors + 1, sizeof *model->tensors);
    model->tensors[model->n_tensors++] = mn_message_copy(&message);
    return leave(session, MN_OK);
}

int monsoon_start(struct monsoon_session *session, const struct monsoon_plan *plan) {
    MN_TRY(enter(session));
    Mn__Model model = session->model;
    model.method = plan->method;
    model.codec = plan->codec;
    model.first_iteration = plan->first_iteration;
    model.end_iteration = plan->end_iteration;
    model.n_cut_periods = plan->cut_period_count;
    model.cut_periods = (uint64_t *)plan->cut_periods;
    model.cut_at_start = plan->cut_at_start;
    int code = mn_task_start(session->task, &model, &session->error);
    if (code == MN_OK && plan->events_folder) {
        session->events = mn_event_file_new(plan->events_folder);
        mn_task_follow_chart(session->task);
    }
    return leave(session, code);
}

/* The arrays never move once they are made, so finding them needs no lock. */
static const struct mn_arrays *arrays_with(struct monsoon_session *session, size_t tensor) {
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

float *monsoon_state(struct monsoon_session *session, size_t tensor, size_t index) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    if (!arrays || enter(session) != MN_OK) return NULL;
    float *plane = mn_task_state(session->task, index, &session->error);
    leave(session, MN_OK);
    return plane ? plane + arrays->layout->offsets[tensor] : NULL;
}

/* Waits for the next work, or with `work` NULL, for the optimizer's state. */
static int await(struct monsoon_session *session, struct monsoon_work *work, int timeout_ms) {
    int64_t since_us = mn_now_us(), deadline_ms = since_us / 1000 + timeout_ms;
    bool is_on_network = mn_task_awaits_servers(session->task);
    while (pump(session, 0)) continue;
    for (;;) {
        int code = work ? mn_task_next(session->task, work, &session->error)
                        : mn_task_pull_state(session->task, &session->error);
        int64_t now_us = mn_now_us();
        if (is_on_network) session->waited_us += now_us - since_us;
        since_us = now_us;
        if (code != MN_ETIMEOUT) return code;
        if (now_us / 1000 >= deadline_ms) break;
        is_on_network = mn_task_awaits_servers(session->task);
        send_now(session);
        pump(session, deadline_ms);
    }
    mn_task_explain_wait(session->task, &session->error);
    return MN_ETIMEOUT;
}

int monsoon_next(struct monsoon_session *session, struct monsoon_work *work, int timeout_ms) {
    if (!work)
        return mn_fail(&session->error, MN_EINVAL, "monsoon_next needs a place for the work");
    MN_TRY(enter(session));
    int code = await(session, work, timeout_ms);
    Mn__ChartNews *news = mn_task_take_chart_news(session->task);
    leave(session, code);
    write_events(session, news);
    if (code == MN_OK) session->work_began_us = mn_now_us();
    return code;
}

int monsoon_pull_state(struct monsoon_session *session, int timeout_ms) {
    MN_TRY(enter(session));
    return leave(session, await(session, NULL, timeout_ms));
}

static int push(struct monsoon_session *session, size_t tensor, bool is_encoded,
                const struct monsoon_step *step) {
    int64_t start_us = mn_now_us();
    MN_TRY(enter(session));
    int code =
        leave(session, mn_task_push(session->task, tensor, is_encoded, step, &session->error));
    session->pushing_us += mn_now_us() - start_us;
    return code;
}

int monsoon_push(struct monsoon_session *session, size_t tensor, const struct monsoon_step *step) {
    return push(session, tensor, false, step);
}

int monsoon_push_pull(struct monsoon_session *session, size_t tensor,
                      const struct monsoon_step *step) {
    return push(session, tensor, false, step);
}

int monsoon_push_encoded(struct monsoon_session *session, size_t tensor,
                         const struct monsoon_step *step) {
    return push(session, tensor, true, step);
}

static void time_work(struct monsoon_session *session, double data_seconds) {
    int64_t own_us = MN_MAX(mn_now_us() - session->work_began_us - session->pushing_us, 0);
    int64_t data_us = data_seconds > 0 ? (int64_t)MN_MIN(data_seconds * 1e6, (double)own_us) : 0;
    mn_task_time(session->task,
                 &(Mn__StepTimes){MN_MESSAGE(step_times), (uint64_t)data_us,
                                  (uint64_t)(own_us - data_us),
                                  (uint64_t)(session->waited_us + session->pushing_us)});
    session->waited_us = session->pushing_us = 0;
}

int monsoon_finish(struct monsoon_session *session, const struct monsoon_result *result) {
    MN_TRY(enter(session));
    time_work(session, result ? result->data_seconds : 0);
    return leave(session, mn_task_finish(session->task, result, &session->error));
}

int monsoon_score(struct monsoon_session *session, const char *name, float value) {
    MN_TRY(enter(session));
    return leave(session, mn_task_score(session->task, name, value, &session->error));
}

int monsoon_saved(struct monsoon_session *session, const char *path) {
    MN_TRY(enter(session));
    return leave(session, mn_task_saved(session->task, path, &session->error));
}

int monsoon_job(struct monsoon_session *session, struct monsoon_job *job) {
    MN_TRY(enter(session));
    return leave(session, mn_task_job(session->task, job, &session->error));
}

int monsoon_note(struct monsoon_session *session, const char *line) {
    MN_TRY(enter(session));
    mn_task_note(session->task, line);
    return leave(session, MN_OK);
}

int monsoon_abort(struct monsoon_session *session, const char *reason) {
    MN_TRY(enter(session));
    mn_task_abort(session->task, reason);
    return leave(session, MN_OK);
}
