#include "server/rounds/round_service.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "server/rounds/round.h"

/* A rank keeps up if its weights are no more rounds old than this. */
enum { MOST_LAG = 2 };

/* The latest request of one rank for one chunk. */
struct request {
    uint64_t task, number, base;
    bool takes_values, is_waiting;
};

struct mn_round_service {
    struct mn_service_config config;
    const struct mn_layout *layout;
    struct request **requests; /* for each chunk that it leads, one for each rank */
    bool *is_excused;          /* for each rank */
    float *scratch;
};

struct mn_round_service *mn_round_service_new(const struct mn_service_config *config) {
    const struct mn_layout *layout = config->rules->layout;
    uint32_t workers = config->rules->policy->workers;
    struct mn_round_service *service = mn_alloc(1, sizeof *service);
    *service = (struct mn_round_service){
        *config, layout, mn_alloc(layout->dense_chunk_count, sizeof *service->requests),
        mn_alloc(workers, sizeof(bool)), mn_alloc(layout->chunk_values, sizeof(float))};
    for (uint32_t index = 0; index < layout->dense_chunk_count; index++)
        if (config->chunks[index].is_led)
            service->requests[index] = mn_alloc(workers, sizeof(struct request));
    return service;
}

void mn_round_service_free(struct mn_round_service *service) {
    if (!service) return;
    for (uint32_t i = 0; i < service->layout->dense_chunk_count; i++) free(service->requests[i]);
    free(service->requests);
    free(service->is_excused);
    free(service->scratch);
    free(service);
}

int mn_round_service_check(const struct mn_round_service *service, const struct mn_event *event,
                           struct mn_error *err) {
    const Mn__RoundTransfer *transfer = event->message->round_transfer;
    const Mn__Contribution *contribution = transfer->contribution;
    if (!service) return mn_fail(err, MN_EINVAL, "the job takes no local steps");
    if (transfer->n_chunks > MN_BATCH_CHUNKS || transfer->n_versions != transfer->n_chunks)
        return mn_fail(err, MN_EINVAL, "a transfer with a wrong number of chunks or versions");
    if (contribution &&
        (contribution->serial != transfer->serial || contribution->task != transfer->sender->task))
        return mn_fail(err, MN_EINVAL, "a transfer with another's contribution");
    MN_TRY(mn_round_check_step(transfer->step, err));
    size_t bytes = 0;
    for (size_t i = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        if (index >= service->layout->dense_chunk_count || !service->requests[index])
            return mn_fail(err, MN_EINVAL, "chunk %" PRIu32 " is not led by this server", index);
        if (!contribution) continue;
        MN_TRY(mn_round_check_contribution(service->config.chunks[index].dense, contribution, err));
        bytes += mn_contribution_bytes(service->layout, contribution, index);
    }
    if (bytes == event->payload_bytes) return MN_OK;
    return mn_fail(err, MN_EINVAL, "a payload of %zu bytes where %zu belong", event->payload_bytes,
                   bytes);
}

/* Replies */

struct batch {
    struct mn_outbox *outbox;
    uint64_t peer;
    Mn__RoundEntry entries[MN_BATCH_CHUNKS];
    size_t count, payload_bytes;
    char *payload;
};

static void flush(struct batch *batch) {
    if (batch->count == 0) return;
    Mn__RoundEntry *entries[MN_BATCH_CHUNKS];
    for (size_t i = 0; i < batch->count; i++) entries[i] = &batch->entries[i];
    Mn__RoundReply reply = {MN_MESSAGE(round_reply), .n_entries = batch->count, .entries = entries};
    struct mn_packet *packet =
        mn_outbox_send(batch->outbox, batch->peer, MN_ENVELOPE(ROUND_REPLY, round_reply, &reply));
    packet->payload = batch->payload;
    packet->payload_bytes = batch->payload_bytes;
    for (size_t i = 0; i < batch->count; i++) {
        free(entries[i]->forms.data);
        mn_message_free(entries[i]->held);
    }
    batch->payload = NULL;
    batch->count = batch->payload_bytes = 0;
}

