#include "client/exchange/differences.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/exchange/receipt.h"
#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/model/footprint.h"
#include "lib/model/held_weights.h"
#include "lib/model/round_storage.h"

/* The weights of a model up to this size, as they travel, come as soon as a round closes. Those of
 * a larger one are fetched, so that the servers' queues do not grow with the workers. */
enum { UNASKED_BYTES = MN_IN_FLIGHT_BYTES };

enum stage {
    HOME,
    GIVING,   /* the server may lack the contribution */
    WAITING,  /* for its round to close */
    FETCHING, /* the weights that include it */
};

struct chunk {
    enum stage stage;
    enum { NOTHING, QUESTION, REQUEST } queued; /* a question has no values, and asks for none */
    bool is_encoded;
    uint64_t version; /* of the weights held; 0 if that is not known */
    uint64_t request; /* the latest */
    size_t in_flight_bytes;
    struct mn_round_receipt receipt;
    bool is_in_doubt; /* it was rebuilt, and has yet to say from what */
    bool is_repeat;   /* the rebuilt weights have the contribution */
};

struct fragment {
    struct mn_journey journey;
    Mn__Contribution *contribution; /* NULL if it only fetches */
    uint64_t first_request;         /* answers to earlier ones belong to another journey or map */
    bool is_due;
};

struct link {
    size_t away, queued, in_flight_bytes;
};

struct mn_differences {
    struct mn_peers peers;
    const struct mn_layout *layout;
    struct mn_region *region;
    float *own, *residuals;
    struct chunk *chunks;
    struct fragment fragments[MN_MAX_FRAGMENTS];
    struct link *links; /* for each peer */
    uint64_t serial, sent_bytes, received_bytes;
    Mn__OuterStep step;
    ProtobufCBinaryData awaited;
    bool is_paused, may_be_near;
    bool may_share_tickets; /* with another task */
};

#define EACH_CHUNK(index, layout, fragment)                                                        \
    for (uint32_t index = (layout)->fragment_chunks[fragment];                                     \
         (index) < (layout)->fragment_chunks[(fragment) + 1]; (index)++)

static struct fragment *fragment_of(struct mn_differences *differences, uint32_t index) {
    uint32_t fragment = 0;
    while (differences->layout->fragment_chunks[fragment + 1] <= index) fragment++;
    return &differences->fragments[fragment];
}

static struct link *link_of(const struct mn_differences *differences, uint32_t index) {
    return &differences->links[differences->peers.primaries[index]];
}

static void set_in_flight(struct mn_differences *differences, uint32_t index, size_t bytes) {
    struct chunk *chunk = &differences->chunks[index];
    link_of(differences, index)->in_flight_bytes += bytes - chunk->in_flight_bytes;
    chunk->in_flight_bytes = bytes;
}

static void set_queued(struct mn_differences *differences, uint32_t index, int queued) {
    struct chunk *chunk = &differences->chunks[index];
    link_of(differences, index)->queued +=
        (size_t)((queued != NOTHING) - (chunk->queued != NOTHING));
    chunk->queued = queued;
    mn_peers_wake(&differences->peers, differences->peers.primaries[index]);
}

/* The one place where a chunk's stage changes. */
static void enter(struct mn_differences *differences, uint32_t index, enum stage stage) {
    struct chunk *chunk = &differences->chunks[index];
    struct mn_journey *journey = &fragment_of(differences, index)->journey;
    int leaves = (stage != HOME) - (chunk->stage != HOME);
    journey->away += (uint32_t)leaves;
    link_of(differences, index)->away += (size_t)leaves;
    journey->unacknowledged += (uint32_t)((stage == GIVING) - (chunk->stage == GIVING));
    chunk->stage = stage;
    set_in_flight(differences, index, 0);
    set_queued(differences, index, NOTHING);
}

/* Journeys */

