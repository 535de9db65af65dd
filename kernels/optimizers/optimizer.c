/* Built without contraction into fused multiply-adds, and with sums in a fixed number of lanes:
 * that is what makes every clone give the same bits. Where two frameworks round one formula
 * differently, each has its own kernel.
 *
 * In the formulas, g is the gradient, w the weights, and a, b and c the arrays of state; m is the
 * momentum, q the square decay and e the epsilon. */
#include "kernels/optimizers/optimizer.h"

#include <assert.h>
#include <math.h>

#include "kernels/optimizers/optimizer_simd.h"
#include "kernels/optimizers/recipe.h"
#include "lib/base/memory.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

/* A flag that reaches one of these is a constant there, so no loop tests it. */
#define SPECIALISED __attribute__((always_inline)) static inline

/* Begins a kernel for tensors. Its body sees the step `s` and the constant `has_velocity`. */
#define TENSOR_KERNEL(name)                                                                        \
    SPECIALISED void name##_body(const struct mn_tensor_step *s, bool has_velocity);               \
    MN_EVERY_WIDTH static void name(const struct mn_tensor_step *s) {                              \
        if (s->velocity)                                                                           \
            name##_body(s, true);                                                                  \
        else                                                                                       \
            name##_body(s, false);                                                                 \
    }                                                                                              \
    SPECIALISED void name##_body(const struct mn_tensor_step *s, bool has_velocity)

/* A step's arrays, and its numbers in single precision. */
struct pass {
    const float *g;
    float *w, *a, *b, *c, *velocity;
    float rate, keep, gradient_scale, l2_decay, l1_decay;
    float m, q, e, velocity_momentum;
    float worker_share, first_move, later_share; /* see `release` */
    float square_intake; /* 1 - q for PyTorch: a float q has lost most of that */
};

SPECIALISED struct pass pass_of(const struct mn_tensor_step *s, double rate_factor) {
    const struct monsoon_group *n = &s->numbers;
    float k = s->velocity_momentum,
          first_move = s->velocity ? mn_recipe_first_move(s->workers, k) : 1;
    return (struct pass){.g = s->gradient,
                         .w = s->weights,
                         .a = s->state[0],
                         .b = s->state[1],
                         .c = s->state[2],
                         .velocity = s->velocity,
                         .rate = (float)(n->rate * rate_factor) * s->rate_scale,
                         .keep = n->decouples_decay ? (float)(1 - n->rate * n->l2_decay) : 1,
                         .gradient_scale = n->maximizes ? -s->gradient_scale : s->gradient_scale,
                         .l2_decay = n->decouples_decay ? 0 : (float)n->l2_decay,
                         .l1_decay = (float)n->l1_decay,
                         .m = (float)n->momentum,
                         .q = (float)n->square_decay,
                         .e = (float)n->epsilon,
                         .velocity_momentum = s->velocity_momentum,
                         .worker_share = s->velocity ? 1 / (float)s->workers : 1,
                         .first_move = first_move,
                         .later_share = 1 - first_move * (1 - k),
                         .square_intake = (float)(1 - n->square_decay)};
}

/* d = gradient_scale g + l2_decay w + l1_decay sign(w) */
SPECIALISED float descent(struct pass p, size_t i) {
    float w = p.w[i], sign = (w > 0 ? 1.0f : 0.0f) - (w < 0 ? 1.0f : 0.0f);
    return p.gradient_scale * p.g[i] + (p.l2_decay * w + p.l1_decay * sign);
}

/* Passes x through the velocity h, whose momentum is k, and gives what moves the weights now. In
 * all that is x / (1 - k). With one worker it is Nesterov's h = k h + x, and then k h + x. */
SPECIALISED float release(struct pass p, size_t i, float x) {
    float h = p.velocity[i];
    p.velocity[i] = h + p.worker_share * (x - (1 - p.velocity_momentum) * h);
    return p.first_move * x + p.later_share * h;
}

