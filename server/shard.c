/* Four things happen to a shard, in this order below: it restores a checkpoint, adopts maps, takes
 * tasks' and other servers' messages, and gives copies to checkpoints. */
#include "server/shard.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/base/text.h"
#include "lib/model/checkpoint_chain.h"
#include "lib/model/held_weights.h"
#include "lib/model/reading.h"
#include "lib/model/row_lanes.h"
#include "server/checkpoints/fetcher.h"
#include "server/checkpoints/importer.h"
#include "server/checkpoints/saving.h"
#include "server/dense/dense_service.h"
#include "server/replication/follower.h"
#include "server/rounds/round_service.h"
#include "server/rows/row_disk.h"
#include "server/rows/row_service.h"
#include "server/serving/read_service.h"
#include "server/settlement.h"

enum { NOT_HELD = -1, PRIMARY = 0, TRIM_PAUSE_MS = 2, SHRINK_PAUSE_MS = 100 };

struct mn_shard {
    struct mn_shard_config config;
    struct mn_layout *layout;
    Mn__Policy *policy;
    struct mn_job_rules rules;
    uint64_t era, generation, first_iteration;
    size_t bytes;

    struct mn_held_chunk *chunks;
    struct mn_row_pool *pool;
    struct mn_backlog *backlog;
    struct mn_staging_area *staging_area;
    struct mn_rank *ranks;
    struct mn_forwarder *forwarder;
    struct mn_follower *follower;
    struct mn_saving *saving;

    struct mn_dense_service *dense_service; /* all of this generation; NULL before the first */
    struct mn_row_service *row_service;
    struct mn_round_service *round_service; /* NULL without local steps */
    struct mn_read_service *read_service;
    struct mn_service_config service_config;
    struct mn_settlement *settlement;    /* NULL until one is ordered */
    struct mn_row_records **led_records; /* as saving.h wants them */

    uint64_t snapshot; /* the id of the checkpoint that it was taken for, or 0 */
    Mn__ChunkVersions *snapshot_versions;

    Mn__Restore *restore; /* until every primary has its values */
    struct mn_fetcher *fetcher;
    struct mn_importer *importer; /* instead, for another job's tables */
    char *damage;                 /* why that cannot be */

    int64_t trim_at_ms, shrink_at_ms, rows_deadline_ms;
    Mn__TableState *tables, **table_list;
    char *failure;  /* its rows ran out of room, and it does no more */
    char *overflow; /* likewise those of a new follower, until the next generation */
};

static bool fits(const struct mn_layout *layout, const Mn__Checkpoint *checkpoint) {
    bool has_all_parts = checkpoint->n_parts == layout->chunk_count;
    for (size_t i = 0; i < checkpoint->n_bases; i++)
        has_all_parts &= checkpoint->bases[i]->n_parts == layout->chunk_count;
    for (uint32_t chunk = 0; checkpoint->versions && chunk < layout->chunk_count; chunk++)
        has_all_parts &= mn_chunk_versions_at(checkpoint->versions, chunk) != NULL;
    return has_all_parts && checkpoint->iteration >= layout->model->first_iteration &&
           checkpoint->iteration <= layout->model->end_iteration;
}

int mn_shard_new(const struct mn_shard_config *config, const Mn__ShardSpec *spec,
                 struct mn_shard **out, struct mn_error *err) {
    struct mn_layout *layout;
    MN_TRY(mn_layout_new(spec->model, &layout, err));
    int code = mn_layout_check_map(layout, spec->map, err);
    const Mn__Checkpoint *checkpoint =
        spec->restore && !spec->restore->tables_of ? spec->restore->checkpoint : NULL;
    if (code == MN_OK && checkpoint && !fits(layout, checkpoint))
        code = mn_fail(err, MN_EINVAL, "the checkpoint does not fit the model");
    if (code != MN_OK) {
        mn_layout_free(layout);
        return code;
    }
    struct mn_shard *shard = *out = mn_alloc(1, sizeof *shard);
    shard->layout = layout;
    shard->config = *config;
    shard->policy = mn_message_copy(spec->map->policy);
    shard->rules = (struct mn_job_rules){shard->layout, shard->policy};
    shard->era = spec->map->era;
    shard->first_iteration = checkpoint ? checkpoint->iteration : spec->model->first_iteration;
    shard->restore = spec->restore ? mn_message_copy(spec->restore) : NULL;
    shard->chunks = mn_alloc(shard->layout->chunk_count, sizeof *shard->chunks);
    shard->ranks = mn_alloc(shard->policy->workers, sizeof *shard->ranks);
    shard->follower = mn_follower_new(&shard->rules, shard->chunks, config->open_region);
    shard->forwarder = mn_forwarder_new(config->job, &shard->rules, shard->chunks);
    shard->pool = mn_row_pool_new();
    if (config->spill_folder && layout->model->n_tables)
        mn_row_pool_spill_to(shard->pool, config->spill_folder);
    shard->tables = mn_alloc(layout->model->n_tables, sizeof *shard->tables);
    shard->table_list = mn_alloc(layout->model->n_tables, sizeof *shard->table_list);
    shard->backlog = mn_backlog_new(config->spill_folder);
    shard->staging_area = mn_staging_area_new(shard->policy->workers, shard->backlog);
    shard->saving = mn_saving_new(layout->row_chunk_count);
    shard->led_records = mn_alloc(layout->row_chunk_count, sizeof *shard->led_records);
    shard->trim_at_ms = shard->rows_deadline_ms = MN_NEVER;
    return MN_OK;
}

