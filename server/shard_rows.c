/* A shard's row chunks: the changes that a primary makes and passes on, and the pages that it gives
 * to checkpoints. */
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "server/shard_parts.h"

enum { TRIM_PAUSE_MS = 2 };

void mn_shard_fail(struct mn_shard *shard, const char *reason) {
    if (!shard->failure) shard->failure = mn_copy_text(reason);
}

/* `push` is NULL for a store. */
static void change_rows(struct mn_shard *shard, uint32_t index, const struct mn_row_push *push,
                        const void *payload, size_t bytes, Mn__ChunkReply *reply) {
    if (shard->failure) return;
    struct mn_row_chunk *chunk = shard->chunks[index].rows;
    struct mn_row_change change = {
        {MN_MESSAGE(change), push ? MN__CHANGE__KIND__PUSH : MN__CHANGE__KIND__STORE, index,
         .number = push ? push->ticket : 0, .step = push ? (Mn__Step *)push->step : NULL},
        .payload = payload,
        .bytes = bytes};
    bool is_filling = mn_forwarder_is_filling(shard->forwarder, index);
    if (is_filling) mn_row_chunk_begin_journal(chunk);
    struct mn_error err;
    if ((push ? mn_row_chunk_push(chunk, push, reply, &err)
              : mn_row_chunk_store(chunk, payload, bytes, reply, &err)) != MN_OK)
        mn_shard_fail(shard, err.text);
    void *journal = is_filling ? mn_row_chunk_end_journal(chunk, &change.journal_bytes) : NULL;
    change.journal = journal;
    if (reply->outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        mn_forwarder_record_rows(shard->forwarder, &change);
    free(journal);
}

int mn_shard_push_rows(struct mn_shard *shard, uint32_t chunk, const struct mn_row_push *push,
                       Mn__ChunkReply *reply, struct mn_error *err) {
    MN_TRY(mn_row_chunk_check_push(shard->chunks[chunk].rows, push, err));
    change_rows(shard, chunk, push, push->payload, push->bytes, reply);
    return MN_OK;
}

int mn_shard_store_rows(struct mn_shard *shard, uint32_t chunk, const void *payload, size_t bytes,
                        Mn__ChunkReply *reply, struct mn_error *err) {
    MN_TRY(mn_row_chunk_check_store(shard->chunks[chunk].rows, payload, bytes, err));
    change_rows(shard, chunk, NULL, payload, bytes, reply);
    return MN_OK;
}

void mn_shard_copy_rows(struct mn_shard *shard, uint32_t chunk, uint64_t iteration) {
    Mn__Change copy = {MN_MESSAGE(change), MN__CHANGE__KIND__COPY, chunk, .number = iteration};
    if (mn_row_chunk_copy(shard->chunks[chunk].rows, iteration))
        mn_forwarder_record(shard->forwarder, copy, NULL);
}

struct led_rows {
    struct mn_row_chunk *chunks[MN_ROW_CHUNKS];
};

static struct led_rows led_rows_of(const struct mn_shard *shard) {
    struct led_rows led = {0};
    uint32_t first = shard->layout->dense_chunk_count;
    for (uint32_t i = first; i < shard->layout->chunk_count; i++)
        if (shard->chunks[i].requests) led.chunks[i - first] = shard->chunks[i].rows;
    return led;
}

void mn_shard_release_cuts(struct mn_shard *shard, uint64_t below, const Mn__Saving *saving) {
    struct led_rows led = led_rows_of(shard);
    mn_saving_obey(shard->saving, led.chunks, saving);
    for (uint32_t i = shard->layout->dense_chunk_count; i < shard->layout->chunk_count; i++)
        if (shard->chunks[i].rows) mn_row_chunk_release(shard->chunks[i].rows, below);
}

void mn_shard_limit(struct mn_shard *shard, size_t available_bytes) {
    mn_row_pool_set_limit(shard->pool, available_bytes - MN_MIN(available_bytes, shard->bytes));
}

void *mn_shard_fetch_page(struct mn_shard *shard, uint64_t keeper, const Mn__Fetch *fetch,
                          size_t *bytes) {
    struct led_rows led = led_rows_of(shard);
    if (shard->failure) return NULL;
    return mn_saving_fetch(shard->saving, led.chunks,
                           fetch->chunk - shard->layout->dense_chunk_count, keeper, fetch, bytes);
}

void mn_shard_tend_rows(struct mn_shard *shard, int64_t now_ms) {
    if (shard->layout->model->n_tables == 0) return;
    struct led_rows led = led_rows_of(shard);
    int64_t pause_until_ms =
        mn_saving_pause_until_ms(shard->saving, led.chunks, mn_row_pool_bytes(shard->pool), now_ms);
    mn_forwarder_pause_replies(shard->forwarder, pause_until_ms > 0);
    if (shard->trim_at_ms == MN_NEVER || now_ms >= shard->trim_at_ms)
        shard->trim_at_ms = mn_row_pool_trim(shard->pool) ? now_ms + TRIM_PAUSE_MS : MN_NEVER;
    shard->tend_at_ms = MN_MIN(shard->trim_at_ms, pause_until_ms ? pause_until_ms : MN_NEVER);
}
