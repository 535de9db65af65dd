/* Maps and sums. A fused expression is interpreted: all threads follow the same instructions, and
 * each decodes one for MN_UNROLL elements at a time. */
#pragma once

#include "kernels/cuda/kernels/common.cuh"

struct alignas(16) bundle {
    float at[MN_UNROLL];
};

/* Where element `index` of the axes [first, end) lies. */
__device__ static inline uint32_t locate(const mn_expression_args &args, const uint32_t *strides,
                                         int first, int end, uint32_t index) {
    uint32_t position = 0;
    for (int axis = end - 1; axis > first; axis--)
        position += peel(index, args.dims[axis]) * strides[axis];
    return first < end ? position + index * strides[first] : 0;
}

__device__ static inline bundle fetch(const mn_expression_args &args, const mn_instruction &step,
                                      uint32_t kept, const uint32_t (&walked)[MN_UNROLL]) {
    const mn_expression_operand &operand = args.in[step.operand];
    uint32_t base = locate(args, operand.strides, 0, args.kept_rank, kept), positions[MN_UNROLL];
    for (int i = 0; i < MN_UNROLL; i++)
        positions[i] = base + locate(args, operand.strides, args.kept_rank, args.rank, walked[i]);
    bundle value;
    if (step.function == MN_LOAD)
        for (int i = 0; i < MN_UNROLL; i++) value.at[i] = operand.data[positions[i]];
    else if (step.function == MN_POSITION)
        for (int i = 0; i < MN_UNROLL; i++) value.at[i] = (float)(operand.offset + positions[i]);
    else
        for (int i = 0; i < MN_UNROLL; i++)
            value.at[i] = mn_draw(step.key, args.step->batch, operand.offset + positions[i]);
    return value;
}

template <int function, int argument_count>
__device__ static inline bundle apply(const bundle *slots, const uint8_t *arguments) {
    bundle a = slots[arguments[0]], value;
    bundle b = argument_count > 1 ? slots[arguments[1]] : a;
    bundle c = argument_count > 2 ? slots[arguments[2]] : a;
    for (int i = 0; i < MN_UNROLL; i++) value.at[i] = mn_apply(function, a.at[i], b.at[i], c.at[i]);
    return value;
}

/* Elements first, first + spacing, ... of the walk. Those past its end repeat the first. */
__device__ static inline bundle evaluate(const mn_expression_args &args, uint32_t kept,
                                         uint32_t first, uint32_t spacing) {
    uint32_t walked[MN_UNROLL];
    for (int i = 0; i < MN_UNROLL; i++)
        walked[i] = first + i * spacing < args.walked_count ? first + i * spacing : first;
    bundle slots[MN_SLOT_COUNT], value = {};
    for (int number = 0;; number++) {
        const mn_instruction &step = args.expression.code[number];
        switch (step.function) {
#define MN_APPLY_TO_BUNDLE(code, argument_count, formula)                                          \
    case code: value = apply<code, argument_count>(slots, step.arguments); break;
            MN_FUNCTIONS(MN_APPLY_TO_BUNDLE)
#undef MN_APPLY_TO_BUNDLE
        case MN_CONSTANT:
            for (int i = 0; i < MN_UNROLL; i++) value.at[i] = step.constant;
            break;
        default: value = fetch(args, step, kept, walked);
        }
        if (number + 1 == args.expression.length) return value;
        slots[args.slots[number]] = value;
    }
}

MN_KERNEL(map, mn_expression_args) {
    uint32_t first = blockIdx.x * MN_THREADS * MN_UNROLL + threadIdx.x;
    if (first >= args.walked_count) return;
    bundle value = evaluate(args, 0, first, MN_THREADS);
    for (int i = 0; i < MN_UNROLL; i++) {
        uint32_t index = first + i * MN_THREADS;
        if (index < args.walked_count)
            args.y[locate(args, args.y_strides, 0, args.rank, index)] = value.at[i];
    }
}

/* Neighbouring threads take neighbours on the fastest axis, whether that is kept or walked. */
MN_KERNEL(sum, mn_expression_args) {
    uint32_t lanes = MN_THREADS / args.kept_lanes;
    uint32_t lane = args.kept_is_fastest ? threadIdx.x / args.kept_lanes : threadIdx.x % lanes;
    uint32_t kept = blockIdx.x * args.kept_lanes +
                    (args.kept_is_fastest ? threadIdx.x % args.kept_lanes : threadIdx.x / lanes);
    uint32_t end = kept < args.kept_count ? args.walked_count : 0, span = lanes * MN_UNROLL;
    float total = 0;
    for (uint32_t first = blockIdx.y * span + lane; first < end; first += gridDim.y * span) {
        bundle value = evaluate(args, kept, first, lanes);
        float part = 0;
        for (int i = 0; i < MN_UNROLL; i++) part += first + i * lanes < end ? value.at[i] : 0;
        total += part;
    }
    total = sum_lanes(total, lane, lanes, args.kept_is_fastest ? args.kept_lanes : 1);
    if (lane != 0 || kept >= args.kept_count) return;
    if (gridDim.y > 1) {
        args.partials[kept * gridDim.y + blockIdx.y] = total;
        return;
    }
    float *y = args.y + locate(args, args.y_strides, 0, args.kept_rank, kept);
    *y = args.accumulate ? *y + total : total;
}