static bool is_held(const struct mn_held_chunk *held) {
    return held->dense || held->rows;
}

static void drop_chunk(struct mn_held_chunk *held) {
    mn_chunk_free(held->dense);
    mn_row_chunk_free(held->rows);
    mn_staging_free(held->staging);
    *held = (struct mn_held_chunk){0};
}

static void close_regions(struct mn_rank *rank) {
    mn_region_free(rank->region);
    mn_region_free(rank->row_region);
    rank->region = rank->row_region = NULL;
}

static void end_services(struct mn_shard *shard) {
    mn_settlement_free(shard->settlement);
    shard->settlement = NULL;
    mn_dense_service_free(shard->dense_service);
    mn_row_service_free(shard->row_service);
    mn_round_service_free(shard->round_service);
    mn_read_service_free(shard->read_service);
    for (uint32_t rank = 0; rank < shard->policy->workers; rank++)
        close_regions(&shard->ranks[rank]);
}

/* Keeps the first reason. */
static void note(char **reason, const char *text) {
    if (!*reason) *reason = mn_copy_text(text);
}

static void forget_restore(struct mn_shard *shard) {
    mn_fetcher_free(shard->fetcher);
    mn_importer_free(shard->importer);
    mn_message_free(shard->restore);
    shard->fetcher = NULL;
    shard->importer = NULL;
    shard->restore = NULL;
}

void mn_shard_free(struct mn_shard *shard) {
    if (!shard) return;
    end_services(shard);
    mn_forwarder_free(shard->forwarder);
    mn_follower_free(shard->follower);
    for (uint32_t i = 0; i < shard->layout->chunk_count; i++) drop_chunk(&shard->chunks[i]);
    forget_restore(shard);
    mn_message_free(shard->snapshot_versions);
    mn_saving_free(shard->saving);
    mn_staging_area_free(shard->staging_area);
    mn_backlog_free(shard->backlog);
    mn_row_pool_free(shard->pool);
    free(shard->tables);
    free(shard->table_list);
    free(shard->damage);
    free(shard->failure);
    free(shard->overflow);
    free(shard->chunks);
    free(shard->ranks);
    free(shard->led_records);
    mn_layout_free(shard->layout);
    mn_message_free(shard->policy);
    free(shard);
}

/* Restoring a checkpoint */

static const Mn__ChunkVersion *restored_version(const struct mn_shard *shard, uint32_t chunk) {
    const Mn__ChunkVersions *versions = shard->restore->checkpoint->versions;
    return versions ? mn_chunk_versions_at(versions, chunk) : NULL;
}

static void note_misfit(struct mn_shard *shard, uint32_t chunk) {
    if (!shard->damage)
        shard->damage = mn_format("the tickets of chunk %u do not fit the job", chunk);
}

static void end_restore(struct mn_shard *shard) {
    for (uint32_t chunk = 0; chunk < shard->layout->dense_chunk_count; chunk++)
        if (shard->chunks[chunk].is_led &&
            !mn_chunk_end_restore(shard->chunks[chunk].dense, restored_version(shard, chunk)))
            note_misfit(shard, chunk);
    if (!shard->damage) forget_restore(shard);
}

/* After each call to the importer. */
static void settle_import(struct mn_shard *shard, int code, const struct mn_error *err) {
    if (code != MN_OK)
        note(code == MN_ENOMEM ? &shard->failure : &shard->damage, err->text);
    else if (mn_importer_is_done(shard->importer))
        forget_restore(shard);
}

static void begin_restore(struct mn_shard *shard) {
    if (shard->restore->tables_of) {
        struct mn_error err;
        int code = mn_importer_new(shard->config.job, shard->restore, shard->layout, shard->chunks,
                                   shard->pool, &shard->importer, &err);
        settle_import(shard, code, &err);
        return;
    }
    const Mn__Checkpoint *checkpoint = shard->restore->checkpoint;
    struct mn_fetcher_config config = {.job = mn_checkpoint_owner(checkpoint, shard->config.job),
                                       .checkpoint = checkpoint->id,
                                       .planes = mn_layout_planes(shard->layout),
                                       .sources = shard->restore->sources,
                                       .source_count = shard->restore->n_sources,
                                       .for_job = checkpoint->has_job ? shard->config.job : 0};
    shard->fetcher = mn_fetcher_new(&config);
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        if (!shard->chunks[chunk].is_led) continue;
        bool has_rows = mn_layout_is_row_chunk(shard->layout, chunk);
        if (has_rows &&
            !mn_row_chunk_begin_restore(shard->chunks[chunk].rows, restored_version(shard, chunk)))
            note_misfit(shard, chunk);
        for (size_t i = has_rows ? 0 : checkpoint->n_bases; i <= checkpoint->n_bases; i++) {
            const Mn__Checkpoint *link = mn_checkpoint_link(checkpoint, i);
            mn_fetcher_want(shard->fetcher,
                            (struct mn_wanted_chunk){link->id, link->iteration, chunk,
                                                     link->parts[chunk], has_rows});
        }
    }
    if (mn_fetcher_is_done(shard->fetcher)) end_restore(shard);
}

