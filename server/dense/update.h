/* Turns one chunk's gradient into new weights: the solver, and the recipe that keeps asynchronous
 * training stable. Which pushes get this far is the chunk's business. */
#pragma once

#include "lib/model/footprint.h"

/* What the recipe remembers of one piece. */
struct mn_piece_history {
    float mean_norm, norm_count; /* of its gradients */
    /* 0 while the array of Adam's first moment has that. Once it has the velocity instead, the
     * moment that stands for it is this, times the velocity, times the root of the second. */
    float moment_scale;
};

/* The arrays of one chunk that an update changes. */
struct mn_chunk_values {
    uint32_t chunk;
    size_t count;
    uint64_t first_iteration; /* where the warm-up began: the job's start, or a rollback */
    float *weights;
    float *state;                       /* mn_update_state_arrays of `count` values */
    size_t optimizer_arrays;            /* the first of those */
    struct mn_piece_history *histories; /* one for each piece */
    uint64_t *steps;                    /* likewise: its optimizer's count */
    float *damping;                     /* mn_update_damping_values of them */
};

/* Convert between the arrays held and the solver's state `index`, as a snapshot has it. */
void mn_update_read_state(const struct mn_job_rules *rules, const struct mn_chunk_values *values,
                          size_t index, float *out);
void mn_update_write_state(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                           size_t index, const float *in);

/* Fills in each piece's squared norm, or MN_ABSENT where `step` (which may be NULL) skips it.
 * Returns false, and the tensor, if one is not finite. */
bool mn_update_measure(const struct mn_layout *layout, uint32_t chunk, const Mn__Step *step,
                       const float *gradient, double *squared_norms, uint32_t *bad_tensor);
enum { MN_ABSENT = -1 };

struct mn_gradient {
    const float *values;
    const double *squared_norms; /* without a spike limit, only MN_ABSENT matters */
    float scale;                 /* on top of the step's */
    uint64_t iteration;          /* that the chunk stands at */
};

/* One optimizer step on the learned pieces. */
void mn_update_learned(const struct mn_job_rules *rules, struct mn_chunk_values *values,
                       const Mn__Step *step, const struct mn_gradient *gradient);

/* Folds one ticket's contribution to a piece into `joined`, which has the `earlier` ones of its
 * round. Both arrays are a chunk's. */
void mn_update_join(const struct mn_piece *piece, float *joined, const float *contribution,
                    size_t earlier);

/* Applies `count` joined contributions to a piece, if it is neither learned nor frozen. */
void mn_update_unlearned(const struct mn_piece *piece, struct mn_chunk_values *values,
                         const float *joined, size_t count);
