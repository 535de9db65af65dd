#include "server/rounds/round.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "kernels/optimizers/outer_step.h"
#include "lib/base/memory.h"

struct round {
    const struct mn_layout *layout;
    uint32_t index;
    struct mn_tickets *tickets;
    uint64_t *version;
    float *weights, *momentum, *sum, *remainder;
    struct mn_round_head *head;
    struct mn_round_piece *pieces;
    struct mn_round_mark *marks;
    char *moves;
    size_t move_bytes;
};

static struct round round_of(struct mn_chunk *chunk) {
    struct mn_chunk_parts parts = mn_chunk_parts(chunk);
    const struct mn_job_rules *rules = parts.tickets->rules;
    uint32_t index = parts.values->chunk;
    assert(rules->layout->model->has_rounds);
    struct mn_round_storage at = mn_round_storage_of(rules->layout, rules->policy->workers, index);
    char *start =
        (char *)(parts.values->weights + mn_chunk_storage_values(rules, index)) - at.bytes;
    return (struct round){rules->layout,
                          index,
                          parts.tickets,
                          parts.stores,
                          parts.values->weights,
                          parts.values->state,
                          (void *)(start + at.sum),
                          (void *)(start + at.remainder),
                          (void *)start,
                          (void *)(start + at.pieces),
                          (void *)(start + at.marks),
                          start + at.moves,
                          at.move_bytes};
}

static uint64_t ticket_at(const Mn__Contribution *contribution, size_t index) {
    return contribution->tickets->first + contribution->tickets->offsets[index];
}

int mn_round_check_contribution(struct mn_chunk *chunk, const Mn__Contribution *contribution,
                                struct mn_error *err) {
    struct round round = round_of(chunk);
    const Mn__Model *model = round.layout->model;
    bool is_sound = contribution->serial > 0 && contribution->tickets->n_offsets <= MN_TICKET_SPAN;
    for (size_t i = 0; is_sound && i < contribution->n_tensors; i++) {
        uint32_t tensor = contribution->tensors[i];
        is_sound = tensor < model->n_tensors && model->tensors[tensor]->rule != MONSOON_FROZEN &&
                   (i == 0 || tensor > contribution->tensors[i - 1]);
    }
    if (!is_sound) return mn_fail(err, MN_EINVAL, "a contribution that does not fit the model");
    for (size_t i = 0; i < contribution->tickets->n_offsets; i++)
        MN_TRY(mn_tickets_check(round.tickets, ticket_at(contribution, i), err));
    return MN_OK;
}

int mn_round_check_step(const Mn__OuterStep *step, struct mn_error *err) {
    if (step->rate > 0 && isfinite(step->rate) && step->momentum >= 0 && step->momentum < 1 &&
        step->local_steps > 0)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "an outer step with a wrong rate, momentum or length");
}

/* A task has one contribution under way to a chunk, so an earlier one of its own has been closed,
 * or is no longer awaited. */
Mn__RoundEntry__Place mn_round_find(struct mn_chunk *chunk, uint32_t rank, uint64_t task,
                                    uint64_t serial) {
    struct round round = round_of(chunk);
    const struct mn_round_mark *mark = &round.marks[rank];
    if (serial == 0 || task < mark->task) return MN__ROUND_ENTRY__PLACE__CLOSED;
    if (task > mark->task || serial > mark->serial) return MN__ROUND_ENTRY__PLACE__ABSENT;
    bool is_open = serial == mark->serial && mark->round == round.head->number;
    return is_open ? MN__ROUND_ENTRY__PLACE__OPEN : MN__ROUND_ENTRY__PLACE__CLOSED;
}

bool mn_round_has_rank(struct mn_chunk *chunk, uint32_t rank) {
    struct round round = round_of(chunk);
    return round.marks[rank].serial > 0 && round.marks[rank].round == round.head->number;
}

/* Adding */

/* As when a rebuild has brought weights that include it, or another task has done its tickets. */
static bool is_repeat(const struct round *round, const Mn__Contribution *contribution) {
    size_t count = contribution->tickets->n_offsets, taken = 0;
    while (taken < count && mn_tickets_have(round->tickets, ticket_at(contribution, taken)))
        taken++;
    /* With own data the task has worked it out, and needs no ticket to show it. */
    return contribution->may_repeat && taken == count &&
           (count > 0 || round->layout->model->has_own_data);
}