static void restore_plane(struct mn_shard *shard, const struct mn_event *event) {
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    struct mn_chunk *chunk = shard->chunks[fetch->chunk].dense;
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    if (chunk &&
        event->payload_bytes == mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float))
        mn_chunk_overwrite(chunk, fetch->plane, event->payload, &reply);
    if (reply.outcome != MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        shard->damage =
            mn_format("chunk %u has the wrong size, or values that are not finite", fetch->chunk);
}

static void take_restored(struct mn_shard *shard, const struct mn_event *event) {
    struct mn_error err;
    if (shard->importer && !shard->damage)
        settle_import(shard, mn_importer_receive(shard->importer, event, &err), &err);
    if (!shard->fetcher || shard->damage) return;
    bool is_wanted = false;
    int code = mn_fetcher_receive(shard->fetcher, event, &is_wanted, &err);
    struct mn_row_chunk *rows =
        is_wanted ? shard->chunks[event->message->fetched->fetch->chunk].rows : NULL;
    if (rows)
        code = mn_row_chunk_load_page(rows, event->payload, event->payload_bytes,
                                      event->message->fetched->fetch->key->checkpoint !=
                                          shard->restore->checkpoint->id,
                                      &err);
    else if (is_wanted)
        restore_plane(shard, event);
    if (code == MN_ENOMEM)
        note(&shard->failure, err.text);
    else if (code != MN_OK)
        shard->damage = mn_copy_text(err.text);
    else if (!shard->damage && mn_fetcher_is_done(shard->fetcher))
        end_restore(shard);
}

/* Adopting a map */

static int place_in(const struct mn_shard *shard, const Mn__ShardMap *map, uint32_t chunk) {
    for (int place = 0; place < MN_PLACES; place++) {
        uint32_t holder = map->holders[(size_t)chunk * MN_PLACES + place];
        if (holder && map->servers[holder - 1]->node == shard->config.node) return place;
    }
    return NOT_HELD;
}

static size_t backlog_bytes(const struct mn_shard *shard, const Mn__ShardMap *map) {
    size_t values = 0;
    for (uint32_t chunk = 0; chunk < shard->layout->dense_chunk_count; chunk++)
        if (place_in(shard, map, chunk) != NOT_HELD)
            values += mn_layout_chunk_values(shard->layout, chunk);
    return mn_backlog_bytes(shard->policy, values * sizeof(float));
}

static size_t bytes_needed(const struct mn_shard *shard, const Mn__ShardMap *map) {
    size_t arrays = 0, weights = 0;
    bool has_followers = false;
    for (uint32_t chunk = 0; chunk < shard->layout->dense_chunk_count; chunk++) {
        int place = place_in(shard, map, chunk);
        if (place == NOT_HELD) continue;
        arrays += mn_chunk_storage_values(&shard->rules, chunk) * sizeof(float);
        if (place != PRIMARY) continue;
        weights += mn_layout_chunk_values(shard->layout, chunk) * sizeof(float);
        has_followers |= map->holders[(size_t)chunk * MN_PLACES + 1] != 0;
    }
    return arrays + backlog_bytes(shard, map) +
           mn_queue_bytes(shard->policy, weights, has_followers);
}

/* A chunk that is made here in vain is dropped by the next map that is adopted. */
static int make_chunks(struct mn_shard *shard, const Mn__ShardMap *map, struct mn_error *err) {
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        struct mn_held_chunk *held = &shard->chunks[chunk];
        if (place_in(shard, map, chunk) == NOT_HELD || is_held(held)) continue;
        if (mn_layout_is_row_chunk(shard->layout, chunk))
            held->rows =
                mn_row_chunk_new(&shard->rules, shard->pool,
                                 chunk - shard->layout->dense_chunk_count, shard->first_iteration);
        else
            MN_TRY(mn_chunk_new(&shard->rules, shard->backlog, chunk, shard->first_iteration,
                                &held->dense, err));
        if (shard->policy->stages_pushes) held->staging = mn_staging_new(shard->staging_area);
    }
    return MN_OK;
}

