/* A shard's row chunks: the changes that a primary makes and passes on, and the pages that it gives
 * to checkpoints. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"
#include "server/shard_parts.h"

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

void mn_shard_release_cuts(struct mn_shard *shard, uint64_t below) {
    for (uint32_t i = shard->layout->dense_chunk_count; i < shard->layout->chunk_count; i++)
        if (shard->chunks[i].rows) mn_row_chunk_release(shard->chunks[i].rows, below);
}

void mn_shard_limit(struct mn_shard *shard, size_t available_bytes) {
    mn_row_pool_set_limit(shard->pool, available_bytes - MN_MIN(available_bytes, shard->bytes));
}

void *mn_shard_fetch_page(const struct mn_shard *shard, const Mn__Fetch *fetch, size_t *bytes) {
    const struct mn_row_chunk *chunk = shard->chunks[fetch->chunk].rows;
    Mn__Pull pull = {MN_MESSAGE(pull), fetch->iteration, .is_cut = true};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    if (shard->failure || !mn_row_chunk_has(chunk, &pull, &reply) ||
        (fetch->has_rows_since && fetch->rows_since < shard->layout->model->first_iteration))
        return NULL;
    void *page = mn_resize(NULL, MN_BATCH_BYTES, 1);
    *bytes = mn_row_chunk_save_page(chunk, fetch->has_rows_since ? &fetch->rows_since : NULL,
                                    (struct mn_row_cursor){fetch->store, fetch->position}, page);
    return page;
}
