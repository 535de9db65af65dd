/* The functions of monsoon.h: a blocking shell around the task. It owns the sockets and clock.
 *
 * A call takes the lock, changes the task, sends what that has queued, and perhaps waits. The
 * calling thread drives the sockets itself, so that a push or a reply costs no hop between threads.
 * The background thread gets the lock only between calls, while the application computes, and then
 * sends the heartbeats and keeps tensors moving. */
#include <inttypes.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/session/event_file.h"
#include "client/session/last_reads.h"
#include "client/session/private_cluster.h"
#include "client/task/convert.h"
#include "client/task/task.h"
#include "lib/base/background.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/table_file.h"
#include "lib/transport/channel.h"

_Static_assert((int)MONSOON_ELOST == (int)MN_ELOST, "the public codes are the internal ones");

enum { BACKGROUND_IDLE_MS = 100, BACKGROUND_BUSY_MS = 1, CLOSE_MS = 2000 };
enum { FIRST_COMPLAINT_MS = 10000 };

/* An export or import, between the calls that it takes. */
struct file_transfer {
    size_t table;
    char *prefix; /* NULL if there is none */
    bool with_state;
    struct mn_table_writer *writer;
    struct mn_table_reader *reader;
    struct mn_segment page; /* being stored, if it has rows */
};

struct monsoon_session {
    struct mn_error error;
    pid_t pid;
    bool embeds;
    pid_t private_cluster; /* if it embeds, until that has ended */
    struct mn_task *task;  /* NULL if connecting failed */
    struct mn_channel *channel;
    struct mn_outbox outbox;
    int64_t patience_ms, explained_silence_ms;
    struct mn_address_text scheduler;
    Mn__Model model;              /* as declared so far */
    struct mn_event_file *events; /* may be NULL */
    int64_t work_began_us;
    int64_t waited_us;                /* on the network, since the last finished work */
    int64_t busy_us;                  /* in the library, within the work at hand */
    int64_t early_us, early_since_us; /* computed since monsoon_await_early, and from when; or 0 */
    struct file_transfer transfer;
    struct mn_last_reads last_reads;
    bool has_read_pages; /* of a table that the task itself has yet to read to its end */
    uint64_t *page_ids;  /* for monsoon_read_rows */

    struct mn_background background;
    bool has_thread, is_thread_idle, was_backed_up;
    /* Memory ran out in the middle of a change, so the task cannot be trusted even to be freed. */
    bool is_broken;
    jmp_buf trap; /* of whoever has the lock */
};

/* Sending and receiving */

static bool is_crawling(void *channel, uint64_t server) {
    return mn_channel_is_crawling(channel, server);
}

static void step_and_send(struct monsoon_session *session, const struct mn_event *event) {
    mn_task_note_round_trip(session->task, mn_channel_round_trip_ms(session->channel));
    mn_task_step(session->task, event, &session->outbox);
    mn_channel_send(session->channel, &session->outbox, false);
    char *complaint = mn_channel_take_complaint(session->channel);
    if (complaint) mn_task_note(session->task, complaint);
    free(complaint);
}

/* Puts what the task has queued on the wire. */
static void send_queued(struct monsoon_session *session) {
    step_and_send(session, &(struct mn_event){.now_ms = mn_now_ms()});
}

/* Handles one message, waiting until the deadline at most. Returns whether there was one. */
static bool receive_one(struct monsoon_session *session, int64_t deadline_ms) {
    struct mn_event event;
    deadline_ms = MN_MIN(deadline_ms, mn_task_deadline_ms(session->task));
    mn_channel_receive(session->channel, deadline_ms, -1, &event);
    step_and_send(session, &event);
    return event.message != NULL;
}

/* Handles the messages that have come. */
static void catch_up(struct monsoon_session *session) {
    while (receive_one(session, 0)) continue;
}

static bool is_backed_up(const struct monsoon_session *session) {
    return mn_task_is_backed_up(session->task) || mn_channel_is_backed_up(session->channel);
}