void mn_differences_send(struct mn_differences *differences, uint32_t number,
                         const Mn__Contribution *contribution, bool is_due) {
    struct fragment *fragment = &differences->fragments[number];
    assert(differences->peers.map && fragment->journey.away == 0);
    mn_message_free(fragment->contribution);
    fragment->contribution = contribution ? mn_message_copy(contribution) : NULL;
    if (contribution) {
        fragment->contribution->task = differences->peers.config.sender.task;
        fragment->contribution->serial = ++differences->serial;
        /* With own data, a ticket that was withdrawn may have numbered another task's step. */
        fragment->contribution->may_repeat = !differences->layout->model->has_own_data;
    }
    fragment->first_request = mn_peers_next_request(&differences->peers);
    fragment->is_due = is_due;
    fragment->journey.is_grace_over = false;
    EACH_CHUNK (index, differences->layout, number) {
        struct chunk *chunk = &differences->chunks[index];
        chunk->is_encoded = chunk->is_in_doubt = chunk->is_repeat = false;
        chunk->receipt =
            (struct mn_round_receipt){.absent_at = chunk->version, .present_at = UINT64_MAX};
        enter(differences, index, contribution ? GIVING : FETCHING);
        set_queued(differences, index, REQUEST);
    }
}

/* So that the servers hear the latest of whom to wait for. */
static void ask_again(struct mn_differences *differences, uint32_t number) {
    EACH_CHUNK (index, differences->layout, number) {
        const struct chunk *chunk = &differences->chunks[index];
        if (chunk->stage == WAITING) set_queued(differences, index, REQUEST);
        if (chunk->stage == GIVING && !chunk->queued) set_queued(differences, index, QUESTION);
    }
}

void mn_differences_end_grace(struct mn_differences *differences, uint32_t fragment) {
    differences->fragments[fragment].journey.is_grace_over = true;
    ask_again(differences, fragment);
}

void mn_differences_await(struct mn_differences *differences, const ProtobufCBinaryData *ranks) {
    bool has_shrunk = false;
    for (uint32_t rank = 0; rank < 8 * differences->awaited.len; rank++)
        has_shrunk |= mn_bit(&differences->awaited, rank) && !mn_bit(ranks, rank);
    free(differences->awaited.data);
    differences->awaited =
        (ProtobufCBinaryData){ranks->len, mn_copy_bytes(ranks->data, ranks->len)};
    for (uint32_t i = 0; has_shrunk && i < differences->layout->fragment_count; i++)
        ask_again(differences, i);
}

void mn_differences_set_step(struct mn_differences *differences, const Mn__OuterStep *step) {
    differences->step = *step;
}

void mn_differences_pause(struct mn_differences *differences, bool is_paused) {
    if (differences->is_paused && !is_paused) mn_peers_wake_all(&differences->peers);
    differences->is_paused = is_paused;
}

bool mn_differences_are_held_up(const struct mn_differences *differences) {
    for (uint32_t i = 0; differences->is_paused && i < differences->layout->fragment_count; i++)
        if (differences->fragments[i].journey.unacknowledged > 0) return true;
    return false;
}

const struct mn_journey *mn_differences_journey(const struct mn_differences *differences,
                                                uint32_t fragment) {
    return &differences->fragments[fragment].journey;
}

void mn_differences_abandon(struct mn_differences *differences) {
    for (uint32_t index = 0; index < differences->layout->dense_chunk_count; index++)
        enter(differences, index, HOME);
    if (differences->residuals)
        memset(differences->residuals, 0, differences->layout->count * sizeof(float));
}

void mn_differences_note_revocation(struct mn_differences *differences) {
    differences->may_share_tickets = true;
}

void mn_differences_forget_versions(struct mn_differences *differences) {
    for (uint32_t index = 0; index < differences->layout->dense_chunk_count; index++)
        differences->chunks[index].version = 0;
}

/* Sending */

/* A mask may well hold infinities, whose difference says nothing. */
static void subtract(size_t count, const float *weights, const float *own, bool may_be_infinite,
                     float *out) {
    for (size_t i = 0; i < count; i++) out[i] = weights[i] - own[i];
    for (size_t i = 0; may_be_infinite && i < count; i++)
        if (!isfinite(out[i])) out[i] = 0;
}