/* w = keep w - rate u. A velocity spreads the move out, and is a mean of such moves. */
SPECIALISED void move(struct pass p, bool has_velocity, size_t i, float u) {
    if (has_velocity) u = release(p, i, (1 - p.velocity_momentum) * u);
    p.w[i] = p.keep * p.w[i] - p.rate * u;
}

/* The recipe's momentum takes the place of SGD's own, at a rate that keeps the pace. */
SPECIALISED struct pass sgd_pass_of(const struct mn_tensor_step *s, bool has_velocity) {
    if (!has_velocity) return pass_of(s, 1);
    return pass_of(s, mn_recipe_rate_scale(s->velocity_momentum, (float)s->numbers.momentum));
}

/* a += d d;  u = d / (sqrt(a) + e) */
SPECIALISED void adagrad_loop(struct pass p, bool has_velocity, size_t count) {
    MN_FOR_EACH(i, count) {
        float d = descent(p, i), a = p.a[i] + d * d;
        p.a[i] = a;
        move(p, has_velocity, i, d / (sqrtf(a) + p.e));
    }
}

/* Caffe's solvers */

/* a = m a + rate d;  w -= a, or in Nesterov's form w -= m a + rate d */
SPECIALISED void caffe_momentum_loop(struct pass p, bool is_nesterov, size_t count) {
    MN_FOR_EACH(i, count) {
        float distance = p.rate * descent(p, i), a = p.m * p.a[i] + distance;
        p.a[i] = a;
        p.w[i] -= is_nesterov ? p.m * a + distance : a;
    }
}

SPECIALISED void caffe_step(const struct mn_tensor_step *s, bool has_velocity, bool is_nesterov) {
    struct pass p = sgd_pass_of(s, has_velocity);
    if (!has_velocity) {
        caffe_momentum_loop(p, is_nesterov, s->count);
        return;
    }
    MN_FOR_EACH(i, s->count) p.w[i] -= release(p, i, p.rate * descent(p, i));
}

TENSOR_KERNEL(caffe_sgd) {
    caffe_step(s, has_velocity, false);
}

TENSOR_KERNEL(caffe_nesterov) {
    caffe_step(s, has_velocity, true);
}

TENSOR_KERNEL(caffe_adagrad) {
    adagrad_loop(pass_of(s, 1), has_velocity, s->count);
}

/* a = q a + (1 - q) d d;  u = d / (sqrt(a) + e) */
TENSOR_KERNEL(caffe_rmsprop) {
    struct pass p = pass_of(s, 1);
    MN_FOR_EACH(i, s->count) {
        float d = descent(p, i), a = p.q * p.a[i] + (1 - p.q) * (d * d);
        p.a[i] = a;
        move(p, has_velocity, i, d / (sqrtf(a) + p.e));
    }
}

/* a = q a + (1 - q) d d;  u = d sqrt((b + e) / (a + e));  b = q b + (1 - q) u u */
TENSOR_KERNEL(caffe_adadelta) {
    struct pass p = pass_of(s, has_velocity ? mn_recipe_adadelta_rate_scale(s->workers) : 1);
    MN_FOR_EACH(i, s->count) {
        float d = descent(p, i), a = p.q * p.a[i] + (1 - p.q) * (d * d);
        float u = d * sqrtf((p.b[i] + p.e) / (a + p.e));
        p.a[i] = a;
        p.b[i] = p.q * p.b[i] + (1 - p.q) * (u * u);
        move(p, has_velocity, i, u);
    }
}

/* a = m a + (1 - m) d;  b = q b + (1 - q) d d;  u = a / (sqrt(b) + e), with both biases corrected
 * in the rate. A velocity takes the place of a, and the moves that it sums are corrected already.
 */
