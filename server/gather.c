#include "server/gather.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

enum { AT_ONCE = 8, RESEND_MS = 1000, MAX_SOURCES = 64 };

struct wanted {
    uint32_t chunk, part;
};

struct slot {
    bool is_busy;
    struct wanted wanted;
    uint32_t plane;
    size_t turn;      /* counts through the part's sources */
    uint64_t refused; /* a bit for each of them */
    int64_t resend_at_ms;
};

struct mn_gather {
    struct mn_gather_config config;
    struct wanted *chunks;
    size_t chunk_count;
    size_t asked_count, received_count; /* of planes */
    struct slot slots[AT_ONCE];
};

struct mn_gather *mn_gather_new(const struct mn_gather_config *config) {
    struct mn_gather *gather = mn_alloc(1, sizeof *gather);
    gather->config = *config;
    return gather;
}

void mn_gather_free(struct mn_gather *gather) {
    if (gather) free(gather->chunks);
    free(gather);
}

void mn_gather_want(struct mn_gather *gather, uint32_t chunk, uint32_t part) {
    MN_APPEND(gather->chunks, gather->chunk_count, (struct wanted){chunk, part});
}

bool mn_gather_is_done(const struct mn_gather *gather) {
    return gather->received_count == gather->chunk_count * gather->config.planes;
}

static size_t sources_of(const struct mn_gather *gather, uint32_t part,
                         const Mn__ServerAddress **out) {
    size_t count = 0;
    for (size_t i = 0; i < gather->config.source_count && count < MAX_SOURCES; i++)
        if (gather->config.sources[i]->part == part)
            out[count++] = gather->config.sources[i]->server;
    return count;
}

static struct slot *slot_for(struct mn_gather *gather, const Mn__Fetch *fetch) {
    if (fetch->key->checkpoint != gather->config.checkpoint || fetch->era != gather->config.era)
        return NULL;
    for (struct slot *slot = gather->slots; slot < gather->slots + AT_ONCE; slot++)
        if (slot->is_busy && slot->wanted.chunk == fetch->chunk && slot->plane == fetch->plane)
            return slot;
    return NULL;
}

int mn_gather_receive(struct mn_gather *gather, const struct mn_event *event, bool *is_wanted,
                      struct mn_error *err) {
    const Mn__Fetched *fetched = event->message->fetched;
    struct slot *slot = slot_for(gather, fetched->fetch);
    *is_wanted = slot && !fetched->failure;
    if (*is_wanted) {
        slot->is_busy = false;
        gather->received_count++;
    }
    if (!slot || !fetched->failure) return MN_OK;

    const Mn__ServerAddress *sources[MAX_SOURCES];
    bool is_hopeless = true;
    for (size_t i = sources_of(gather, slot->wanted.part, sources); i-- > 0;) {
        if (sources[i]->node == event->from) slot->refused |= UINT64_C(1) << i;
        is_hopeless &= slot->refused >> i & 1;
    }
    slot->resend_at_ms = 0;
    return is_hopeless ? mn_fail(err, MN_EIO, "%s", fetched->failure) : MN_OK;
}

static void ask(const struct mn_gather *gather, struct slot *slot, struct mn_outbox *outbox) {
    const struct mn_gather_config *config = &gather->config;
    const Mn__ServerAddress *sources[MAX_SOURCES];
    size_t count = sources_of(gather, slot->wanted.part, sources);
    Mn__PartKey key = {MN_MESSAGE(part_key), config->job, config->checkpoint, slot->wanted.part};
    Mn__Fetch fetch = {
        MN_MESSAGE(fetch), &key,       slot->wanted.chunk, slot->plane, config->iteration,
        config->era != 0,  config->era};
    for (size_t tried = 0; tried < count; tried++) {
        size_t i = slot->turn++ % count;
        if (slot->refused >> i & 1) continue;
        mn_outbox_send_to_server(outbox, sources[i], MN_ENVELOPE(FETCH, fetch, &fetch), NULL, 0);
        return;
    }
}

void mn_gather_flush(struct mn_gather *gather, int64_t now_ms, struct mn_outbox *outbox) {
    uint32_t planes = gather->config.planes;
    for (struct slot *slot = gather->slots; slot < gather->slots + AT_ONCE; slot++) {
        if (!slot->is_busy && gather->asked_count < gather->chunk_count * planes) {
            size_t next = gather->asked_count++;
            /* It starts with the source that answered last time. */
            *slot = (struct slot){true, gather->chunks[next / planes], (uint32_t)(next % planes),
                                  .turn = slot->turn ? slot->turn - 1 : 0};
        }
        if (!slot->is_busy || now_ms < slot->resend_at_ms) continue;
        slot->resend_at_ms = now_ms + RESEND_MS;
        ask(gather, slot, outbox);
    }
}

int64_t mn_gather_deadline_ms(const struct mn_gather *gather) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < AT_ONCE; i++)
        if (gather->slots[i].is_busy)
            deadline_ms = MN_MIN(deadline_ms, gather->slots[i].resend_at_ms);
    return deadline_ms;
}
