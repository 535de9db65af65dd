/* A session's life, its lock and its waits.
 *
 * A calling thread drives the sockets itself, under the lock, so that a push or a reply costs no
 * hop between threads. The keeper thread gets the lock only between calls, while the application
 * computes, and then sends the heartbeats and keeps tensors moving. */
#include "client/session/session.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

_Static_assert((int)MONSOON_ELOST == (int)MN_ELOST, "the public codes are the internal ones");

enum { KEEPER_IDLE_MS = 100, KEEPER_BUSY_MS = 1, CLOSE_MS = 2000 };
enum { FIRST_COMPLAINT_MS = 10000 };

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

void mn_session_catch_up(struct monsoon_session *session) {
    while (pump(session, 0)) continue;
}

static bool is_backed_up(const struct monsoon_session *session) {
    return mn_task_is_backed_up(session->task) || mn_channel_is_backed_up(session->channel);
}

static void keep_alive(struct monsoon_session *session) {
    jmp_buf trap;
    if (setjmp(trap)) {
        session->is_broken = true;
        return;
    }
    mn_set_memory_trap(&trap);
    while (!session->is_closing && !session->is_broken) {
        mn_session_catch_up(session);
        /* Staying up after a backlog spares the next call the cost of waking us. */
        session->is_keeper_idle = !session->was_backed_up && !is_backed_up(session);
        session->was_backed_up = false;
        int64_t at_ms =
            mn_now_ms() + 1 + (session->is_keeper_idle ? KEEPER_IDLE_MS : KEEPER_BUSY_MS);
        struct timespec at = {at_ms / 1000, at_ms % 1000 * 1000000};
        pthread_cond_clockwait(&session->wake, &session->lock, CLOCK_MONOTONIC, &at);
    }
    mn_set_memory_trap(NULL);
}

static void *run_keeper(void *context) {
    struct monsoon_session *session = context;
    pthread_mutex_lock(&session->lock);
    keep_alive(session);
    pthread_mutex_unlock(&session->lock);
    return NULL;
}

static int fail_for_memory(struct monsoon_session *session) {
    return mn_fail(&session->error, MN_ENOMEM, "out of memory; the session cannot go on");
}

int mn_session_enter(struct monsoon_session *session) {
    if (!session) return MN_EINVAL;
    if (!session->has_keeper) return session->error.code; /* which says why it never connected */
    if (getpid() != session->pid)
        return mn_fail(&session->error, MN_EINVAL, "a session cannot be used after fork");
    pthread_mutex_lock(&session->lock);
    if (session->is_broken) return mn_session_break(session);
    mn_set_memory_trap(&session->trap);
    return MN_OK;
}

int mn_session_break(struct monsoon_session *session) {
    session->is_broken = true;
    mn_set_memory_trap(NULL);
    pthread_mutex_unlock(&session->lock);
    return fail_for_memory(session);
}

int mn_session_leave(struct monsoon_session *session, int code) {
    send_now(session);
    session->was_backed_up |= is_backed_up(session);
    if (session->was_backed_up && session->is_keeper_idle) pthread_cond_signal(&session->wake);
    mn_set_memory_trap(NULL);
    pthread_mutex_unlock(&session->lock);
    return code;
}

int mn_session_refuse_null(struct monsoon_session *session, const char *what) {
    return mn_session_leave(session, mn_fail(&session->error, MN_EINVAL, "%s is NULL", what));
}

/* A note would reach the job's log only once the wait is over. Each line comes after twice as long.
 */
static void explain_silence(struct monsoon_session *session, int64_t silence_ms) {
    if (silence_ms < session->explained_silence_ms) session->explained_silence_ms = 0;
    if (silence_ms < MN_MAX(2 * session->explained_silence_ms, FIRST_COMPLAINT_MS)) return;
    session->explained_silence_ms = silence_ms;
    mn_log("monsoon: waiting for the scheduler at %s, which has not answered for %" PRId64 " s",
           session->scheduler.text, silence_ms / 1000);
}

