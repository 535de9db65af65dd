/* The servers' arithmetic. Each call is one fused pass, in the widest vectors that the CPU has;
 * the result is the same to the bit on every CPU. Arrays must not overlap. */
#pragma once

#include <stddef.h>

/* With d = gradient_scale * g + l2_decay * w + l1_decay * sign(w), m the momentum,
 * q the square decay and e the epsilon: */
enum mn_optimizer {
    MN_OPTIMIZER_SGD,      /* a = m a + rate d;  w -= a */
    MN_OPTIMIZER_NESTEROV, /* a = m a + rate d;  w -= m a + rate d */
    MN_OPTIMIZER_ADAGRAD,  /* a += d d;  w -= rate d / (sqrt(a) + e) */
    MN_OPTIMIZER_RMSPROP,  /* a = q a + (1 - q) d d;  w -= rate d / (sqrt(a) + e) */
    /* a = q a + (1 - q) d d;  u = d sqrt((b + e) / (a + e));  b = q b + (1 - q) u u;  w -= rate u
     */
    MN_OPTIMIZER_ADADELTA,
    /* a = m a + (1 - m) d;  b = q b + (1 - q) d d;  w -= rate a / (sqrt(b) + e) */
    MN_OPTIMIZER_ADAM,
};

struct mn_update {
    enum mn_optimizer optimizer;
    float rate, momentum, square_decay, epsilon;
    float gradient_scale, l2_decay, l1_decay;
    /* For the four adaptive optimizers, or NULL. Their move u goes through Nesterov's momentum k:
     * h = k h + (1 - k) u;  w -= k h + (1 - k) u. Adam then moves by d in place of a. */
    float *velocity; /* h */
    float velocity_momentum;
};

/* `b` is NULL for optimizers with one array of state. */
void mn_optimizer_step(const struct mn_update *update, size_t count, const float *g, float *w,
                       float *a, float *b);

/* Not finite if any value is not, or is too large to square. */
double mn_squared_norm(size_t count, const float *x);

/* y = keep * y + scale * x */
void mn_blend(size_t count, float keep, float *y, float scale, const float *x);

/* Makes this thread treat subnormal numbers as zero. The momentum of a dead unit decays into them,
 * and some CPUs are a hundred times slower there. */
void mn_flush_subnormals(void);