/* The rounding is done once, since it changes the residuals, and kept for any repeat. */
static void write_piece(struct mn_differences *differences, uint32_t index,
                        const struct mn_piece *piece, void *out) {
    const struct mn_layout *layout = differences->layout;
    size_t at = mn_layout_chunk_offset(layout, index) + piece->offset;
    size_t count = mn_round_up(piece->count, MN_CODEC_BLOCK);
    const float *weights = differences->region->weights + at, *own = differences->own + at;
    enum mn_codec codec = mn_round_codec(layout, piece->tensor_index);
    if (piece->tensor->rule == MONSOON_COPIED) {
        memcpy(out, own, count * sizeof *own);
    } else if (codec == MN_CODEC_F32) {
        subtract(count, weights, own, piece->tensor->rule != MONSOON_LEARNED, out);
    } else {
        char *kept = (char *)differences->region->gradients +
                     layout->encoded_offsets[piece->tensor_index] +
                     mn_codec_bytes(codec, at - layout->offsets[piece->tensor_index]);
        if (!differences->chunks[index].is_encoded) {
            float *residuals = differences->residuals + at;
            for (size_t i = 0; i < count; i++) residuals[i] += weights[i] - own[i];
            mn_codec_drain(codec, count, residuals, kept);
        }
        memcpy(out, kept, mn_codec_bytes(codec, count));
    }
}

static void *write_payload(struct mn_differences *differences, const Mn__RoundTransfer *transfer,
                           size_t bytes) {
    if (bytes == 0) return NULL;
    char *payload = mn_resize(NULL, bytes, 1), *next = payload;
    for (size_t i = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        struct mn_piece piece;
        for (uint32_t j = 0; mn_layout_piece(differences->layout, index, j, &piece); j++) {
            if (!mn_contribution_has(transfer->contribution, piece.tensor_index)) continue;
            write_piece(differences, index, &piece, next);
            next += mn_round_piece_bytes(differences->layout, &piece, 1);
        }
        differences->chunks[index].is_encoded = true;
    }
    differences->sent_bytes += bytes;
    return payload;
}

/* The stage that a queued chunk's request is for; HOME for a question. */
static enum stage purpose_of(const struct chunk *chunk) {
    return chunk->queued == QUESTION ? HOME : chunk->stage;
}

/* Of the values that such a request carries or brings, about. */
static size_t bytes_for(struct mn_differences *differences, uint32_t index, enum stage purpose) {
    const struct mn_layout *layout = differences->layout;
    if (purpose == GIVING)
        return mn_contribution_bytes(layout, fragment_of(differences, index)->contribution, index);
    if (purpose != FETCHING) return 0;
    return differences->chunks[index].version ? mn_layout_push_bytes(layout, index)
                                              : layout->chunk_values * sizeof(float);
}

static bool can_send(const struct mn_differences *differences, size_t peer, uint32_t index) {
    const struct chunk *chunk = &differences->chunks[index];
    if (!chunk->queued || differences->peers.primaries[index] != peer) return false;
    enum stage purpose = purpose_of(chunk);
    if (purpose == GIVING && differences->is_paused) return false;
    return purpose == HOME || purpose == WAITING ||
           differences->links[peer].in_flight_bytes < MN_IN_FLIGHT_BYTES;
}

/* Sends that chunk, and the later ones of its fragment that can share a message with it. */
static void send_batch(struct mn_differences *differences, size_t peer, uint32_t first,
                       struct mn_outbox *outbox) {
    const struct mn_layout *layout = differences->layout;
    struct fragment *fragment = fragment_of(differences, first);
    enum stage purpose = purpose_of(&differences->chunks[first]);
    bool is_small = layout->encoded_offsets[layout->model->n_tensors] <=
                    UNASKED_BYTES * differences->peers.count;
    uint32_t indexes[MN_BATCH_CHUNKS];
    uint64_t versions[MN_BATCH_CHUNKS];
    bool is_repeat = differences->chunks[first].is_repeat;
    Mn__Contribution contribution;
    if (purpose == GIVING) {
        contribution = *fragment->contribution;
        contribution.may_repeat |= is_repeat;
    }
    Mn__RoundTransfer transfer = {
        MN_MESSAGE(round_transfer),
        .sender = &differences->peers.config.sender,
        .request = mn_peers_next_request(&differences->peers),
        .chunks = indexes,
        .versions = versions,
        .serial = fragment->contribution ? fragment->contribution->serial : 0,
        .contribution = purpose == GIVING ? &contribution : NULL,
        .step = &differences->step,
        .awaited = differences->awaited,
        .is_grace_over = fragment->journey.is_grace_over,
        .was_due = fragment->is_due,
        .takes_values = purpose == FETCHING || (purpose != HOME && is_small)};
    size_t total = 0;
    uint32_t end = layout->fragment_chunks[fragment - differences->fragments + 1];
    for (uint32_t index = first; index < end && transfer.n_chunks < MN_BATCH_CHUNKS; index++) {
        struct chunk *chunk = &differences->chunks[index];
        if (!can_send(differences, peer, index) || purpose_of(chunk) != purpose ||
            chunk->is_repeat != is_repeat)
            continue;
        size_t bytes = bytes_for(differences, index, purpose);
        if (total + bytes > MN_BATCH_BYTES) break;
        total += bytes;
        indexes[transfer.n_chunks++] = index;
        versions[transfer.n_versions++] = chunk->version;
        chunk->request = transfer.request;
        chunk->receipt.was_sent |= purpose == GIVING;
        set_queued(differences, index, NOTHING);
        if (purpose != HOME) set_in_flight(differences, index, bytes);
    }
    assert(transfer.n_chunks > 0);
    size_t bytes = purpose == GIVING ? total : 0;
    mn_outbox_send_to_server(outbox, differences->peers.list[peer].address,
                             MN_ENVELOPE(ROUND_TRANSFER, round_transfer, &transfer),
                             write_payload(differences, &transfer, bytes), bytes)
        ->is_near = differences->may_be_near;
}