static void work_in_background(struct monsoon_session *session) {
    jmp_buf trap;
    if (setjmp(trap)) {
        session->is_broken = true;
        return;
    }
    mn_set_memory_trap(&trap);
    while (!session->background.is_closing && !session->is_broken) {
        catch_up(session);
        /* Staying up after a backlog spares the next call the cost of waking us. */
        session->is_thread_idle = !session->was_backed_up && !is_backed_up(session);
        session->was_backed_up = false;
        int64_t pause_ms = session->is_thread_idle ? BACKGROUND_IDLE_MS : BACKGROUND_BUSY_MS;
        mn_background_sleep(&session->background, mn_now_ms() + 1 + pause_ms);
    }
    mn_set_memory_trap(NULL);
}

static void *run_thread(void *context) {
    struct monsoon_session *session = context;
    pthread_mutex_lock(&session->background.lock);
    work_in_background(session);
    pthread_mutex_unlock(&session->background.lock);
    return NULL;
}

static int fail_for_memory(struct monsoon_session *session) {
    return mn_fail(&session->error, MN_ENOMEM, "out of memory; the session cannot go on");
}

/* The lock */

static int break_session(struct monsoon_session *session) {
    session->is_broken = true;
    mn_set_memory_trap(NULL);
    pthread_mutex_unlock(&session->background.lock);
    return fail_for_memory(session);
}

static int lock(struct monsoon_session *session) {
    if (!session) return MN_EINVAL;
    if (!session->has_thread) return session->error.code; /* which says why it never connected */
    if (getpid() != session->pid)
        return mn_fail(&session->error, MN_EINVAL, "a session cannot be used after fork");
    pthread_mutex_lock(&session->background.lock);
    if (session->is_broken) return break_session(session);
    mn_set_memory_trap(&session->trap);
    return MN_OK;
}

/* Begins a public call, or returns from it with an error. */
#define ENTER(session)                                                                             \
    do {                                                                                           \
        MN_TRY(lock(session));                                                                     \
        if (setjmp((session)->trap)) return break_session(session);                                \
    } while (0)

/* Leaves any backlog to the background thread. */
static void unlock(struct monsoon_session *session) {
    session->was_backed_up |= is_backed_up(session);
    if (session->was_backed_up && session->is_thread_idle)
        pthread_cond_signal(&session->background.wake);
    mn_set_memory_trap(NULL);
    pthread_mutex_unlock(&session->background.lock);
}

/* Ends a call. One that has queued nothing still sends a heartbeat that is due, since a caller that
 * polls may keep the background thread from the lock. */
static int send_and_unlock(struct monsoon_session *session, int code) {
    send_queued(session);
    unlock(session);
    return code;
}

/* Ends a call with an error that says that `what` is NULL. */
static int refuse_null(struct monsoon_session *session, const char *what) {
    return send_and_unlock(session, mn_fail(&session->error, MN_EINVAL, "%s is NULL", what));
}

/* Waiting */

/* A note would reach the job's log only after the wait. Each line comes after twice as long. */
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
    if (silence_ms > 0 && session->embeds &&
        mn_private_cluster_has_ended(&session->private_cluster))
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

struct wait {
    struct monsoon_session *session;
    int64_t start_us, since_us, deadline_ms;
    bool is_on_network;
    int code; /* the call's result, once the wait is over */
};

static struct wait begin_wait(struct monsoon_session *session, int timeout_ms) {
    int64_t now_us = mn_now_us();
    int64_t deadline_ms = timeout_ms < 0 ? MN_NEVER : now_us / 1000 + timeout_ms;
    bool is_on_network = mn_task_awaits_servers(session->task);
    catch_up(session);
    return (struct wait){session, now_us, now_us, deadline_ms, is_on_network, MN_ETIMEOUT};
}

/* Takes the result of an attempt. While that is MN_ETIMEOUT and there is time, it sends, sleeps
 * until a message comes, and returns true: the caller then makes another attempt. */
static bool keep_waiting(struct wait *wait, int code) {
    struct monsoon_session *session = wait->session;
    int64_t now_us = mn_now_us();
    if (wait->is_on_network) session->waited_us += now_us - wait->since_us;
    wait->since_us = now_us;
    wait->code = code == MN_ETIMEOUT && check_cluster(session) != MN_OK ? MN_ELOST : code;
    if (wait->code != MN_ETIMEOUT || now_us / 1000 >= wait->deadline_ms) {
        session->busy_us += now_us - wait->start_us;
        if (wait->code == MN_ETIMEOUT && !mn_task_stop(session->task))
            mn_task_explain_wait(session->task, &session->error);
        return false;
    }
    wait->is_on_network = mn_task_awaits_servers(session->task);
    /* What is sent may itself be the end of the wait, as when a model has no tensors. */
    uint64_t completions = mn_task_completions(session->task);
    send_queued(session);
    if (completions == mn_task_completions(session->task)) receive_one(session, wait->deadline_ms);
    return true;
}

