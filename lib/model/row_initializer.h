/* How a row begins. The result is the same to the bit on every CPU. */
#pragma once

#include "lib/model/row_format.h"

/* A row's first weights, which the table's seed and the id fix; and its first state. */
void mn_row_initialize(const Mn__Table *table, uint64_t id, float *weights);
void mn_row_initialize_state(const Mn__Table *table, float *row);

/* Whether no sum of squares in the row's state is negative. */
bool mn_row_state_is_sound(const Mn__Table *table, const float *row);