static void send_queued(void *owner, size_t peer, struct mn_outbox *outbox) {
    struct mn_differences *differences = owner;
    for (uint32_t index = 0;
         differences->links[peer].queued > 0 && index < differences->layout->dense_chunk_count;
         index++)
        if (can_send(differences, peer, index)) send_batch(differences, peer, index, outbox);
}

static bool has_requests_out(const void *owner, size_t peer) {
    const struct link *link = &((const struct mn_differences *)owner)->links[peer];
    return link->away > link->queued;
}

/* An answer should be read soon, since the application trains on older weights until then. */
static bool is_backed_up(const void *owner, size_t peer) {
    return ((const struct mn_differences *)owner)->links[peer].away > 0;
}

static void requeue(void *owner, size_t peer) {
    struct mn_differences *differences = owner;
    for (uint32_t index = 0; index < differences->layout->dense_chunk_count; index++) {
        const struct chunk *chunk = &differences->chunks[index];
        if (chunk->stage != HOME && !chunk->queued && differences->peers.primaries[index] == peer)
            set_queued(differences, index, chunk->stage == WAITING ? REQUEST : QUESTION);
    }
}

/* Replies */

/* Returns false if the forms do not fit the chunk. */
static bool measure(const struct mn_layout *layout, const Mn__RoundEntry *entry, size_t *bytes) {
    if (entry->chunk >= layout->dense_chunk_count) return false;
    if (!entry->has_forms) return true;
    if (entry->forms.len != mn_chunk_pieces(layout, entry->chunk)) return false;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, entry->chunk, i, &piece); i++)
        *bytes += mn_round_piece_bytes(layout, &piece, entry->forms.data[i]);
    return true;
}

static void take_values(struct mn_differences *differences, const Mn__RoundEntry *entry,
                        const char *next) {
    const struct mn_layout *layout = differences->layout;
    const Mn__Contribution *contribution = fragment_of(differences, entry->chunk)->contribution;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, entry->chunk, i, &piece); i++) {
        size_t at = mn_layout_chunk_offset(layout, entry->chunk) + piece.offset;
        float *weights = differences->region->weights + at, *own = differences->own + at;
        uint8_t form = entry->forms.data[i];
        if (form == MN_WHOLE_PIECE) memcpy(weights, next, piece.count * sizeof *weights);
        for (uint8_t move = 0; form != MN_WHOLE_PIECE && move < form; move++)
            mn_codec_subtract(mn_round_codec(layout, piece.tensor_index), piece.count,
                              next + mn_round_piece_bytes(layout, &piece, move), weights);
        next += mn_round_piece_bytes(layout, &piece, form);
        if (contribution && piece.tensor->rule != MONSOON_COPIED &&
            mn_contribution_has(contribution, piece.tensor_index))
            subtract(piece.count, weights, own, piece.tensor->rule != MONSOON_LEARNED, own);
    }
    struct mn_chunk_version held;
    if (entry->held && differences->peers.map->is_rebuildable &&
        mn_chunk_version_read(entry->held, &held))
        mn_held_weights_label(differences->region, layout, entry->chunk, &held);
    differences->chunks[entry->chunk].version = entry->version;
}

