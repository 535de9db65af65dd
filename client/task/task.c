/* A task's life, and what it makes of the messages that it gets. */
#include "client/task/task.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/task/task_parts.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"

struct mn_task *mn_task_new(const struct mn_task_config *config) {
    struct mn_task *task = mn_alloc(1, sizeof *task);
    task->config = *config;
    task->reporter.report =
        (Mn__TaskReport){MN_MESSAGE(task_report), .job = config->job, .task = config->task,
                         .has_session = config->session != 0, .session = config->session};
    mn__custody__init(&task->custody.report);
    task->reporter.report.custody = &task->custody.report;
    mn__readings__init(&task->readings);
    return task;
}

void mn_task_free(struct mn_task *task) {
    if (!task) return;
    mn_rebuild_free(task->custody.rebuild);
    mn_row_log_release(&task->custody.log);
    mn_exchange_free(task->exchange);
    mn_task_forget_requests(task);
    if (task->rows) mn_rows_free(task->rows);
    free(task->requests);
    mn_message_free(task->map);
    mn_message_free(task->next_map);
    mn_arrays_release(&task->arrays);
    mn_layout_free(task->layout);
    mn_reporter_release(&task->reporter);
    mn_task_clear_readings(task);
    mn_task_keep_offers(task, NULL, 0);
    mn_message_free(task->reporter.report.offer);
    mn_message_free(task->push.step);
    free(task->push.marks);
    free(task->push.missing_pieces);
    free(task);
}

struct mn_exchange_config mn_task_transport(const struct mn_task *task) {
    const struct mn_task_config *config = &task->config;
    return (struct mn_exchange_config){.sender = {MN_MESSAGE(sender), .job = config->job,
                                                  .task = config->task, .rank = config->rank},
                                       .layout = task->layout,
                                       .window = task->arrays.window,
                                       .pid = config->pid};
}

int mn_task_start(struct mn_task *task, const Mn__Model *model, struct mn_error *err) {
    MN_TRY(mn_task_check_health(task, err));
    if (task->layout) return mn_fail(err, MN_EINVAL, "the session has been started already");
    MN_TRY(mn_layout_new(model, &task->layout, err));
    if (mn_arrays_init(&task->arrays, task->layout, err) != MN_OK) {
        mn_arrays_release(&task->arrays);
        mn_layout_free(task->layout);
        task->layout = NULL;
        return err->code;
    }
    struct mn_task_push *push = &task->push;
    push->marks = mn_alloc(model->n_tensors, sizeof *push->marks);
    push->missing_pieces = mn_alloc(task->layout->dense_chunk_count, sizeof *push->missing_pieces);
    struct mn_exchange_config transport = mn_task_transport(task);
    task->exchange = mn_exchange_new(&transport);
    if (model->n_tables) task->rows = mn_rows_new(&transport);
    task->reporter.report.model = task->layout->model;
    mn_reporter_hurry(&task->reporter);
    return MN_OK;
}

struct mn_arrays *mn_task_arrays(struct mn_task *task) {
    return task->layout ? &task->arrays : NULL;
}

void mn_task_note(struct mn_task *task, const char *line) {
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .note = (char *)line});
}

void mn_task_abort(struct mn_task *task, const char *reason) {
    if (task->failure.code != MN_OK) return;
    mn_error_set(&task->failure, MN_ECLUSTER, "%s", reason);
    mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .failure = task->failure.text});
}

void mn_task_give_up(struct mn_task *task, const struct mn_error *failure) {
    if (task->failure.code == MN_OK) task->failure = *failure;
    task->is_dismissed = true;
}

int mn_task_check_health(const struct mn_task *task, struct mn_error *err) {
    if (task->failure.code != MN_OK) *err = task->failure;
    return task->failure.code;
}

int mn_task_check_call(const struct mn_task *task, bool is_in_place, const char *call,
                       const char *place, struct mn_error *err) {
    MN_TRY(mn_task_check_health(task, err));
    return is_in_place ? MN_OK : mn_fail(err, MN_EINVAL, "%s belongs %s", call, place);
}

