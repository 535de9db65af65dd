#include "client/task.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "client/exchange.h"
#include "client/reporter.h"

enum { MAX_SCORES = 32 };

enum phase {
    SEEKING,   /* for a lease, and the weights that it needs */
    WORKING,   /* the application has the arrays */
    FINISHING, /* the servers have yet to acknowledge */
};

struct mn_task {
    struct mn_task_config config;
    struct mn_reporter reporter;
    struct mn_layout *layout;
    struct mn_arrays arrays;
    struct mn_exchange *exchange;
    Mn__ShardMap *map;      /* the one in use */
    Mn__ShardMap *next_map; /* adopted once the application is not using the arrays */
    bool were_arrays_renewed;
    struct mn_error failure;
    bool is_dismissed;

    enum phase phase;
    Mn__Work work;
    struct monsoon_result result;
    bool has_result;
    Mn__Readings readings;
    Mn__StepTimes times;
    uint32_t plane; /* being stored, or pulled for a cut */

    /* What the weights are, or will be when the exchange has delivered them. */
    Mn__Pull weights;
    bool has_weights;

    bool *is_pushed;          /* for each tensor, in this ticket */
    size_t unpushed;          /* tensors that are not frozen */
    uint32_t *missing_pieces; /* for each chunk */
    bool is_pushing, is_holding_back;
};

struct mn_task *mn_task_new(const struct mn_task_config *config) {
    struct mn_task *task = mn_alloc(1, sizeof *task);
    task->config = *config;
    task->reporter.report =
        (Mn__TaskReport){MN_MESSAGE(task_report), .job = config->job, .task = config->task};
    mn__readings__init(&task->readings);
    return task;
}

static void clear_readings(Mn__Readings *readings) {
    for (size_t i = 0; i < readings->n_scores; i++) mn_message_free(readings->scores[i]);
    free(readings->scores);
    free(readings->saved_model);
    mn__readings__init(readings);
}

void mn_task_free(struct mn_task *task) {
    if (!task) return;
    mn_exchange_free(task->exchange);
    mn_message_free(task->map);
    mn_message_free(task->next_map);
    mn_arrays_release(&task->arrays);
    mn_layout_free(task->layout);
    mn_reporter_release(&task->reporter);
    clear_readings(&task->readings);
    free(task->is_pushed);
    free(task->missing_pieces);
    free(task);
}

int mn_task_start(struct mn_task *task, const Mn__Model *model, struct mn_error *err) {
    if (task->layout) return mn_fail(err, MN_EINVAL, "the session has been started already");
    MN_TRY(mn_layout_new(model, &task->layout, err));
    if (mn_arrays_init(&task->arrays, task->layout, err) != MN_OK) {
        mn_arrays_release(&task->arrays);
        mn_layout_free(task->layout);
        task->layout = NULL;
        return err->code;
    }
    task->is_pushed = mn_alloc(model->n_tensors, sizeof *task->is_pushed);
    task->missing_pieces = mn_alloc(task->layout->chunk_count, sizeof *task->missing_pieces);
    const struct mn_task_config *config = &task->config;
    task->exchange = mn_exchange_new(&(struct mn_exchange_config){
        {MN_MESSAGE(sender), .job = config->job, .task = config->task, .rank = config->rank},
        task->layout,
        task->arrays.window,
        config->pid});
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

static int check_health(const struct mn_task *task, struct mn_error *err) {
    if (task->failure.code != MN_OK) *err = task->failure;
    return task->failure.code;
}

static uint64_t iteration_of(const struct mn_task *task, const Mn__Work *work) {
    bool is_in_round = work->kind == MN__WORK__KIND__TICKET && task->map->policy->is_sync;
    return is_in_round ? work->number / task->map->policy->workers : work->number;
}

static bool is_cut(const Mn__Work *work) {
    return work->kind == MN__WORK__KIND__CUT || work->kind == MN__WORK__KIND__LAST_CUT ||
           work->kind == MN__WORK__KIND__COPY;
}

static void keep_map(struct mn_task *task, const Mn__ShardMap *map) {
    const Mn__ShardMap *latest = task->next_map ? task->next_map : task->map;
    if (!task->layout || (latest && map->generation <= latest->generation)) return;
    mn_message_free(task->next_map);
    task->next_map = mn_message_copy(map);
}

/* A new term voids the leases, the work in hand and the weights. */
static void adopt_next_map(struct mn_task *task) {
    if (!task->next_map || task->failure.code) return;
    struct mn_error err;
    if (mn_exchange_adopt(task->exchange, task->next_map, &task->were_arrays_renewed, &err) !=
        MN_OK) {
        mn_task_abort(task, err.text);
        return;
    }
    if (task->map && task->map->term != task->next_map->term) {
        mn_exchange_abandon(task->exchange);
        mn_reporter_void_work(&task->reporter);
        task->phase = SEEKING;
        task->has_weights = false;
    }
    mn_message_free(task->map);
    task->map = task->next_map;
    task->next_map = NULL;
    task->reporter.report.model = NULL;
    task->reporter.report.generation = task->map->generation;
    mn_reporter_hurry(&task->reporter);
}

static int receive(struct mn_task *task, const struct mn_event *event, struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    if (event->from != MN_SCHEDULER)
        return task->map && !task->failure.code ? mn_exchange_receive(task->exchange, event, err)
                                                : MN_OK;

    const char *dismissal = NULL;
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL) dismissal = message->refusal->reason;
    if (message->body_case == MN__ENVELOPE__BODY_TASK_ORDERS && !task->reporter.is_job_finished &&
        mn_reporter_accept(&task->reporter, message->task_orders)) {
        dismissal = message->task_orders->dismissal;
        if (message->task_orders->map) keep_map(task, message->task_orders->map);
    }
    task->is_dismissed |= dismissal != NULL;
    if (dismissal && !task->failure.code)
        mn_error_set(&task->failure, MN_ECLUSTER, "%s", dismissal);
    return MN_OK;
}