static void add_piece(const struct round *round, const struct mn_piece *piece,
                      struct mn_round_piece *state, uint32_t rank, const float *values) {
    float *sum = round->sum + piece->offset;
    if (piece->tensor->rule == MONSOON_COPIED) {
        /* The lowest rank's, so that a tensor in two chunks comes from one task. */
        if (state->contributors == 0 || rank <= state->lowest_rank) {
            memcpy(sum, values, piece->count * sizeof *sum);
            state->lowest_rank = rank;
        }
    } else {
        if (state->contributors == 0) memset(sum, 0, piece->count * sizeof *sum);
        mn_blend(piece->count, 1, sum, 1, values);
    }
    state->contributors++;
}

bool mn_round_add(struct mn_chunk *chunk, uint32_t rank, const Mn__Contribution *contribution,
                  const void *values, float *scratch, uint32_t *bad_tensor) {
    struct round round = round_of(chunk);
    const char *next = values;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++) {
        if (!mn_contribution_has(contribution, piece.tensor_index)) continue;
        float *decoded = scratch + piece.offset;
        mn_codec_decode(mn_round_codec(round.layout, piece.tensor_index), piece.count, next,
                        decoded);
        next += mn_round_piece_bytes(round.layout, &piece, 1);
        *bad_tensor = piece.tensor_index;
        if (piece.tensor->rule != MONSOON_COPIED &&
            !isfinite(mn_squared_norm(piece.count, decoded)))
            return false;
    }

    struct mn_round_head *head = round.head;
    bool counts = !is_repeat(&round, contribution);
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++) {
        if (!mn_contribution_has(contribution, piece.tensor_index) ||
            !(counts || piece.tensor->rule == MONSOON_COPIED))
            continue;
        add_piece(&round, &piece, &round.pieces[i], rank, scratch + piece.offset);
        if (piece.tensor->rule == MONSOON_LEARNED)
            round.pieces[i].squares += mn_squared_norm(piece.count, scratch + piece.offset);
    }
    for (size_t i = 0; i < contribution->tickets->n_offsets; i++) {
        uint64_t ticket = ticket_at(contribution, i);
        if (!mn_tickets_have(round.tickets, ticket))
            head->tickets[ticket % MN_TICKET_SPAN / 64] |= UINT64_C(1) << ticket % 64;
    }
    head->steps += counts ? contribution->steps : 0;
    head->proposed_due = MN_MAX(head->proposed_due, contribution->due);
    head->proposed_local_steps = MN_MAX(head->proposed_local_steps, contribution->local_steps);
    round.marks[rank] =
        (struct mn_round_mark){contribution->task, contribution->serial, head->number};
    return true;
}

/* Closing */

static void *move_of(const struct round *round, const struct mn_piece *piece, uint64_t number) {
    return round->moves + number % MN_KEPT_MOVES * round->move_bytes +
           mn_codec_bytes(mn_round_codec(round->layout, piece->tensor_index), piece->offset);
}

/* Turns the piece's sum into its move. With no steps in the round it is what the application wrote,
 * which counts once however many tasks wrote it, and sets nothing in motion. */
static void find_move(const struct round *round, const struct mn_piece *piece,
                      const struct mn_round_piece *state, const Mn__OuterStep *step) {
    float *sum = round->sum + piece->offset, contributors = (float)state->contributors;
    struct mn_outer_step outer = {.scale = 1 / contributors, .rate = 1};
    if (piece->tensor->rule == MONSOON_LEARNED && round->head->steps > 0) {
        float workers = MN_MAX((float)step->workers, contributors);
        float length = (float)round->head->steps / (workers * (float)step->local_steps);
        outer = (struct mn_outer_step){1 / workers, step->rate, step->momentum, MN_MIN(length, 1)};
        if (step->keeps_length)
            outer.scale *= mn_outer_stretch(state->contributors, state->squares,
                                            mn_squared_norm(piece->count, sum));
    }
    mn_outer_step(&outer, piece->count, sum, round->momentum + piece->offset);
}

static void close_piece(const struct round *round, const struct mn_piece *piece,
                        struct mn_round_piece *state, const Mn__OuterStep *step) {
    float *weights = round->weights + piece->offset, *sum = round->sum + piece->offset;
    enum mn_codec codec = mn_round_codec(round->layout, piece->tensor_index);
    state->moves++;
    if (piece->tensor->rule == MONSOON_COPIED) {
        memcpy(weights, sum, piece->count * sizeof *sum);
    } else if (codec == MN_CODEC_F32) {
        find_move(round, piece, state, step);
        mn_blend(piece->count, 1, weights, -1, sum);
    } else {
        float *remainder = round->remainder + piece->offset;
        void *move = move_of(round, piece, state->moves);
        find_move(round, piece, state, step);
        mn_blend(piece->count, 1, remainder, 1, sum);
        mn_codec_drain(codec, piece->count, remainder, move);
        mn_codec_subtract(codec, piece->count, move, weights);
    }
    memmove(state->moved_at + 1, state->moved_at, MN_KEPT_MOVES * sizeof *state->moved_at);
    state->moved_at[0] = *round->version;
    state->squares = state->contributors = 0;
}