static void take_place(struct mn_shard *shard, const Mn__ShardMap *map, uint32_t chunk) {
    struct mn_held_chunk *held = &shard->chunks[chunk];
    int place = place_in(shard, map, chunk);
    if (place == NOT_HELD) drop_chunk(held);
    assert(is_held(held) == (place != NOT_HELD));
    held->is_led = place == PRIMARY;
    if (mn_layout_is_row_chunk(shard->layout, chunk))
        shard->led_records[chunk - shard->layout->dense_chunk_count] =
            held->is_led ? mn_row_chunk_records(held->rows) : NULL;
    uint64_t tenure = place > PRIMARY ? map->tenures[(size_t)chunk * MN_PLACES + place] : 0;
    mn_follower_assign(shard->follower, chunk, tenure);
}

int mn_shard_adopt(struct mn_shard *shard, const Mn__ShardMap *map, size_t available_bytes,
                   size_t *needed_bytes, struct mn_error *err) {
    assert(map->era == shard->era);
    MN_TRY(mn_layout_check_map(shard->layout, map, err));
    size_t bytes = bytes_needed(shard, map);
    /* A failover promotes chunks that are here already, and must not be refused. */
    bool grows = false;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        grows |= place_in(shard, map, chunk) != NOT_HELD && !is_held(&shard->chunks[chunk]);
    size_t total_bytes = bytes + (mn_shard_can_spill(shard) ? 0 : mn_row_pool_bytes(shard->pool));
    *needed_bytes = grows && total_bytes > available_bytes ? total_bytes : 0;
    if (*needed_bytes)
        return mn_fail(err, MN_ENOMEM,
                       "the shard needs %.1f MB with its optimizer state and buffers, and %.1f MB "
                       "are free; use more servers, or give them more memory",
                       (double)total_bytes / 1e6, (double)available_bytes / 1e6);
    MN_TRY(make_chunks(shard, map, err));

    /* Tasks attach and ask again under the new generation, so nothing of the old need be kept. */
    shard->generation = map->generation;
    shard->bytes = bytes;
    mn_backlog_set_budget(shard->backlog, backlog_bytes(shard, map));
    mn_replace_text(&shard->overflow, NULL);
    mn_shard_release_cuts(shard, 0, NULL); /* a new map ends the checkpoint under way */
    mn_shard_snapshot(shard, 0);
    end_services(shard);
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        take_place(shard, map, chunk);
    mn_forwarder_adopt(shard->forwarder, map);
    struct mn_service_config config = {&shard->rules,        shard->chunks, map->generation,
                                       map->is_rebuildable,  shard->ranks,  shard->forwarder,
                                       shard->config.threads};
    shard->service_config = config;
    shard->dense_service = mn_dense_service_new(&config);
    shard->row_service = mn_row_service_new(&config);
    if (shard->layout->model->has_rounds) shard->round_service = mn_round_service_new(&config);
    shard->read_service = mn_read_service_new(shard->layout, shard->chunks);
    if (shard->restore && !shard->fetcher && !shard->importer) begin_restore(shard);
    return MN_OK;
}

size_t mn_shard_bytes(const struct mn_shard *shard) {
    return shard->bytes + mn_backlog_reserve_used(shard->backlog) + mn_row_pool_bytes(shard->pool);
}

size_t mn_shard_fixed_bytes(const struct mn_shard *shard) {
    return mn_shard_bytes(shard) - mn_row_pool_bytes(shard->pool);
}

size_t mn_shard_headroom_bytes(const struct mn_shard *shard, size_t server_bytes) {
    if (shard->layout->model->n_tables == 0 || shard->generation == 0) return 0;
    size_t row_bytes = mn_shard_can_spill(shard) ? 0 : mn_row_pool_bytes(shard->pool);
    return mn_row_headroom_bytes(row_bytes, server_bytes);
}

void mn_shard_limit(struct mn_shard *shard, size_t available_bytes) {
    size_t spare_bytes = available_bytes - MN_MIN(available_bytes, shard->bytes);
    mn_row_pool_set_limit(
        shard->pool, spare_bytes - MN_MIN(spare_bytes, mn_backlog_reserve_used(shard->backlog)));
    /* Rows that can spill take all the memory that they may, and a full disk must not fail the job.
     */
    size_t row_bytes = mn_row_pool_bytes(shard->pool);
    if (mn_shard_can_spill(shard)) row_bytes = MN_MIN(row_bytes, spare_bytes - spare_bytes / 4);
    mn_backlog_set_reserve(shard->backlog, spare_bytes - MN_MIN(spare_bytes, row_bytes));
}

bool mn_shard_can_spill(const struct mn_shard *shard) {
    return mn_row_pool_disk(shard->pool) != NULL;
}

bool mn_shard_needs_disk(const struct mn_shard *shard) {
    return mn_row_pool_needs_disk(shard->pool);
}

bool mn_shard_is_stalled(const struct mn_shard *shard, struct mn_error *why) {
    return mn_shard_can_spill(shard) && mn_row_disk_is_stalled(mn_row_pool_disk(shard->pool), why);
}

