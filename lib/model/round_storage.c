#include "lib/model/round_storage.h"

#include "client/monsoon.h"
#include "lib/model/footprint.h"

struct mn_round_storage mn_round_storage_of(const struct mn_layout *layout, uint32_t workers,
                                            uint32_t chunk) {
    size_t count = mn_layout_chunk_values(layout, chunk);
    enum mn_codec codec = (enum mn_codec)layout->model->codec;
    struct mn_round_storage at = {.pieces = sizeof(struct mn_round_head)};
    at.marks = at.pieces + mn_chunk_pieces(layout, chunk) * sizeof(struct mn_round_piece);
    at.sum = at.marks + workers * sizeof(struct mn_round_mark);
    at.bytes = at.remainder = at.sum + count * sizeof(float);
    if (codec == MN_CODEC_F32) return at;
    at.moves = at.remainder + count * sizeof(float);
    at.move_bytes = mn_codec_bytes(codec, count);
    at.bytes = at.moves + MN_KEPT_MOVES * at.move_bytes;
    at.bytes += at.bytes % sizeof(uint64_t);
    return at;
}

enum mn_codec mn_round_codec(const struct mn_layout *layout, size_t tensor) {
    bool is_learned = layout->model->tensors[tensor]->rule == MONSOON_LEARNED;
    return is_learned ? mn_layout_codec(layout, tensor) : MN_CODEC_F32;
}

bool mn_contribution_has(const Mn__Contribution *contribution, uint32_t tensor) {
    size_t low = 0, high = contribution->n_tensors;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (contribution->tensors[middle] < tensor)
            low = middle + 1;
        else
            high = middle;
    }
    return low < contribution->n_tensors && contribution->tensors[low] == tensor;
}

size_t mn_contribution_bytes(const struct mn_layout *layout, const Mn__Contribution *contribution,
                             uint32_t chunk) {
    size_t bytes = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(layout, chunk, i, &piece); i++)
        if (mn_contribution_has(contribution, piece.tensor_index))
            bytes += mn_round_piece_bytes(layout, &piece, 1);
    return bytes;
}

size_t mn_round_piece_bytes(const struct mn_layout *layout, const struct mn_piece *piece,
                            uint8_t form) {
    if (form == MN_WHOLE_PIECE) return mn_codec_bytes(MN_CODEC_F32, piece->count);
    return form * mn_codec_bytes(mn_round_codec(layout, piece->tensor_index), piece->count);
}
