#include "server/shard.h"

#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/planted.h"
#include "lib/base/text.h"
#include "lib/model/checkpoint_chain.h"
#include "server/shard_parts.h"

enum { NOT_HELD = -1, PRIMARY = 0 };

static bool fits(const struct mn_layout *layout, const Mn__Checkpoint *checkpoint) {
    bool has_all_parts = checkpoint->n_parts == layout->chunk_count;
    for (size_t i = 0; i < checkpoint->n_bases; i++)
        has_all_parts &= checkpoint->bases[i]->n_parts == layout->chunk_count;
    for (uint32_t chunk = 0; checkpoint->versions && chunk < layout->chunk_count; chunk++)
        has_all_parts &= mn_chunk_versions_at(checkpoint->versions, chunk) != NULL;
    return has_all_parts && checkpoint->iteration >= layout->model->first_iteration &&
           checkpoint->iteration <= layout->model->end_iteration;
}

static int check_spec(const struct mn_shard *shard, const Mn__ShardSpec *spec,
                      struct mn_error *err) {
    MN_TRY(mn_layout_check_map(shard->layout, spec->map, err));
    const Mn__Checkpoint *checkpoint = spec->restore ? spec->restore->checkpoint : NULL;
    if (checkpoint && !fits(shard->layout, checkpoint))
        return mn_fail(err, MN_EINVAL, "the checkpoint does not fit the model");
    return MN_OK;
}

int mn_shard_new(const struct mn_shard_config *config, const Mn__ShardSpec *spec,
                 struct mn_shard **out, struct mn_error *err) {
    struct mn_shard *shard = mn_alloc(1, sizeof *shard);
    int code = mn_layout_new(spec->model, &shard->layout, err);
    if (code == MN_OK) code = check_spec(shard, spec, err);
    if (code != MN_OK) {
        mn_shard_free(shard);
        return code;
    }
    shard->config = *config;
    shard->policy = mn_message_copy(spec->map->policy);
    shard->rules = (struct mn_job_rules){shard->layout, shard->policy};
    shard->era = spec->map->era;
    shard->first_iteration =
        spec->restore ? spec->restore->checkpoint->iteration : spec->model->first_iteration;
    shard->restore = spec->restore ? mn_message_copy(spec->restore) : NULL;
    shard->chunks = mn_alloc(shard->layout->chunk_count, sizeof *shard->chunks);
    shard->ranks = mn_alloc(shard->policy->workers, sizeof *shard->ranks);
    shard->decoded = mn_alloc(shard->layout->chunk_values, sizeof *shard->decoded);
    shard->forwarder = mn_forwarder_new(config->job, &shard->rules);
    shard->pool = mn_row_pool_new();
    shard->saving = mn_saving_new();
    shard->trim_at_ms = shard->tend_at_ms = MN_NEVER;
    *out = shard;
    return MN_OK;
}

static bool is_held(const struct mn_held_chunk *held) {
    return held->chunk || held->rows;
}

static void drop_chunk(struct mn_held_chunk *held) {
    mn_chunk_free(held->chunk);
    mn_row_chunk_free(held->rows);
    free(held->pieces);
    free(held->requests);
    *held = (struct mn_held_chunk){0};
}

static void close_windows(struct mn_shard *shard) {
    for (uint32_t rank = 0; shard->ranks && rank < shard->policy->workers; rank++) {
        mn_window_free(shard->ranks[rank].window);
        shard->ranks[rank].window = NULL;
        mn_rank_forget_rows(&shard->ranks[rank]);
    }
}

static void forget_restore(struct mn_shard *shard) {
    mn_gather_free(shard->gather);
    mn_message_free(shard->restore);
    shard->gather = NULL;
    shard->restore = NULL;
}

void mn_shard_free(struct mn_shard *shard) {
    if (!shard) return;
    mn_forwarder_free(shard->forwarder);
    for (uint32_t i = 0; shard->chunks && i < shard->layout->chunk_count; i++)
        drop_chunk(&shard->chunks[i]);
    close_windows(shard);
    forget_restore(shard);
    mn_message_free(shard->snapshot_versions);
    mn_saving_free(shard->saving);
    mn_row_pool_free(shard->pool);
    free(shard->damage);
    free(shard->failure);
    free(shard->overflow);
    free(shard->chunks);
    free(shard->ranks);
    free(shard->decoded);
    mn_layout_free(shard->layout);
    mn_message_free(shard->policy);
    free(shard);
}