int mn_shard_check_disk(struct mn_shard *shard) {
    const char *failure =
        mn_shard_can_spill(shard) ? mn_row_disk_failure(mn_row_pool_disk(shard->pool)) : NULL;
    if (failure) note(&shard->failure, failure);
    return failure ? MN_EIO : MN_OK;
}

/* NULL unless this server holds that row chunk. */
static struct mn_row_cache *cache_of(const struct mn_shard *shard, uint32_t slice) {
    const struct mn_row_chunk *rows = shard->chunks[shard->layout->dense_chunk_count + slice].rows;
    return rows ? mn_row_records_cache(mn_row_chunk_records(rows)) : NULL;
}

static uint64_t all_row_bytes(const struct mn_shard *shard) {
    uint64_t bytes = mn_row_pool_bytes(shard->pool);
    uint32_t count = mn_shard_needs_disk(shard) ? shard->layout->row_chunk_count : 0;
    for (uint32_t slice = 0; slice < count; slice++)
        if (cache_of(shard, slice)) bytes += mn_row_cache_cold_bytes(cache_of(shard, slice));
    return bytes;
}

void mn_shard_measure_tables(struct mn_shard *shard, Mn__ShardState *state) {
    state->n_tables = shard->layout->model->n_tables;
    state->tables = shard->table_list;
    for (size_t i = 0; i < state->n_tables; i++)
        *(state->tables[i] = &shard->tables[i]) = (Mn__TableState){MN_MESSAGE(table_state)};
    for (uint32_t slice = 0; slice < shard->layout->row_chunk_count; slice++)
        for (uint32_t i = 0; shard->led_records[slice] && i < state->n_tables; i++)
            mn_row_cache_measure(cache_of(shard, slice), i, state->tables[i]);
}

uint64_t mn_shard_era(const struct mn_shard *shard) {
    return shard->era;
}

void mn_shard_activate(struct mn_shard *shard) {
    mn_forwarder_activate(shard->forwarder);
}

void mn_shard_describe(const struct mn_shard *shard, Mn__ShardState *state) {
    state->is_ready = !shard->restore;
    state->is_synced = state->is_ready && mn_forwarder_is_synced(shard->forwarder);
    state->has_snapshot = shard->snapshot != 0;
    state->snapshot = shard->snapshot;
    state->snapshot_versions = shard->snapshot_versions;
    state->damage = shard->damage;
    state->failure = shard->failure;
    state->has_row_bytes = true;
    state->row_bytes = all_row_bytes(shard);
    /* Rows that once had room are no fault of the job's. The core knows how much was not enough. */
    state->has_needed_bytes = shard->failure && shard->restore && !mn_shard_can_spill(shard);
    state->overflow = shard->overflow;
}

/* Messages */

/* A task and a shard of different generations may disagree on who leads a chunk, so the task gets
 * no answer. It asks again, and the scheduler brings whichever of the two is behind up to date. */
static bool is_current(const struct mn_shard *shard, const Mn__Sender *sender) {
    if (shard->restore || !shard->dense_service || shard->era >= MN_SERVED_GENERATIONS)
        return false;
    if (MN_PLANTED(no_fencing) && sender->generation < shard->generation) return true;
    return sender->generation == shard->generation;
}

/* A replacement has a higher number. From its first message on, the task before it is shut out, so
 * that no late request of that one's can take the place of its own. */
static bool admit(struct mn_shard *shard, const Mn__Sender *sender, uint64_t peer) {
    struct mn_rank *rank = &shard->ranks[sender->rank];
    if (sender->task < rank->task) return false;
    if (sender->task > rank->task) {
        mn_row_service_forget(shard->row_service, sender->rank);
        close_regions(rank);
    }
    rank->task = sender->task;
    rank->peer = peer;
    return true;
}

/* A repeat finds the region open, and gets the same answer. */
static void attach(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox) {
    const Mn__Attach *attach = event->message->attach;
    struct mn_rank *rank = &shard->ranks[attach->sender->rank];
    mn_region_opener *open_region = shard->config.open_region;
    struct mn_region **region = attach->is_for_rows ? &rank->row_region : &rank->region;
    if (!*region && open_region)
        *region =
            open_region(attach->pid, attach->descriptor, attach->token.data,
                        attach->is_for_rows ? mn_row_region_values(shard->layout->row_chunk_count)
                                            : mn_region_values(shard->layout));
    Mn__Attached attached = {
        MN_MESSAGE(attached), .generation = shard->generation, .is_shared = *region != NULL,
        .has_is_for_rows = attach->has_is_for_rows, .is_for_rows = attach->is_for_rows};
    mn_outbox_send(outbox, event->from, MN_ENVELOPE(ATTACHED, attached, &attached));
}