/* A step of training: push, finish, and wait for the replies in monsoon_next */

static int push(struct monsoon_session *session, size_t tensor, enum mn_push_kind kind,
                const struct monsoon_step *step) {
    ENTER(session);
    int64_t start_us = mn_now_us();
    int code = mn_task_push(session->task, tensor, kind, step, &session->error);
    send_queued(session);
    unlock(session);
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
    ENTER(session);
    return send_and_unlock(session, mn_task_skip(session->task, tensor, &session->error));
}

/* Discards an export or import that is not complete. */
static void end_file_transfer(struct monsoon_session *session) {
    struct file_transfer *transfer = &session->transfer;
    if (!transfer->prefix) return;
    mn_table_writer_free(transfer->writer);
    mn_table_reader_free(transfer->reader);
    mn_task_stop_reading(session->task);
    mn_last_reads_stop_scan(&session->last_reads);
    session->has_read_pages = false;
    free(transfer->prefix);
    *transfer = (struct file_transfer){0};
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
    ENTER(session);
    time_work(session, result ? result->data_seconds : 0);
    end_file_transfer(session);
    return send_and_unlock(session, mn_task_finish(session->task, result, &session->error));
}

int monsoon_pass(struct monsoon_session *session) {
    ENTER(session);
    return send_and_unlock(session, mn_task_pass(session->task, &session->error));
}

static void pause_early_work(struct monsoon_session *session) {
    if (session->early_since_us) session->early_us += mn_now_us() - session->early_since_us;
    session->early_since_us = 0;
}

/* Waits for the replies to the push, which bring the fresh weights, and for the next lease. */
static int await_work(struct monsoon_session *session, struct monsoon_work *work, int timeout_ms,
                      Mn__ChartNews **news) {
    ENTER(session);
    if (!work) return refuse_null(session, "the place for the work");
    pause_early_work(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_next(session->task, work, &session->error))) continue;
    if (wait.code == MN_OK) end_file_transfer(session);
    session->has_read_pages &= wait.code != MN_OK;
    *news = mn_task_take_chart_news(session->task);
    return send_and_unlock(session, wait.code);
}

int monsoon_await_early(struct monsoon_session *session, size_t tensor, uint64_t *ticket,
                        int timeout_ms) {
    ENTER(session);
    if (!ticket) return refuse_null(session, "the place for the ticket");
    pause_early_work(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_await_early(session->task, tensor, ticket, &session->error)))
        continue;
    if (wait.code == MN_OK) session->early_since_us = mn_now_us();
    return send_and_unlock(session, wait.code);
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
    int code = await_work(session, work, timeout_ms, &news);
    if (news && session->events) write_events(session, news);
    mn_message_free(news);
    if (code != MN_OK) return code;
    session->work_began_us = mn_now_us() - (work->confirms_early_start ? session->early_us : 0);
    session->busy_us = session->early_us = 0;
    return MN_OK;
}

int monsoon_upcoming(struct monsoon_session *session, uint64_t *tickets, size_t capacity,
                     size_t *count) {
    ENTER(session);
    if (!count || (capacity && !tickets))
        return refuse_null(session, "the place for the tickets or their count");
    catch_up(session);
    *count = mn_task_upcoming(session->task, tickets, capacity);
    return send_and_unlock(session, MN_OK);
}

/* Local steps */

int monsoon_set_rounds(struct monsoon_session *session, const struct monsoon_rounds *rounds) {
    ENTER(session);
    if (!rounds) return refuse_null(session, "the struct monsoon_rounds");
    return send_and_unlock(session, mn_task_set_rounds(session->task, rounds, &session->error));
}

int monsoon_stepped(struct monsoon_session *session) {
    ENTER(session);
    return send_and_unlock(session, mn_task_stepped(session->task, &session->error));
}

int monsoon_exchange(struct monsoon_session *session, enum monsoon_urgency urgency,
                     struct monsoon_turn *turn, int timeout_ms) {
    ENTER(session);
    if (!turn) return refuse_null(session, "the place for the turn");
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_exchange(session->task, urgency, turn, &session->error)))
        continue;
    return send_and_unlock(session, wait.code);
}

