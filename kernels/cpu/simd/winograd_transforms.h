/* The one-dimensional transforms of Winograd's (Toom and Cook's) convolution.
 *
 * A product of polynomials is found from `size` values: at 0, at pairs of points +p and -p, and at
 * infinity, in that order. With Q(x^2) the product of the (x^2 - p^2), and Q_p the same without p's
 * factor, the polynomials that put the values together again are Q for 0, (x^2 +- p x) Q_p for +-p,
 * and x Q for infinity, each divided by its own value at its point. Convolution and its gradients
 * are this product's transposes, so each transform comes with its own.
 *
 * Every count here is a constant where these are inlined, and the tables fold away. */
#pragma once

#include "kernels/cpu/simd/vector.h"

enum { MN_MOST_POINTS = 8 };

struct mn_points {
    int size, pairs;
    float p[3];
    float q[4], q_without[3][3]; /* coefficients of x^0, x^2, ... */
};

/* Points near 1 and near each other's reciprocals lose the least precision. */
static const struct mn_points mn_six_points = {
    6, 2, {0.625f, 1.5f}, {0.87890625f, -2.640625f, 1}, {{-2.25f, 1}, {-0.390625f, 1}}};
static const struct mn_points mn_eight_points = {
    8, 3, {0.5f, 1, 2}, {-1, 5.25f, -5.25f, 1}, {{4, -5, 1}, {1, -4.25f, 1}, {0.25f, -1.25f, 1}}};

/* One over the value of point i's polynomial at that point. */
static inline float mn_point_scale(const struct mn_points *points, int i) {
    if (i == 0) return 1 / points->q[0];
    if (i == points->size - 1) return 1;
    int pair = (i - 1) / 2;
    double square = points->p[pair] * points->p[pair], value = 0;
    for (int t = points->pairs - 1; t >= 0; t--)
        value = value * square + points->q_without[pair][t];
    return (float)(1 / (2 * square * value));
}

/* The values of the polynomial whose coefficients are in[0..count). */
MN_INLINE void mn_evaluate_at(const struct mn_points *points, int count, const mn_vector *in,
                              mn_vector *out) {
    out[0] = in[0];
    out[points->size - 1] = in[count - 1];
    MN_EACH (pair, points->pairs) {
        float p = points->p[pair], power = 1;
        mn_vector parts[2] = {in[0], in[1]};
        MN_EACH (i, count) {
            if (i < 2) continue;
            if (i % 2 == 0) power *= p * p;
            parts[i % 2] += power * in[i];
        }
        out[1 + 2 * pair] = parts[0] + p * parts[1];
        out[2 + 2 * pair] = parts[0] - p * parts[1];
    }
}

MN_INLINE void mn_evaluate_transposed(const struct mn_points *points, int count,
                                      const mn_vector *in, mn_vector *out) {
    MN_EACH (i, count) out[i] = mn_splat(0);
    out[0] = in[0];
    out[count - 1] = in[points->size - 1];
    MN_EACH (pair, points->pairs) {
        mn_vector plus = in[1 + 2 * pair], minus = in[2 + 2 * pair];
        mn_vector parts[2] = {plus + minus, plus - minus};
        float power = 1;
        MN_EACH (i, count) {
            out[i] += power * parts[i % 2];
            power *= points->p[pair];
        }
    }
}

/* The coefficients of the sum of in[i] times point i's polynomial. */
MN_INLINE void mn_interpolate(const struct mn_points *points, const mn_vector *in, mn_vector *out) {
    MN_EACH (t, points->pairs + 1) {
        out[2 * t] = points->q[t] * in[0];
        out[2 * t + 1] = points->q[t] * in[points->size - 1];
    }
    MN_EACH (pair, points->pairs) {
        mn_vector plus = in[1 + 2 * pair], minus = in[2 + 2 * pair];
        MN_EACH (t, points->pairs) {
            out[2 * t + 1] += points->p[pair] * points->q_without[pair][t] * (plus - minus);
            out[2 * t + 2] += points->q_without[pair][t] * (plus + minus);
        }
    }
}

/* The sum of coefficients[t] * in[2 t] for t up to `degree`, whose coefficient is 1. */
MN_INLINE mn_vector mn_weigh_alternate(const float *coefficients, int degree, const mn_vector *in) {
    mn_vector sum = in[2 * degree];
    MN_EACH (t, degree) sum += coefficients[t] * in[2 * t];
    return sum;
}

MN_INLINE void mn_interpolate_transposed(const struct mn_points *points, const mn_vector *in,
                                         mn_vector *out) {
    out[0] = mn_weigh_alternate(points->q, points->pairs, in);
    out[points->size - 1] = mn_weigh_alternate(points->q, points->pairs, in + 1);
    MN_EACH (pair, points->pairs) {
        mn_vector odd = mn_weigh_alternate(points->q_without[pair], points->pairs - 1, in + 1);
        mn_vector even = mn_weigh_alternate(points->q_without[pair], points->pairs - 1, in + 2);
        out[1 + 2 * pair] = even + points->p[pair] * odd;
        out[2 + 2 * pair] = even - points->p[pair] * odd;
    }
}