static int place_in(const struct mn_shard *shard, const Mn__ShardMap *map, uint32_t chunk) {
    for (int place = 0; place < MN_PLACES; place++) {
        uint32_t holder = map->holders[(size_t)chunk * MN_PLACES + place];
        if (holder && map->servers[holder - 1]->node == shard->config.node) return place;
    }
    return NOT_HELD;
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
    return arrays + mn_queue_bytes(shard->policy, weights, has_followers);
}

/* A chunk that is made here in vain is dropped by the next map that is adopted. */
static int make_chunks(struct mn_shard *shard, const Mn__ShardMap *map, struct mn_error *err) {
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        struct mn_held_chunk *held = &shard->chunks[chunk];
        if (place_in(shard, map, chunk) == NOT_HELD || is_held(held)) continue;
        if (mn_layout_is_row_chunk(shard->layout, chunk))
            held->rows = mn_row_chunk_new(&shard->rules, shard->pool, shard->first_iteration);
        else
            MN_TRY(mn_chunk_new(&shard->rules, chunk, shard->first_iteration, &held->chunk, err));
    }
    return MN_OK;
}

static void take_place(struct mn_shard *shard, const Mn__ShardMap *map, uint32_t chunk) {
    struct mn_held_chunk *held = &shard->chunks[chunk];
    int place = place_in(shard, map, chunk);
    if (place == NOT_HELD)
        drop_chunk(held);
    else
        free(held->requests);
    held->requests =
        place == PRIMARY ? mn_alloc(shard->policy->workers, sizeof *held->requests) : NULL;
    uint64_t tenure = place > PRIMARY ? map->tenures[(size_t)chunk * MN_PLACES + place] : 0;
    if (tenure != held->tenure) held->position = held->piece_bytes = 0;
    held->tenure = tenure;
    mn_forwarder_assign(shard->forwarder, map, chunk, place == PRIMARY ? held->chunk : NULL,
                        place == PRIMARY ? held->rows : NULL);
}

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
        if (shard->chunks[chunk].requests &&
            !mn_chunk_end_restore(shard->chunks[chunk].chunk, restored_version(shard, chunk)))
            note_misfit(shard, chunk);
    if (!shard->damage) forget_restore(shard);
}

static void begin_restore(struct mn_shard *shard) {
    const Mn__Checkpoint *checkpoint = shard->restore->checkpoint;
    struct mn_gather_config config = {.job = mn_checkpoint_owner(checkpoint, shard->config.job),
                                      .checkpoint = checkpoint->id,
                                      .planes = mn_layout_planes(shard->layout),
                                      .sources = shard->restore->sources,
                                      .source_count = shard->restore->n_sources,
                                      .for_job = checkpoint->has_job ? shard->config.job : 0};
    shard->gather = mn_gather_new(&config);
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        if (!shard->chunks[chunk].requests) continue;
        bool has_rows = mn_layout_is_row_chunk(shard->layout, chunk);
        if (has_rows &&
            !mn_row_chunk_begin_restore(shard->chunks[chunk].rows, restored_version(shard, chunk)))
            note_misfit(shard, chunk);
        for (size_t i = has_rows ? 0 : checkpoint->n_bases; i <= checkpoint->n_bases; i++) {
            const Mn__Checkpoint *link = mn_checkpoint_link(checkpoint, i);
            mn_gather_want(shard->gather, (struct mn_wanted_chunk){link->id, link->iteration, chunk,
                                                                   link->parts[chunk], has_rows});
        }
    }
    if (mn_gather_is_done(shard->gather)) end_restore(shard);
}

int mn_shard_adopt(struct mn_shard *shard, const Mn__ShardMap *map, size_t available_bytes,
                   size_t *needed_bytes, struct mn_error *err) {
    MN_TRY(mn_layout_check_map(shard->layout, map, err));
    size_t bytes = bytes_needed(shard, map);
    /* A failover promotes chunks that are here already, and must not be refused. */
    bool grows = false;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        grows |= place_in(shard, map, chunk) != NOT_HELD && !is_held(&shard->chunks[chunk]);
    size_t total_bytes = bytes + mn_row_pool_bytes(shard->pool);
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
    free(shard->overflow);
    shard->overflow = NULL;
    mn_shard_release_cuts(shard, 0, NULL); /* a new map ends the checkpoint under way */
    mn_shard_snapshot(shard, 0);
    close_windows(shard);
    shard->is_rebuildable = map->is_rebuildable;
    shard->has_waiting_rows = false;
    for (uint32_t chunk = 0, led = 0; chunk < shard->layout->chunk_count; chunk++) {
        take_place(shard, map, chunk);
        if (shard->chunks[chunk].requests && led < MN_STAGING_SLOTS) shard->slots[led++] = chunk;
    }
    mn_forwarder_begin_generation(shard->forwarder);
    if (shard->restore && !shard->gather) begin_restore(shard);
    return MN_OK;
}