/* A new term voids the work at hand at once, though the arrays have to wait for the new map. */
static void keep_map(struct mn_task *task, const Mn__ShardMap *map) {
    const Mn__ShardMap *latest = task->next_map ? task->next_map : task->map;
    if (!task->layout || task->failure.code || (latest && map->generation <= latest->generation))
        return;
    struct mn_error err;
    if (task->rows && mn_rows_adopt(task->rows, map, &err) != MN_OK) mn_task_abort(task, err.text);
    if (latest && latest->term != map->term) {
        task->is_withdrawn = true;
        if (!map->is_rebuildable) task->pushed_rounds = 0;
    }
    mn_message_free(task->next_map);
    task->next_map = mn_message_copy(map);
}

/* With own data, a new term begins only once no push is under way. */
static void void_work(struct mn_task *task) {
    mn_reporter_void_work(&task->reporter);
    if (!task->next_map->is_rebuildable) task->pushed_rounds = 0;
    if (task->push.is_unsent && !task->layout->model->has_own_data) mn_task_drop_push(task);
    if (task->phase != MN_FINISHING) return;
    task->phase = MN_SEEKING;
    if (task->work.kind == MN__WORK__KIND__LOAD) task->errand = (struct mn_task_errand){0};
}

void mn_task_adopt_next_map(struct mn_task *task) {
    if (!task->next_map || task->failure.code) return;
    struct mn_error err;
    bool was_renewed = false;
    int code = mn_exchange_adopt(task->exchange, task->next_map, &was_renewed, &err);
    task->were_arrays_renewed |= was_renewed;
    task->array_renewals += was_renewed;
    if (code != MN_OK) {
        mn_task_abort(task, err.text);
        return;
    }
    bool is_new_term = task->map && task->map->term != task->next_map->term;
    bool is_rebuilt = task->map && task->map->era != task->next_map->era &&
                      task->next_map->is_rebuildable && task->reporter.is_recovering;
    if (is_new_term || is_rebuilt) {
        mn_exchange_abandon(task->exchange);
        task->has_weights = task->errand.is_begun = false;
    }
    if (is_new_term) void_work(task);
    if (is_rebuilt) mn_task_repeat_push(task);
    mn_message_free(task->map);
    task->map = task->next_map;
    task->next_map = NULL;
    task->reporter.report.model = NULL;
    task->reporter.report.generation = task->map->generation;
    mn_reporter_hurry(&task->reporter);
}

Mn__Pull mn_task_moment(const struct mn_task *task) {
    Mn__Pull moment = {MN_MESSAGE(pull), .is_cut = mn_task_is_in_cut(task)};
    bool is_in_round = mn_task_is_sync(task) && mn_task_is_in_ticket(task) && !task->is_withdrawn;
    moment.iteration =
        moment.is_cut || is_in_round ? mn_task_iteration(task, &task->work) : MN_LATEST;
    return moment;
}

static void hear_scheduler(struct mn_task *task, const Mn__Envelope *message) {
    const char *dismissal = NULL;
    int code = MN_ECLUSTER;
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL) dismissal = message->refusal->reason;
    if (message->body_case == MN__ENVELOPE__BODY_TASK_ORDERS) {
        const Mn__TaskOrders *orders = message->task_orders;
        bool was_finished = task->reporter.is_job_finished;
        if (!mn_reporter_accept(&task->reporter, orders)) return;
        task->reporter.is_job_finished |= was_finished;
        dismissal = orders->dismissal;
        if (orders->do_models_differ) code = MN_EMISMATCH;
        if (orders->map) keep_map(task, orders->map);
        task->iteration = orders->iteration;
        task->starting_workers = orders->starting_workers;
        task->missing_workers = orders->missing_workers;
        Mn__Offer **own = &task->reporter.report.offer;
        if (*own && (*own)->barrier <= orders->passed_barriers) {
            bool are_ours = orders->n_offers && orders->offers[0]->barrier == (*own)->barrier;
            mn_task_keep_offers(task, orders->offers, are_ours ? orders->n_offers : 0);
            mn_message_free(*own);
            *own = NULL;
        }
        if (orders->rebuild) mn_task_begin_rebuild(task, orders->rebuild);
    }
    task->is_dismissed |= dismissal != NULL;
    if (dismissal && !task->failure.code) mn_error_set(&task->failure, code, "%s", dismissal);
}