static int check_request(struct mn_shard *shard, const struct mn_event *event,
                         struct mn_error *err) {
    switch (event->message->body_case) {
    case MN__ENVELOPE__BODY_TRANSFER:
        if (shard->round_service && event->message->transfer->push)
            return mn_fail(err, MN_EINVAL, "a push of tensors in a job with local steps");
        return mn_dense_service_check(shard->dense_service, event, err);
    case MN__ENVELOPE__BODY_ROUND_TRANSFER:
        return mn_round_service_check(shard->round_service, event, err);
    case MN__ENVELOPE__BODY_ROW_TRANSFER:
        return mn_row_service_check(shard->row_service, event, err);
    default:
        if (event->message->attach->token.len == MN_REGION_TOKEN_BYTES) return MN_OK;
        return mn_fail(err, MN_EINVAL, "a token of the wrong size");
    }
}

static int serve_task(struct mn_shard *shard, const Mn__Sender *sender,
                      const struct mn_event *event, struct mn_outbox *outbox,
                      struct mn_error *err) {
    if (!is_current(shard, sender)) return MN_OK;
    if (sender->rank >= shard->policy->workers)
        return mn_fail(err, MN_EINVAL, "the job has no rank %" PRIu32, sender->rank);
    /* Before it is admitted, so that a malformed message displaces nobody. */
    MN_TRY(check_request(shard, event, err));
    if (!admit(shard, sender, event->from)) return MN_OK;
    if (event->message->body_case == MN__ENVELOPE__BODY_ATTACH) {
        attach(shard, event, outbox);
        return MN_OK;
    }

    size_t first_reply = outbox->packet_count;
    int code = MN_OK;
    if (event->message->body_case == MN__ENVELOPE__BODY_TRANSFER)
        code = mn_dense_service_receive(shard->dense_service, event, outbox, err);
    else if (event->message->body_case == MN__ENVELOPE__BODY_ROUND_TRANSFER)
        mn_round_service_receive(shard->round_service, event, outbox);
    else
        code = mn_row_service_receive(shard->row_service, event, outbox, err);
    /* The replies wait until the followers have all that they tell of. If this server dies first,
     * the task has heard nothing, and sends the same again to the new primary. */
    if (!MN_PLANTED(no_wait_for_backup)) mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    return code;
}

static bool share_a_chunk(const Mn__Transfer *one, const Mn__Transfer *other) {
    for (size_t i = 0; i < one->n_chunks; i++)
        for (size_t j = 0; j < other->n_chunks; j++)
            if (one->chunks[i] == other->chunks[j]) return true;
    return false;
}

/* Only what serve_task would pass on as it is, from a task that has been admitted. */
static bool is_plain_push(struct mn_shard *shard, const struct mn_event *event) {
    if (!mn_event_is_network_push(event)) return false;
    const Mn__Sender *sender = event->message->transfer->sender;
    struct mn_error ignored;
    return sender->job == shard->config.job &&
           (event->rights == MN_RIGHTS_MEMBER || event->job == sender->job) &&
           is_current(shard, sender) && sender->rank < shard->policy->workers &&
           shard->ranks[sender->rank].task == sender->task &&
           shard->ranks[sender->rank].peer == event->from &&
           check_request(shard, event, &ignored) == MN_OK;
}

/* One may so overtake another, as it might have on the network. */
size_t mn_shard_receive_together(struct mn_shard *shard, struct mn_event *events, size_t count,
                                 struct mn_outbox *outbox) {
    if (shard->failure || count < 2 || !is_plain_push(shard, events)) return 0;
    size_t taken = 1;
    for (size_t i = 1; i < count; i++) {
        struct mn_event event = events[i];
        bool fits = is_plain_push(shard, &event);
        for (size_t j = 0; j < taken && fits; j++)
            fits = !share_a_chunk(events[j].message->transfer, event.message->transfer);
        if (!fits) continue;
        memmove(events + taken + 1, events + taken, (i - taken) * sizeof *events);
        events[taken++] = event;
    }
    if (taken < 2) return 0;
    size_t first_reply = outbox->packet_count;
    mn_dense_service_receive_together(shard->dense_service, events, taken, outbox);
    mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    return taken;
}

/* The answer waits for the followers as a task's does, so no failover undoes what a reader saw. */
static int serve_reader(struct mn_shard *shard, const struct mn_event *event,
                        struct mn_outbox *outbox, struct mn_error *err) {
    if (shard->restore || !shard->read_service ||
        event->message->read->generation != shard->generation) {
        mn_read_is_stale(event, outbox);
        return MN_OK;
    }
    size_t first_reply = outbox->packet_count;
    MN_TRY(mn_read_service_receive(shard->read_service, event, outbox, err));
    mn_forwarder_hold(shard->forwarder, outbox, first_reply);
    return MN_OK;
}

const Mn__Sender *mn_sender_of(const Mn__Envelope *message) {
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_TRANSFER: return message->transfer->sender;
    case MN__ENVELOPE__BODY_ROW_TRANSFER: return message->row_transfer->sender;
    case MN__ENVELOPE__BODY_ROUND_TRANSFER: return message->round_transfer->sender;
    case MN__ENVELOPE__BODY_ATTACH: return message->attach->sender;
    default: return NULL;
    }
}