int monsoon_give(struct monsoon_session *session, size_t tensor) {
    ENTER(session);
    int code = mn_task_give(session->task, tensor, &session->error);
    unlock(session);
    return code;
}

/* The other calls on tensors */

int monsoon_pull(struct monsoon_session *session, uint64_t *request) {
    ENTER(session);
    return send_and_unlock(session, mn_task_pull(session->task, request, &session->error));
}

static bool is_stopped(const struct monsoon_session *session) {
    return session->last_reads.cluster_path && mn_task_stop(session->task) != MN_NOT_STOPPED;
}

static int left_ms(const struct wait *wait) {
    if (wait->deadline_ms == MN_NEVER) return MONSOON_FOREVER;
    return (int)MN_MAX(wait->deadline_ms - mn_now_ms(), 0);
}

static int await_request(const struct wait *wait, uint64_t number) {
    struct monsoon_session *session = wait->session;
    struct mn_row_requests *requests = mn_task_row_requests(session->task);
    if (!is_stopped(session) || !mn_row_requests_find(requests, number))
        return mn_task_wait(session->task, number, &session->error);
    for (const struct mn_row_request *request;
         (request = mn_row_requests_find(requests, number));) {
        MN_TRY(mn_last_reads_pull(&session->last_reads, session->model.tables[request->table],
                                  request, left_ms(wait), &session->error));
        mn_row_requests_drop(requests, request);
    }
    return MN_OK;
}

int monsoon_wait(struct monsoon_session *session, uint64_t request, int timeout_ms) {
    ENTER(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, await_request(&wait, request))) continue;
    return send_and_unlock(session, wait.code);
}

int monsoon_pull_state(struct monsoon_session *session, int timeout_ms) {
    ENTER(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_pull_state(session->task, &session->error))) continue;
    return send_and_unlock(session, wait.code);
}

int monsoon_store(struct monsoon_session *session, bool overwrites, int timeout_ms) {
    ENTER(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_store(session->task, overwrites, &session->error))) continue;
    return send_and_unlock(session, wait.code);
}

int monsoon_add(struct monsoon_session *session, const size_t *tensors, size_t count,
                int timeout_ms) {
    ENTER(session);
    if (count && !tensors) return refuse_null(session, "the list of tensors");
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_add(session->task, tensors, count, &session->error)))
        continue;
    return send_and_unlock(session, wait.code);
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
    return arrays ? arrays->region->weights + arrays->layout->offsets[tensor] : NULL;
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
    ENTER(session);
    *plane = mn_task_state(session->task, index, &session->error);
    return send_and_unlock(session, MN_OK);
}

float *monsoon_state(struct monsoon_session *session, size_t tensor, size_t index) {
    const struct mn_arrays *arrays = arrays_with(session, tensor);
    float *plane = NULL;
    if (!arrays || find_plane(session, index, &plane) != MN_OK || !plane) return NULL;
    return plane + arrays->layout->offsets[tensor];
}

/* Tables */

size_t monsoon_row_size(struct monsoon_session *session, size_t table, bool with_state) {
    if (!session || !session->task) return 0;
    if (table < session->model.n_tables) {
        const Mn__Table *declared = session->model.tables[table];
        return with_state ? mn_table_row_values(declared) : declared->width;
    }
    mn_error_set(&session->error, MN_EINVAL, "no table %zu has been declared", table);
    return 0;
}

int monsoon_pull_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                      size_t count, float *values, uint64_t *request) {
    ENTER(session);
    return send_and_unlock(session,
                           mn_task_pull_rows(session->task, (struct mn_task_ids){table, ids, count},
                                             false, values, request, &session->error));
}

int monsoon_pull_tables(struct monsoon_session *session, const struct monsoon_lookup *lookups,
                        size_t count, uint64_t *request) {
    ENTER(session);
    if (count && !lookups) return refuse_null(session, "the list of lookups");
    return send_and_unlock(session, mn_task_pull_tables(session->task, lookups, count, false,
                                                        request, &session->error));
}

int monsoon_push_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                      size_t count, const float *gradients, const struct monsoon_step *step) {
    ENTER(session);
    return send_and_unlock(session,
                           mn_task_push_rows(session->task, (struct mn_task_ids){table, ids, count},
                                             gradients, step, &session->error));
}