static void conclude_ticket(struct mn_task *task, const struct mn_exchange_state *state) {
    Mn__Totals totals = state->totals;
    Mn__Fact fact = {MN_MESSAGE(fact), .totals = &totals};
    /* A refused ticket keeps its lease, and comes round again with the weights just pulled. */
    totals.refused_tickets = state->was_too_stale;
    if (!state->was_too_stale) {
        totals.tickets = 1;
        totals.samples = task->result.samples;
        fact.finished = &task->work;
        fact.has_loss = task->has_result;
        fact.loss = task->result.loss;
        fact.readings = &task->readings;
    }
    mn_reporter_tell(&task->reporter, fact);
}

static void conclude_if_acknowledged(struct mn_task *task) {
    const struct mn_exchange_state *state = mn_exchange_state(task->exchange);
    if (task->phase != FINISHING || state->unacknowledged > 0) return;
    if (task->work.kind == MN__WORK__KIND__LOAD && task->arrays.state &&
        task->plane < monsoon_state_count(task->layout->model->method)) {
        task->plane++;
        mn_exchange_store(task->exchange, task->plane,
                          mn_arrays_plane(&task->arrays, task->plane, NULL), false);
        return;
    }
    if (task->work.kind == MN__WORK__KIND__TICKET)
        conclude_ticket(task, state);
    else
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &task->work,
                                                     .readings = &task->readings});
    task->phase = SEEKING;
}

void mn_task_step(struct mn_task *task, const struct mn_event *event, struct mn_outbox *outbox) {
    struct mn_error err;
    if (event->message && receive(task, event, &err) != MN_OK) mn_task_abort(task, err.text);
    if (task->phase != WORKING) adopt_next_map(task);
    if (task->map && !task->failure.code) {
        conclude_if_acknowledged(task);
        mn_exchange_flush(task->exchange, event->now_ms, outbox);
    }
    task->reporter.report.is_idle = task->phase == SEEKING && task->reporter.lease_count == 0;
    if (!task->is_dismissed) mn_reporter_flush(&task->reporter, event->now_ms, outbox);
}

int64_t mn_task_deadline_ms(const struct mn_task *task) {
    if (task->is_dismissed) return MN_NEVER;
    if (!task->map || task->failure.code) return task->reporter.next_report_ms;
    return MN_MIN(task->reporter.next_report_ms, mn_exchange_deadline_ms(task->exchange));
}

bool mn_task_is_backed_up(const struct mn_task *task) {
    return task->map && !task->failure.code && mn_exchange_is_backed_up(task->exchange);
}

bool mn_task_has_reported(const struct mn_task *task) {
    if (task->is_dismissed || task->reporter.is_job_finished) return true;
    return task->reporter.report.n_facts == 0 && (task->phase != FINISHING || task->failure.code);
}

/* Starts the pull that the lease needs, unless that is under way. Returns whether it is complete.
 */
