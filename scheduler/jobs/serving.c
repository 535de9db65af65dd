#include "scheduler/jobs/serving.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/chunk_version.h"
#include "lib/model/reading.h"

enum {
    IDLE_MS = 5 * 60 * 1000,
    IDLE_WHILE_WANTED_MS = 3000, /* a busy reader asks twice a second */
    RETRY_MS = 2000,
};

struct mn_grant {
    Mn__Grant message;
    char *reader_key; /* NULL for the operator */
    int64_t heard_ms;
};

/* An ended job's model, for as long as somebody reads it. */
struct mn_served_model {
    uint64_t job;
    int64_t heard_ms;

    /* While it is placed. */
    Mn__Manifest *manifest;
    struct mn_shard_map *map;
    Mn__ShardSpec spec;

    char *failure; /* of the latest placement, until it is time for another */
    int64_t retry_ms;
};

static void unplace(struct mn_served_model *model) {
    if (model->map) mn_shard_map_order_members(model->map);
    mn_shard_map_free(model->map);
    mn_message_free(model->manifest);
    model->map = NULL;
    model->manifest = NULL;
}

static void drop_model(struct mn_serving *serving, size_t index) {
    unplace(serving->models[index]);
    free(serving->models[index]->failure);
    free(serving->models[index]);
    serving->models[index] = serving->models[--serving->model_count];
}

static void drop_grant(struct mn_serving *serving, size_t index) {
    free(serving->grants[index].reader_key);
    serving->grants[index] = serving->grants[--serving->grant_count];
}

void mn_serving_release(struct mn_serving *serving) {
    while (serving->model_count > 0) drop_model(serving, serving->model_count - 1);
    while (serving->grant_count > 0) drop_grant(serving, serving->grant_count - 1);
    free(serving->models);
    free(serving->grants);
}

/* Placing an ended job's model */

/* Readers need no tensor's optimizer, and the plainest policy takes the least memory. That counts
 * one ticket for each iteration. */
static void strip_training(Mn__Manifest *manifest) {
    Mn__Model *model = manifest->model;
    model->method = MONSOON_SGD;
    for (size_t i = 0; i < model->n_tensors; i++) model->tensors[i]->has_method = false;
    Mn__ChunkVersions *versions = manifest->restore->checkpoint->versions;
    for (size_t i = 0; versions && i < versions->n_distinct; i++) {
        versions->distinct[i]->taken_below = versions->distinct[i]->iteration;
        versions->distinct[i]->n_taken = 0;
    }
}

/* The servers that have the chunk's newest part take turns. One that is being drained is a last
 * resort. */
static struct mn_node *choose_server(const Mn__Restore *restore, uint32_t chunk,
                                     const struct mn_roster *roster) {
    struct mn_node *best = NULL;
    for (size_t i = 0, usable = 0; i < restore->n_sources; i++) {
        const Mn__PartSource *source = restore->sources[i];
        if (source->has_checkpoint || source->part != restore->checkpoint->parts[chunk]) continue;
        struct mn_node *node = mn_roster_find(roster, source->server->node);
        if (mn_node_can_hold(node) ? usable++ <= chunk % MN_WRITERS : !best) best = node;
    }
    assert(best);
    return best;
}

/* The generation is above all that the job or its readers have had. So servers take it for a new
 * era, whatever they still have of the job. */
static void place(struct mn_served_model *model, Mn__Manifest *manifest, const struct mn_job *job,
                  const struct mn_job_context *context) {
    static Mn__Policy policy = {MN_MESSAGE(policy), .workers = 1};
    strip_training(manifest);
    uint32_t chunks = (uint32_t)manifest->restore->checkpoint->n_parts;
    struct mn_holder *holders = mn_alloc((size_t)chunks * MN_PLACES, sizeof *holders);
    for (uint32_t chunk = 0; chunk < chunks; chunk++)
        holders[(size_t)chunk * MN_PLACES] = (struct mn_holder){
            choose_server(manifest->restore, chunk, context->roster), .is_complete = true};
    uint64_t generation = MN_SERVED_GENERATIONS + ++*context->serial;
    Mn__ShardMap header = {
        MN_MESSAGE(shard_map), .generation = generation,
        .era = generation,     .term = generation,
        .policy = &policy,     .allow_shared_memory = job->info.spec->allow_shared_memory};
    model->manifest = manifest;
    model->map = mn_shard_map_new(&header, holders, chunks);
    model->spec = (Mn__ShardSpec){MN_MESSAGE(shard_spec), .model = manifest->model,
                                  .map = &model->map->message, .restore = manifest->restore};
    mn_shard_map_order_members(model->map);
}

