/* PyTorch's optimizers, on the terms of optimizer.h: one fused pass, the same bits on every CPU. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* With d = gradient_scale * g + l2_decay * w + l1_decay * sign(w), m the momentum, q the square
 * decay and e the epsilon, each sets w = keep * w - rate * u. */
enum mn_torch_optimizer {
    MN_TORCH_SGD,      /* u = d */
    MN_TORCH_MOMENTUM, /* a = m a + intake d;  u = a */
    MN_TORCH_NESTEROV, /* a = m a + intake d;  u = d + m a */
    MN_TORCH_ADAGRAD,  /* a += d d;  u = d / (sqrt(a) + e) */
    /* a = q a + (1 - q) d d;  u = d / (sqrt(a) + e). With c: c += (1 - q) (d - c), and a - c c is
     * under the root. With b: b = m b + u, and u = b. */
    MN_TORCH_RMSPROP,
    /* a += intake (d - a);  b = q b + (1 - q) d d;  u = a / (root_scale sqrt(b) + e). With c:
     * c = max(c, b), and c is under the root. */
    MN_TORCH_ADAM,
};

struct mn_torch_update {
    enum mn_torch_optimizer optimizer;
    float rate, keep, momentum, intake, epsilon, root_scale;
    float square_decay, square_intake; /* q, and 1 - q: a float q has lost most of that */
    float gradient_scale, l2_decay, l1_decay;
    float *a, *b, *c; /* NULL where not used */
    /* As in struct mn_update. It takes the place of Adam's a and RMSprop's b, which are kept up. */
    float *velocity;
    float velocity_momentum;
};

void mn_torch_step(const struct mn_torch_update *update, size_t count, const float *g, float *w);
