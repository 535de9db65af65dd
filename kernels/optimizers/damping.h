/* Shrinks a gradient along the few directions in which its rows are largest, found by a running
 * power iteration. Those are where the loss curves most, and so where late gradients first make the
 * weights swing. Like optimizer.h, it gives the same bits on every CPU. */
#pragma once

#include <stddef.h>

enum { MN_MOST_DAMPED_DIRECTIONS = 12 };

/* Consecutive values of a matrix, which may begin and end within a row. */
struct mn_damping {
    size_t count, row_length, first_column;
    float weight;      /* how much this gradient says about the directions */
    float least_kept;  /* of any direction */
    float *memory;     /* mn_damping_values of them, zeros at first */
    size_t directions; /* 4, 6 or the most */
};

size_t mn_damping_values(size_t row_length, size_t directions);

/* With s[j] the rows' mean square along direction j, keeps s[last] / s[j] of each component.
 * `damped` may be `gradient` itself. */
void mn_damp(const struct mn_damping *damping, const float *gradient, float *damped);