int monsoon_push_pull_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                           size_t count, const float *gradients, const struct monsoon_step *step,
                           float *values, uint64_t *request) {
    ENTER(session);
    if (count && !values) return refuse_null(session, "the place for the rows");
    struct mn_task_ids named = {table, ids, count};
    int code = mn_task_push_rows(session->task, named, gradients, step, &session->error);
    if (code == MN_OK)
        code = mn_task_pull_rows(session->task, named, true, values, request, &session->error);
    return send_and_unlock(session, code);
}

int monsoon_store_rows(struct monsoon_session *session, size_t table, const uint64_t *ids,
                       size_t count, const float *values, bool with_state, int timeout_ms) {
    ENTER(session);
    struct mn_task_ids named = {table, ids, count};
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(
        &wait, mn_task_store_rows(session->task, named, values, with_state, &session->error)))
        continue;
    return send_and_unlock(session, wait.code);
}

/* A reading that the stop has cut short fails, and the next begins again. */
static int next_rows(const struct wait *wait, size_t table, bool with_state,
                     struct mn_segment *rows) {
    struct monsoon_session *session = wait->session;
    bool was_reading = session->has_read_pages;
    if (!is_stopped(session) || mn_task_stop(session->task) != MN_STOPPED_WITH_JOB || was_reading) {
        int code = mn_task_read_rows(session->task, table, with_state, rows, &session->error);
        if (code != MN_ETIMEOUT) session->has_read_pages = code == MN_OK && rows->count > 0;
        return code;
    }
    const Mn__Table *declared = mn_task_table(session->task, table, &session->error);
    if (!declared) return MN_EINVAL;
    if (with_state && mn_table_row_values(declared) > declared->width)
        return mn_fail(&session->error, MN_ECLUSTER,
                       "a task that has been stopped can read rows, but not their optimizer's "
                       "state; the job's checkpoint has it, for `monsoon resubmit --resume`");
    return mn_last_reads_scan(&session->last_reads, declared, rows, left_ms(wait), &session->error);
}

static int read_page(const struct wait *wait, size_t table, bool with_state,
                     struct monsoon_rows *page) {
    struct monsoon_session *session = wait->session;
    struct mn_segment rows;
    MN_TRY(next_rows(wait, table, with_state, &rows));
    /* In a payload, ids are not aligned. */
    session->page_ids = mn_resize(session->page_ids, rows.count, sizeof *session->page_ids);
    for (size_t i = 0; i < rows.count; i++) session->page_ids[i] = rows.ids[i];
    *page =
        (struct monsoon_rows){.count = rows.count, .ids = session->page_ids, .values = rows.values};
    return MN_OK;
}

int monsoon_read_rows(struct monsoon_session *session, size_t table, bool with_state,
                      struct monsoon_rows *page, int timeout_ms) {
    ENTER(session);
    if (!page) return refuse_null(session, "the place for the page");
    if (session->transfer.writer) end_file_transfer(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, read_page(&wait, table, with_state, page))) continue;
    return send_and_unlock(session, wait.code);
}

/* Goes on with the transfer under way if it is this one, and otherwise begins anew. */
static int open_file_transfer(struct monsoon_session *session, size_t table, const char *prefix,
                              bool is_export, bool with_state) {
    struct file_transfer *transfer = &session->transfer;
    if (transfer->prefix && strcmp(transfer->prefix, prefix) == 0 && transfer->table == table &&
        transfer->with_state == with_state && (transfer->writer != NULL) == is_export)
        return MN_OK;
    end_file_transfer(session);
    mn_task_stop_reading(session->task);
    mn_last_reads_stop_scan(&session->last_reads);
    session->has_read_pages = false;
    const Mn__Table *declared = mn_task_table(session->task, table, &session->error);
    if (!declared) return MN_EINVAL;
    *transfer =
        (struct file_transfer){table, .prefix = mn_copy_text(prefix), .with_state = with_state};
    return is_export ? mn_table_writer_open(prefix, declared, with_state, &transfer->writer,
                                            &session->error)
                     : mn_table_reader_open(prefix, declared, &transfer->reader, &session->error);
}