static bool fetch_weights(struct mn_task *task, const Mn__Work *lease) {
    Mn__Pull wanted = {MN_MESSAGE(pull), .is_cut = is_cut(lease)};
    if (wanted.is_cut || task->map->policy->is_sync) wanted.iteration = iteration_of(task, lease);
    if (!task->has_weights || task->weights.is_cut != wanted.is_cut ||
        task->weights.iteration != wanted.iteration) {
        mn_exchange_pull(task->exchange, &wanted, task->arrays.window->weights);
        task->weights = wanted;
        task->has_weights = true;
    }
    return mn_exchange_state(task->exchange)->undelivered == 0;
}

static void begin_work(struct mn_task *task, struct monsoon_work *work) {
    const struct mn_reporter *reporter = &task->reporter;
    const Mn__Totals *totals = &reporter->totals;
    task->work = reporter->leases[0];
    task->phase = WORKING;
    task->plane = 0;
    task->is_pushing = false;
    clear_readings(&task->readings);
    *work =
        (struct monsoon_work){.kind = MONSOON_LOAD, .iteration = iteration_of(task, &task->work)};
    work->were_arrays_renewed = task->were_arrays_renewed;
    task->were_arrays_renewed = false;
    if (task->work.kind == MN__WORK__KIND__TICKET) {
        work->kind = MONSOON_TICKET;
        work->ticket = task->work.number;
        work->has_upcoming_ticket = reporter->lease_count > 1;
        work->upcoming_ticket = reporter->leases[work->has_upcoming_ticket].number;
    } else if (is_cut(&task->work)) {
        work->kind = MONSOON_CUT;
        work->is_last_cut = task->work.kind == MN__WORK__KIND__LAST_CUT;
        work->is_save_requested = task->work.has_save;
        work->totals = (struct monsoon_totals){totals->tickets,
                                               totals->samples,
                                               totals->refused_tickets,
                                               (double)totals->elapsed_ms / 1000,
                                               (double)totals->staleness_sum /
                                                   (double)MN_MAX(totals->updates, 1),
                                               totals->staleness_max};
        mn_reporter_tell(&task->reporter, (Mn__Fact){MN_MESSAGE(fact), .has_copied_cut = true,
                                                     .copied_cut = task->work.number});
    }
}

int mn_task_next(struct mn_task *task, struct monsoon_work *work, struct mn_error *err) {
    MN_TRY(check_health(task, err));
    if (!task->layout || task->phase == WORKING)
        return mn_fail(err, MN_EINVAL, "monsoon_next must follow monsoon_start or monsoon_finish");
    struct mn_reporter *reporter = &task->reporter;
    if (reporter->is_job_finished) {
        *work = (struct monsoon_work){.kind = MONSOON_END};
        return MN_OK;
    }
    if (!reporter->report.is_ready) mn_reporter_hurry(reporter);
    reporter->report.is_ready = true;
    if (!task->map || task->phase == FINISHING) return MN_ETIMEOUT;
    if (!mn_exchange_is_attached(task->exchange)) return MN_ETIMEOUT;
    mn_arrays_drop_state(&task->arrays);

    while (reporter->lease_count > 0) {
        Mn__Work lease = reporter->leases[0];
        bool needs_weights = lease.kind != MN__WORK__KIND__LOAD;
        if (needs_weights && !fetch_weights(task, &lease)) return MN_ETIMEOUT;
        /* A chunk moves so far on only after every chunk has had this work from someone else. */
        bool is_obsolete = needs_weights && mn_exchange_state(task->exchange)->is_obsolete;
        if (!is_obsolete && (lease.kind != MN__WORK__KIND__COPY || lease.has_save)) {
            begin_work(task, work);
            return MN_OK;
        }
        mn_reporter_tell(reporter, (Mn__Fact){MN_MESSAGE(fact), .finished = &lease});
        task->has_weights = false;
    }
    if (!task->map->policy->is_sync) task->has_weights = false; /* they grow stale while we wait */
    return MN_ETIMEOUT;
}

static int check_work(const struct mn_task *task, bool is_right_kind, const char *call,
                      struct mn_error *err) {
    MN_TRY(check_health(task, err));
    if (task->phase == WORKING && is_right_kind) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s does not belong to the work at hand", call);
}

int mn_task_pull_state(struct mn_task *task, struct mn_error *err) {
    MN_TRY(check_work(task, is_cut(&task->work), "monsoon_pull_state", err));
    const struct mn_exchange_state *state = mn_exchange_state(task->exchange);
    adopt_next_map(task);
    if (state->is_obsolete) {
        task->phase = SEEKING;
        task->has_weights = false;
    }
    if (task->phase != WORKING) return mn_fail(err, MN_EWITHDRAWN, "this cut has been withdrawn");
    if (state->undelivered > 0) return MN_ETIMEOUT;
    if (task->plane == monsoon_state_count(task->layout->model->method)) return MN_OK;
    float *values = mn_arrays_plane(&task->arrays, task->plane + 1, err);
    if (!values) return MN_ENOMEM;
    Mn__Pull pull = task->weights;
    pull.plane = ++task->plane;
    mn_exchange_pull(task->exchange, &pull, values);
    return MN_ETIMEOUT;
}

