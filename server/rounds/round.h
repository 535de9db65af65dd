/* A dense chunk's rounds of local steps.
 *
 * - The open round sums the differences that come, each once. Its tickets are taken only when it
 *   closes, so a copy of the chunk has exactly the steps of the tickets that it lists.
 * - Closing takes a Nesterov step on the mean. The momentum is the chunk's one array of state.
 * - With a codec, the weights move by the step as it is encoded, and what the rounding left out
 * goes into the next. So a task that subtracts the same moves holds the same bits.
 *
 * When a round closes is the service's business. A follower that is given the same calls stays the
 * same to the bit. */
#pragma once

#include "lib/model/round_storage.h"
#include "server/dense/chunk.h"

/* Fail on what no correct task would send. */
int mn_round_check_contribution(struct mn_chunk *chunk, const Mn__Contribution *contribution,
                                struct mn_error *err);
int mn_round_check_step(const Mn__OuterStep *step, struct mn_error *err);

/* Where a rank's contribution is. A serial of 0 names none, which counts as closed. */
Mn__RoundEntry__Place mn_round_find(struct mn_chunk *chunk, uint32_t rank, uint64_t task,
                                    uint64_t serial);
bool mn_round_has_rank(struct mn_chunk *chunk, uint32_t rank);

/* Adds one that is absent. Returns false, having changed nothing, if the difference of
 * `*bad_tensor` is not finite. `scratch` has room for the chunk's values. */
bool mn_round_add(struct mn_chunk *chunk, uint32_t rank, const Mn__Contribution *contribution,
                  const void *values, float *scratch, uint32_t *bad_tensor);
void mn_round_close(struct mn_chunk *chunk, const Mn__OuterStep *step);

/* Sets the entry's version, and what the rounds have agreed on. */
void mn_round_describe(struct mn_chunk *chunk, Mn__RoundEntry *entry);

/* The latest version that something other than a round made, such as a rebuild. */
uint64_t mn_round_first_version(struct mn_chunk *chunk);

/* What brings a task from version `base` (0 for none) to the chunk's. The first fills in a form for
 * each piece, and returns the bytes that the second then writes. */
size_t mn_round_choose_forms(struct mn_chunk *chunk, uint64_t base, uint8_t *forms);
void mn_round_write_values(struct mn_chunk *chunk, const uint8_t *forms, void *out);

/* Before the weights are set to these. The pieces that they change lose their momentum, which
 * belongs to the way that they had come. */
void mn_round_forget_way(struct mn_chunk *chunk, const float *weights);