/* None was taken when it came, and nothing but a close takes one, so the ring has not moved. */
static void take_tickets(const struct round *round) {
    static const Mn__Step step = {MN_MESSAGE(step)};
    uint64_t first = round->tickets->taken_below;
    for (size_t word = 0; word < MN_COUNT(round->head->tickets); word++) {
        for (uint64_t *bits = &round->head->tickets[word]; *bits; *bits &= *bits - 1) {
            uint64_t place = 64 * word + (uint64_t)__builtin_ctzll(*bits);
            mn_tickets_take(round->tickets, first + (place - first) % MN_TICKET_SPAN, &step);
            mn_tickets_close_round(round->tickets);
        }
    }
}

void mn_round_close(struct mn_chunk *chunk, const Mn__OuterStep *step) {
    struct round round = round_of(chunk);
    struct mn_round_head *head = round.head;
    if (*round.version != head->closed_at) head->whole_below = *round.version;
    head->closed_at = ++*round.version;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++)
        if (round.pieces[i].contributors > 0) close_piece(&round, &piece, &round.pieces[i], step);
    take_tickets(&round);
    mn_tickets_begin(round.tickets);
    head->due = head->proposed_due;
    head->local_steps = head->proposed_local_steps;
    head->steps = 0;
    head->number++;
}

/* Reading */

void mn_round_describe(struct mn_chunk *chunk, Mn__RoundEntry *entry) {
    struct round round = round_of(chunk);
    entry->version = *round.version;
    entry->due = round.head->due;
    entry->local_steps = (uint32_t)round.head->local_steps;
}

uint64_t mn_round_first_version(struct mn_chunk *chunk) {
    struct round round = round_of(chunk);
    return *round.version == round.head->closed_at ? round.head->whole_below : *round.version;
}

size_t mn_round_choose_forms(struct mn_chunk *chunk, uint64_t base, uint8_t *forms) {
    struct round round = round_of(chunk);
    uint64_t version = *round.version;
    uint64_t oldest = mn_round_first_version(chunk);
    bool is_known = base > 0 && base >= oldest && base <= version;
    size_t bytes = 0;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++) {
        uint8_t moves = 0;
        while (moves <= MN_KEPT_MOVES && round.pieces[i].moved_at[moves] > base) moves++;
        bool are_smaller = mn_round_piece_bytes(round.layout, &piece, moves) <
                           mn_round_piece_bytes(round.layout, &piece, MN_WHOLE_PIECE);
        forms[i] = is_known && moves <= MN_KEPT_MOVES && are_smaller ? moves : MN_WHOLE_PIECE;
        bytes += mn_round_piece_bytes(round.layout, &piece, forms[i]);
    }
    return bytes;
}

void mn_round_write_values(struct mn_chunk *chunk, const uint8_t *forms, void *out) {
    struct round round = round_of(chunk);
    char *next = out;
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++) {
        bool is_whole = forms[i] == MN_WHOLE_PIECE;
        size_t bytes = mn_round_piece_bytes(round.layout, &piece, is_whole ? MN_WHOLE_PIECE : 1);
        for (uint8_t left = is_whole ? 1 : forms[i]; left > 0; left--, next += bytes)
            memcpy(next,
                   is_whole ? round.weights + piece.offset
                            : move_of(&round, &piece, round.pieces[i].moves + 1 - left),
                   bytes);
    }
}

void mn_round_forget_way(struct mn_chunk *chunk, const float *weights) {
    struct round round = round_of(chunk);
    struct mn_piece piece;
    for (uint32_t i = 0; mn_layout_piece(round.layout, round.index, i, &piece); i++) {
        size_t at = piece.offset, bytes = piece.count * sizeof *weights;
        if (memcmp(round.weights + at, weights + at, bytes) == 0) continue;
        memset(round.momentum + at, 0, bytes);
        if (round.move_bytes) memset(round.remainder + at, 0, bytes);
    }
}
