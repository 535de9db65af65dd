#include "worker/engine/net/filler.h"

#include <math.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/base/text.h"

enum type { CONSTANT, UNIFORM, GAUSSIAN, XAVIER, MSRA, POSITIVE_UNITBALL, BILINEAR };

static int find_type(const char *name, enum type *out, struct mn_error *err) {
    static const char *const names[] = {"constant", "uniform",           "gaussian", "xavier",
                                        "msra",     "positive_unitball", "bilinear"};
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < MN_COUNT(names); i++) {
        *out = (enum type)i;
        if (strcmp(name, names[i]) == 0) return MN_OK;
        mn_suggestion_offer(&suggestion, names[i]);
    }
    if (suggestion.best)
        return mn_fail(err, MN_EINVAL, "unknown filler \"%s\"; did you mean %s?", name,
                       suggestion.best);
    return mn_fail(err, MN_EINVAL,
                   "unknown filler \"%s\"; use constant, uniform, gaussian, xavier, msra, "
                   "positive_unitball or bilinear",
                   name);
}

static int64_t size_of(const struct mn_shape *shape, int axis) {
    return axis < shape->rank ? shape->dims[axis] : 1;
}

static float fan(const Caffe__FillerParameter *spec, const struct mn_shape *shape) {
    float count = (float)mn_shape_count(shape);
    float in = count / (float)size_of(shape, 0), out = count / (float)size_of(shape, 1);
    switch (spec->variance_norm) {
    case CAFFE__FILLER_PARAMETER__VARIANCE_NORM__FAN_OUT: return out;
    case CAFFE__FILLER_PARAMETER__VARIANCE_NORM__AVERAGE: return (in + out) / 2;
    default: return in;
    }
}

int mn_filler_resolve(const Caffe__FillerParameter *spec, float fallback,
                      const struct mn_shape *shape, struct mn_filler *out, struct mn_error *err) {
    *out = (struct mn_filler){MN_FILL_CONSTANT, spec ? spec->value : fallback, 0, 1};
    if (!spec) return MN_OK;
    enum type type;
    MN_TRY(find_type(spec->type, &type, err));
    if (spec->sparse != -1 && type != GAUSSIAN)
        return mn_fail(err, MN_EINVAL, "only the gaussian filler can be sparse");
    if (spec->sparse < -1 || spec->sparse > size_of(shape, 0))
        return mn_fail(err, MN_EINVAL, "a filler's sparse is %d, but the blob's shape is %s",
                       spec->sparse, mn_shape_text(shape).text);
    float bound = sqrtf(3 / fan(spec, shape));
    float density = spec->sparse < 0 ? 1 : (float)spec->sparse / (float)size_of(shape, 0);
    switch (type) {
    case CONSTANT: break;
    case UNIFORM:
        *out = (struct mn_filler){MN_FILL_UNIFORM, spec->min, spec->max - spec->min, 1};
        break;
    case GAUSSIAN:
        *out = (struct mn_filler){MN_FILL_GAUSSIAN, spec->mean, spec->std, density};
        break;
    case XAVIER: *out = (struct mn_filler){MN_FILL_UNIFORM, -bound, 2 * bound, 1}; break;
    case MSRA:
        *out = (struct mn_filler){MN_FILL_GAUSSIAN, 0, sqrtf(2 / fan(spec, shape)), 1};
        break;
    case POSITIVE_UNITBALL: out->kind = MN_FILL_UNIT_ROWS; break;
    case BILINEAR: out->kind = MN_FILL_BILINEAR; break;
    }
    if (!isfinite(out->shift) || !isfinite(out->scale))
        return mn_fail(err, MN_EINVAL, "the %s filler's settings must be finite", spec->type);
    if (out->scale < 0)
        return mn_fail(err, MN_EINVAL, "the %s filler's %s", spec->type,
                       type == UNIFORM ? "min is above its max" : "std is negative");
    if (type == BILINEAR && (shape->rank != 4 || shape->dims[2] != shape->dims[3]))
        return mn_fail(err, MN_EINVAL, "the bilinear filler needs square 2-D kernels, not %s",
                       mn_shape_text(shape).text);
    return MN_OK;
}

/* Box and Muller's transform, which gives two values at a time. */
static void fill_gaussian(const struct mn_filler *filler, size_t count, uint64_t key,
                          float *values) {
    for (size_t i = 0; i < count; i += 2) {
        float radius = filler->scale * sqrtf(-2 * logf(1 - mn_random_uniform(key, i)));
        float angle = 2 * (float)M_PI * mn_random_uniform(key, i + 1);
        values[i] = filler->shift + radius * cosf(angle);
        if (i + 1 < count) values[i + 1] = filler->shift + radius * sinf(angle);
    }
    for (size_t i = 0; filler->density < 1 && i < count; i++)
        if (mn_random_uniform(key, count + 1 + i) >= filler->density) values[i] = 0;
}

static void fill_unit_rows(size_t count, size_t width, uint64_t key, float *values) {
    for (size_t row = 0; row < count; row += width) {
        double total = 0;
        for (size_t i = row; i < row + width; i++) {
            values[i] = 1 - mn_random_uniform(key, i);
            total += values[i];
        }
        for (size_t i = row; i < row + width; i++) values[i] = (float)(values[i] / total);
    }
}

static void fill_bilinear(size_t count, size_t width, float *values) {
    size_t factor = (width + 1) / 2;
    float centre = (float)(2 * factor - 1 - factor % 2) / (float)(2 * factor);
    for (size_t i = 0; i < count; i++) {
        size_t column = i % width, row = i / width % width;
        values[i] = (1 - fabsf((float)column / (float)factor - centre)) *
                    (1 - fabsf((float)row / (float)factor - centre));
    }
}

void mn_filler_fill(const struct mn_filler *filler, const struct mn_shape *shape, uint64_t key,
                    float *values) {
    size_t count = mn_shape_count(shape);
    switch (filler->kind) {
    case MN_FILL_CONSTANT:
        for (size_t i = 0; i < count; i++) values[i] = filler->shift;
        break;
    case MN_FILL_UNIFORM:
        for (size_t i = 0; i < count; i++)
            values[i] = filler->shift + filler->scale * mn_random_uniform(key, i);
        break;
    case MN_FILL_GAUSSIAN: fill_gaussian(filler, count, key, values); break;
    case MN_FILL_UNIT_ROWS:
        fill_unit_rows(count, count / (size_t)size_of(shape, 0), key, values);
        break;
    case MN_FILL_BILINEAR: fill_bilinear(count, (size_t)shape->dims[3], values); break;
    }
}
