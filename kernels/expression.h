/* Element-wise mathematics, written once for C and CUDA. An expression is a short list of
 * instructions; instruction i defines value i from earlier values, and the last is the result. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "lib/base/random.h"

enum { MN_MAX_INSTRUCTIONS = 64 };

/* F(code, number of arguments, value from a, b and c). Truth is 1 or 0. */
#define MN_FUNCTIONS(F)                                                                            \
    F(MN_NEGATE, 1, -a)                                                                            \
    F(MN_ABS, 1, fabsf(a))                                                                         \
    F(MN_SIGN, 1, (a > 0 ? 1.0f : 0.0f) - (a < 0 ? 1.0f : 0.0f))                                   \
    F(MN_TRUNCATE, 1, truncf(a))                                                                   \
    F(MN_RELU, 1, a < 0 ? 0.0f : a)                                                                \
    F(MN_SQRT, 1, sqrtf(a))                                                                        \
    F(MN_EXP, 1, expf(a))                                                                          \
    F(MN_LOG, 1, logf(a))                                                                          \
    F(MN_LOG1P, 1, log1pf(a))                                                                      \
    F(MN_TANH, 1, tanhf(a))                                                                        \
    F(MN_SIGMOID, 1, 1.0f / (1.0f + expf(-a)))                                                     \
    F(MN_COS, 1, cosf(a))                                                                          \
    F(MN_ADD, 2, a + b)                                                                            \
    F(MN_SUBTRACT, 2, a - b)                                                                       \
    F(MN_MULTIPLY, 2, (a) * (b))                                                                   \
    F(MN_DIVIDE, 2, a / b)                                                                         \
    F(MN_POWER, 2, powf(a, b))                                                                     \
    F(MN_MAXIMUM, 2, a < b ? b : a)                                                                \
    F(MN_MINIMUM, 2, b < a ? b : a)                                                                \
    F(MN_GREATER, 2, a > b ? 1.0f : 0.0f)                                                          \
    F(MN_EQUAL, 2, a == b ? 1.0f : 0.0f)                                                           \
    F(MN_SELECT, 3, a != 0 ? b : c)

enum mn_function {
    MN_CONSTANT,
    /* These three name an input of the op in `operand`. The last two read no memory, and their
     * operand has no buffer: they use the element's position, offset + sum(index * stride). */
    MN_LOAD,
    MN_POSITION,
    MN_UNIFORM, /* in [0, 1), from `key`, the step's batch number and the position */
    /* Is its first argument, with the third as its derivative by the second. Only the planner sees
     * it: it never reaches a back end. */
    MN_WITH_SLOPE,
#define MN_NAME_FUNCTION(code, argument_count, value) code,
    MN_FUNCTIONS(MN_NAME_FUNCTION)
#undef MN_NAME_FUNCTION
};

struct mn_instruction {
    uint8_t function;     /* enum mn_function */
    uint8_t arguments[3]; /* earlier values; 0 where unused */
    union {
        float constant;
        uint32_t operand;
    };
    uint64_t key;
};

struct mn_expression {
    int length;
    struct mn_instruction code[MN_MAX_INSTRUCTIONS];
};

MN_ANY_DEVICE static inline int mn_argument_count(int function) {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): each expansion is one term of a sum */
#define MN_COUNT_ARGUMENTS(code, argument_count, value) +(function == (code)) * (argument_count)
    return (function == MN_WITH_SLOPE) * 3 MN_FUNCTIONS(MN_COUNT_ARGUMENTS);
#undef MN_COUNT_ARGUMENTS
}

MN_ANY_DEVICE static inline float mn_apply(int function, float a, float b, float c) {
    switch (function) {
#define MN_APPLY_FUNCTION(code, argument_count, value)                                             \
    case code: return (value);
        MN_FUNCTIONS(MN_APPLY_FUNCTION)
#undef MN_APPLY_FUNCTION
    default: return a;
    }
}

MN_ANY_DEVICE static inline float mn_draw(uint64_t key, uint64_t batch, int64_t position) {
    return mn_random_uniform(mn_random_key(key, batch), (uint64_t)position);
}

/* One element. Input i lies at inputs[i][positions[i]]: `inputs` already include their tensors'
 * offsets, and so must the positions of operands that have no buffer. */
MN_ANY_DEVICE static inline float mn_evaluate_element(const struct mn_expression *expression,
                                                      const float *const *inputs,
                                                      const int64_t *positions, uint64_t batch) {
    float values[MN_MAX_INSTRUCTIONS], value = 0;
    values[0] = 0;
    for (int i = 0; i < expression->length; i++) {
        const struct mn_instruction *step = &expression->code[i];
        switch (step->function) {
        case MN_CONSTANT: value = step->constant; break;
        case MN_LOAD: value = inputs[step->operand][positions[step->operand]]; break;
        case MN_POSITION: value = (float)positions[step->operand]; break;
        case MN_UNIFORM: value = mn_draw(step->key, batch, positions[step->operand]); break;
        default:
            value = mn_apply(step->function, values[step->arguments[0]], values[step->arguments[1]],
                             values[step->arguments[2]]);
        }
        values[i] = value;
    }
    return value;
}
