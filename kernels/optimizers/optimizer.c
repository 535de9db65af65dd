/* Built without contraction into fused multiply-adds, and with sums in a fixed number of lanes:
 * that is what makes every clone give the same bits. */
#include "kernels/optimizers/optimizer.h"

#include <math.h>

#include "kernels/optimizers/optimizer_simd.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

static inline float descent(struct mn_update u, float g, float w) {
    float sign = (w > 0 ? 1.0f : 0.0f) - (w < 0 ? 1.0f : 0.0f);
    return u.gradient_scale * g + (u.l2_decay * w + u.l1_decay * sign);
}

static inline float smoothed(float move, float k, float *h, size_t i) {
    if (!h) return move;
    h[i] = k * h[i] + (1 - k) * move;
    return k * h[i] + (1 - k) * move;
}

__attribute__((always_inline)) static inline void
step_through(struct mn_update u, size_t count, const float *restrict g, float *restrict w,
             float *restrict a, float *restrict b, float *restrict h) {
    const float m = u.momentum, q = u.square_decay, e = u.epsilon, k = u.velocity_momentum;
    switch (u.optimizer) {
    case MN_OPTIMIZER_SGD:
        MN_FOR_EACH(i, count) {
            a[i] = m * a[i] + u.rate * descent(u, g[i], w[i]);
            w[i] -= a[i];
        }
        break;
    case MN_OPTIMIZER_NESTEROV:
        MN_FOR_EACH(i, count) {
            float move = u.rate * descent(u, g[i], w[i]);
            a[i] = m * a[i] + move;
            w[i] -= m * a[i] + move;
        }
        break;
    case MN_OPTIMIZER_ADAGRAD:
        MN_FOR_EACH(i, count) {
            float d = descent(u, g[i], w[i]);
            a[i] += d * d;
            w[i] -= smoothed(u.rate * (d / (sqrtf(a[i]) + e)), k, h, i);
        }
        break;
    case MN_OPTIMIZER_RMSPROP:
        MN_FOR_EACH(i, count) {
            float d = descent(u, g[i], w[i]);
            a[i] = q * a[i] + (1 - q) * (d * d);
            w[i] -= smoothed(u.rate * (d / (sqrtf(a[i]) + e)), k, h, i);
        }
        break;
    case MN_OPTIMIZER_ADADELTA:
        MN_FOR_EACH(i, count) {
            float d = descent(u, g[i], w[i]);
            a[i] = q * a[i] + (1 - q) * (d * d);
            float move = d * sqrtf((b[i] + e) / (a[i] + e));
            b[i] = q * b[i] + (1 - q) * (move * move);
            w[i] -= smoothed(u.rate * move, k, h, i);
        }
        break;
    case MN_OPTIMIZER_ADAM:
        MN_FOR_EACH(i, count) {
            float d = descent(u, g[i], w[i]);
            a[i] = m * a[i] + (1 - m) * d;
            b[i] = q * b[i] + (1 - q) * (d * d);
            w[i] -= smoothed(u.rate * ((h ? d : a[i]) / (sqrtf(b[i]) + e)), k, h, i);
        }
        break;
    }
}

/* Two calls, so that neither's loops test for a velocity. */
MN_EVERY_WIDTH static void step(struct mn_update u, size_t count, const float *g, float *w,
                                float *a, float *b) {
    if (u.velocity)
        step_through(u, count, g, w, a, b, u.velocity);
    else
        step_through(u, count, g, w, a, b, NULL);
}

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));

MN_EVERY_WIDTH static double sum_squares(size_t count, const float *x) {
    enum { LANES = 32, BLOCK = 128 * LANES };
    double total = 0;
    size_t at = 0;
    /* Floats within a block and doubles between blocks: fast, and no worse for a long array. */
    while (count - at >= LANES) {
        eight a = {0}, b = {0}, c = {0}, d = {0};
        for (size_t end = at + BLOCK; at < end && count - at >= LANES; at += LANES) {
            const eight *v = (const eight *)(x + at);
            a += v[0] * v[0], b += v[1] * v[1], c += v[2] * v[2], d += v[3] * v[3];
        }
        a = (a + b) + (c + d);
        for (size_t i = 0; i < 8; i++) total += a[i];
    }
    for (; at < count; at++) total += x[at] * x[at];
    return total;
}

MN_EVERY_WIDTH static void blend(size_t count, float keep, float *restrict y, float scale,
                                 const float *restrict x) {
    MN_FOR_EACH(i, count) {
        y[i] = keep * y[i] + scale * x[i];
    }
}

void mn_optimizer_step(const struct mn_update *update, size_t count, const float *g, float *w,
                       float *a, float *b) {
    step(*update, count, g, w, a, b);
}

double mn_squared_norm(size_t count, const float *x) {
    return sum_squares(count, x);
}

void mn_blend(size_t count, float keep, float *y, float scale, const float *x) {
    blend(count, keep, y, scale, x);
}

void mn_flush_subnormals(void) {
#if defined(__x86_64__)
    enum { FLUSH_RESULTS = 1 << 15, FLUSH_INPUTS = 1 << 6 };
    _mm_setcsr(_mm_getcsr() | FLUSH_RESULTS | FLUSH_INPUTS);
#endif
}
