#include "server/checkpoints/fetcher.h"

#include <assert.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "server/rows/row_pages.h"

enum { AT_ONCE = 8, RESEND_MS = 1000, MAX_SOURCES = 64, PATIENT_TRIES = 10 };

/* One plane of a dense chunk, or the next page of a row chunk. */
struct slot {
    bool is_busy;
    struct mn_wanted_chunk wanted;
    uint32_t plane;   /* or page */
    size_t turn;      /* counts through the part's sources */
    uint64_t refused; /* a bit for each of them */
    int64_t resend_at_ms;

    /* Two copies of a part have the same rows, but not in the same pages. So all must come from
     * the source that gave the first, or else begin again. */
    uint64_t page_source;
    uint32_t tries;
    struct mn_row_cursor cursor;
};

struct mn_fetcher {
    struct mn_fetcher_config config;
    struct mn_wanted_chunk *chunks; /* the dense ones */
    size_t chunk_count;
    size_t next_chunk;
    uint32_t next_plane;
    /* A ring of the row chunks that wait for their turn. They take turns page by page, and before
     * dense chunks, since each has a backlog at the source until it is done. */
    struct slot *turns;
    size_t row_chunk_count, first_turn, turn_count;
    struct slot slots[AT_ONCE];
};

struct mn_fetcher *mn_fetcher_new(const struct mn_fetcher_config *config) {
    struct mn_fetcher *fetcher = mn_alloc(1, sizeof *fetcher);
    assert(!config->is_copy || (config->source_count == 1 && config->era == 0));
    fetcher->config = *config;
    if (config->is_copy) fetcher->config.planes = 1;
    return fetcher;
}

void mn_fetcher_free(struct mn_fetcher *fetcher) {
    if (!fetcher) return;
    free(fetcher->chunks);
    free(fetcher->turns);
    free(fetcher);
}

void mn_fetcher_want(struct mn_fetcher *fetcher, struct mn_wanted_chunk wanted) {
    assert(fetcher->next_chunk == 0 && fetcher->turn_count == fetcher->row_chunk_count);
    if (wanted.has_rows)
        MN_APPEND(fetcher->turns, fetcher->row_chunk_count, (struct slot){true, .wanted = wanted});
    else
        MN_APPEND(fetcher->chunks, fetcher->chunk_count, wanted);
    fetcher->turn_count = fetcher->row_chunk_count;
}

bool mn_fetcher_is_done(const struct mn_fetcher *fetcher) {
    for (size_t i = 0; i < AT_ONCE; i++)
        if (fetcher->slots[i].is_busy) return false;
    return fetcher->next_chunk == fetcher->chunk_count && fetcher->turn_count == 0;
}

static size_t sources_of(const struct mn_fetcher *fetcher, const struct mn_wanted_chunk *wanted,
                         const Mn__ServerAddress **out) {
    const struct mn_fetcher_config *config = &fetcher->config;
    size_t count = 0;
    for (size_t i = 0; i < config->source_count && count < MAX_SOURCES; i++) {
        const Mn__PartSource *source = config->sources[i];
        uint64_t checkpoint = source->has_checkpoint ? source->checkpoint : config->checkpoint;
        if (source->part == wanted->part && checkpoint == wanted->checkpoint)
            out[count++] = source->server;
    }
    return count;
}

/* A late or repeated answer matches no slot. A lost one is asked for again, from the next source.
 */
static struct slot *slot_for(struct mn_fetcher *fetcher, const struct mn_event *event) {
    const Mn__Fetch *fetch = event->message->fetched->fetch;
    const struct mn_fetcher_config *config = &fetcher->config;
    if (fetch->era != config->era || (bool)fetch->is_for_copy != config->is_copy) return NULL;
    /* An earlier try may have had another source, whose pages are not these. */
    if (config->is_copy && event->from != config->sources[0]->server->node) return NULL;
    for (struct slot *slot = fetcher->slots; slot < fetcher->slots + AT_ONCE; slot++)
        if (slot->is_busy && slot->wanted.checkpoint == fetch->key->checkpoint &&
            slot->wanted.chunk == fetch->chunk && slot->plane == fetch->plane)
            return !slot->page_source || slot->page_source == event->from ? slot : NULL;
    return NULL;
}

static void begin_pages_again(struct slot *slot) {
    if (slot->page_source) slot->plane = 0;
    slot->page_source = 0;
}

static int take_page(struct mn_fetcher *fetcher, struct slot *slot, const struct mn_event *event,
                     struct mn_error *err) {
    MN_TRY(mn_row_page_next(event->payload, event->payload_bytes, &slot->cursor, err));
    slot->plane++;
    slot->page_source = event->from;
    slot->tries = 0;
    slot->resend_at_ms = 0;
    assert(fetcher->turn_count < fetcher->row_chunk_count);
    if (slot->cursor.store != MN_NO_MORE_PAGES)
        fetcher->turns[(fetcher->first_turn + fetcher->turn_count++) % fetcher->row_chunk_count] =
            *slot;
    return MN_OK;
}