/* Flushing gigabytes takes long, and the background thread has to send heartbeats meanwhile. */
static int commit(struct monsoon_session *session) {
    pthread_mutex_unlock(&session->background.lock);
    jmp_buf trap;
    volatile int code = MN_ENOMEM;
    if (setjmp(trap) == 0) {
        mn_set_memory_trap(&trap);
        code = mn_table_writer_commit(session->transfer.writer, &session->error);
    }
    mn_set_memory_trap(&session->trap);
    pthread_mutex_lock(&session->background.lock);
    if (code == MN_ENOMEM || session->is_broken) mn_out_of_memory();
    return code;
}

static int export_pages(const struct wait *wait) {
    struct monsoon_session *session = wait->session;
    const struct file_transfer *transfer = &session->transfer;
    for (;;) {
        struct mn_segment rows;
        MN_TRY(next_rows(wait, transfer->table, transfer->with_state, &rows));
        if (rows.count == 0) return commit(session);
        MN_TRY(mn_table_writer_append(transfer->writer, &rows, &session->error));
    }
}

static int import_pages(struct monsoon_session *session) {
    struct file_transfer *transfer = &session->transfer;
    struct mn_segment *page = &transfer->page;
    for (;; page->count = 0) {
        if (page->count == 0) MN_TRY(mn_table_reader_next(transfer->reader, page, &session->error));
        if (page->count == 0) return MN_OK;
        struct mn_task_ids ids = {transfer->table, (const uint64_t *)(const void *)page->ids,
                                  page->count};
        bool with_state = page->row_values > session->model.tables[transfer->table]->width;
        MN_TRY(mn_task_store_rows(session->task, ids, page->values, with_state, &session->error));
    }
}

static int transfer_table(struct monsoon_session *session, size_t table, const char *prefix,
                          bool is_export, bool with_state, int timeout_ms) {
    ENTER(session);
    if (!prefix) return refuse_null(session, "the prefix");
    int code = open_file_transfer(session, table, prefix, is_export, with_state);
    if (code == MN_OK) {
        struct wait wait = begin_wait(session, timeout_ms);
        while (keep_waiting(&wait, is_export ? export_pages(&wait) : import_pages(session)))
            continue;
        code = wait.code;
    }
    if (code != MN_ETIMEOUT) end_file_transfer(session);
    return send_and_unlock(session, code);
}

int monsoon_export_table(struct monsoon_session *session, size_t table, const char *prefix,
                         bool with_state, int timeout_ms) {
    return transfer_table(session, table, prefix, true, with_state, timeout_ms);
}

int monsoon_import_table(struct monsoon_session *session, size_t table, const char *prefix,
                         int timeout_ms) {
    return transfer_table(session, table, prefix, false, false, timeout_ms);
}

/* Barriers, leaving, and what is told to the scheduler */

int monsoon_barrier(struct monsoon_session *session, int timeout_ms) {
    ENTER(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_barrier(session->task, &session->error))) continue;
    return send_and_unlock(session, wait.code);
}

int monsoon_gather(struct monsoon_session *session, const struct monsoon_gathering *gathering,
                   int timeout_ms) {
    ENTER(session);
    if (!gathering) return refuse_null(session, "the gathering");
    if (mn_check_reserved(gathering->reserved, "gathering", &session->error) != MN_OK)
        return send_and_unlock(session, MN_EINVAL);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_gather(session->task, gathering, &session->error))) continue;
    return send_and_unlock(session, wait.code);
}

static int find_offer(struct monsoon_session *session, uint32_t rank,
                      const ProtobufCBinaryData **offer) {
    ENTER(session);
    *offer = mn_task_gathered(session->task, rank);
    return send_and_unlock(session, MN_OK);
}

const void *monsoon_gathered(struct monsoon_session *session, uint32_t rank, size_t *size) {
    const ProtobufCBinaryData *offer = NULL;
    if (find_offer(session, rank, &offer) != MN_OK || !offer) return NULL;
    if (size) *size = offer->len;
    return offer->len ? (const void *)offer->data : "";
}

static int leave(struct monsoon_session *session, int timeout_ms, Mn__ChartNews **news) {
    ENTER(session);
    struct wait wait = begin_wait(session, timeout_ms);
    while (keep_waiting(&wait, mn_task_leave(session->task, &session->error))) continue;
    *news = mn_task_take_chart_news(session->task);
    return send_and_unlock(session, wait.code);
}