TENSOR_KERNEL(caffe_adam) {
    double t = (double)s->iteration + 1, root = sqrt(1 - pow(s->numbers.square_decay, t));
    struct pass p = pass_of(s, has_velocity ? 1 : root / (1 - pow(s->numbers.momentum, t)));
    float correction = (float)root;
    MN_FOR_EACH(i, s->count) {
        float d = descent(p, i), b = p.q * p.b[i] + (1 - p.q) * (d * d);
        float a = has_velocity ? correction * d : p.m * p.a[i] + (1 - p.m) * d;
        if (!has_velocity) p.a[i] = a;
        p.b[i] = b;
        move(p, has_velocity, i, a / (sqrtf(b) + p.e));
    }
}

static bool caffe_adam_accepts(const struct monsoon_group *numbers) {
    return fabs(numbers->momentum) < 1 && fabs(numbers->square_decay) <= 1;
}

/* PyTorch's optimizers */

/* a = m a + intake d;  u = a, or in Nesterov's form u = d + m a */
SPECIALISED void momentum_loop(struct pass p, float intake, bool is_nesterov, size_t count) {
    MN_FOR_EACH(i, count) {
        float d = descent(p, i), a = p.m * p.a[i] + intake * d;
        p.a[i] = a;
        move(p, false, i, is_nesterov ? d + p.m * a : a);
    }
}

/* With no momentum, u = d. PyTorch does not dampen the gradient that starts a momentum. */
TENSOR_KERNEL(sgd) {
    struct pass p = sgd_pass_of(s, has_velocity);
    bool has_momentum = s->numbers.momentum != 0;
    if (!has_momentum && !has_velocity) {
        MN_FOR_EACH(i, s->count) move(p, false, i, descent(p, i));
        return;
    }
    bool has_started = (*s->steps)++ > 0 || has_velocity;
    float intake = has_momentum && has_started ? (float)(1 - s->numbers.dampening) : 1;
    if (has_velocity) {
        MN_FOR_EACH(i, s->count) move(p, false, i, release(p, i, intake * descent(p, i)));
    } else if (s->numbers.is_nesterov) {
        momentum_loop(p, intake, true, s->count);
    } else {
        momentum_loop(p, intake, false, s->count);
    }
}

TENSOR_KERNEL(adagrad) {
    double earlier_steps = (double)(*s->steps)++;
    adagrad_loop(pass_of(s, 1 / (1 + earlier_steps * s->numbers.rate_decay)), has_velocity,
                 s->count);
}

/* a = q a + (1 - q) d d;  u = d / (sqrt(a) + e). If centered, c += (1 - q) (d - c), and a - c c is
 * under the root. With momentum, b = m b + u and u = b; a velocity takes the place of b. */
SPECIALISED void rmsprop_loop(struct pass p, bool has_velocity, bool has_momentum, bool is_centered,
                              size_t count) {
    MN_FOR_EACH(i, count) {
        float d = descent(p, i), square = p.q * p.a[i] + p.square_intake * d * d;
        p.a[i] = square;
        if (is_centered) {
            float c = p.c[i] + p.square_intake * (d - p.c[i]);
            p.c[i] = c;
            square -= c * c;
            square = square > 0 ? square : 0; /* rounding must not put NaN into the weights */
        }
        float u = d / (sqrtf(square) + p.e);
        if (has_momentum) p.b[i] = p.m * p.b[i] + u;
        move(p, has_velocity, i, has_momentum && !has_velocity ? p.b[i] : u);
    }
}

TENSOR_KERNEL(rmsprop) {
    double momentum = s->numbers.momentum;
    /* The velocity is a mean of moves, where the momentum that it replaces is a sum. */
    struct pass p = pass_of(s, has_velocity && momentum < 1 ? 1 / (1 - momentum) : 1);
    bool is_centered = s->numbers.is_centered && p.c;
    if (momentum > 0 && is_centered)
        rmsprop_loop(p, has_velocity, true, true, s->count);
    else if (momentum > 0)
        rmsprop_loop(p, has_velocity, true, false, s->count);
    else if (is_centered)
        rmsprop_loop(p, has_velocity, false, true, s->count);
    else
        rmsprop_loop(p, has_velocity, false, false, s->count);
}

