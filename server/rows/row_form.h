/* How a table's row lies in a store and in pages: its weights, in float32 or in bfloat16 (padded to
 * four bytes); then its state, in float32; and last, if the table evicts the least often used, its
 * count of updates (u32). "Values" are the weights and the state in float32, as tasks see them. */
#pragma once

#include <string.h>

#include "lib/model/row_format.h"

struct mn_row_form {
    const Mn__Table *table;
    uint32_t width, values;
    uint32_t stored_weights, stored_values; /* in units of four bytes */
    bool is_narrow, counts_updates;
};

struct mn_row_form mn_row_form_of(const Mn__Table *table);

/* The weights that a row begins with, which are such as the table can hold. */
void mn_row_form_initialize(const struct mn_row_form *form, uint64_t id, float *weights);

void mn_row_form_widen(const struct mn_row_form *form, const float *stored, bool with_state,
                       float *values);

static inline void mn_row_form_read(const struct mn_row_form *form, const float *stored,
                                    bool with_state, float *values) {
    if (form->is_narrow)
        mn_row_form_widen(form, stored, with_state, values);
    else
        memcpy(values, stored, (with_state ? form->values : form->width) * sizeof *values);
}

/* For a narrow form. Both leave the rounded weights in `values` too. The first rounds to the
 * nearest. The second rounds up with a chance in proportion, so that updates which are too small
 * for the format still count on average; the seed, the id and the iteration fix its draws. */
void mn_row_form_narrow(const struct mn_row_form *form, float *values, float *stored);
void mn_row_form_narrow_update(const struct mn_row_form *form, uint64_t id, uint64_t iteration,
                               float *values, float *stored);

static inline uint32_t mn_row_form_updates(const struct mn_row_form *form, const float *stored) {
    uint32_t count = 0;
    if (form->counts_updates) memcpy(&count, stored + form->stored_values - 1, sizeof count);
    return count;
}

static inline void mn_row_form_set_updates(const struct mn_row_form *form, float *stored,
                                           uint32_t count) {
    if (form->counts_updates) memcpy(stored + form->stored_values - 1, &count, sizeof count);
}