static bool brings_rows(const Mn__Envelope *message) {
    return message->body_case == MN__ENVELOPE__BODY_FORWARD ||
           message->body_case == MN__ENVELOPE__BODY_FETCHED ||
           (message->body_case == MN__ENVELOPE__BODY_ROW_TRANSFER && message->row_transfer->push);
}

int mn_shard_receive(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                     struct mn_error *err) {
    /* What is ignored for want of disk is not acknowledged, so its sender keeps it and tries again.
     */
    if (shard->failure || (brings_rows(event->message) && mn_shard_is_stalled(shard, NULL)))
        return MN_OK;
    const Mn__Sender *sender = mn_sender_of(event->message);
    int code = MN_OK;
    bool was_filling = false;
    if (sender)
        code = serve_task(shard, sender, event, outbox, err);
    else if (event->message->body_case == MN__ENVELOPE__BODY_FORWARD)
        code = mn_follower_receive(shard->follower, event, outbox, &was_filling, err);
    else if (event->message->body_case == MN__ENVELOPE__BODY_CONFIRM)
        mn_forwarder_confirm(shard->forwarder, event);
    else if (event->message->body_case == MN__ENVELOPE__BODY_FETCHED)
        take_restored(shard, event);
    else if (event->message->body_case == MN__ENVELOPE__BODY_READ)
        code = serve_reader(shard, event, outbox, err);
    if (code != MN_ENOMEM) return code;

    /* Rows with no room are no fault of the sender's, so it is the scheduler that hears of them. It
     * can give up a follower that is not complete yet, and the job goes on without that one. */
    note(was_filling ? &shard->overflow : &shard->failure, err->text);
    return MN_OK;
}

/* For when the limit has fallen. A move to a full disk is given up, as one to a full memory is. */
static void shrink_rows(struct mn_shard *shard, int64_t now_ms) {
    struct mn_error why;
    bool is_stalled = mn_shard_is_stalled(shard, &why);
    for (uint32_t i = shard->layout->dense_chunk_count; i < shard->layout->chunk_count; i++) {
        if (!shard->chunks[i].rows) continue;
        struct mn_row_records *records = mn_row_chunk_records(shard->chunks[i].rows);
        mn_row_cache_make_room(mn_row_records_cache(records));
        if (is_stalled && mn_row_records_is_filling(records)) note(&shard->overflow, why.text);
    }
    shard->shrink_at_ms = now_ms + SHRINK_PAUSE_MS;
}

/* Slows tasks down to the pace of a checkpoint's writers, and returns freed pages to the system. */
static void maintain_rows(struct mn_shard *shard, int64_t now_ms) {
    if (mn_shard_needs_disk(shard) && now_ms >= shard->shrink_at_ms) shrink_rows(shard, now_ms);
    int64_t pause_until_ms = mn_saving_pause_until_ms(shard->saving, shard->led_records,
                                                      mn_row_pool_bytes(shard->pool), now_ms);
    mn_forwarder_pause_replies(shard->forwarder, pause_until_ms > 0);
    if (shard->trim_at_ms == MN_NEVER || now_ms >= shard->trim_at_ms)
        shard->trim_at_ms = mn_row_pool_trim(shard->pool) ? now_ms + TRIM_PAUSE_MS : MN_NEVER;
    shard->rows_deadline_ms = MN_MIN(shard->trim_at_ms, pause_until_ms ? pause_until_ms : MN_NEVER);
}

static bool is_settling(const struct mn_shard *shard) {
    return shard->settlement && mn_settlement_is_due(shard->settlement);
}

static void settle_some(struct mn_shard *shard) {
    struct mn_error err;
    if (mn_settlement_advance(shard->settlement, &err) != MN_OK) note(&shard->failure, err.text);
}

void mn_shard_flush(struct mn_shard *shard, int64_t now_ms, struct mn_outbox *outbox) {
    if (!shard->failure && is_settling(shard)) settle_some(shard);
    if (mn_backlog_failure(shard->backlog))
        note(&shard->failure, mn_backlog_failure(shard->backlog));
    if (shard->failure) return;
    if (shard->layout->model->n_tables) maintain_rows(shard, now_ms);
    if (shard->fetcher && !shard->damage) mn_fetcher_flush(shard->fetcher, now_ms, outbox);
    struct mn_error err;
    if (shard->importer && !shard->damage)
        settle_import(shard, mn_importer_flush(shard->importer, now_ms, outbox, &err), &err);
    mn_forwarder_flush(shard->forwarder, now_ms, outbox);
}

int64_t mn_shard_deadline_ms(const struct mn_shard *shard) {
    if (shard->failure) return MN_NEVER;
    if (is_settling(shard)) return 0;
    int64_t fetcher_ms =
        shard->fetcher && !shard->damage ? mn_fetcher_deadline_ms(shard->fetcher) : MN_NEVER;
    if (shard->importer && !shard->damage) fetcher_ms = mn_importer_deadline_ms(shard->importer);
    int64_t forwarder_ms = mn_forwarder_deadline_ms(shard->forwarder);
    bool is_too_large = mn_shard_needs_disk(shard) &&
                        mn_row_pool_bytes(shard->pool) > mn_row_pool_limit(shard->pool);
    int64_t rows_ms =
        MN_MIN(shard->rows_deadline_ms, is_too_large ? shard->shrink_at_ms : MN_NEVER);
    return MN_MIN(MN_MIN(fetcher_ms, forwarder_ms), rows_ms);
}

