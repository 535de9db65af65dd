#include "lib/model/layout.h"

#include <stdlib.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"

enum {
    ALIGNMENT_VALUES = MN_CODEC_BLOCK,
    /* A small model gets small chunks, so that its shards still come out equal. */
    WANTED_CHUNKS = 64,
    MAX_CHUNK_VALUES = MN_BATCH_BYTES / sizeof(float),
};

size_t monsoon_state_count(enum monsoon_method method) {
    const struct mn_optimizer *optimizer = mn_optimizer_of(method);
    if (!optimizer) return 0;
    if (!optimizer->step) return optimizer->row_arrays + optimizer->row_scalars;
    return optimizer->state_arrays + (optimizer->steps_export == MN_STEPS_AS_ARRAY);
}

/* Gives each fragment about as many learned values, and moves it up to the next chunk's start. */
static void cut_into_fragments(struct mn_layout *layout) {
    const Mn__Model *model = layout->model;
    size_t learned = 0, before = 0, padding = 0, next_share = 0;
    for (size_t i = 0; i < model->n_tensors; i++)
        learned += model->tensors[i]->rule == MONSOON_LEARNED ? model->tensors[i]->count : 0;
    for (uint32_t i = 0; i < model->n_tensors; i++) {
        size_t count = model->tensors[i]->rule == MONSOON_LEARNED ? model->tensors[i]->count : 0;
        size_t share = count ? (before + count / 2) * MN_MAX_FRAGMENTS / learned : 0;
        if (i == 0 || (count && share >= next_share)) {
            size_t start = mn_round_up(layout->offsets[i] + padding, layout->chunk_values);
            padding = start - layout->offsets[i];
            layout->fragment_tensors[layout->fragment_count] = i;
            layout->fragment_chunks[layout->fragment_count++] =
                (uint32_t)(start / layout->chunk_values);
            next_share = share + 1;
        }
        layout->offsets[i] += padding;
        before += count;
    }
    layout->count += padding;
    layout->fragment_tensors[layout->fragment_count] = (uint32_t)model->n_tensors;
    layout->fragment_chunks[layout->fragment_count] =
        (uint32_t)(mn_round_up(layout->count, layout->chunk_values) / layout->chunk_values);
}

int mn_layout_new(const Mn__Model *model, struct mn_layout **out, struct mn_error *err) {
    MN_TRY(mn_declaration_check(model, err));
    struct mn_layout *layout = *out = mn_alloc(1, sizeof *layout);
    layout->model = mn_message_copy(model);
    layout->offsets = mn_alloc(model->n_tensors, sizeof *layout->offsets);
    layout->encoded_offsets = mn_alloc(model->n_tensors + 1, sizeof *layout->encoded_offsets);
    for (size_t i = 0; i < model->n_tensors; i++) {
        layout->offsets[i] = layout->count;
        layout->encoded_offsets[i + 1] =
            layout->encoded_offsets[i] +
            mn_codec_bytes(mn_layout_codec(layout, i), model->tensors[i]->count);
        layout->count += mn_round_up(model->tensors[i]->count, ALIGNMENT_VALUES);
    }
    size_t wanted = MN_MAX(MN_MIN(model->dense_chunks, MN_MAX_SERVERS), WANTED_CHUNKS);
    size_t share = mn_round_up(layout->count, wanted * ALIGNMENT_VALUES) / wanted;
    layout->chunk_values = MN_MAX(MN_MIN(share, MAX_CHUNK_VALUES), ALIGNMENT_VALUES);
    if (model->has_rounds) cut_into_fragments(layout);
    layout->dense_chunk_count =
        (uint32_t)(mn_round_up(layout->count, layout->chunk_values) / layout->chunk_values);
    layout->row_chunk_count = mn_model_row_chunks(model);
    layout->chunk_count = layout->dense_chunk_count + layout->row_chunk_count;

    size_t most_chunks = layout->dense_chunk_count + (model->n_tables ? MN_MAX_ROW_CHUNKS : 0);
    layout->first_tensors = mn_alloc(most_chunks, sizeof *layout->first_tensors);
    layout->frozen_chunks = mn_alloc(most_chunks, sizeof *layout->frozen_chunks);
    uint32_t tensor = 0;
    for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++) {
        while (tensor + 1 < model->n_tensors &&
               layout->offsets[tensor + 1] <= mn_layout_chunk_offset(layout, chunk))
            tensor++;
        layout->first_tensors[chunk] = tensor;
        layout->frozen_chunks[chunk] = true;
        struct mn_piece piece;
        for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
            if (piece.tensor->rule != MONSOON_FROZEN) layout->frozen_chunks[chunk] = false;
    }
    return MN_OK;
}

void mn_layout_free(struct mn_layout *layout) {
    if (!layout) return;
    mn_message_free(layout->model);
    free(layout->offsets);
    free(layout->encoded_offsets);
    free(layout->first_tensors);
    free(layout->frozen_chunks);
    free(layout);
}