static int check_cluster(struct monsoon_session *session) {
    int64_t silence_ms = mn_task_silence_ms(session->task);
    explain_silence(session, silence_ms);
    if (silence_ms > 0 && session->embedding && mn_private_cluster_has_ended(session->embedding))
        mn_error_set(&session->error, MN_ELOST,
                     "the cluster is lost: the embedded monsoon has ended");
    else if (silence_ms >= session->patience_ms)
        mn_error_set(&session->error, MN_ELOST,
                     "the cluster is lost: the scheduler at %s has not answered for %" PRId64 " s",
                     session->scheduler.text, silence_ms / 1000);
    else if (mn_task_final_loss(session->task))
        mn_error_set(&session->error, MN_ELOST, "%s", mn_task_final_loss(session->task));
    else
        return MN_OK;
    mn_task_give_up(session->task, &session->error);
    return MN_ELOST;
}

int mn_session_await(struct monsoon_session *session, mn_attempt *attempt, void *arguments,
                     int timeout_ms) {
    int64_t start_us = mn_now_us(), since_us = start_us;
    int64_t deadline_ms = timeout_ms < 0 ? MN_NEVER : start_us / 1000 + timeout_ms;
    bool is_on_network = mn_task_awaits_servers(session->task);
    mn_session_catch_up(session);
    int code;
    for (;;) {
        code = attempt(session, arguments);
        int64_t now_us = mn_now_us();
        if (is_on_network) session->waited_us += now_us - since_us;
        since_us = now_us;
        if (code != MN_ETIMEOUT || now_us / 1000 >= deadline_ms) break;
        MN_TRY(check_cluster(session));
        is_on_network = mn_task_awaits_servers(session->task);
        /* What is sent may itself be the end of the wait, as when a model has no tensors. */
        uint64_t conclusions = mn_task_conclusions(session->task);
        send_now(session);
        if (conclusions == mn_task_conclusions(session->task)) pump(session, deadline_ms);
    }
    session->busy_us += since_us - start_us;
    if (code != MN_ETIMEOUT) return code;
    MN_TRY(check_cluster(session));
    mn_task_explain_wait(session->task, &session->error);
    return code;
}

static int read_variable(const char *name, int64_t *value, struct mn_error *err) {
    const char *text = getenv(name);
    if (text && mn_parse_integer(text, value) && *value >= 0) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s is not set: this process was not started by a monsoon worker", name);
}

static int read_environment(struct mn_task_config *config, struct mn_cluster *cluster,
                            struct mn_error *err) {
    int64_t job, task, rank, workers;
    MN_TRY(read_variable("MONSOON_JOB", &job, err));
    MN_TRY(read_variable("MONSOON_TASK", &task, err));
    MN_TRY(read_variable("MONSOON_RANK", &rank, err));
    MN_TRY(read_variable("MONSOON_WORKERS", &workers, err));
    const char *path = getenv("MONSOON_CLUSTER"), *consistency = getenv("MONSOON_CONSISTENCY");
    if (!path) return mn_fail(err, MN_EINVAL, "MONSOON_CLUSTER is not set");
    *config = (struct mn_task_config){.job = (uint64_t)job,
                                      .task = (uint64_t)task,
                                      .rank = (uint32_t)rank,
                                      .workers = (uint32_t)workers,
                                      .is_sync = consistency && strcmp(consistency, "sync") == 0};
    return mn_cluster_read(path, cluster, err);
}

static int read_patience(int64_t *patience_ms, struct mn_error *err) {
    const char *text = getenv("MONSOON_PATIENCE");
    int64_t seconds = INT32_MAX;
    if (text && *text && (!mn_parse_integer(text, &seconds) || seconds < 1))
        return mn_fail(err, MN_EINVAL, "MONSOON_PATIENCE takes whole seconds from 1, not \"%s\"",
                       text);
    *patience_ms = 1000 * MN_MIN(seconds, INT32_MAX);
    return MN_OK;
}

