/* The arithmetic of one row. The result is the same to the bit on every CPU. */
#pragma once

#include "lib/model/row_format.h"

/* A row's first weights, which the table's seed and the id fix; and its first state. */
void mn_row_initialize(const Mn__Table *table, uint64_t id, float *weights);
void mn_row_initialize_state(const Mn__Table *table, float *row);

/* Whether no sum of squares in the row's state is negative. */
bool mn_row_state_is_sound(const Mn__Table *table, const float *row);

/* What all rows share in one update. */
struct mn_row_step {
    uint32_t method, width;
    float gradient_scale, rate, epsilon;
    float l2_decay, l1_decay;
    float keep;                       /* of the weights, under decoupled decay */
    float mean_weight, square_weight; /* of the new gradient in Adam's averages */
};

/* `count` is the number of the table's updates, this one included. */
struct mn_row_step mn_row_step_of(const Mn__Table *table, const Mn__Group *group,
                                  double gradient_scale, uint64_t count);

void mn_row_update(const struct mn_row_step *step, const float *gradient, float *row);
