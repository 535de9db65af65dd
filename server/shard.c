#include "server/shard.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "client/monsoon.h"
#include "server/shard_parts.h"

enum { NOT_HELD = -1, PRIMARY = 0 };

static int check_spec(const struct mn_shard *shard, const Mn__ShardSpec *spec,
                      struct mn_error *err) {
    MN_TRY(mn_layout_check_map(shard->layout, spec->map, err));
    const Mn__Checkpoint *checkpoint = spec->restore ? spec->restore->checkpoint : NULL;
    if (checkpoint && (checkpoint->n_parts != shard->layout->chunk_count ||
                       checkpoint->iteration > spec->model->end_iteration))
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
    *out = shard;
    return MN_OK;
}

static void drop_chunk(struct mn_held_chunk *held) {
    mn_chunk_free(held->chunk);
    free(held->requests);
    *held = (struct mn_held_chunk){0};
}

static void close_windows(struct mn_shard *shard) {
    for (uint32_t rank = 0; shard->ranks && rank < shard->policy->workers; rank++) {
        mn_window_free(shard->ranks[rank].window);
        shard->ranks[rank].window = NULL;
    }
}

static void end_restore(struct mn_shard *shard) {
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
    end_restore(shard);
    free(shard->damage);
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
    size_t arrays = 0, weights = 0, copies = 1;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++) {
        int place = place_in(shard, map, chunk);
        if (place == NOT_HELD) continue;
        arrays += mn_chunk_storage_values(&shard->rules, chunk) * sizeof(float);
        if (place != PRIMARY) continue;
        weights += mn_layout_chunk_values(shard->layout, chunk) * sizeof(float);
        if (map->holders[(size_t)chunk * MN_PLACES + 1]) copies = 2;
    }
    /* For each task: messages read ahead, its replies (all at once when a sync round closes), and
     * its pushes on their way to a follower. */
    size_t in_flight = MN_MIN(weights, MN_IN_FLIGHT_BYTES);
    size_t incoming = (MN_QUEUED_MESSAGES + 1) * MN_MIN(weights, MN_BATCH_BYTES);
    size_t outgoing = (shard->policy->is_sync ? weights : in_flight) + (copies - 1) * weights;
    return arrays + shard->policy->workers * (incoming + outgoing);
}

/* A chunk that is made here in vain is dropped by the next map that is adopted. */
static int make_chunks(struct mn_shard *shard, const Mn__ShardMap *map, struct mn_error *err) {
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        if (place_in(shard, map, chunk) != NOT_HELD && !shard->chunks[chunk].chunk)
            MN_TRY(mn_chunk_new(&shard->rules, chunk, shard->first_iteration,
                                &shard->chunks[chunk].chunk, err));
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
    if (tenure != held->tenure) held->position = 0;
    held->tenure = tenure;
    mn_forwarder_assign(shard->forwarder, map, chunk, place == PRIMARY ? held->chunk : NULL);
}

static void begin_restore(struct mn_shard *shard) {
    const Mn__Checkpoint *checkpoint = shard->restore->checkpoint;
    struct mn_gather_config config = {.job = shard->config.job,
                                      .checkpoint = checkpoint->id,
                                      .iteration = checkpoint->iteration,
                                      .planes = mn_layout_planes(shard->layout),
                                      .sources = shard->restore->sources,
                                      .source_count = shard->restore->n_sources};
    shard->gather = mn_gather_new(&config);
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        if (shard->chunks[chunk].requests)
            mn_gather_want(shard->gather, chunk, checkpoint->parts[chunk]);
    if (mn_gather_is_done(shard->gather)) end_restore(shard);
}

int mn_shard_adopt(struct mn_shard *shard, const Mn__ShardMap *map, size_t available_bytes,
                   struct mn_error *err) {
    MN_TRY(mn_layout_check_map(shard->layout, map, err));
    size_t bytes = bytes_needed(shard, map);
    /* A failover promotes chunks that are here already, and must not be refused. */
    bool grows = false;
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        grows |= place_in(shard, map, chunk) != NOT_HELD && !shard->chunks[chunk].chunk;
    if (grows && bytes > available_bytes)
        return mn_fail(err, MN_ENOMEM,
                       "the shard needs %.1f MB with its optimizer state and buffers, and %.1f MB "
                       "are free; use more servers, or give them more memory",
                       (double)bytes / 1e6, (double)available_bytes / 1e6);
    MN_TRY(make_chunks(shard, map, err));

    /* Tasks attach and ask again under the new generation, so nothing of the old need be kept. */
    shard->generation = map->generation;
    shard->bytes = bytes;
    close_windows(shard);
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        take_place(shard, map, chunk);
    mn_forwarder_begin_generation(shard->forwarder);
    if (shard->restore && !shard->gather) begin_restore(shard);
    return MN_OK;
}