/* Surveys, snapshots and cuts */

static Mn__ChunkVersions *describe_chunks(const struct mn_shard *shard, enum mn_ticket_set set) {
    Mn__ChunkVersions *versions = mn_chunk_versions_new();
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        const struct mn_held_chunk *held = &shard->chunks[chunk];
        if (!held->is_led) continue;
        struct mn_chunk_version version;
        if (held->dense)
            mn_chunk_describe(held->dense, set, &version);
        else
            mn_tickets_to_version(mn_row_chunk_tickets(held->rows), set, &version);
        version.generation = shard->generation;
        Mn__ChunkVersion message = mn_chunk_version_message(&version);
        mn_chunk_versions_add(versions, &message);
    }
    mn_chunk_versions_close(versions);
    return versions;
}

void mn_shard_settle(struct mn_shard *shard, const Mn__Settlement *order) {
    if (shard->settlement || shard->restore || !shard->policy->stages_pushes) return;
    shard->settlement =
        mn_settlement_new(&shard->service_config, shard->dense_service, shard->row_service, order);
}

/* The scheduler will not lease these tickets again, so they must outlast this server. */
Mn__ChunkVersions *mn_shard_survey(const struct mn_shard *shard) {
    if (shard->restore || !mn_forwarder_is_drained(shard->forwarder)) return NULL;
    if (shard->settlement && (shard->failure || !mn_settlement_is_done(shard->settlement)))
        return NULL;
    Mn__ChunkVersions *survey = describe_chunks(shard, MN_TICKETS_TAKEN);
    mn_settlement_list(&shard->rules, shard->chunks, survey);
    return survey;
}

/* A repeated order changes nothing. Followers take no part: if this server dies, the checkpoint is
 * given up and taken again. */
void mn_shard_snapshot(struct mn_shard *shard, uint64_t checkpoint) {
    if (checkpoint == shard->snapshot || (checkpoint && (shard->restore || shard->failure))) return;
    mn_message_free(shard->snapshot_versions);
    shard->snapshot_versions = NULL;
    shard->snapshot = checkpoint;
    if (!checkpoint) return;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        const struct mn_held_chunk *held = &shard->chunks[chunk];
        if (held->is_led && held->dense) mn_chunk_snapshot(held->dense);
        if (held->is_led && held->rows) mn_row_chunk_snapshot(held->rows);
    }
    shard->snapshot_versions = describe_chunks(shard, MN_TICKETS_APPLIED);
}

/* The iteration of the copies that a checkpoint of `iteration` reads. */
static uint64_t copy_for(const struct mn_shard *shard, uint64_t checkpoint, uint64_t iteration) {
    return checkpoint && checkpoint == shard->snapshot ? MN_ANY_COPY : iteration;
}

void mn_shard_release_cuts(struct mn_shard *shard, uint64_t below, const Mn__Saving *saving) {
    Mn__Saving order = saving ? *saving : (Mn__Saving){0};
    order.iteration = copy_for(shard, order.checkpoint, order.iteration);
    mn_saving_obey(shard->saving, shard->led_records, saving ? &order : NULL);
    for (uint32_t i = shard->layout->dense_chunk_count; i < shard->layout->chunk_count; i++)
        if (shard->chunks[i].rows)
            mn_row_records_release_cut(mn_row_chunk_records(shard->chunks[i].rows), below);
}

/* A late request names an era, a cut or a snapshot that is gone, and gets nothing. So a checkpoint
 * may fail, but never mixes two copies of a chunk. */
void *mn_shard_fetch(struct mn_shard *shard, uint64_t writer, const Mn__Fetch *fetch,
                     size_t *bytes) {
    Mn__Fetch wanted = *fetch;
    wanted.iteration = copy_for(shard, fetch->key->checkpoint, fetch->iteration);
    if (fetch->era != shard->era || fetch->chunk >= shard->layout->chunk_count ||
        !shard->chunks[fetch->chunk].is_led)
        return NULL;
    uint32_t slice = fetch->chunk - shard->layout->dense_chunk_count;
    if (shard->chunks[fetch->chunk].rows && shard->failure) return NULL;
    if (shard->chunks[fetch->chunk].rows)
        return mn_saving_fetch(shard->saving, shard->led_records, slice, writer, &wanted, bytes);
    *bytes = mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float);
    float *copy = mn_resize(NULL, *bytes, 1);
    const float *values = mn_chunk_copied_plane(shard->chunks[fetch->chunk].dense, wanted.iteration,
                                                fetch->plane, copy);
    if (values) return values == copy ? copy : memcpy(copy, values, *bytes);
    free(copy);
    return NULL;
}