static int take_count(struct mn_fetcher *fetcher, const Mn__Fetched *fetched,
                      struct mn_error *err) {
    if (!fetched->found) return mn_fail(err, MN_EINVAL, "a plane to copy came without its name");
    if (fetched->fetch->plane > 0 || fetched->found->count <= 1) return MN_OK;
    fetcher->config.planes = fetched->found->count;
    fetcher->next_chunk = 0;
    fetcher->next_plane = 1;
    return MN_OK;
}

int mn_fetcher_receive(struct mn_fetcher *fetcher, const struct mn_event *event, bool *is_wanted,
                       struct mn_error *err) {
    const Mn__Fetched *fetched = event->message->fetched;
    struct slot *slot = slot_for(fetcher, event);
    *is_wanted = false;
    if (!slot) return MN_OK;
    if (!fetched->failure) {
        if (slot->wanted.has_rows) MN_TRY(take_page(fetcher, slot, event, err));
        if (fetcher->config.is_copy) MN_TRY(take_count(fetcher, fetched, err));
        slot->is_busy = false;
        *is_wanted = true;
        return MN_OK;
    }

    const Mn__ServerAddress *sources[MAX_SOURCES];
    bool is_hopeless = true;
    for (size_t i = sources_of(fetcher, &slot->wanted, sources); i-- > 0;) {
        if (sources[i]->node == event->from) slot->refused |= UINT64_C(1) << i;
        is_hopeless &= slot->refused >> i & 1;
    }
    begin_pages_again(slot);
    slot->resend_at_ms = 0;
    return is_hopeless ? mn_fail(err, MN_EIO, "%s", fetched->failure) : MN_OK;
}

static void ask(const struct mn_fetcher *fetcher, struct slot *slot, struct mn_outbox *outbox) {
    const struct mn_fetcher_config *config = &fetcher->config;
    const struct mn_wanted_chunk *wanted = &slot->wanted;
    const Mn__ServerAddress *sources[MAX_SOURCES];
    size_t count = sources_of(fetcher, wanted, sources);
    if (count > 1 && ++slot->tries > PATIENT_TRIES) begin_pages_again(slot);
    Mn__PartKey key = {MN_MESSAGE(part_key), .job = config->job, .checkpoint = wanted->checkpoint,
                       .part = wanted->part};
    Mn__Fetch fetch = {MN_MESSAGE(fetch),
                       .key = &key,
                       .chunk = wanted->chunk,
                       .plane = slot->plane,
                       .iteration = wanted->iteration,
                       .has_era = config->era != 0,
                       .era = config->era,
                       .has_rows_since = config->rows_since != NULL,
                       .rows_since = config->rows_since ? *config->rows_since : 0,
                       .has_store = wanted->has_rows,
                       .store = slot->cursor.store,
                       .has_position = wanted->has_rows,
                       .position = slot->cursor.position,
                       .has_backlog = wanted->has_rows,
                       .backlog = slot->cursor.backlog,
                       .has_for_job = config->for_job != 0,
                       .for_job = config->for_job,
                       .has_is_for_copy = config->is_copy,
                       .is_for_copy = config->is_copy};
    for (size_t tried = 0; tried < count; tried++) {
        size_t i = slot->turn++ % count;
        if (slot->refused >> i & 1 || (slot->page_source && slot->page_source != sources[i]->node))
            continue;
        mn_outbox_send_to_server(outbox, sources[i], MN_ENVELOPE(FETCH, fetch, &fetch), NULL, 0)
            ->is_near = true;
        return;
    }
}

static void take_next(struct mn_fetcher *fetcher, struct slot *slot) {
    if (fetcher->turn_count > 0) {
        *slot = fetcher->turns[fetcher->first_turn];
        fetcher->first_turn = (fetcher->first_turn + 1) % fetcher->row_chunk_count;
        fetcher->turn_count--;
        return;
    }
    if (fetcher->next_chunk == fetcher->chunk_count) return;
    /* It starts with the source that answered last time. */
    *slot = (struct slot){true, fetcher->chunks[fetcher->next_chunk], fetcher->next_plane++,
                          .turn = slot->turn ? slot->turn - 1 : 0};
    if (fetcher->next_plane < fetcher->config.planes) return;
    fetcher->next_chunk++;
    fetcher->next_plane = 0;
}

void mn_fetcher_flush(struct mn_fetcher *fetcher, int64_t now_ms, struct mn_outbox *outbox) {
    for (struct slot *slot = fetcher->slots; slot < fetcher->slots + AT_ONCE; slot++) {
        if (!slot->is_busy) take_next(fetcher, slot);
        if (!slot->is_busy || now_ms < slot->resend_at_ms) continue;
        slot->resend_at_ms = now_ms + RESEND_MS;
        ask(fetcher, slot, outbox);
    }
}

int64_t mn_fetcher_deadline_ms(const struct mn_fetcher *fetcher) {
    int64_t deadline_ms = MN_NEVER;
    for (size_t i = 0; i < AT_ONCE; i++)
        if (fetcher->slots[i].is_busy)
            deadline_ms = MN_MIN(deadline_ms, fetcher->slots[i].resend_at_ms);
    return deadline_ms;
}