static void add_values(const struct mn_round_service *service, struct mn_chunk *chunk,
                       Mn__RoundEntry *entry, struct batch *batch) {
    entry->has_forms = true;
    entry->forms.len = mn_chunk_pieces(service->layout, entry->chunk);
    entry->forms.data = mn_alloc(entry->forms.len, 1);
    size_t bytes = mn_round_choose_forms(chunk, entry->base_version, entry->forms.data);
    if (batch->payload_bytes + bytes > MN_BATCH_BYTES) flush(batch);
    if (bytes > 0) {
        batch->payload = mn_resize(batch->payload, mn_room_for(batch->payload_bytes + bytes), 1);
        mn_round_write_values(chunk, entry->forms.data, batch->payload + batch->payload_bytes);
        batch->payload_bytes += bytes;
    }
}

static void add_version(const struct mn_round_service *service, struct mn_chunk *chunk,
                        Mn__RoundEntry *entry) {
    entry->has_rebuilt_version = entry->place == MN__ROUND_ENTRY__PLACE__ABSENT;
    entry->rebuilt_version = mn_round_first_version(chunk);
    struct mn_chunk_version version;
    mn_chunk_describe(chunk, MN_TICKETS_APPLIED, &version);
    version.generation = service->config.generation;
    Mn__ChunkVersion message = mn_chunk_version_message(&version);
    entry->held = mn_message_copy(&message);
}

static void answer(struct mn_round_service *service, uint32_t rank, Mn__RoundEntry entry,
                   struct batch *batch) {
    struct request *request = &service->requests[entry.chunk][rank];
    struct mn_chunk *chunk = service->config.chunks[entry.chunk].dense;
    request->is_waiting = entry.place == MN__ROUND_ENTRY__PLACE__OPEN;
    entry.request = request->number;
    entry.base_version = request->base;
    mn_round_describe(chunk, &entry);
    if (entry.place == MN__ROUND_ENTRY__PLACE__CLOSED && request->takes_values)
        add_values(service, chunk, &entry, batch);
    if (service->config.is_rebuildable &&
        (entry.has_forms || entry.place == MN__ROUND_ENTRY__PLACE__ABSENT))
        add_version(service, chunk, &entry);
    batch->entries[batch->count++] = entry;
}

/* If such an answer is lost, the task asks again and gets it at once. */
static void wake_waiters(struct mn_round_service *service, const uint32_t *closed, size_t count,
                         struct batch *batch) {
    for (uint32_t rank = 0; rank < service->config.rules->policy->workers && count > 0; rank++) {
        batch->peer = service->config.ranks[rank].peer;
        for (size_t i = 0; i < count; i++) {
            const struct request *request = &service->requests[closed[i]][rank];
            if (request->is_waiting && request->task == service->config.ranks[rank].task)
                answer(service, rank,
                       (Mn__RoundEntry){MN_MESSAGE(round_entry), .chunk = closed[i],
                                        .place = MN__ROUND_ENTRY__PLACE__CLOSED},
                       batch);
        }
        flush(batch);
    }
}

/* Requests */

static void add(struct mn_round_service *service, const Mn__RoundTransfer *transfer,
                const void *values, Mn__RoundEntry *entry) {
    uint32_t rank = transfer->sender->rank, index = entry->chunk;
    struct mn_chunk *chunk = service->config.chunks[index].dense;
    entry->has_bad_tensor = !mn_round_add(chunk, rank, transfer->contribution, values,
                                          service->scratch, &entry->bad_tensor);
    if (entry->has_bad_tensor) return;
    entry->place = MN__ROUND_ENTRY__PLACE__OPEN;
    mn_round_describe(chunk, entry);
    if (service->requests[index][rank].base + MOST_LAG >= entry->version)
        service->is_excused[rank] = false;
    size_t bytes = mn_contribution_bytes(service->layout, transfer->contribution, index);
    mn_forwarder_record(service->config.forwarder,
                        (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__CONTRIBUTION,
                                     .chunk = index, .payload_bytes = (uint32_t)bytes,
                                     .has_rank = true, .rank = rank,
                                     .contribution = transfer->contribution},
                        values);
}

