/* LRN and batch norm over [rows, channels]. */
#pragma once

#include "kernels/cuda/kernels/common.cuh"

/* Adds term(j) over the channels j within the LRN neighbourhood of `channel`. */
template <typename Term>
__device__ static inline float sum_neighbours(const mn_lrn_args &args, uint32_t channel,
                                              Term term) {
    uint32_t half = args.lrn.size / 2;
    float total = 0;
    for (uint32_t j = channel > half ? channel - half : 0;
         j <= channel + half && j < args.channels.value; j++)
        total += term(j);
    return total;
}

__device__ static inline float lrn_base(const mn_lrn_args &args, const float *row,
                                        uint32_t channel) {
    float squares = sum_neighbours(args, channel, [&](uint32_t j) { return row[j] * row[j]; });
    return args.lrn.k + args.lrn.alpha / args.lrn.size * squares;
}

MN_KERNEL(lrn, mn_lrn_args) {
    uint32_t i = thread_number(), row = i;
    if (i >= args.count) return;
    uint32_t channel = peel(row, args.channels);
    args.out[i] = args.x[i] * powf(lrn_base(args, args.x + i - channel, channel), -args.lrn.beta);
}

MN_KERNEL(lrn_gradient, mn_lrn_args) {
    uint32_t i = thread_number(), row = i;
    if (i >= args.count) return;
    uint32_t channel = peel(row, args.channels), first = i - channel;
    float shared_part = sum_neighbours(args, channel, [&](uint32_t j) {
        return args.dy[first + j] * args.y[first + j] / lrn_base(args, args.x + first, j);
    });
    args.out[i] = args.dy[i] * powf(lrn_base(args, args.x + first, channel), -args.lrn.beta) -
                  2 * args.lrn.alpha * args.lrn.beta / args.lrn.size * args.x[i] * shared_part;
}

/* A thread keeps to one channel, so that the channel's constants stay in registers. */
struct column_walk {
    uint32_t channel, lane, lanes;
    __device__ explicit column_walk(uint32_t channel_lanes)
        : channel(blockIdx.x * channel_lanes + threadIdx.x % channel_lanes),
          lane(threadIdx.x / channel_lanes), lanes(MN_THREADS / channel_lanes) {}

    /* Calls use(i, load(i)) for this thread's elements, with several loads in flight. */
    template <typename Load, typename Use>
    __device__ void each(const mn_batch_norm_args &args, Load load, Use use) const {
        uint32_t spacing = gridDim.y * lanes;
        for (uint32_t row = blockIdx.y * lanes + lane; row < args.rows;
             row += MN_UNROLL * spacing) {
            decltype(load(0)) loaded[MN_UNROLL];
            for (int k = 0; k < MN_UNROLL; k++)
                loaded[k] =
                    load((row + k * spacing < args.rows ? row + k * spacing : row) * args.channels +
                         channel);
            for (int k = 0; k < MN_UNROLL; k++)
                if (row + k * spacing < args.rows)
                    use((row + k * spacing) * args.channels + channel, loaded[k]);
        }
    }
};

/* An element of X, with its residual (forward) or its gradient before the ReLU (backward). */
struct element {
    float x, partner;
};

__device__ static inline element load_with_gradient(const mn_batch_norm_args &args, uint32_t i) {
    float dy = args.in[MN_DY][i];
    return {args.in[MN_X][i], !args.relu || args.in[MN_Y][i] > 0 ? dy : 0};
}

/* Forward, the sums of d and d^2, where d is x less the first row's. Backward, those of dy and
 * dy (x - mean). In double precision: the variance is a difference of two of them. */