static int open_session(struct monsoon_session *session, bool embeds, const char *program,
                        struct mn_error *err) {
    struct mn_task_config config = {.workers = 1};
    struct mn_cluster cluster;
    MN_TRY(read_patience(&session->patience_ms, err));
    MN_TRY(embeds ? mn_private_cluster_start(program, &session->embedding, &config, &cluster, err)
                  : read_environment(&config, &cluster, err));
    session->scheduler = mn_address_text(&cluster.scheduler_address);
    MN_TRY(mn_channel_new(&cluster, &session->channel, err));
    config.pid = (uint32_t)session->pid;
    config.session = mn_channel_id(session->channel);
    session->task = mn_task_new(&config);

    /* Signals are the application's: they should not land on our thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    session->has_keeper = pthread_create(&session->keeper, NULL, run_keeper, session) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return session->has_keeper ? MN_OK : mn_fail(err, MN_EIO, "cannot start a thread");
}

static int open_in_trap(struct monsoon_session *session, bool embeds, const char *program) {
    if (setjmp(session->trap)) return fail_for_memory(session);
    mn_set_memory_trap(&session->trap);
    return open_session(session, embeds, program, &session->error);
}

static int begin(struct monsoon_session **out, bool embeds, const char *program) {
    if (!out) return MN_EINVAL;
    struct monsoon_session *session = *out = calloc(1, sizeof *session);
    if (!session) return MN_ENOMEM;
    session->pid = getpid();
    session->outbox.takes_loans = true;
    mn__model__init(&session->model);
    pthread_mutex_init(&session->lock, NULL);
    pthread_cond_init(&session->wake, NULL);
    int code = open_in_trap(session, embeds, program);
    mn_set_memory_trap(NULL);
    return code;
}

const char *monsoon_version(void) {
    return MN_VERSION;
}

bool monsoon_has_job(void) {
    return getenv("MONSOON_JOB") && getenv("MONSOON_TASK");
}

int monsoon_connect(struct monsoon_session **out) {
    return begin(out, false, NULL);
}

int monsoon_embed(const char *program, struct monsoon_session **out) {
    return begin(out, true, program);
}

/* Leaves in good order if half the time is enough for that, and otherwise abruptly. */
static int say_goodbye(struct monsoon_session *session) {
    MN_ENTER(session);
    mn_task_forget_requests(session->task);
    int64_t deadline_ms = mn_now_ms() + CLOSE_MS / 2;
    struct mn_error ignored;
    while (mn_task_leave(session->task, &ignored) == MN_ETIMEOUT && mn_now_ms() < deadline_ms) {
        send_now(session);
        pump(session, deadline_ms);
    }
    mn_task_walk_out(session->task);
    deadline_ms += CLOSE_MS / 2;
    while (!mn_task_has_reported(session->task) && mn_now_ms() < deadline_ms)
        pump(session, deadline_ms);
    return mn_session_leave(session, MN_OK);
}

static void release_model(struct monsoon_session *session) {
    mn_session_end_transfer(session);
    mn_event_file_free(session->events);
    mn_task_free(session->task);
    mn_outbox_release(&session->outbox);
    Mn__Model *model = &session->model;
    for (size_t i = 0; i < model->n_tensors; i++) mn_message_free(model->tensors[i]);
    for (size_t i = 0; i < model->n_tables; i++) mn_message_free(model->tables[i]);
    free(model->tensors);
    free(model->tables);
    free(session->page_ids);
}

void monsoon_close(struct monsoon_session *session) {
    /* After fork, all of it is still the parent's. */
    if (!session || getpid() != session->pid) return;
    if (session->has_keeper) {
        if (!session->embedding) say_goodbye(session);
        pthread_mutex_lock(&session->lock);
        session->is_closing = true;
        pthread_cond_signal(&session->wake);
        pthread_mutex_unlock(&session->lock);
        pthread_join(session->keeper, NULL);
    }
    mn_channel_free(session->channel);
    mn_private_cluster_stop(session->embedding);
    if (!session->is_broken)
        release_model(session);
    else if (mn_task_arrays(session->task))
        mn_arrays_release(mn_task_arrays(session->task));
    pthread_mutex_destroy(&session->lock);
    pthread_cond_destroy(&session->wake);
    free(session);
}

const char *monsoon_error(const struct monsoon_session *session) {
    return session ? session->error.text : "there is no session: it is NULL, or memory ran out";
}
