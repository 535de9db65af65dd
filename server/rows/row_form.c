/* Rounding is done in integers, so it gives the same bits on every CPU. */
#include "server/rows/row_form.h"

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer_simd.h"
#include "lib/base/random.h"
#include "lib/model/row_initializer.h"

typedef uint16_t narrow_bits __attribute__((may_alias));
typedef uint32_t wide_bits __attribute__((may_alias));

struct mn_row_form mn_row_form_of(const Mn__Table *table) {
    struct mn_row_form form = {table, table->width, mn_table_row_values(table),
                               .is_narrow = table->precision == MONSOON_ROWS_BF16,
                               .counts_updates = table->eviction == MONSOON_LFU};
    form.stored_weights = form.is_narrow ? (form.width + 1) / 2 : form.width;
    form.stored_values = form.stored_weights + form.values - form.width + form.counts_updates;
    return form;
}

/* Adds to the magnitude's low half, and drops it. A finite value stays finite. */
static inline uint32_t round_with(uint32_t bits, uint32_t addend) {
    bool is_at_top = (bits & 0x7fffffffU) >= 0x7f7f0000U;
    return (is_at_top ? bits : bits + addend) & 0xffff0000U;
}

MN_EVERY_WIDTH static void round_to_nearest(size_t count, wide_bits *w) {
    MN_FOR_EACH(i, count) w[i] = round_with(w[i], 0x7fffU + (w[i] >> 16 & 1));
}

MN_EVERY_WIDTH static void round_by_chance(size_t count, uint64_t key, wide_bits *w) {
    MN_FOR_EACH(i, count) w[i] = round_with(w[i], mn_row_random_bits(key, (uint32_t)i) >> 16);
}

MN_EVERY_WIDTH static void pack(size_t count, const wide_bits *w, narrow_bits *stored) {
    MN_FOR_EACH(i, count) stored[i] = (uint16_t)(w[i] >> 16);
}

MN_EVERY_WIDTH static void unpack(size_t count, const narrow_bits *stored, wide_bits *w) {
    MN_FOR_EACH(i, count) w[i] = (uint32_t)stored[i] << 16;
}

void mn_row_form_initialize(const struct mn_row_form *form, uint64_t id, float *weights) {
    mn_row_initialize(form->table, id, weights);
    if (form->is_narrow) round_to_nearest(form->width, (wide_bits *)weights);
}

static size_t state_bytes(const struct mn_row_form *form) {
    return (form->values - form->width) * sizeof(float);
}

void mn_row_form_widen(const struct mn_row_form *form, const float *stored, bool with_state,
                       float *values) {
    unpack(form->width, (const narrow_bits *)stored, (wide_bits *)values);
    if (with_state) memcpy(values + form->width, stored + form->stored_weights, state_bytes(form));
}

static void store(const struct mn_row_form *form, const float *values, float *stored) {
    stored[form->stored_weights - 1] = 0;
    pack(form->width, (const wide_bits *)values, (narrow_bits *)stored);
    memcpy(stored + form->stored_weights, values + form->width, state_bytes(form));
}

void mn_row_form_narrow(const struct mn_row_form *form, float *values, float *stored) {
    round_to_nearest(form->width, (wide_bits *)values);
    store(form, values, stored);
}

void mn_row_form_narrow_update(const struct mn_row_form *form, uint64_t id, uint64_t iteration,
                               float *values, float *stored) {
    uint64_t key = mn_random_key(mn_random_key(form->table->seed, id), iteration);
    round_by_chance(form->width, key, (wide_bits *)values);
    store(form, values, stored);
}