MN_KERNEL(batch_norm_partials, mn_batch_norm_args) {
    column_walk walk(args.lanes);
    double first = 0, second = 0;
    if (walk.channel < args.channels && args.is_gradient) {
        float mean = args.in[MN_MEAN][walk.channel];
        walk.each(
            args, [&](uint32_t i) { return load_with_gradient(args, i); },
            [&](uint32_t, element e) { first += e.partner, second += e.partner * (e.x - mean); });
    } else if (walk.channel < args.channels) {
        double origin = args.in[MN_X][walk.channel];
        walk.each(
            args, [&](uint32_t i) { return args.in[MN_X][i]; },
            [&](uint32_t, float x) { first += x - origin, second += (x - origin) * (x - origin); });
    }
    first = sum_lanes(first, walk.lane, walk.lanes, args.lanes);
    second = sum_lanes(second, walk.lane, walk.lanes, args.lanes);
    if (walk.lane != 0 || walk.channel >= args.channels) return;
    double *sums = args.sums + (size_t)(blockIdx.y + 1) * 2 * args.channels + walk.channel;
    sums[0] = first, sums[args.channels] = second;
}

__device__ static inline float inverse_deviation(const mn_batch_norm_args &args, float variance) {
    return 1 / sqrtf(variance + args.epsilon);
}

MN_KERNEL(batch_norm_totals, mn_batch_norm_args) {
    column_walk walk(args.lanes);
    uint32_t c = walk.channel;
    double first = 0, second = 0;
    for (uint32_t split = walk.lane; c < args.channels && split < args.splits;
         split += walk.lanes) {
        const double *sums = args.sums + (size_t)(split + 1) * 2 * args.channels + c;
        first += sums[0], second += sums[args.channels];
    }
    first = sum_lanes(first, walk.lane, walk.lanes, args.lanes);
    second = sum_lanes(second, walk.lane, walk.lanes, args.lanes);
    if (walk.lane != 0 || c >= args.channels) return;
    if (args.is_gradient) {
        second *= inverse_deviation(args, args.in[MN_VARIANCE][c]);
        if (args.out[MN_BIAS]) args.out[MN_BIAS][c] = (float)first;
        if (args.out[MN_W]) args.out[MN_W][c] = (float)second;
        args.sums[c] = first / args.rows, args.sums[args.channels + c] = second / args.rows;
    } else {
        double shift = first / args.rows, variance = second / args.rows - shift * shift;
        args.out[MN_MEAN][c] = (float)(args.in[MN_X][c] + shift);
        args.out[MN_VARIANCE][c] = variance < 0 ? 0 : (float)variance;
    }
}

MN_KERNEL(batch_norm, mn_batch_norm_args) {
    column_walk walk(args.lanes);
    uint32_t c = walk.channel;
    if (c >= args.channels) return;
    const float *residual = args.in[MN_RESIDUAL];
    float mean = args.out[MN_MEAN][c], bias = args.in[MN_BIAS] ? args.in[MN_BIAS][c] : 0;
    float gain =
        inverse_deviation(args, args.out[MN_VARIANCE][c]) * (args.in[MN_W] ? args.in[MN_W][c] : 1);
    walk.each(
        args,
        [&](uint32_t i) {
            return element{args.in[MN_X][i], residual ? residual[i] : 0};
        },
        [&](uint32_t i, element e) {
            float y = (e.x - mean) * gain + bias + e.partner;
            args.out[MN_Y][i] = args.relu ? mn_apply(MN_RELU, y, 0, 0) : y;
        });
}

MN_KERNEL(batch_norm_gradient, mn_batch_norm_args) {
    column_walk walk(args.lanes);
    uint32_t c = walk.channel;
    if (c >= args.channels) return;
    float mean = args.in[MN_MEAN][c], inverse = inverse_deviation(args, args.in[MN_VARIANCE][c]);
    float gain = inverse * (args.in[MN_W] ? args.in[MN_W][c] : 1);
    float mean_dy = (float)args.sums[c], slope = (float)args.sums[args.channels + c] * inverse;
    walk.each(
        args, [&](uint32_t i) { return load_with_gradient(args, i); },
        [&](uint32_t i, element e) {
            if (args.out[MN_RESIDUAL]) args.out[MN_RESIDUAL][i] = e.partner;
            if (args.out[MN_X])
                args.out[MN_X][i] = gain * (e.partner - mean_dy - slope * (e.x - mean));
        });
}
