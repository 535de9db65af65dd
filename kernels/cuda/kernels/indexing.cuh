/* Kernels that pick and move elements. */
#pragma once

#include "kernels/cuda/kernels/common.cuh"

/* One thread to a line, which keeps its k best in order. */
MN_KERNEL(top_k, mn_top_k_args) {
    uint32_t line = thread_number(), step = args.inner;
    if (line >= args.lines) return;
    const float *x = args.x + line / step * args.classes * step + line % step;
    uint32_t first = line / step * args.k * step + line % step;
    float *y = args.y + first, *index = args.index + first, least = 0;
    for (uint32_t c = 0; c < args.classes; c++) {
        float value = x[c * step];
        if (c >= args.k && !(value >= least)) continue;
        uint32_t last = c < args.k ? c : args.k - 1, place = last;
        for (; place > 0 && value >= y[(place - 1) * step]; place--)
            y[place * step] = y[(place - 1) * step],
                      index[place * step] = index[(place - 1) * step];
        y[place * step] = value, index[place * step] = (float)c;
        least = y[last * step];
    }
}

MN_KERNEL(gather, mn_rows_args) {
    uint32_t i = thread_number(), row = i;
    if (i >= args.index_count * args.width.value) return;
    uint32_t column = peel(row, args.width);
    float index = args.index[row];
    bool is_valid = mn_index_is_valid(&args.range, index);
    args.to[i] = is_valid ? args.from[(int32_t)index * args.width.value + column] : 0;
}

/* Each element has one owner, which adds in the order of the indexes. Atomic additions would not
 * give the same sum twice. */
MN_KERNEL(scatter, mn_rows_args) {
    uint32_t owner = thread_number();
    if (owner >= args.owners.value * args.width.value) return;
    uint32_t column = peel(owner, args.width);
    for (uint32_t i = 0; i < args.index_count; i++) {
        float index = args.index[i];
        if (!mn_index_is_valid(&args.range, index)) continue;
        uint32_t row = (int32_t)index, rest = row;
        if (peel(rest, args.owners) == owner)
            args.to[row * args.width.value + column] += args.from[i * args.width.value + column];
    }
}

MN_KERNEL(check, mn_check_args) {
    uint32_t i = thread_number(), bits;
    if (i >= args.count) return;
    float value = args.index[i];
    if (mn_index_is_valid(&args.range, value)) return;
    memcpy(&bits, &value, sizeof bits);
    *(volatile uint64_t *)args.fault = (uint64_t)(args.op_number + 1) << 32 | bits;
}

MN_KERNEL(image, mn_image_args) {
    uint32_t i = thread_number(), sample = i;
    if (i >= args.count) return;
    uint32_t channel = peel(sample, args.channels), column = peel(sample, args.columns);
    uint32_t row = peel(sample, args.rows);
    const int32_t *crop = args.crops + 3 * (size_t)sample;
    row += crop[0];
    column = crop[1] + (crop[2] ? args.columns.value - 1 - column : column);
    uint32_t plane = sample * args.channels.value + channel;
    uint32_t at = (plane * args.raw_height + row) * args.raw_width + column;
    float value = args.is_bytes ? ((const uint8_t *)args.x)[at] : ((const float *)args.x)[at];
    if (args.mean)
        value -= args.mean[channel * args.mean_strides[0] + row * args.mean_strides[1] +
                           column * args.mean_strides[2]];
    args.y[i] = value * args.scale;
}
