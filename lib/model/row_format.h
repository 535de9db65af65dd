/* How a table's rows are spread over chunks, and how they lie in a payload.
 *
 * A payload is any number of segments, one after another, with no padding:
 *
 *     table u32, count u32, row_values u32, ids u64[count], values f32[count][row_values]
 *
 * `row_values` is 0 where rows are asked for, and the table's width for gradients and weights. With
 * the optimizer's state, which follows a row's weights, it is mn_table_row_values. */
#pragma once

#include "proto/message.h"

enum {
    MN_MIN_ROW_CHUNKS = 64,
    MN_MAX_ROW_CHUNKS = MN_MAX_SERVERS,
    MN_MAX_TABLES = 1024,
    MN_MAX_ROW_WIDTH = 32768, /* so that a row and its state fit one payload */
    MN_SEGMENT_HEAD_BYTES = 12,
};

/* An id in a payload, where only floats are aligned. */
typedef uint64_t mn_row_id __attribute__((aligned(4), may_alias));

/* One to one. Checkpoints depend on it, so it never changes. */
static inline uint64_t mn_row_hash(uint64_t id) {
    id = (id ^ id >> 32) * UINT64_C(0xd6e8feb86659fd93);
    id = (id ^ id >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return id ^ id >> 32;
}

/* Which of `count` row chunks, from 0, holds this id in every table. It never changes either. */
static inline uint32_t mn_row_chunk_of(uint64_t id, uint32_t count) {
    return (uint32_t)((mn_row_hash(id) >> 32) * count >> 32);
}

static inline uint32_t mn_model_row_chunks(const Mn__Model *model) {
    if (model->n_tables == 0) return 0;
    return model->has_row_chunks ? model->row_chunks : MN_MIN_ROW_CHUNKS;
}

/* For a new job. Few servers share 64 chunks evenly enough; more get the same number each. */
static inline uint32_t mn_row_chunks_for(uint32_t servers) {
    if (servers <= MN_MIN_ROW_CHUNKS / 4) return MN_MIN_ROW_CHUNKS;
    return (MN_MIN_ROW_CHUNKS + servers - 1) / servers * servers;
}

/* Fails, naming the table, unless servers can hold it. */
int mn_table_check(const Mn__Table *table, struct mn_error *err);

/* The floats of one row: its weights, then Adagrad's sums, row-wise Adagrad's one sum, Adam's
 * exp_avg and exp_avg_sq, or FTRL's z and n. */
uint32_t mn_table_row_values(const Mn__Table *table);

struct mn_segment {
    uint32_t table, count, row_values;
    mn_row_id *ids;
    float *values;
};

static inline size_t mn_segment_bytes(size_t count, size_t row_values) {
    return MN_SEGMENT_HEAD_BYTES + count * (sizeof(uint64_t) + row_values * sizeof(float));
}

/* Writes a segment's head at `at`, and says where its ids and values belong. */
struct mn_segment mn_segment_begin(void *at, uint32_t table, uint32_t count, uint32_t row_values);

/* The floats of all the segments' rows. */
size_t mn_payload_values(const void *payload, size_t bytes);

/* Reads the segment at `*offset` and moves past it. Returns false if no whole one is there: the
 * payload was well formed if `*offset` is then `bytes`. */
bool mn_segment_next(const void *payload, size_t bytes, size_t *offset, struct mn_segment *segment);