/* a += (1 - m) (d - a);  b = q b + (1 - q) d d;  u = a / (sqrt(b) + e), with both biases corrected.
 * AMSGrad has c = max(c, b) under the root. A velocity takes the place of a. */
SPECIALISED void adam_loop(const struct mn_tensor_step *s, bool has_velocity, bool is_amsgrad,
                           bool keeps_moves) {
    double t = (double)++*s->steps, momentum = s->numbers.momentum;
    struct pass p = pass_of(s, has_velocity ? 1 : 1 / (1 - pow(momentum, t)));
    float intake = (float)(1 - momentum), *moves = s->moves;
    float root_scale = (float)(1 / sqrt(1 - pow(s->numbers.square_decay, t)));
    MN_FOR_EACH(i, s->count) {
        float d = descent(p, i), a = has_velocity ? d : p.a[i] + intake * (d - p.a[i]);
        float square = p.q * p.b[i] + p.square_intake * d * d;
        if (!has_velocity) p.a[i] = a;
        p.b[i] = square;
        if (is_amsgrad) p.c[i] = square = p.c[i] > square ? p.c[i] : square;
        float u = a / (root_scale * sqrtf(square) + p.e);
        if (keeps_moves)
            moves[i] = u;
        else
            move(p, has_velocity, i, u);
    }
}

TENSOR_KERNEL(adam) {
    if (has_velocity && s->moves)
        adam_loop(s, true, false, true);
    else
        adam_loop(s, has_velocity, false, false);
}

TENSOR_KERNEL(amsgrad) {
    if (has_velocity && s->moves)
        adam_loop(s, true, true, true);
    else
        adam_loop(s, has_velocity, true, false);
}

/* Damping mixes the moves of a row, but a weight whose gradient is masked must stay where it is. */
MN_EVERY_WIDTH static void take_moves(const struct mn_tensor_step *s) {
    assert(s->velocity);
    struct pass p = pass_of(s, 1);
    const float *moves = s->moves;
    MN_FOR_EACH(i, s->count) {
        float u = moves[i];
        move(p, true, i, descent(p, i) != 0 ? u : 0);
    }
}

void mn_optimizer_take_moves(const struct mn_tensor_step *step) {
    take_moves(step);
}

static bool adam_accepts(const struct monsoon_group *numbers) {
    return fabs(numbers->momentum) < 1 && numbers->square_decay >= 0 && numbers->square_decay < 1;
}

/* Methods for rows, with the arithmetic of PyTorch's sparse optimizers */

/* Begins a kernel for a row. Its body sees the step `u`, the gradient `g` and the row `w`. */
#define ROW_KERNEL(name)                                                                           \
    SPECIALISED void name##_body(struct mn_row_step u, const float *restrict g, float *w);         \
    MN_EVERY_WIDTH static void name(const struct mn_row_step *step, const float *g, float *w) {    \
        name##_body(*step, g, w);                                                                  \
    }                                                                                              \
    SPECIALISED void name##_body(struct mn_row_step u, const float *restrict g, float *w)

SPECIALISED float row_descent(struct mn_row_step u, float g, float w) {
    return u.gradient_scale * g + u.coupled_decay * w;
}

/* With no epsilon, a value that has only had zero gradients would give 0 / 0. */
SPECIALISED float ratio(float above, float below) {
    return below > 0 ? above / below : 0;
}

ROW_KERNEL(sgd_row) {
    MN_FOR_EACH(i, u.width) w[i] = u.keep * w[i] - u.rate * row_descent(u, g[i], w[i]);
}

ROW_KERNEL(adagrad_row) {
    float *a = w + u.width;
    MN_FOR_EACH(i, u.width) {
        float d = row_descent(u, g[i], w[i]), squares = a[i] + d * d;
        a[i] = squares;
        w[i] = u.keep * w[i] - u.rate * ratio(d, sqrtf(squares) + u.epsilon);
    }
}