void mn_layout_take_row_chunks(struct mn_layout *layout, const Mn__ShardMap *map) {
    size_t count = map->n_holders / MN_PLACES - layout->dense_chunk_count;
    if (!layout->model->n_tables || count < MN_MIN_ROW_CHUNKS || count > MN_MAX_ROW_CHUNKS) return;
    layout->row_chunk_count = (uint32_t)count;
    layout->chunk_count = layout->dense_chunk_count + layout->row_chunk_count;
}

size_t mn_layout_chunk_values(const struct mn_layout *layout, uint32_t chunk) {
    if (mn_layout_is_row_chunk(layout, chunk)) return 0;
    return MN_MIN(layout->chunk_values, layout->count - mn_layout_chunk_offset(layout, chunk));
}

enum mn_codec mn_layout_codec(const struct mn_layout *layout, size_t tensor) {
    static const enum mn_codec codecs[] = {[MONSOON_F32] = MN_CODEC_F32,
                                           [MONSOON_BF16] = MN_CODEC_BF16,
                                           [MONSOON_INT8] = MN_CODEC_INT8,
                                           [MONSOON_INT4] = MN_CODEC_INT4};
    uint32_t rule = layout->model->tensors[tensor]->rule;
    bool exact = rule == MONSOON_RUNNING || rule == MONSOON_SHARED || rule == MONSOON_COPIED;
    return exact ? MN_CODEC_F32 : codecs[layout->model->codec];
}

size_t mn_layout_encoded_offset(const struct mn_layout *layout, uint32_t chunk) {
    if (chunk >= layout->dense_chunk_count)
        return layout->encoded_offsets[layout->model->n_tensors];
    uint32_t tensor = layout->first_tensors[chunk];
    size_t before = mn_layout_chunk_offset(layout, chunk) - layout->offsets[tensor];
    return layout->encoded_offsets[tensor] +
           mn_codec_bytes(mn_layout_codec(layout, tensor), before);
}

size_t mn_layout_push_bytes(const struct mn_layout *layout, uint32_t chunk) {
    if (layout->frozen_chunks[chunk]) return 0;
    return mn_layout_encoded_offset(layout, chunk + 1) - mn_layout_encoded_offset(layout, chunk);
}

bool mn_layout_piece(const struct mn_layout *layout, uint32_t chunk, uint32_t index,
                     struct mn_piece *piece) {
    if (mn_layout_is_row_chunk(layout, chunk)) return false;
    uint32_t tensor = layout->first_tensors[chunk] + index;
    size_t start = mn_layout_chunk_offset(layout, chunk), end = start + layout->chunk_values;
    if (tensor >= layout->model->n_tensors || layout->offsets[tensor] >= end) return false;
    const Mn__Tensor *declared = layout->model->tensors[tensor];
    size_t first = MN_MAX(layout->offsets[tensor], start);
    size_t last = MN_MIN(layout->offsets[tensor] + declared->count, end);
    *piece = (struct mn_piece){declared, tensor, .offset = first - start, .count = last - first};
    return true;
}

const float *mn_layout_decode(const struct mn_layout *layout, uint32_t chunk, const void *encoded,
                              float *room) {
    if (layout->frozen_chunks[chunk]) return NULL;
    if (layout->model->codec == MONSOON_F32) return encoded;
    const char *next = encoded;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++) {
        enum mn_codec codec = mn_layout_codec(layout, piece.tensor_index);
        if (piece.tensor->rule != MONSOON_FROZEN)
            mn_codec_decode(codec, piece.count, next, room + piece.offset);
        next += mn_codec_bytes(codec, piece.count);
    }
    return room;
}

int mn_layout_check_map(const struct mn_layout *layout, const Mn__ShardMap *map,
                        struct mn_error *err) {
    if (map->is_rebuildable && !layout->model->has_own_data)
        return mn_fail(err, MN_EINVAL, "only a job with its own data can be rebuilt");
    size_t places = (size_t)layout->chunk_count * MN_PLACES;
    bool fits = map->n_holders == places && map->n_tenures == places && map->policy->workers > 0 &&
                map->policy->workers <= MN_MAX_WORKERS;
    for (size_t i = 0; fits && i < places; i++) {
        fits = map->holders[i] <= map->n_servers && (map->holders[i] || i % MN_PLACES);
        for (size_t j = i - i % MN_PLACES; j < i; j++)
            fits &= !map->holders[i] || map->holders[i] != map->holders[j];
    }
    return fits ? MN_OK : mn_fail(err, MN_EINVAL, "the shard map does not fit the model");
}

uint32_t mn_layout_planes(const struct mn_layout *layout) {
    return 1 + (uint32_t)monsoon_state_count(layout->model->method);
}