static bool has_all_tickets(const Mn__ChunkVersion *version, const Mn__TicketSet *tickets) {
    for (size_t i = 0; i < tickets->n_offsets; i++)
        if (!mn_chunk_version_has(version, tickets->first + tickets->offsets[i])) return false;
    return true;
}

/* After a rebuild no values go out before an answer has said that they are absent. */
static int update_receipt(struct mn_differences *differences, const Mn__RoundEntry *entry,
                          struct mn_error *err) {
    struct chunk *chunk = &differences->chunks[entry->chunk];
    struct mn_round_receipt *receipt = &chunk->receipt;
    if (entry->place == MN__ROUND_ENTRY__PLACE__OPEN)
        *receipt = (struct mn_round_receipt){true, entry->version, entry->version + 1};
    if (entry->place == MN__ROUND_ENTRY__PLACE__CLOSED)
        receipt->present_at = MN_MIN(receipt->present_at, entry->version);
    if (!chunk->is_in_doubt || !entry->has_rebuilt_version || !entry->held) return MN_OK;
    const Mn__Contribution *contribution = fragment_of(differences, entry->chunk)->contribution;
    const Mn__TicketSet *tickets = contribution->tickets;
    enum mn_verdict verdict =
        mn_receipt_judge(*receipt, entry->rebuilt_version, has_all_tickets(entry->held, tickets),
                         differences->may_share_tickets || tickets->n_offsets == 0);
    if (verdict == MN_CANNOT_TELL && contribution->steps == 0) verdict = MN_LACKS_IT;
    if (verdict == MN_CANNOT_TELL)
        return mn_fail(
            err, MN_ECLUSTER,
            "a shard was lost before it confirmed this task's latest steps, and an "
            "earlier fault may have given their tickets to another task too, so nobody "
            "can tell whether the rebuilt model has them. The latest checkpoint is kept: "
            "go on from it with `monsoon resubmit --resume`, and use --replicas 2 to "
            "ride out such a loss");
    chunk->is_in_doubt = false;
    chunk->is_repeat = verdict == MN_HAS_IT;
    *receipt = (struct mn_round_receipt){.absent_at = entry->version, .present_at = UINT64_MAX};
    return MN_OK;
}

/* Only the answer to the latest request can show that something is missing: a connection keeps its
 * order, so whatever was sent before has then come or is lost. */
static void take_entry(struct mn_differences *differences, const Mn__RoundEntry *entry,
                       const char *values) {
    uint32_t index = entry->chunk;
    const struct chunk *chunk = &differences->chunks[index];
    struct fragment *fragment = fragment_of(differences, index);
    fragment->journey.due = MN_MAX(fragment->journey.due, entry->due);
    fragment->journey.local_steps = MN_MAX(fragment->journey.local_steps, entry->local_steps);
    if (entry->has_forms && entry->base_version == chunk->version) {
        take_values(differences, entry, values);
        enter(differences, index, HOME);
    } else if (entry->place == MN__ROUND_ENTRY__PLACE__OPEN) {
        bool is_to_ask = chunk->queued != NOTHING;
        if (chunk->stage != GIVING) return;
        enter(differences, index, WAITING);
        if (is_to_ask) set_queued(differences, index, REQUEST);
    } else if (entry->request == chunk->request) {
        bool is_missing = entry->place == MN__ROUND_ENTRY__PLACE__ABSENT && fragment->contribution;
        enter(differences, index, is_missing ? GIVING : FETCHING);
        set_queued(differences, index, REQUEST);
    }
}

static int take_reply(void *owner, size_t peer, const struct mn_event *event,
                      struct mn_error *err) {
    struct mn_differences *differences = owner;
    const Mn__RoundReply *reply = event->message->round_reply;
    const Mn__Model *model = differences->layout->model;
    differences->received_bytes += event->payload_bytes;
    for (size_t i = 0, offset = 0; i < reply->n_entries; i++) {
        const Mn__RoundEntry *entry = reply->entries[i];
        const char *values = event->payload ? (const char *)event->payload + offset : "";
        if (!measure(differences->layout, entry, &offset) || offset > event->payload_bytes)
            return mn_peer_fail_malformed(&differences->peers.list[peer], err);
        const struct fragment *fragment = fragment_of(differences, entry->chunk);
        if (differences->chunks[entry->chunk].stage == HOME ||
            entry->request < fragment->first_request)
            continue;
        if (entry->has_bad_tensor)
            return mn_fail(err, MN_ECLUSTER,
                           "training diverged: %s is NaN or infinite; try a lower learning rate",
                           model->tensors[MN_MIN(entry->bad_tensor, model->n_tensors - 1)]->name);
        mn_peer_note_answer(&differences->peers.list[peer]);
        MN_TRY(update_receipt(differences, entry, err));
        take_entry(differences, entry, values);
    }
    return MN_OK;
}