/* NULL, or why the member cannot hold its shard. */
static const char *hear_member(const struct mn_served_model *model, struct mn_member *member) {
    const Mn__ServerReport *report = member->server->report;
    for (size_t i = 0; i < report->n_shards; i++) {
        const Mn__ShardState *state = report->shards[i];
        if (state->job != model->job || state->generation != model->map->message.generation)
            continue;
        member->has_adopted = true;
        member->is_ready = state->is_ready;
        return state->refusal ? state->refusal : state->damage ? state->damage : state->failure;
    }
    return NULL;
}

/* Whether all the servers that it needs are there, and may stay. */
static bool can_stay(const struct mn_served_model *model, const struct mn_roster *roster) {
    const Mn__Restore *restore = model->manifest->restore;
    for (size_t i = 0; i < model->map->message.n_servers; i++) {
        const struct mn_node *server = model->map->members[i].server;
        bool is_drained = server->is_draining && server->parts_to_copy == 0;
        if (server->is_dead || (is_drained && mn_roster_usable_servers(roster) > 0)) return false;
    }
    for (size_t i = 0; i < restore->n_sources && !mn_shard_map_is_ready(model->map); i++) {
        const struct mn_node *source = mn_roster_find(roster, restore->sources[i]->server->node);
        if (!source || source->is_dead) return false;
    }
    return true;
}

/* The next reader to ask has it placed again. */
static void tend(struct mn_served_model *model, const struct mn_job_context *context) {
    if (context->now_ms >= model->retry_ms) mn_replace_text(&model->failure, NULL);
    if (model->map && !can_stay(model, context->roster)) unplace(model);
    for (size_t i = 0; model->map && i < model->map->message.n_servers; i++) {
        const char *failure = hear_member(model, &model->map->members[i]);
        if (!failure) continue;
        model->failure = mn_format("%s: %s", model->map->members[i].server->name, failure);
        model->retry_ms = context->now_ms + RETRY_MS;
        unplace(model);
    }
}

void mn_serving_supervise(struct mn_serving *serving, bool are_servers_wanted,
                          const struct mn_job_context *context) {
    for (size_t i = serving->grant_count; i-- > 0;) {
        const struct mn_grant *grant = &serving->grants[i];
        if (grant->heard_ms < context->now_ms - IDLE_MS ||
            (grant->reader_key && !mn_registry_key_holder(context->registry, grant->reader_key)))
            drop_grant(serving, i);
    }
    int64_t idle_ms = are_servers_wanted ? IDLE_WHILE_WANTED_MS : IDLE_MS;
    for (size_t i = serving->model_count; i-- > 0;) {
        if (serving->models[i]->heard_ms < context->now_ms - idle_ms)
            drop_model(serving, i);
        else
            tend(serving->models[i], context);
    }
}

void mn_serving_order_server(struct mn_serving *serving, const struct mn_node *server,
                             Mn__ServerOrders *orders) {
    for (size_t i = 0; i < serving->model_count; i++) {
        struct mn_served_model *model = serving->models[i];
        struct mn_member *member = model->map ? mn_shard_map_member(model->map, server) : NULL;
        if (!member) continue;
        member->order = (Mn__ShardOrder){MN_MESSAGE(shard_order), .job = model->job,
                                         .generation = model->map->message.generation,
                                         .spec = member->has_adopted ? NULL : &model->spec};
        MN_APPEND(orders->shards, orders->n_shards, &member->order);
    }
    for (size_t i = 0; i < serving->grant_count; i++)
        for (size_t j = 0; j < orders->n_shards; j++)
            if (orders->shards[j]->job == serving->grants[i].message.job)
                MN_APPEND(orders->grants, orders->n_grants, &serving->grants[i].message);
}

