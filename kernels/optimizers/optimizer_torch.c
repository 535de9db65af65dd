/* Built as optimizer.c is, and for the same reason. */
#include "kernels/optimizers/optimizer_torch.h"

#include <math.h>

#include "kernels/optimizers/optimizer_simd.h"

/* A flag that reaches one of these is a constant there, so no loop tests it. */
#define SPECIALISED __attribute__((always_inline)) static inline

SPECIALISED float descent(struct mn_torch_update u, float g, float w) {
    float sign = (w > 0 ? 1.0f : 0.0f) - (w < 0 ? 1.0f : 0.0f);
    return u.gradient_scale * g + (u.l2_decay * w + u.l1_decay * sign);
}

SPECIALISED void move(struct mn_torch_update u, bool has_velocity, float *w, size_t i, float by) {
    float k = u.velocity_momentum, distance = u.rate * by;
    if (has_velocity) {
        u.velocity[i] = k * u.velocity[i] + (1 - k) * distance;
        distance = k * u.velocity[i] + (1 - k) * distance;
    }
    w[i] = u.keep * w[i] - distance;
}

SPECIALISED void momentum(struct mn_torch_update u, bool is_nesterov, size_t count, const float *g,
                          float *w) {
    MN_FOR_EACH(i, count) {
        float d = descent(u, g[i], w[i]), a = u.momentum * u.a[i] + u.intake * d;
        u.a[i] = a;
        move(u, false, w, i, is_nesterov ? d + u.momentum * a : a);
    }
}

SPECIALISED void adagrad(struct mn_torch_update u, bool has_velocity, size_t count, const float *g,
                         float *w) {
    MN_FOR_EACH(i, count) {
        float d = descent(u, g[i], w[i]), a = u.a[i] + d * d;
        u.a[i] = a;
        move(u, has_velocity, w, i, d / (sqrtf(a) + u.epsilon));
    }
}

SPECIALISED void rmsprop(struct mn_torch_update u, bool has_velocity, bool has_b, bool has_c,
                         size_t count, const float *g, float *w) {
    MN_FOR_EACH(i, count) {
        float d = descent(u, g[i], w[i]);
        float square = u.square_decay * u.a[i] + u.square_intake * d * d;
        u.a[i] = square;
        if (has_c) {
            float c = u.c[i] + u.square_intake * (d - u.c[i]);
            u.c[i] = c;
            square -= c * c;
            square = square > 0 ? square : 0; /* rounding must not put NaN into the weights */
        }
        float by = d / (sqrtf(square) + u.epsilon);
        if (has_b) u.b[i] = u.momentum * u.b[i] + by;
        move(u, has_velocity, w, i, has_b && !has_velocity ? u.b[i] : by);
    }
}

SPECIALISED void adam(struct mn_torch_update u, bool has_velocity, bool has_c, size_t count,
                      const float *g, float *w) {
    MN_FOR_EACH(i, count) {
        float d = descent(u, g[i], w[i]), a = u.a[i] + u.intake * (d - u.a[i]);
        float square = u.square_decay * u.b[i] + u.square_intake * d * d;
        u.a[i] = a;
        u.b[i] = square;
        if (has_c) u.c[i] = square = u.c[i] > square ? u.c[i] : square;
        move(u, has_velocity, w, i,
             (has_velocity ? d : a) / (u.root_scale * sqrtf(square) + u.epsilon));
    }
}

SPECIALISED void adaptive(struct mn_torch_update u, bool has_velocity, size_t count, const float *g,
                          float *w) {
    if (u.optimizer == MN_TORCH_ADAGRAD)
        adagrad(u, has_velocity, count, g, w);
    else if (u.optimizer == MN_TORCH_ADAM && u.c)
        adam(u, has_velocity, true, count, g, w);
    else if (u.optimizer == MN_TORCH_ADAM)
        adam(u, has_velocity, false, count, g, w);
    else if (u.b && u.c)
        rmsprop(u, has_velocity, true, true, count, g, w);
    else if (u.b)
        rmsprop(u, has_velocity, true, false, count, g, w);
    else if (u.c)
        rmsprop(u, has_velocity, false, true, count, g, w);
    else
        rmsprop(u, has_velocity, false, false, count, g, w);
}

MN_EVERY_WIDTH static void step(struct mn_torch_update u, size_t count, const float *g, float *w) {
    if (u.optimizer == MN_TORCH_SGD) {
        MN_FOR_EACH(i, count) {
            move(u, false, w, i, descent(u, g[i], w[i]));
        }
    } else if (u.optimizer == MN_TORCH_MOMENTUM) {
        momentum(u, false, count, g, w);
    } else if (u.optimizer == MN_TORCH_NESTEROV) {
        momentum(u, true, count, g, w);
    } else if (u.velocity) {
        adaptive(u, true, count, g, w);
    } else {
        adaptive(u, false, count, g, w);
    }
}

void mn_torch_step(const struct mn_torch_update *update, size_t count, const float *g, float *w) {
    step(*update, count, g, w);
}