/* The servers */

struct mn_differences *mn_differences_new(const struct mn_exchange_config *config, float *own,
                                          float *residuals) {
    static const struct mn_peer_traffic traffic = {.is_for_rounds = true,
                                                   .has_requests_out = has_requests_out,
                                                   .is_backed_up = is_backed_up,
                                                   .requeue = requeue,
                                                   .send = send_queued,
                                                   .take_reply = take_reply};
    struct mn_differences *differences = mn_alloc(1, sizeof *differences);
    differences->peers =
        (struct mn_peers){.config = *config, .traffic = &traffic, .owner = differences};
    differences->layout = config->layout;
    differences->region = config->region;
    differences->own = own;
    differences->residuals = residuals;
    differences->chunks = mn_alloc(config->layout->dense_chunk_count, sizeof *differences->chunks);
    return differences;
}

void mn_differences_free(struct mn_differences *differences) {
    if (!differences) return;
    for (size_t i = 0; i < MN_MAX_FRAGMENTS; i++)
        mn_message_free(differences->fragments[i].contribution);
    mn_peers_release(&differences->peers);
    free(differences->awaited.data);
    free(differences->links);
    free(differences->chunks);
    free(differences);
}

/* A new era counts its versions afresh, and has its own agreements. */
int mn_differences_adopt(struct mn_differences *differences, const Mn__ShardMap *map,
                         struct mn_error *err) {
    struct mn_peers *peers = &differences->peers;
    MN_TRY(mn_layout_check_map(differences->layout, map, err));
    bool is_new_era = peers->map && peers->map->era != map->era;
    if (is_new_era) mn_differences_forget_versions(differences);
    /* Each ledger after an era's first has a term of its own, perhaps in a map that we missed. */
    if (is_new_era)
        differences->may_share_tickets |=
            peers->map->term != peers->map->era || map->era != peers->map->generation + 1;
    Mn__ShardMap by_socket = *map;
    by_socket.allow_shared_memory = false;
    differences->may_be_near = map->allow_shared_memory;
    mn_peers_adopt(peers, &by_socket, differences->region);
    free(differences->links);
    differences->links = mn_alloc(peers->count, sizeof *differences->links);
    for (uint32_t number = 0; number < differences->layout->fragment_count; number++) {
        struct fragment *fragment = &differences->fragments[number];
        fragment->first_request = mn_peers_next_request(peers);
        bool is_rebuilt = is_new_era && map->is_rebuildable && fragment->contribution;
        if (is_new_era && !map->is_rebuildable) fragment->journey.due = 0;
        EACH_CHUNK (index, differences->layout, number) {
            struct chunk *chunk = &differences->chunks[index];
            chunk->in_flight_bytes = chunk->queued = NOTHING;
            /* Versions from before the last rebuild but one may have been counted again. */
            if (is_rebuilt && chunk->is_in_doubt)
                chunk->receipt = (struct mn_round_receipt){chunk->receipt.was_sent, 0, UINT64_MAX};
            chunk->is_in_doubt |= is_rebuilt && !chunk->is_repeat;
            link_of(differences, index)->away += chunk->stage != HOME;
            if (chunk->stage != HOME) set_queued(differences, index, QUESTION);
        }
    }
    return MN_OK;
}

void mn_differences_count(const struct mn_differences *differences, Mn__RoundTotals *totals) {
    totals->sent_bytes = differences->sent_bytes;
    totals->received_bytes = differences->received_bytes;
}

struct mn_peers *mn_differences_peers(struct mn_differences *differences) {
    return differences ? &differences->peers : NULL;
}

const char *mn_differences_awaited_server(const struct mn_differences *differences) {
    for (size_t i = 0; i < differences->peers.count; i++)
        if (differences->links[i].away) return differences->peers.list[i].address->address;
    return NULL;
}