/* From a rebuild until they have the map that follows it, the exchange and the rows stand still. */
static bool is_exchange_live(const struct mn_task *task) {
    return task->map && !task->failure.code && task->map->generation > task->custody.report.rebuild;
}

static bool are_rows_live(const struct mn_task *task) {
    const Mn__ShardMap *latest = task->next_map ? task->next_map : task->map;
    return task->rows && task->map && !task->failure.code &&
           latest->generation > task->custody.report.rebuild;
}

static int hear_server(struct mn_task *task, const struct mn_event *event, struct mn_error *err) {
    if (task->custody.rebuild && !task->failure.code)
        return mn_rebuild_receive(task->custody.rebuild, event, err);
    if (are_rows_live(task)) MN_TRY(mn_rows_receive(task->rows, event, err));
    return is_exchange_live(task) ? mn_exchange_receive(task->exchange, event, err) : MN_OK;
}

void mn_task_step(struct mn_task *task, const struct mn_event *event, struct mn_outbox *outbox) {
    struct mn_error err;
    if (event->message && event->from == MN_SCHEDULER)
        hear_scheduler(task, event->message);
    else if (event->message && hear_server(task, event, &err) != MN_OK)
        mn_task_abort(task, err.text);
    if (task->phase != MN_WORKING) mn_task_adopt_next_map(task);
    if (task->map && !task->failure.code) {
        mn_task_advance_errand(task);
        mn_task_advance_work(task);
        mn_task_advance_requests(task);
    }
    if (is_exchange_live(task)) mn_exchange_flush(task->exchange, event->now_ms, outbox);
    if (are_rows_live(task)) mn_rows_flush(task->rows, event->now_ms, outbox);
    if (!task->failure.code) mn_task_advance_custody(task, event->now_ms, outbox);
    struct mn_reporter *reporter = &task->reporter;
    bool is_idle = task->phase == MN_SEEKING && reporter->lease_count == 0 &&
                   (task->is_asking || task->wants_ticket);
    if (is_idle && !reporter->report.is_idle) mn_reporter_hurry(reporter);
    reporter->report.is_idle = is_idle;
    mn_task_beat(task, event->now_ms, outbox);
}

void mn_task_beat(struct mn_task *task, int64_t now_ms, struct mn_outbox *outbox) {
    if (!task->is_dismissed) mn_reporter_flush(&task->reporter, now_ms, outbox);
}

int64_t mn_task_deadline_ms(const struct mn_task *task) {
    if (task->is_dismissed) return MN_NEVER;
    int64_t deadline_ms = task->reporter.next_report_ms;
    if (task->custody.rebuild && !task->failure.code)
        deadline_ms = MN_MIN(deadline_ms, mn_rebuild_deadline_ms(task->custody.rebuild));
    if (are_rows_live(task)) deadline_ms = MN_MIN(deadline_ms, mn_rows_deadline_ms(task->rows));
    if (!is_exchange_live(task)) return deadline_ms;
    return MN_MIN(deadline_ms, mn_exchange_deadline_ms(task->exchange));
}

uint64_t mn_task_conclusions(const struct mn_task *task) {
    return task->reporter.latest_fact + task->errand.is_done;
}

bool mn_task_is_backed_up(const struct mn_task *task) {
    return (task->custody.rebuild && !task->failure.code) ||
           (is_exchange_live(task) && mn_exchange_is_backed_up(task->exchange)) ||
           (are_rows_live(task) && mn_rows_is_backed_up(task->rows));
}

bool mn_task_has_reported(const struct mn_task *task) {
    const struct mn_reporter *reporter = &task->reporter;
    if (task->is_dismissed || (reporter->is_job_finished && reporter->is_patient)) return true;
    return reporter->report.n_facts == 0 &&
           (task->failure.code || (task->phase != MN_FINISHING &&
                                   reporter->is_known_to_have_left == reporter->report.has_left));
}

