/* The servers' step on the mean of the workers' differences, in a job with local steps. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct mn_outer_step {
    float scale; /* makes the mean of the sum */
    float rate, momentum;
    float length; /* of the round, from 0 to 1 of a full one */
};

/* Turns `sum` into the move that is to be subtracted from the weights. With d = scale * sum and a
 * full round, it is Nesterov's: m = momentum * m + d, and move = rate * (d + momentum * m).
 *
 * A shorter round, as before a barrier, spends only its share of m. So however the steps are cut
 * into rounds, each moves the weights by rate / (1 - momentum) times its part of d in the end. */
void mn_outer_step(const struct mn_outer_step *step, size_t count, float *sum, float *m);

/* The factor that makes the mean of so many differences as long as they are themselves. It is 1
 * where they agree, and the root of their number, at most, where they are all noise. Adam's step on
 * the mean gradient is longer than the mean of its steps on the parts by about as much. */
float mn_outer_stretch(uint32_t differences, double sum_of_squares, double square_of_sum);
