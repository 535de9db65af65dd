#include "convolution.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "standin.hpp"

namespace standin {

/* Calls visit(number, position, channel) for each element, in channels-last order. */
template <typename Visit> static void walk(const tensor &t, Visit visit) {
    size_t number = 0;
    for (int64_t n = 0; n < t.dims[0]; n++)
        for (int64_t d = 0; d < t.dims[2]; d++)
            for (int64_t h = 0; h < t.dims[3]; h++)
                for (int64_t w = 0; w < t.dims[4]; w++)
                    for (int64_t c = 0; c < t.dims[1]; c++)
                        visit(number++,
                              n * t.strides[0] + c * t.strides[1] + d * t.strides[2] +
                                  h * t.strides[3] + w * t.strides[4],
                              c);
}

static float get(const tensor &t, size_t position) {
    if (!t.is_bf16) return ((const float *)t.data)[position];
    float value = 0;
    memcpy((char *)&value + 2, (const uint16_t *)t.data + position, 2);
    return value;
}

static void put(const tensor &t, size_t position, float value) {
    if (!t.is_bf16) {
        ((float *)t.data)[position] = value;
        return;
    }
    value = round_to_bits(value, 7);
    memcpy((uint16_t *)t.data + position, (char *)&value + 2, 2);
}

static int64_t pixel_count(const tensor &t) {
    return t.dims[2] * t.dims[3] * t.dims[4];
}

/* The input pixel under a tap of the filter, counted over the batch, or -1. */
static int64_t source_of(const convolution &c, int64_t pixel, int64_t tap) {
    int64_t source = 0, span = 1;
    for (int axis = 2; axis >= 0; axis--) {
        int64_t size = c.x.dims[axis + 2], outputs = c.y.dims[axis + 2], taps = c.w.dims[axis + 2];
        int64_t at = pixel % outputs * c.stride[axis] - c.pad[axis] + tap % taps * c.dilation[axis];
        if (at < 0 || at >= size) return -1;
        source += at * span, span *= size, pixel /= outputs, tap /= taps;
    }
    return pixel * span + source;
}

static void add_scaled(float *to, float factor, const float *from, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

/* A pixel at a time: its patch of the input, for one group, against each filter of the group. */
static void multiply(const convolution &c, float *x, float *w, float *y) {
    int64_t width = c.w.dims[1], taps = pixel_count(c.w), length = taps * width;
    int64_t groups = c.x.dims[1] / width, filters = c.y.dims[1] / groups;
    std::vector<float> patch(length);
    std::vector<int64_t> sources(taps);
    for (int64_t pixel = 0; pixel < c.y.dims[0] * pixel_count(c.y); pixel++) {
        for (int64_t tap = 0; tap < taps; tap++) sources[tap] = source_of(c, pixel, tap);
        for (int64_t group = 0; group < groups; group++) {
            auto under = [&](int64_t tap) {
                return x + sources[tap] * c.x.dims[1] + group * width;
            };
            std::fill(patch.begin(), patch.end(), 0);
            for (int64_t tap = 0; tap < taps && c.direction != c.DATA_GRADIENT; tap++)
                if (sources[tap] >= 0) std::copy_n(under(tap), width, &patch[tap * width]);
            for (int64_t o = group * filters; o < (group + 1) * filters; o++) {
                float *filter = w + o * length, &out = y[pixel * c.y.dims[1] + o], total = 0;
                if (c.direction == c.DATA_GRADIENT) add_scaled(patch.data(), out, filter, length);
                if (c.direction == c.FILTER_GRADIENT) add_scaled(filter, out, patch.data(), length);
                if (c.direction != c.FORWARD) continue;
#pragma omp simd reduction(+ : total)
                for (int64_t i = 0; i < length; i++) total += patch[i] * filter[i];
                out = total;
            }
            for (int64_t tap = 0; tap < taps && c.direction == c.DATA_GRADIENT; tap++)
                if (sources[tap] >= 0) add_scaled(under(tap), 1, &patch[tap * width], width);
        }
    }
}

void convolution::run() const {
    const tensor *tensors[] = {&y, &x,
                               &w}; /* in the order of the directions that they result from */
    std::vector<float> values[3];
    bool has_zero_factor = false; /* as while the back end loads, which is then quick */
    for (int i = 0; i < 3; i++) {
        const tensor &t = *tensors[i];
        values[i].resize(t.dims[0] * t.dims[1] * pixel_count(t));
        if (i == direction) continue;
        walk(t, [&](size_t number, size_t position, int64_t) {
            values[i][number] = is_tf32 ? round_to_bits(get(t, position), 10) : get(t, position);
        });
        has_zero_factor |=
            std::all_of(values[i].begin(), values[i].end(), [](float value) { return value == 0; });
    }
    if (!has_zero_factor) multiply(*this, values[1].data(), values[2].data(), values[0].data());
    const tensor &result = *tensors[direction];
    walk(result, [&](size_t number, size_t position, int64_t channel) {
        float value = alpha * values[direction][number];
        if (beta != 0) value += beta * get(result, position);
        if (bias) value += get(*bias, channel * bias->strides[1]);
        bool is_cut = keeps_nan ? value < 0 : !(value > 0);
        put(result, position, relu && is_cut ? 0 : value);
    });
}

} // namespace standin
