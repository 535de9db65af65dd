/* Functions that the C library offers only one value at a time, in a form that compilers
 * vectorise. They are within a few units in the last place. */
#pragma once

#include "kernels/cpu/simd/vector.h"

MN_INLINE float mn_power_of_two(int32_t exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* (e^r - 1) / r for |r| up to ln(2) / 2, by its series. */
MN_INLINE float mn_exp_series(float r) {
    float high = 1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040));
    return 1 + r * (1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * high)));
}

/* e^x = 2^n e^r. The power is applied in two halves, which reaches both infinity and zero. */
MN_INLINE float mn_exp(float x) {
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    float bounded = x > -104 ? x : -104;
    bounded = bounded < 89 ? bounded : 89;
    int32_t n = (int32_t)(bounded * (float)M_LOG2E + 256.5f) - 256;
    float r = bounded - (float)n * ln2_high - (float)n * ln2_low;
    float result = (1 + r * mn_exp_series(r)) * mn_power_of_two(n / 2) * mn_power_of_two(n - n / 2);
    return isnan(x) ? x : result;
}

MN_INLINE float mn_tanh(float x) {
    float twice = -2 * fabsf(x);
    float less_one = twice > -0.34f ? twice * mn_exp_series(twice) : mn_exp(twice) - 1;
    return copysignf(less_one / (2 + less_one), x);
}