int monsoon_leave(struct monsoon_session *session, int timeout_ms) {
    Mn__ChartNews *news = NULL;
    int code = leave(session, timeout_ms, &news);
    if (news && session->events) write_events(session, news);
    mn_message_free(news);
    return code;
}

int monsoon_progress(struct monsoon_session *session, uint64_t steps) {
    ENTER(session);
    mn_task_progress(session->task, steps);
    return send_and_unlock(session, MN_OK);
}

int monsoon_save(struct monsoon_session *session) {
    ENTER(session);
    return send_and_unlock(session, mn_task_save(session->task, &session->error));
}

int monsoon_checkpoint(struct monsoon_session *session) {
    ENTER(session);
    return send_and_unlock(session, mn_task_checkpoint(session->task, &session->error));
}

int monsoon_score(struct monsoon_session *session, const char *name, float value) {
    ENTER(session);
    return send_and_unlock(session, mn_task_score(session->task, name, value, &session->error));
}

int monsoon_log(struct monsoon_session *session, const char *const *names, const float *values,
                size_t count) {
    ENTER(session);
    return send_and_unlock(session,
                           mn_task_log(session->task, names, values, count, &session->error));
}

int monsoon_saved(struct monsoon_session *session, const char *path) {
    ENTER(session);
    return send_and_unlock(session, mn_task_saved(session->task, path, &session->error));
}

int monsoon_job(struct monsoon_session *session, struct monsoon_job *job) {
    ENTER(session);
    if (!job) return refuse_null(session, "the place for the job");
    *job = mn_task_job(session->task);
    return send_and_unlock(session, MN_OK);
}

int monsoon_note(struct monsoon_session *session, const char *line) {
    ENTER(session);
    if (!line) return refuse_null(session, "the line");
    mn_task_note(session->task, line);
    return send_and_unlock(session, MN_OK);
}

int monsoon_abort(struct monsoon_session *session, const char *reason) {
    ENTER(session);
    mn_task_abort(session->task, reason ? reason : "a task gave up, and gave no reason");
    return send_and_unlock(session, MN_OK);
}

/* Declaring the model */

static int check_declaring(struct monsoon_session *session, const void *declaration) {
    if (!declaration) return mn_fail(&session->error, MN_EINVAL, "the declaration is NULL");
    if (!mn_task_arrays(session->task)) return MN_OK;
    return mn_fail(&session->error, MN_EINVAL, "monsoon_declare after monsoon_start");
}

int monsoon_declare(struct monsoon_session *session, const struct monsoon_tensor *declaration,
                    size_t *tensor) {
    ENTER(session);
    int code = check_declaring(session, declaration);
    if (code == MN_OK) code = mn_convert_tensor(declaration, &session->model, &session->error);
    if (code == MN_OK && tensor) *tensor = session->model.n_tensors - 1;
    return send_and_unlock(session, code);
}

int monsoon_declare_table(struct monsoon_session *session, const struct monsoon_table *declaration,
                          size_t *table) {
    ENTER(session);
    int code = check_declaring(session, declaration);
    if (code == MN_OK) code = mn_convert_table(declaration, &session->model, &session->error);
    if (code == MN_OK && table) *table = session->model.n_tables - 1;
    return send_and_unlock(session, code);
}

static void send_heartbeat(void *context) {
    struct monsoon_session *session = context;
    struct mn_outbox outbox = {0};
    mn_task_heartbeat(session->task, mn_now_ms(), &outbox);
    mn_channel_send(session->channel, &outbox, false);
    mn_outbox_release(&outbox);
}

static int start(struct monsoon_session *session, const struct monsoon_plan *plan) {
    Mn__Model model = session->model;
    MN_TRY(mn_convert_plan(plan, &model, &session->error));
    MN_TRY(mn_task_start(session->task, &model, &session->error));
    struct mn_region *region = mn_task_arrays(session->task)->region;
    region->pulse = send_heartbeat;
    region->pulse_context = session;
    if (plan->events_folder) {
        session->events = mn_event_file_new(plan->events_folder);
        mn_task_follow_chart(session->task);
    }
    return MN_OK;
}

int monsoon_start(struct monsoon_session *session, const struct monsoon_plan *plan) {
    ENTER(session);
    if (!plan) return refuse_null(session, "the plan");
    return send_and_unlock(session, start(session, plan));
}