float *mn_task_state(struct mn_task *task, size_t index, struct mn_error *err) {
    bool is_there =
        task->work.kind == MN__WORK__KIND__LOAD || (is_cut(&task->work) && task->plane > index);
    if (check_work(task, is_there, "monsoon_state", err) != MN_OK) return NULL;
    if (index < monsoon_state_count(task->layout->model->method))
        return mn_arrays_plane(&task->arrays, (uint32_t)index + 1, err);
    mn_error_set(err, MN_EINVAL, "the optimizer has no state %zu", index);
    return NULL;
}

/* Readies the counts that say when each chunk's part of the gradient is complete. */
static void expect_pushes(struct mn_task *task) {
    const struct mn_layout *layout = task->layout;
    task->is_pushing = true;
    task->unpushed = 0;
    for (size_t i = 0; i < layout->model->n_tensors; i++) {
        task->is_pushed[i] = layout->model->tensors[i]->rule == MONSOON_FROZEN;
        task->unpushed += !task->is_pushed[i];
    }
    for (uint32_t chunk = 0; chunk < layout->chunk_count; chunk++) {
        task->missing_pieces[chunk] = 0;
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
            task->missing_pieces[chunk] += !task->is_pushed[piece.tensor_index];
    }
}

/* Opens the push, and sends the chunks that are complete. */
static void open_push(struct mn_task *task, const struct monsoon_step *step, float clip_scale) {
    bool is_sync = task->map->policy->is_sync;
    Mn__Step message = {MN_MESSAGE(step),
                        step->rate,
                        step->momentum,
                        step->square_decay,
                        step->epsilon,
                        step->l2_decay,
                        step->l1_decay,
                        step->gradient_scale * clip_scale,
                        is_sync ? MN_MAX(step->clip_norm, 0) : 0};
    task->readings.has_rate = true;
    task->readings.rate = step->rate;
    uint64_t round = iteration_of(task, &task->work);
    bool needs_same_weights = false;
    for (size_t i = 0; is_sync && i < task->reporter.lease_count; i++) {
        const Mn__Work *lease = &task->reporter.leases[i];
        needs_same_weights |=
            !mn_work_equal(lease, &task->work) && iteration_of(task, lease) == round;
    }
    if (!needs_same_weights)
        task->weights = (Mn__Pull){MN_MESSAGE(pull), .iteration = is_sync ? round + 1 : 0};
    mn_exchange_push(task->exchange, task->work.number, &message,
                     needs_same_weights ? NULL : &task->weights);
    for (uint32_t chunk = 0; chunk < task->layout->chunk_count; chunk++)
        if (task->missing_pieces[chunk] == 0) mn_exchange_release(task->exchange, chunk);
}

int mn_task_push(struct mn_task *task, size_t tensor, bool is_encoded,
                 const struct monsoon_step *step, struct mn_error *err) {
    MN_TRY(check_work(task, task->work.kind == MN__WORK__KIND__TICKET, "monsoon_push", err));
    const struct mn_layout *layout = task->layout;
    if (tensor >= layout->model->n_tensors) return mn_fail(err, MN_EINVAL, "no tensor %zu", tensor);
    const Mn__Tensor *declared = layout->model->tensors[tensor];
    if (declared->rule == MONSOON_FROZEN) return MN_OK;
    bool clips_here = step->clip_norm > 0 && !task->map->policy->is_sync;
    if (clips_here && is_encoded)
        return mn_fail(err, MN_EINVAL, "in async mode an encoded gradient must be clipped already");
    if (!task->is_pushing) {
        expect_pushes(task);
        task->is_holding_back = clips_here;
        if (!clips_here) open_push(task, step, 1);
    }
    if (task->is_pushed[tensor])
        return mn_fail(err, MN_EINVAL, "%s was pushed twice in one ticket", declared->name);

    task->is_pushed[tensor] = true;
    task->unpushed--;
    if (!is_encoded) mn_arrays_encode(&task->arrays, tensor, !task->map->policy->is_sync);
    size_t first = layout->offsets[tensor], last = first + declared->count - 1;
    for (size_t chunk = first / layout->chunk_values; chunk <= last / layout->chunk_values; chunk++)
        if (--task->missing_pieces[chunk] == 0 && !task->is_holding_back)
            mn_exchange_release(task->exchange, (uint32_t)chunk);
    if (task->is_holding_back && task->unpushed == 0) {
        /* A norm that is not finite is left for the servers, which can name the tensor. */
        double norm = mn_arrays_gradient_norm(&task->arrays);
        open_push(task, step,
                  isfinite(norm) && norm > step->clip_norm ? (float)(step->clip_norm / norm) : 1);
    }
    return MN_OK;
}