/* One sum for the whole row, which grows by the mean of d d. */
ROW_KERNEL(row_wise_adagrad_row) {
    enum { LANES = 16 };
    float lanes[LANES] = {0}, sum = 0, *a = w + u.width;
    size_t at = 0;
    for (; at + LANES <= u.width; at += LANES) {
        MN_FOR_EACH(i, LANES) {
            float d = row_descent(u, g[at + i], w[at + i]);
            lanes[i] += d * d;
        }
    }
    for (; at < u.width; at++) sum += row_descent(u, g[at], w[at]) * row_descent(u, g[at], w[at]);
    for (size_t i = 0; i < LANES; i++) sum += lanes[i];
    *a += sum / (float)u.width;
    u.rate = ratio(u.rate, sqrtf(*a) + u.epsilon);
    sgd_row_body(u, g, w);
}

static double adagrad_row_rate(const struct monsoon_group *numbers, double steps) {
    return numbers->rate / (1 + (steps - 1) * numbers->rate_decay);
}

ROW_KERNEL(adam_row) {
    float *a = w + u.width, *b = a + u.width;
    MN_FOR_EACH(i, u.width) {
        float d = row_descent(u, g[i], w[i]), mean = a[i] + (d - a[i]) * u.mean_weight;
        float square = b[i] + (d * d - b[i]) * u.square_weight;
        a[i] = mean;
        b[i] = square;
        w[i] = u.keep * w[i] - u.rate * ratio(mean, sqrtf(square) + u.epsilon);
    }
}

static double adam_row_rate(const struct monsoon_group *numbers, double steps) {
    return numbers->rate *
           (sqrt(1 - pow(numbers->square_decay, steps)) / (1 - pow(numbers->momentum, steps)));
}

/* FTRL-proximal: the rate is its alpha, and epsilon its beta. */
ROW_KERNEL(ftrl_row) {
    float *z = w + u.width, *n = z + u.width;
    if (u.rate <= 0) return;
    MN_FOR_EACH(i, u.width) {
        float d = u.gradient_scale * g[i], squares = n[i] + d * d, root = sqrtf(squares);
        float sum = z[i] + (d - (root - sqrtf(n[i])) / u.rate * w[i]);
        float weight =
            ratio(copysignf(u.l1_decay, sum) - sum, (u.epsilon + root) / u.rate + u.l2_decay);
        z[i] = sum;
        n[i] = squares;
        w[i] = fabsf(sum) > u.l1_decay ? weight : 0;
    }
}

/* clang-format off */
static const struct mn_optimizer optimizers[] = {
    [MONSOON_CAFFE_SGD] = {.has_momentum = true, .needs_spike_limit = true,
        .step = caffe_sgd, .state_arrays = 1},
    [MONSOON_CAFFE_NESTEROV] = {.has_momentum = true, .needs_spike_limit = true,
        .step = caffe_nesterov, .state_arrays = 1},
    [MONSOON_CAFFE_ADAGRAD] = {.is_adaptive = true,
        .step = caffe_adagrad, .state_arrays = 1},
    [MONSOON_CAFFE_RMSPROP] = {.is_adaptive = true,
        .step = caffe_rmsprop, .state_arrays = 1},
    [MONSOON_CAFFE_ADADELTA] = {.is_adaptive = true, .needs_spike_limit = true,
        .step = caffe_adadelta, .state_arrays = 2},
    [MONSOON_CAFFE_ADAM] = {.has_momentum = true, .is_adaptive = true, .has_first_moment = true,
        .accepts = caffe_adam_accepts,
        .step = caffe_adam, .state_arrays = 2},

    [MONSOON_SGD] = {.uses_groups = true, .needs_spike_limit = true,
        .step = sgd,
        .update_row = sgd_row},
    [MONSOON_MOMENTUM_SGD] = {.uses_groups = true, .has_momentum = true, .needs_spike_limit = true,
        .step = sgd, .state_arrays = 1, .steps_export = MN_STEPS_AS_STARTED},
    [MONSOON_ADAGRAD] = {.uses_groups = true, .is_adaptive = true,
        .step = adagrad, .state_arrays = 1, .steps_export = MN_STEPS_AS_ARRAY,
        .update_row = adagrad_row, .row_arrays = 1, .takes_initial_state = true,
        .row_rate = adagrad_row_rate},
    [MONSOON_RMSPROP] = {.uses_groups = true, .is_adaptive = true,
        .step = rmsprop, .state_arrays = 1},
    [MONSOON_FULL_RMSPROP] = {.uses_groups = true, .has_momentum = true, .is_adaptive = true,
        .step = rmsprop, .state_arrays = 3},
    [MONSOON_ADAM] = {.uses_groups = true, .has_momentum = true, .is_adaptive = true,
        .has_first_moment = true, .damps_moves = true, .accepts = adam_accepts,
        .step = adam, .state_arrays = 2, .steps_export = MN_STEPS_AS_ARRAY,
        .update_row = adam_row, .row_arrays = 2, .row_rate = adam_row_rate},
    [MONSOON_AMSGRAD] = {.uses_groups = true, .has_momentum = true, .is_adaptive = true,
        .has_first_moment = true, .damps_moves = true, .accepts = adam_accepts,
        .step = amsgrad, .state_arrays = 3, .steps_export = MN_STEPS_AS_ARRAY},

    [MONSOON_ROW_ADAGRAD] = {.uses_groups = true,
        .update_row = row_wise_adagrad_row, .row_scalars = 1, .takes_initial_state = true,
        .row_rate = adagrad_row_rate},
    [MONSOON_FTRL] = {.uses_groups = true,
        .update_row = ftrl_row, .row_arrays = 2, .takes_initial_state = true},
};
/* clang-format on */