/* Views */

/* A reader gives this up before the scheduler could give up any of the map's servers. So one that
 * was frozen or cut off, and still has an old era, is not asked. */
static uint64_t lease_ms(const struct mn_shard_map *map, const struct mn_job_context *context) {
    int64_t heard_ms = context->now_ms;
    for (size_t i = 0; i < map->message.n_servers; i++)
        heard_ms = MN_MIN(heard_ms, map->members[i].server->heard_ms);
    return (uint64_t)MN_MAX(heard_ms + context->timeout_ms - context->now_ms, 0);
}

/* See ModelView. Each store is permitted first, and a replacement has a higher number. */
static uint64_t store_mark(const struct mn_job *job) {
    const struct mn_stored_model *model = &job->checkpoints.stored_model;
    if (model->is_torn || mn_stored_model_is_changing(model)) return 0;
    uint64_t mark = 1;
    MN_EACH_WORKER_SLOT (slot, &job->attempt) mark += slot->order.task + slot->store.permitted;
    return mark;
}

/* This and view_checkpoint fill in a borrowing view, and give its map unless it has a
 * hindrance. */
static const struct mn_shard_map *
view_training(const struct mn_job *job, const struct mn_job_context *context, Mn__ModelView *view) {
    const struct mn_training *training = &job->training;
    const char *hindrance = NULL;
    if (!training->layout)
        hindrance = mn_job_is_queued(job) ? "it has not started" : "it has not declared a model";
    else if (!training->map || !training->milestones.is_loaded)
        hindrance = "its first weights are not on the servers yet";
    else if (job->recovery.health != MN_WHOLE || mn_recovery_is_restoring(&job->recovery))
        hindrance = "its model is being restored";
    else if (!mn_shard_map_is_ready(training->map))
        hindrance = "its shards are moving";
    if (hindrance) {
        view->hindrance = *job->info.reason ? (char *)job->info.reason : (char *)hindrance;
        return NULL;
    }
    view->model = training->layout->model;
    view->history = training->map->message.era;
    view->lease_ms = lease_ms(training->map, context);
    view->iteration = mn_job_shown_iteration(job);
    view->has_store = job->checkpoints.stored_model.is_used;
    if (view->has_store) view->store = store_mark(job);
    return training->map;
}

static struct mn_served_model *model_of(struct mn_serving *serving, uint64_t job) {
    for (size_t i = 0; i < serving->model_count; i++)
        if (serving->models[i]->job == job) return serving->models[i];
    struct mn_served_model *model = mn_alloc(1, sizeof *model);
    model->job = job;
    return MN_APPEND(serving->models, serving->model_count, model);
}

/* Whoever reads a job that succeeded counts on its last weights. */
static int check_kept(const struct mn_job *job, struct mn_error *err) {
    const Mn__JobSpec *spec = job->info.spec;
    bool has_succeeded = job->state <= MN__JOB_STATUS__STATE__SUCCEEDED;
    const char *loss = job->model_loss ? job->model_loss : job->checkpoints.failure;
    if (!mn_checkpoints_newest(&job->checkpoints))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has ended with no checkpoint to read: %s",
                       job->info.id, loss ? loss : "it has not trained a model on the servers");
    if (spec->discards_model && (spec->is_builtin || has_succeeded))
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has ended, and was not to keep its weights",
                       job->info.id);
    if (job->model_loss && has_succeeded)
        return mn_fail(err, MN_EINVAL,
                       "job %" PRIu64 "'s last weights were not kept: %s. `monsoon export --older` "
                       "writes an earlier checkpoint",
                       job->info.id, job->model_loss);
    return MN_OK;
}