static int close_push(struct mn_task *task, struct mn_error *err) {
    bool was_pushing = task->is_pushing;
    if (!was_pushing) expect_pushes(task);
    for (size_t i = 0; i < task->layout->model->n_tensors; i++) {
        if (task->is_pushed[i]) continue;
        task->is_pushing = was_pushing;
        return mn_fail(err, MN_EINVAL, "%s was not pushed", task->layout->model->tensors[i]->name);
    }
    if (!was_pushing) open_push(task, &(struct monsoon_step){0}, 1); /* all of it is frozen */
    return MN_OK;
}

int mn_task_finish(struct mn_task *task, const struct monsoon_result *result,
                   struct mn_error *err) {
    MN_TRY(check_work(task, true, "monsoon_finish", err));
    if (task->work.kind == MN__WORK__KIND__TICKET) {
        MN_TRY(close_push(task, err));
    } else if (task->work.kind == MN__WORK__KIND__LOAD) {
        mn_exchange_store(task->exchange, 0, task->arrays.window->weights, false);
    } else if (mn_exchange_state(task->exchange)->undelivered > 0) {
        return mn_fail(err, MN_EINVAL, "monsoon_pull_state has not completed");
    }
    if (task->work.kind != MN__WORK__KIND__TICKET) task->has_weights = false;
    task->has_result = result != NULL;
    task->result = result ? *result : (struct monsoon_result){0};
    task->phase = FINISHING;
    return MN_OK;
}

bool mn_task_awaits_servers(const struct mn_task *task) {
    return task->phase == FINISHING ? task->work.kind == MN__WORK__KIND__TICKET
                                    : task->reporter.lease_count > 0 &&
                                          task->reporter.leases[0].kind == MN__WORK__KIND__TICKET;
}

void mn_task_time(struct mn_task *task, const Mn__StepTimes *times) {
    if (task->phase != WORKING || task->work.kind != MN__WORK__KIND__TICKET) return;
    task->times = *times;
    task->readings.times = &task->times;
}

int mn_task_score(struct mn_task *task, const char *name, float value, struct mn_error *err) {
    MN_TRY(check_work(task, is_cut(&task->work), "monsoon_score", err));
    if (!name) return mn_fail(err, MN_EINVAL, "a score needs a name");
    Mn__Score score = {MN_MESSAGE(score), mn_format("%.100s", name), value};
    if (task->readings.n_scores < MAX_SCORES)
        MN_APPEND(task->readings.scores, task->readings.n_scores, mn_message_copy(&score));
    free(score.name);
    return MN_OK;
}

int mn_task_saved(struct mn_task *task, const char *path, struct mn_error *err) {
    MN_TRY(check_work(task, is_cut(&task->work), "monsoon_saved", err));
    free(task->readings.saved_model);
    task->readings.saved_model = path ? mn_format("%.4096s", path) : NULL;
    return MN_OK;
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
    const char *server = task->map ? mn_exchange_awaited_server(task->exchange) : NULL;
    if (server)
        mn_error_set(err, MN_ETIMEOUT, "waiting for the server at %s%s", server,
                     task->map->policy->is_sync ? ", which may be waiting for other tasks" : "");
    else
        mn_error_set(err, MN_ETIMEOUT, "waiting for %s from the scheduler",
                     task->map ? "work" : "the shard map");
}

int mn_task_job(const struct mn_task *task, struct monsoon_job *job, struct mn_error *err) {
    if (!task->map) return mn_fail(err, MN_EINVAL, "the job is known only once there is work");
    const Mn__Policy *policy = task->map->policy;
    *job = (struct monsoon_job){.rank = task->config.rank,
                                .workers = policy->workers,
                                .servers = (uint32_t)task->map->n_servers,
                                .local_servers = mn_exchange_local_servers(task->exchange),
                                .is_sync = policy->is_sync,
                                .staleness_bound = policy->staleness_bound,
                                .momentum_per_worker = policy->slot_momentum,
                                .warm_up_iterations = policy->warm_up_updates,
                                .spike_limit = policy->spike_limit};
    return MN_OK;
}