size_t mn_shard_bytes(const struct mn_shard *shard) {
    return shard->bytes + mn_row_pool_bytes(shard->pool);
}

size_t mn_shard_headroom_bytes(const struct mn_shard *shard, size_t server_bytes) {
    if (shard->layout->model->n_tables == 0 || shard->generation == 0) return 0;
    return mn_row_headroom_bytes(mn_row_pool_bytes(shard->pool), server_bytes);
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
    state->row_bytes = mn_row_pool_bytes(shard->pool);
    /* Rows that once had room are no fault of the job's. How many are still to come is not known.
     */
    state->has_needed_bytes = shard->failure && shard->restore;
    state->needed_bytes = shard->bytes + mn_row_pool_limit(shard->pool) + 1;
    state->overflow = shard->overflow;
}

bool mn_shard_accepts_step(const struct mn_shard *shard, const Mn__Step *step) {
    return mn_update_accepts_step(&shard->rules, step);
}

static void restore_plane(struct mn_shard *shard, const struct mn_event *event) {
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    struct mn_chunk *chunk = shard->chunks[fetch->chunk].chunk;
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    if (chunk &&
        event->payload_bytes == mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float))
        mn_chunk_overwrite(chunk, fetch->plane, event->payload, &reply);
    if (reply.outcome != MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        shard->damage =
            mn_format("chunk %u has the wrong size, or values that are not finite", fetch->chunk);
}

static void take_restored(struct mn_shard *shard, const struct mn_event *event) {
    if (!shard->gather || shard->damage) return;
    struct mn_error err;
    bool is_wanted = false;
    int code = mn_gather_receive(shard->gather, event, &is_wanted, &err);
    struct mn_row_chunk *rows =
        is_wanted ? shard->chunks[event->message->fetched->fetch->chunk].rows : NULL;
    if (rows)
        code = mn_row_chunk_load_page(rows, event->payload, event->payload_bytes, &err);
    else if (is_wanted)
        restore_plane(shard, event);
    if (code == MN_ENOMEM)
        mn_shard_fail(shard, err.text);
    else if (code != MN_OK)
        shard->damage = mn_copy_text(err.text);
    else if (!shard->damage && mn_gather_is_done(shard->gather))
        end_restore(shard);
}

/* A task of another generation gets no answer: the scheduler tells it what has happened. */
static bool is_current(const struct mn_shard *shard, const Mn__Sender *sender) {
    if (MN_PLANTED(no_fencing) && sender->generation < shard->generation) return !shard->restore;
    return sender->generation == shard->generation && !shard->restore;
}

int mn_shard_receive(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                     struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    if (shard->failure) return MN_OK;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_ATTACH:
        return is_current(shard, message->attach->sender)
                   ? mn_shard_attach(shard, event, outbox, err)
                   : MN_OK;
    case MN__ENVELOPE__BODY_TRANSFER:
        return is_current(shard, message->transfer->sender)
                   ? mn_shard_transfer(shard, event, outbox, err)
                   : MN_OK;
    case MN__ENVELOPE__BODY_ROW_TRANSFER:
        return is_current(shard, message->row_transfer->sender)
                   ? mn_shard_transfer_rows(shard, event, outbox, err)
                   : MN_OK;
    case MN__ENVELOPE__BODY_FORWARD: return mn_shard_follow(shard, event, outbox, err);
    case MN__ENVELOPE__BODY_CONFIRM: mn_forwarder_confirm(shard->forwarder, event); return MN_OK;
    case MN__ENVELOPE__BODY_FETCHED: take_restored(shard, event); return MN_OK;
    default: return MN_OK;
    }
}

void mn_shard_flush(struct mn_shard *shard, int64_t now_ms, struct mn_outbox *outbox) {
    if (shard->failure) return;
    mn_shard_tend_rows(shard, now_ms);
    if (shard->gather && !shard->damage) mn_gather_flush(shard->gather, now_ms, outbox);
    mn_forwarder_flush(shard->forwarder, now_ms, outbox);
}

int64_t mn_shard_deadline_ms(const struct mn_shard *shard) {
    if (shard->failure) return MN_NEVER;
    int64_t gather_ms =
        shard->gather && !shard->damage ? mn_gather_deadline_ms(shard->gather) : MN_NEVER;
    int64_t forwarder_ms = mn_forwarder_deadline_ms(shard->forwarder);
    return MN_MIN(MN_MIN(gather_ms, forwarder_ms), shard->tend_at_ms);
}
