/* A convolution, or one of its gradients, as an operation graph of cuDNN's, and the engines that
 * can run it. */
#pragma once

#include "kernels/cuda/gpu.h"

/* Arrays are indexed by MN_X, MN_W, MN_BIAS and MN_Y, which also stand for their gradients. */
enum { MN_CONVOLUTION_ROLES = MN_Y + 1 };

struct mn_convolution_problem {
    enum mn_op_kind kind;
    struct mn_shape shapes[MN_CONVOLUTION_ROLES];
    int alignments[MN_CONVOLUTION_ROLES]; /* in bytes */
    struct mn_stencil stencil;
    /* Every tensor is dense: channels-last, the filter too, or else row-major. A planar problem
     * gets only Winograd and FFT engines, which take no other layout. */
    bool is_planar;
    bool is_bf16; /* X, W and Y */
    bool accumulate, has_bias, relu;
};

struct mn_engines;

/* Those that suit the device's precision and determinism, the most promising first. A problem that
 * cuDNN refuses has none. */
struct mn_engines *mn_engines_find(struct mn_gpu *gpu,
                                   const struct mn_convolution_problem *problem);
void mn_engines_free(struct mn_engines *engines);
int mn_engines_count(const struct mn_engines *engines);

/* cuDNN's own number for it, which several configurations may share. */
int64_t mn_engine_id(const struct mn_engines *engines, int engine);

/* Builds the execution plan that mn_engines_queue will run. Returns false if cuDNN cannot. */
bool mn_engines_plan(struct mn_engines *engines, int engine, size_t *workspace_bytes);

void mn_engines_queue(const struct mn_engines *engines, void *const addresses[MN_CONVOLUTION_ROLES],
                      void *workspace);
