/* What a dense chunk keeps for rounds of local steps. It all lies at the end of the chunk's arrays,
 * so that a follower gets it with those, and it starts as zeros. Only the marks of the ranks grow
 * with the workers.
 *
 * A chunk's version is its count of stores, which each round adds to. */
#pragma once

#include "lib/model/layout.h"

/* A task that is further behind than this gets whole weights. */
enum { MN_KEPT_MOVES = 3 };

struct mn_round_head {
    uint64_t number;      /* of the open round */
    uint64_t closed_at;   /* the version that the latest round made */
    uint64_t whole_below; /* something other than a round made this version */
    uint64_t due, local_steps;
    /* Of the open round. */
    uint64_t proposed_due, proposed_local_steps, steps;
    uint64_t tickets[MN_TICKET_SPAN / 64]; /* a ring, as in server/tickets.h */
};

struct mn_round_piece {
    uint64_t moves;                       /* so far; the latest is kept at this count's place */
    uint64_t moved_at[MN_KEPT_MOVES + 1]; /* versions, newest first */
    /* Of the open round. */
    double squares;
    uint32_t contributors, lowest_rank;
};

/* A rank's latest contribution. */
struct mn_round_mark {
    uint64_t task, serial, round;
};

/* Where the parts begin, in bytes. The last three are absent without a codec. */
struct mn_round_storage {
    size_t pieces, marks, sum, remainder, moves, move_bytes;
    size_t bytes;
};

struct mn_round_storage mn_round_storage_of(const struct mn_layout *layout, uint32_t workers,
                                            uint32_t chunk);

/* How a tensor's differences and moves travel. */
enum mn_codec mn_round_codec(const struct mn_layout *layout, size_t tensor);

bool mn_contribution_has(const Mn__Contribution *contribution, uint32_t tensor);

/* Of its values for that chunk. */
size_t mn_contribution_bytes(const struct mn_layout *layout, const Mn__Contribution *contribution,
                             uint32_t chunk);

/* In a reply, each piece has a count of moves to subtract, or this. */
enum { MN_WHOLE_PIECE = 255 };
size_t mn_round_piece_bytes(const struct mn_layout *layout, const struct mn_piece *piece,
                            uint8_t form);

static inline bool mn_bit(const ProtobufCBinaryData *bits, uint32_t index) {
    return index / 8 < bits->len && bits->data[index / 8] >> (index % 8) & 1;
}