const char *mn_task_final_loss(const struct mn_task *task) {
    bool is_reading =
        task->errand.kind != MN_NO_ERRAND || task->request_count > 0 || task->is_scanning;
    return task->reporter.is_model_lost && is_reading ? task->reporter.hindrance : NULL;
}

int64_t mn_task_silence_ms(const struct mn_task *task) {
    uint64_t beats = task->reporter.is_patient ? 0 : task->reporter.unanswered_beats;
    return (int64_t)(beats - (beats > 0)) * MN_HEARTBEAT_MS;
}

bool mn_task_awaits_servers(const struct mn_task *task) {
    if (task->phase != MN_SEEKING) return task->work.kind == MN__WORK__KIND__TICKET;
    return task->reporter.lease_count > 0 &&
           task->reporter.leases[0].kind == MN__WORK__KIND__TICKET;
}

void mn_task_follow_chart(struct mn_task *task) {
    mn_reporter_follow_chart(&task->reporter);
}

Mn__ChartNews *mn_task_take_chart_news(struct mn_task *task) {
    Mn__ChartNews *news = task->reporter.chart_news;
    task->reporter.chart_news = NULL;
    return news;
}

void mn_task_explain_wait(const struct mn_task *task, struct mn_error *err) {
    const struct mn_reporter *reporter = &task->reporter;
    const char *server = task->map ? mn_exchange_awaited_server(task->exchange) : NULL;
    if (!server && task->map && task->rows) server = mn_rows_awaited_server(task->rows);
    if (reporter->unanswered_beats > 2)
        mn_error_set(err, MN_ETIMEOUT, "waiting for the scheduler, which does not answer");
    else if (reporter->hindrance)
        mn_error_set(err, MN_ETIMEOUT, "the job is held up: %s", reporter->hindrance);
    else if (reporter->report.has_left && !reporter->is_known_to_have_left)
        mn_error_set(err, MN_ETIMEOUT, "waiting for a checkpoint of this task's last steps");
    else if (task->push.is_unsent && mn_task_is_paused(task))
        mn_error_set(err, MN_ETIMEOUT, "waiting for the servers to take a checkpoint");
    else if (task->is_at_barrier)
        mn_error_set(err, MN_ETIMEOUT, "waiting for other tasks at barrier %" PRIu64,
                     reporter->report.reached_barriers);
    else if (server)
        mn_error_set(err, MN_ETIMEOUT, "waiting for the server at %s%s", server,
                     mn_task_is_sync(task) ? ", which may be waiting for other tasks" : "");
    else
        mn_error_set(err, MN_ETIMEOUT, "waiting for %s from the scheduler",
                     task->map ? "work" : "the shard map");
}

/* A program may save, and then wait until there is a checkpoint. The one that was taken before its
 * first push is not what it waits for. */
static bool shows_checkpoint(const struct mn_task *task) {
    return task->reporter.has_checkpoint &&
           (task->reporter.checkpoint.iteration > task->layout->model->first_iteration ||
            !task->custody.report.has_pushed);
}

struct monsoon_job mn_task_job(const struct mn_task *task) {
    const struct mn_task_config *config = &task->config;
    if (!task->map)
        return (struct monsoon_job){
            .rank = config->rank, .workers = config->workers, .is_sync = config->is_sync};
    const Mn__Policy *policy = task->map->policy;
    return (struct monsoon_job){.rank = config->rank,
                                .workers = policy->workers,
                                .is_sync = policy->is_sync,
                                .servers = (uint32_t)task->map->n_servers,
                                .local_servers = mn_exchange_local_servers(task->exchange),
                                .staleness_bound = policy->staleness_bound,
                                .momentum_per_worker = policy->slot_momentum,
                                .warm_up_iterations = policy->warm_up_updates,
                                .spike_limit = policy->spike_limit,
                                .has_checkpoint = shows_checkpoint(task),
                                .checkpoint_iteration = task->reporter.checkpoint.iteration,
                                .iteration = task->iteration,
                                .starting_workers = task->starting_workers,
                                .missing_workers = task->missing_workers,
                                .stored_steps = task->reporter.store_orders.stored_steps,
                                .is_store_wanted = task->reporter.store_orders.is_wanted,
                                .array_renewals = task->array_renewals};
}