static bool close_if_due(struct mn_round_service *service, const Mn__RoundTransfer *transfer,
                         uint32_t index) {
    struct mn_chunk *chunk = service->config.chunks[index].dense;
    for (uint32_t rank = 0; rank < service->config.rules->policy->workers; rank++) {
        if (!mn_bit(&transfer->awaited, rank) || service->is_excused[rank] ||
            mn_round_has_rank(chunk, rank))
            continue;
        if (!transfer->is_grace_over) return false;
        service->is_excused[rank] = transfer->was_due;
    }
    mn_round_close(chunk, transfer->step);
    mn_forwarder_record(service->config.forwarder,
                        (Mn__Change){MN_MESSAGE(change), .kind = MN__CHANGE__KIND__CLOSE,
                                     .chunk = index, .outer_step = transfer->step},
                        NULL);
    return true;
}

void mn_round_service_receive(struct mn_round_service *service, const struct mn_event *event,
                              struct mn_outbox *outbox) {
    const Mn__RoundTransfer *transfer = event->message->round_transfer;
    const Mn__Sender *sender = transfer->sender;
    struct batch batch = {.outbox = outbox, .peer = event->from};
    uint32_t closed[MN_BATCH_CHUNKS];
    size_t closed_count = 0;
    for (size_t i = 0, offset = 0; i < transfer->n_chunks; i++) {
        uint32_t index = transfer->chunks[i];
        const char *values = event->payload ? (const char *)event->payload + offset : "";
        if (transfer->contribution)
            offset += mn_contribution_bytes(service->layout, transfer->contribution, index);
        struct request *request = &service->requests[index][sender->rank];
        if (request->task == sender->task && request->number >= transfer->request) continue;
        *request = (struct request){sender->task, transfer->request, transfer->versions[i],
                                    .takes_values = transfer->takes_values};
        Mn__RoundEntry entry = {MN_MESSAGE(round_entry), .chunk = index,
                                .place =
                                    mn_round_find(service->config.chunks[index].dense, sender->rank,
                                                  sender->task, transfer->serial)};
        if (entry.place == MN__ROUND_ENTRY__PLACE__ABSENT && transfer->contribution)
            add(service, transfer, values, &entry);
        if (entry.place == MN__ROUND_ENTRY__PLACE__OPEN && close_if_due(service, transfer, index)) {
            entry.place = MN__ROUND_ENTRY__PLACE__CLOSED;
            closed[closed_count++] = index;
        }
        answer(service, sender->rank, entry, &batch);
    }
    flush(&batch);
    wake_waiters(service, closed, closed_count, &batch);
}

bool mn_round_follow(const struct mn_job_rules *rules, struct mn_chunk *chunk,
                     const Mn__Change *change, const void *payload, float *scratch) {
    struct mn_error err;
    const Mn__Contribution *contribution = change->contribution;
    if (!rules->layout->model->has_rounds) return false;
    if (change->kind == MN__CHANGE__KIND__CONTRIBUTION)
        return contribution && change->rank < rules->policy->workers &&
               mn_round_check_contribution(chunk, contribution, &err) == MN_OK &&
               change->payload_bytes ==
                   mn_contribution_bytes(rules->layout, contribution, change->chunk) &&
               mn_round_add(chunk, change->rank, contribution, payload, scratch, &(uint32_t){0});
    if (!change->outer_step || mn_round_check_step(change->outer_step, &err) != MN_OK) return false;
    mn_round_close(chunk, change->outer_step);
    return true;
}
