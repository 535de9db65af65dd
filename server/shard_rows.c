/* A shard's row chunks: the changes that a primary makes and passes on, and the pages that it gives
 * to checkpoints. */
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/shard_parts.h"

enum { TRIM_PAUSE_MS = 2 };

void mn_shard_fail(struct mn_shard *shard, const char *reason) {
    if (!shard->failure) shard->failure = mn_copy_text(reason);
}

/* Touches only the item's own chunk, and the pool. */
static void change_rows(void *context, size_t item, float *scratch) {
    (void)scratch;
    struct mn_row_delivery *delivery = context;
    struct mn_row_parcel *parcel = &delivery->parcels[item];
    struct mn_shard *shard = delivery->shard;
    struct mn_row_chunk *chunk = shard->chunks[parcel->chunk].rows;
    const struct mn_row_push *push = &parcel->push;
    bool is_filling = mn_forwarder_is_filling(shard->forwarder, parcel->chunk);
    if (is_filling) mn_row_chunk_begin_journal(chunk);
    struct mn_error err;
    if ((push->step ? mn_row_chunk_push(chunk, push, &parcel->reply, &err)
                    : mn_row_chunk_store(chunk, push->payload, push->bytes, &parcel->reply,
                                         &err)) != MN_OK)
        parcel->failure = mn_copy_text(err.text);
    if (is_filling) parcel->journal = mn_row_chunk_end_journal(chunk, &parcel->journal_bytes);
}

static void pass_on(struct mn_shard *shard, const struct mn_row_parcel *parcel) {
    const struct mn_row_push *push = &parcel->push;
    struct mn_row_change change = {
        {MN_MESSAGE(change), push->step ? MN__CHANGE__KIND__PUSH : MN__CHANGE__KIND__STORE,
         parcel->chunk, .number = push->ticket, .step = (Mn__Step *)push->step},
        .payload = push->payload,
        .bytes = push->bytes,
        .journal = parcel->journal,
        .journal_bytes = parcel->journal_bytes};
    if (parcel->failure) mn_shard_fail(shard, parcel->failure);
    if (parcel->reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED)
        mn_forwarder_record_rows(shard->forwarder, &change);
    free(parcel->failure);
    free(parcel->journal);
}

int mn_shard_deliver_rows(struct mn_row_delivery *delivery, struct mn_error *err) {
    struct mn_shard *shard = delivery->shard;
    size_t bytes = 0;
    for (size_t i = 0; i < delivery->count; i++) {
        const struct mn_row_push *push = &delivery->parcels[i].push;
        const struct mn_row_chunk *chunk = shard->chunks[delivery->parcels[i].chunk].rows;
        MN_TRY(push->step ? mn_row_chunk_check_push(chunk, push, err)
                          : mn_row_chunk_check_store(chunk, push->payload, push->bytes, err));
        bytes += push->bytes;
    }
    if (shard->failure) return MN_OK;
    mn_helpers_run(
        shard->config.helpers,
        &(struct mn_errand){change_rows, delivery, delivery->count, MN_ROW_EFFORT * bytes, NULL});
    for (size_t i = 0; i < delivery->count; i++) pass_on(shard, &delivery->parcels[i]);
    return MN_OK;
}

void mn_shard_copy_rows(struct mn_shard *shard, uint32_t chunk, uint64_t iteration) {
    Mn__Change copy = {MN_MESSAGE(change), MN__CHANGE__KIND__COPY, chunk, .number = iteration};
    if (!mn_row_chunk_copy(shard->chunks[chunk].rows, iteration)) return;
    shard->is_snapshot_whole = false;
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
    Mn__Saving order = saving ? *saving : (Mn__Saving){0};
    order.iteration = mn_shard_copy_for(shard, order.checkpoint, order.iteration);
    mn_saving_obey(shard->saving, led.chunks, saving ? &order : NULL);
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