/* Opening and closing */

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
    const char *member = getenv("MONSOON_MEMBER");
    if (member && strcmp(member, "0") != 0)
        return mn_fail(err, MN_EINVAL,
                       "only a task's first process can open a session. --processes is for scripts "
                       "that call monsoon.torch.prepare; for any other, use --workers");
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

static int open_session(struct monsoon_session *session, const char *program,
                        struct mn_error *err) {
    struct mn_task_config config = {.workers = 1};
    struct mn_cluster cluster;
    MN_TRY(read_patience(&session->patience_ms, err));
    MN_TRY(session->embeds ? mn_private_cluster_start(program, &session->private_cluster, &config,
                                                      &cluster, err)
                           : read_environment(&config, &cluster, err));
    session->scheduler = mn_address_text(&cluster.scheduler_address);
    session->last_reads.job = config.job;
    if (!session->embeds) session->last_reads.cluster_path = mn_copy_text(cluster.path);
    MN_TRY(mn_channel_new(&cluster, &session->channel, err));
    config.pid = (uint32_t)session->pid;
    config.session = mn_channel_id(session->channel);
    config.probe = (struct mn_link_probe){is_crawling, session->channel};
    session->task = mn_task_new(&config);

    /* Signals are the application's: they should not land on our thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    session->has_thread = mn_background_start(&session->background, run_thread, session);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return session->has_thread ? MN_OK : mn_fail(err, MN_EIO, "cannot start a thread");
}

static int open_in_trap(struct monsoon_session *session, const char *program) {
    if (setjmp(session->trap)) return fail_for_memory(session);
    mn_set_memory_trap(&session->trap);
    return open_session(session, program, &session->error);
}

static int begin(struct monsoon_session **out, bool embeds, const char *program) {
    if (!out) return MN_EINVAL;
    struct monsoon_session *session = *out = calloc(1, sizeof *session);
    if (!session) return MN_ENOMEM;
    session->pid = getpid();
    session->embeds = embeds;
    session->outbox.takes_loans = true;
    mn__model__init(&session->model);
    int code = open_in_trap(session, program);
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

/* Leaves in good order if half the time is enough for that, and otherwise abruptly. The time does
 * not run while the servers are taking the last push, which would be lost. */
static int leave_job(struct monsoon_session *session) {
    ENTER(session);
    mn_task_forget_requests(session->task);
    int64_t deadline_ms = mn_now_ms() + CLOSE_MS / 2;
    struct mn_error ignored;
    while (mn_task_leave(session->task, &ignored) == MN_ETIMEOUT && mn_now_ms() < deadline_ms) {
        size_t unanswered = mn_task_unanswered(session->task);
        send_queued(session);
        receive_one(session, deadline_ms);
        if (unanswered != mn_task_unanswered(session->task))
            deadline_ms = mn_now_ms() + CLOSE_MS / 2;
    }
    mn_task_leave_now(session->task);
    deadline_ms += CLOSE_MS / 2;
    while (!mn_task_has_reported(session->task) && mn_now_ms() < deadline_ms)
        receive_one(session, deadline_ms);
    return send_and_unlock(session, MN_OK);
}

static void release_model(struct monsoon_session *session) {
    end_file_transfer(session);
    mn_event_file_free(session->events);
    mn_task_free(session->task);
    mn_outbox_release(&session->outbox);
    Mn__Model *model = &session->model;
    for (size_t i = 0; i < model->n_tensors; i++) mn_message_free(model->tensors[i]);
    for (size_t i = 0; i < model->n_tables; i++) mn_message_free(model->tables[i]);
    free(model->tensors);
    free(model->tables);
    free(session->page_ids);
    mn_last_reads_release(&session->last_reads);
}

void monsoon_close(struct monsoon_session *session) {
    /* After fork, all of it is still the parent's. */
    if (!session || getpid() != session->pid) return;
    if (session->has_thread) {
        if (!session->embeds) leave_job(session);
        mn_background_stop(&session->background);
    }
    mn_channel_free(session->channel);
    mn_private_cluster_stop(session->private_cluster);
    if (!session->is_broken)
        release_model(session);
    else if (mn_task_arrays(session->task))
        mn_arrays_release(mn_task_arrays(session->task));
    free(session);
}

const char *monsoon_error(const struct monsoon_session *session) {
    return session ? session->error.text : "there is no session: it is NULL, or memory ran out";
}
