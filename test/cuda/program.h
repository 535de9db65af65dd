/* Programs written op by op, to be run on the GPU and on the reference loops. */
#pragma once

#include "kernels/backend.h"
#include "support/unit.h"

#define SHAPE(...)                                                                                 \
    ((struct mn_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})

enum { MOST_OPS = 64, MOST_BUFFERS = 64 };

/* Each back end has host arrays of its own. Inputs and constants are shared. */
enum side { ON_GPU, ON_REFERENCE, SIDE_COUNT };

struct program {
    struct mn_op ops[MOST_OPS];
    size_t op_count, buffer_count, arena_bytes;
    struct mn_encoding encoding; /* for the GPU */
    const void *inputs[MOST_BUFFERS];
    struct {
        struct mn_buffer buffers[MOST_BUFFERS];
        struct mn_program program;
        struct mn_device *device;
        struct mn_executable *executable;
    } sides[SIDE_COUNT];
};

/* Seeded, so that a failure repeats. Both ends are included. */
int roll(int least, int most);

struct mn_device *open_gpu(enum mn_precision precision, bool deterministic);

struct program *program_new(void);
void program_free(struct program *program);

/* Gives the view a buffer that reaches a little past it. Weights, inputs and constants hold values
 * from -1 to 1. An output is first filled by an op, so that a stray or missing write shows. */
struct mn_tensor add_buffer(struct program *program, enum mn_buffer_kind kind,
                            struct mn_tensor view);

/* A buffer's values on the host. */
float *values_of(struct program *program, enum side side, struct mn_tensor tensor);

void add_op(struct program *program, struct mn_op op);

/* A map or a sum of `function` applied to the inputs, of which there are up to three. */
struct mn_op function_op(enum mn_op_kind kind, int function, struct mn_tensor y,
                         const struct mn_tensor *inputs);

void program_load(struct program *program, struct mn_device *gpu);
struct mn_fault program_run(struct program *program, enum side side, struct mn_step step);

/* Every output and plain gradient must agree, as mn_test_assert_close measures it. NaN matches only
 * NaN. */
void program_compare(struct program *program, const char *what, double tolerance);

/* Loads, runs two steps, compares and frees. */
void program_check(struct program *program, struct mn_device *gpu, const char *what,
                   double tolerance);
