/* Where a model's tensors lie in its flat range, and how that range is cut into chunks. Tasks,
 * servers and the scheduler each derive it from the same declaration; the number of servers plays
 * no part in the dense chunks.
 *
 * A model with tables has row chunks too, numbered after the dense ones. Each holds one hash slice
 * of all the tables, and no part of the flat range: it has no values and no pieces. */
#pragma once

#include "kernels/codec.h"
#include "lib/model/declaration.h"

enum { MN_MAX_FRAGMENTS = 8 };

struct mn_layout {
    Mn__Model *model;
    size_t *offsets;         /* of each tensor; a multiple of MN_CODEC_BLOCK */
    size_t *encoded_offsets; /* of each tensor's gradient as it travels, in bytes */
    size_t count;            /* of values in the range, padding included */
    size_t chunk_values;
    uint32_t chunk_count; /* of both kinds */
    uint32_t dense_chunk_count, row_chunk_count;
    uint32_t *first_tensors; /* the first that reaches into each chunk */
    bool *frozen_chunks;     /* nothing in it ever changes */
    /* With local steps, the model travels in fragments: runs of tensors that share no chunk. Each
     * list has where they begin, and then the end. */
    uint32_t fragment_count;
    uint32_t fragment_tensors[MN_MAX_FRAGMENTS + 1], fragment_chunks[MN_MAX_FRAGMENTS + 1];
};

/* Checks the whole declaration, and copies it. */
int mn_layout_new(const Mn__Model *model, struct mn_layout **out, struct mn_error *err);
void mn_layout_free(struct mn_layout *layout);

/* A task learns the number of row chunks from its first map, before it handles any rows. If the map
 * has none that is possible, nothing changes, and the map fails its check. */
void mn_layout_take_row_chunks(struct mn_layout *layout, const Mn__ShardMap *map);

static inline size_t mn_layout_chunk_offset(const struct mn_layout *layout, uint32_t chunk) {
    return chunk * layout->chunk_values;
}

static inline bool mn_layout_is_row_chunk(const struct mn_layout *layout, uint32_t chunk) {
    return chunk >= layout->dense_chunk_count;
}

size_t mn_layout_chunk_values(const struct mn_layout *layout, uint32_t chunk);

/* Fails unless the map names a server for each chunk, and no server twice for one. */
int mn_layout_check_map(const struct mn_layout *layout, const Mn__ShardMap *map,
                        struct mn_error *err);

/* The weights, and each array of the optimizer's state. */
uint32_t mn_layout_planes(const struct mn_layout *layout);

enum mn_codec mn_layout_codec(const struct mn_layout *layout, size_t tensor);

/* Where the chunk's encoded gradient starts, in bytes; past the dense ones, the end. */
size_t mn_layout_encoded_offset(const struct mn_layout *layout, uint32_t chunk);

/* The size of the gradient that a push of this chunk carries: 0 if the chunk is frozen. */
size_t mn_layout_push_bytes(const struct mn_layout *layout, uint32_t chunk);

/* A chunk's values as floats, which may be `encoded` itself; NULL if the chunk is frozen. Otherwise
 * they are put in `room`, but for those of frozen tensors. */
const float *mn_layout_decode(const struct mn_layout *layout, uint32_t chunk, const void *encoded,
                              float *room);

/* The part of one tensor that lies in one chunk. */
struct mn_piece {
    const Mn__Tensor *tensor;
    uint32_t tensor_index;
    size_t offset; /* within the chunk */
    size_t count;
};

/* Gives the chunk's piece number `index`, or false if it has no more. */
bool mn_layout_piece(const struct mn_layout *layout, uint32_t chunk, uint32_t index,
                     struct mn_piece *piece);
