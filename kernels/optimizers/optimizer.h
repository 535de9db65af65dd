/* All optimizer arithmetic: Caffe's solvers, PyTorch's optimizers, and the methods for tables'
 * rows. Each enum monsoon_method has a descriptor, and code elsewhere asks that instead of the
 * enum.
 *
 * A kernel is one fused pass, in the widest vectors that the CPU has. Its result is the same to the
 * bit on every CPU, so that a follower stays equal to its primary. Arrays must not overlap. */
#pragma once

#include "client/monsoon.h"

enum { MN_MAX_STATE_ARRAYS = 3 };

/* One step on consecutive values of a tensor. */
struct mn_tensor_step {
    struct monsoon_group numbers; /* the momentum is 0 unless the optimizer has one */
    float rate_scale;             /* the tensor's; only Caffe's solvers have one */
    float gradient_scale;
    uint64_t iteration; /* the job's earlier ones, by which Caffe's Adam corrects its bias */

    size_t count;
    const float *gradient;
    float *weights;
    float *state[MN_MAX_STATE_ARRAYS]; /* NULL past the optimizer's own */
    uint64_t *steps;                   /* earlier ones; an optimizer that needs this counts it up */

    /* Under the recipe for asynchronous training, the momentum that all workers share; or else
     * NULL. It is the mean of what they would have if each kept its own, so a push moves it by only
     * its worker's share. It replaces SGD's momentum and Adam's first moment, and may then be
     * `state[0]`. */
    float *velocity;
    float velocity_momentum;
    uint32_t workers;
    /* Or NULL. Only with a velocity, and for an optimizer that `damps_moves`: the step then leaves
     * the weights alone, and puts here how far they are to move at a rate of 1. */
    float *moves;
};

/* What all rows of a table share in one step. */
struct mn_row_step {
    /* `row` is the weights, and then their state. */
    void (*update)(const struct mn_row_step *step, const float *gradient, float *row);
    uint32_t width;
    float gradient_scale, rate, epsilon;
    float l2_decay, l1_decay;
    float coupled_decay, keep;        /* the L2 decay on the gradient, or else on the weights */
    float mean_weight, square_weight; /* of the new gradient in Adam's averages */
};

/* The count of steps is an integer, but the state that users and checkpoints get is arrays of
 * floats alone. monsoon.h documents these ways in which it shows there. */
enum mn_steps_export {
    MN_STEPS_NOT_EXPORTED,
    MN_STEPS_AS_ARRAY,  /* PyTorch's `step`: one more array, with the count in every value */
    MN_STEPS_AS_STARTED /* only whether there was any: the momentum then is not all +0 */
};

struct mn_optimizer {
    bool uses_groups;  /* its numbers come from a step's groups, and not from the step itself */
    bool has_momentum; /* it reads that number */
    bool is_adaptive;  /* it has more state than a momentum, and needs that under the recipe too */
    bool has_first_moment;  /* its arrays begin with Adam's two */
    bool needs_spike_limit; /* nothing bounds the length of its steps */
    bool damps_moves;       /* damping is for its moves, and not for its gradient */
    bool (*accepts)(const struct monsoon_group *numbers); /* NULL: any that are finite */

    /* For tensors; NULL if it is for tables alone. */
    void (*step)(const struct mn_tensor_step *step);
    uint32_t state_arrays;
    enum mn_steps_export steps_export;

    /* For tables; NULL if it is for tensors alone. A row's state is so many arrays of its width,
     * then so many single values. It ends with the sums of squares, if there are any. */
    void (*update_row)(const struct mn_row_step *step, const float *gradient, float *row);
    uint32_t row_arrays, row_scalars;
    bool takes_initial_state; /* the table's, for those sums; otherwise they start at 0 */
    double (*row_rate)(const struct monsoon_group *numbers, double steps); /* NULL: as given */
};

/* NULL unless `method` is an enum monsoon_method. */
const struct mn_optimizer *mn_optimizer_of(uint32_t method);

/* Ends a step that has `moves`, which may have been damped since. */
void mn_optimizer_take_moves(const struct mn_tensor_step *step);

/* `steps` includes this one. */
struct mn_row_step mn_optimizer_row_step(const struct mn_optimizer *optimizer,
                                         const struct monsoon_group *numbers, uint32_t width,
                                         double gradient_scale, uint64_t steps);

/* Write the count of steps into `count` values of the exported array `index`, and read it back.
 * Both do nothing if that is not the array where it shows. A count above 2^24 leaves rounded. */
void mn_optimizer_export_steps(const struct mn_optimizer *optimizer, size_t index, uint64_t steps,
                               size_t count, float *values);
void mn_optimizer_import_steps(const struct mn_optimizer *optimizer, size_t index, uint64_t *steps,
                               size_t count, const float *values);

/* Not finite if any value is not, or is too large to square. */
double mn_squared_norm(size_t count, const float *x);

/* y = keep * y + scale * x */
void mn_blend(size_t count, float keep, float *y, float scale, const float *x);

/* Makes this thread treat subnormal numbers as zero. The momentum of a dead unit decays into them,
 * and some CPUs are a hundred times slower there. */
void mn_flush_subnormals(void);