static int view_checkpoint(struct mn_serving *serving, const struct mn_job *job,
                           const struct mn_job_context *context, Mn__ModelView *view,
                           const struct mn_shard_map **map, struct mn_error *err) {
    MN_TRY(check_kept(job, err));
    struct mn_served_model *model = model_of(serving, job->info.id);
    model->heard_ms = context->now_ms;
    if (model->failure)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 "'s checkpoint cannot be loaded: %s",
                       job->info.id, model->failure);
    Mn__Manifest *manifest;
    if (!model->map && mn_job_locate_checkpoint(job, context->roster, &manifest, err) == MN_OK)
        place(model, manifest, job, context);
    if (!model->map || !mn_shard_map_is_ready(model->map)) {
        view->hindrance = model->map ? "the servers are loading its checkpoint" : err->text;
        return MN_OK;
    }
    const Mn__Checkpoint *checkpoint = model->manifest->restore->checkpoint;
    bool ends_its_era = checkpoint->has_era && !checkpoint->has_job && !job->model_loss;
    view->model = model->manifest->model;
    view->history = ends_its_era ? checkpoint->era : MN_SERVED_GENERATIONS + checkpoint->id;
    view->lease_ms = UINT32_MAX; /* it never changes, so no copy is stale */
    view->iteration = mn_checkpoint_shown_iteration(checkpoint);
    view->has_final_stamp = true;
    view->final_stamp = checkpoint->iteration - view->model->first_iteration;
    *map = model->map;
    return MN_OK;
}

/* The same credential gets the same number for a job after a restart, and so the same keys. */
static uint64_t renew_grant(struct mn_serving *serving, uint64_t job, const char *reader_key,
                            const struct mn_job_context *context) {
    const char *key = reader_key ? reader_key : "";
    uint64_t number = MN_FIRST_GRANT + XXH3_64bits_withSeed(key, strlen(key), job) % MN_FIRST_GRANT;
    for (size_t i = 0; i < serving->grant_count; i++) {
        if (serving->grants[i].message.number != number) continue;
        serving->grants[i].heard_ms = context->now_ms;
        return number;
    }
    struct mn_grant grant = {{MN_MESSAGE(grant), .number = number, .job = job},
                             mn_copy_text(reader_key),
                             context->now_ms};
    MN_APPEND(serving->grants, serving->grant_count, grant);
    for (size_t i = 0; i < context->roster->count; i++) {
        struct mn_node *node = context->roster->nodes[i];
        node->needs_orders |= mn_node_is_server(node) && node->load > 0;
    }
    return number;
}

int mn_serving_view(struct mn_serving *serving, const struct mn_job *job,
                    const Mn__ViewQuery *query, const char *reader_key,
                    const struct mn_job_context *context, Mn__ModelView **out,
                    struct mn_error *err) {
    Mn__ModelView view = {MN_MESSAGE(model_view)};
    const struct mn_shard_map *map = NULL;
    /* A job's later steps use no servers. */
    if (mn_job_has_ended(job) || job->info.step > 0)
        MN_TRY(view_checkpoint(serving, job, context, &view, &map, err));
    else
        map = view_training(job, context, &view);
    if (map) view.generation = map->message.generation;
    if (map && view.generation != query->generation) view.map = (Mn__ShardMap *)&map->message;
    if (query->knows_model) view.model = NULL;

    uint64_t grant = renew_grant(serving, job->info.id, reader_key, context);
    bool needs_keys = grant != query->grant && serving->cluster;
    struct mn_cluster theirs =
        needs_keys ? mn_cluster_for_job(serving->cluster, grant) : (struct mn_cluster){0};
    Mn__GrantKeys keys = {MN_MESSAGE(grant_keys),
                          .number = grant,
                          .public_key = theirs.own.public_key,
                          .secret_key = theirs.own.secret_key,
                          .server_public_key = theirs.member.public_key,
                          .tensor_token = theirs.tensor_token};
    if (needs_keys) view.keys = &keys;
    *out = mn_message_copy(&view);
    return MN_OK;
}