const struct mn_optimizer *mn_optimizer_of(uint32_t method) {
    return method < MN_COUNT(optimizers) ? &optimizers[method] : NULL;
}

struct mn_row_step mn_optimizer_row_step(const struct mn_optimizer *optimizer,
                                         const struct monsoon_group *numbers, uint32_t width,
                                         double gradient_scale, uint64_t steps) {
    double rate = optimizer->row_rate ? optimizer->row_rate(numbers, (double)steps) : numbers->rate;
    return (struct mn_row_step){
        .update = optimizer->update_row,
        .width = width,
        .gradient_scale = (float)(numbers->maximizes ? -gradient_scale : gradient_scale),
        .rate = (float)rate,
        .epsilon = (float)numbers->epsilon,
        .l2_decay = (float)numbers->l2_decay,
        .l1_decay = (float)numbers->l1_decay,
        .coupled_decay = numbers->decouples_decay ? 0 : (float)numbers->l2_decay,
        .keep = numbers->decouples_decay ? (float)(1 - numbers->rate * numbers->l2_decay) : 1,
        .mean_weight = (float)(1 - numbers->momentum),
        .square_weight = (float)(1 - numbers->square_decay),
    };
}

void mn_optimizer_export_steps(const struct mn_optimizer *optimizer, size_t index, uint64_t steps,
                               size_t count, float *values) {
    if (optimizer->steps_export == MN_STEPS_AS_ARRAY && index == optimizer->state_arrays)
        for (size_t i = 0; i < count; i++) values[i] = (float)steps;
    if (optimizer->steps_export != MN_STEPS_AS_STARTED || index != 0 || steps == 0) return;
    for (size_t i = 0; i < count; i++)
        if (values[i] != 0) return;
    values[0] = -0.0f;
}

void mn_optimizer_import_steps(const struct mn_optimizer *optimizer, size_t index, uint64_t *steps,
                               size_t count, const float *values) {
    if (optimizer->steps_export == MN_STEPS_AS_ARRAY && index == optimizer->state_arrays)
        *steps = values[0] > 0 ? (uint64_t)MN_MIN(values[0], 0x1p63f) : 0;
    if (optimizer->steps_export != MN_STEPS_AS_STARTED || index != 0) return;
    *steps = 0;
    for (size_t i = 0; i < count && !*steps; i++) *steps = values[i] != 0 || signbit(values[i]);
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