size_t mn_shard_bytes(const struct mn_shard *shard) {
    return shard->bytes;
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
    state->damage = shard->damage;
}

bool mn_shard_survey_tickets(const struct mn_shard *shard, Mn__TicketRange *range) {
    if (shard->restore || !mn_forwarder_is_drained(shard->forwarder)) return false;
    *range = (Mn__TicketRange){MN_MESSAGE(ticket_range), UINT64_MAX, 0};
    for (uint32_t chunk = 0; chunk < shard->layout->chunk_count; chunk++)
        if (shard->chunks[chunk].requests)
            mn_chunk_survey_tickets(shard->chunks[chunk].chunk, range);
    return true;
}

const float *mn_shard_copied_plane(const struct mn_shard *shard, const Mn__Fetch *fetch,
                                   size_t *bytes) {
    if (fetch->era != shard->era || fetch->chunk >= shard->layout->chunk_count ||
        !shard->chunks[fetch->chunk].requests)
        return NULL;
    *bytes = mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float);
    return mn_chunk_copied_plane(shard->chunks[fetch->chunk].chunk, fetch->iteration, fetch->plane);
}

const float *mn_shard_decode(struct mn_shard *shard, uint32_t chunk, const void *encoded) {
    const struct mn_layout *layout = shard->layout;
    if (layout->frozen_chunks[chunk]) return NULL;
    if (layout->model->codec == MONSOON_F32) return encoded;
    const char *next = encoded;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++) {
        enum mn_codec codec = mn_layout_codec(layout, piece.tensor_index);
        mn_codec_decode(codec, piece.count, next, shard->decoded + piece.offset);
        next += mn_codec_bytes(codec, piece.count);
    }
    return shard->decoded;
}

bool mn_shard_accepts_step(const struct mn_shard *shard, const Mn__Step *step) {
    bool corrects_bias = shard->layout->model->method == MONSOON_CAFFE_ADAM;
    if (corrects_bias && (fabsf(step->momentum) >= 1 || fabsf(step->square_decay) > 1))
        return false;
    return isfinite((double)step->rate + step->momentum + step->square_decay + step->epsilon +
                    step->l2_decay + step->l1_decay + step->gradient_scale + step->clip_norm);
}

static void take_restored(struct mn_shard *shard, const struct mn_event *event) {
    if (!shard->gather || shard->damage) return;
    struct mn_error err;
    bool is_wanted = false;
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    if (mn_gather_receive(shard->gather, event, &is_wanted, &err) != MN_OK)
        shard->damage = mn_copy_text(err.text);
    if (!is_wanted) return;

    struct mn_chunk *chunk = shard->chunks[fetch->chunk].chunk;
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    if (chunk &&
        event->payload_bytes == mn_layout_chunk_values(shard->layout, fetch->chunk) * sizeof(float))
        mn_chunk_store(chunk, fetch->plane, event->payload, &reply);
    if (reply.outcome != MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        shard->damage =
            mn_format("chunk %u has the wrong size, or values that are not finite", fetch->chunk);
    else if (mn_gather_is_done(shard->gather))
        end_restore(shard);
}

/* A task of another generation gets no answer: the scheduler tells it what has happened. */
static bool is_current(const struct mn_shard *shard, const Mn__Sender *sender) {
    return sender->generation == shard->generation && !shard->restore;
}

int mn_shard_receive(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                     struct mn_error *err) {
    const Mn__Envelope *message = event->message;
    switch (message->body_case) {
    case MN__ENVELOPE__BODY_ATTACH:
        return is_current(shard, message->attach->sender)
                   ? mn_shard_attach(shard, event, outbox, err)
                   : MN_OK;
    case MN__ENVELOPE__BODY_TRANSFER:
        return is_current(shard, message->transfer->sender)
                   ? mn_shard_transfer(shard, event, outbox, err)
                   : MN_OK;
    case MN__ENVELOPE__BODY_FORWARD: return mn_shard_follow(shard, event, outbox, err);
    case MN__ENVELOPE__BODY_CONFIRM: mn_forwarder_confirm(shard->forwarder, event); return MN_OK;
    case MN__ENVELOPE__BODY_FETCHED: take_restored(shard, event); return MN_OK;
    default: return MN_OK;
    }
}

void mn_shard_flush(struct mn_shard *shard, int64_t now_ms, struct mn_outbox *outbox) {
    if (shard->gather && !shard->damage) mn_gather_flush(shard->gather, now_ms, outbox);
    mn_forwarder_flush(shard->forwarder, now_ms, outbox);
}

int64_t mn_shard_deadline_ms(const struct mn_shard *shard) {
    int64_t gather_ms =
        shard->gather && !shard->damage ? mn_gather_deadline_ms(shard->gather) : MN_NEVER;
    return MN_MIN(gather_ms, mn_forwarder_deadline_ms(shard->forwarder));
}
