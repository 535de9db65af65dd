#include "kernels/optimizers/outer_step.h"

#include <math.h>

#include "kernels/optimizers/optimizer_simd.h"

MN_EVERY_WIDTH static void scale_all(size_t count, float factor, float *x) {
    MN_FOR_EACH(i, count) {
        x[i] *= factor;
    }
}

MN_EVERY_WIDTH static void nesterov(struct mn_outer_step step, size_t count, float *restrict sum,
                                    float *restrict m) {
    float keep = 1 - step.length * (1 - step.momentum), spend = step.length * step.momentum;
    MN_FOR_EACH(i, count) {
        float d = step.scale * sum[i];
        m[i] = keep * m[i] + d;
        sum[i] = step.rate * (d + spend * m[i]);
    }
}

void mn_outer_step(const struct mn_outer_step *step, size_t count, float *sum, float *m) {
    if (step->momentum > 0)
        nesterov(*step, count, sum, m);
    else
        scale_all(count, step->rate * step->scale, sum);
}

float mn_outer_stretch(uint32_t differences, double sum_of_squares, double square_of_sum) {
    if (sum_of_squares >= square_of_sum) return sqrtf((float)differences);
    return (float)sqrt(fmax(differences * sum_of_squares / square_of_sum, 1));
}
