#include "worker/engine/data/transform.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/storage/redact.h"
#include "worker/engine/data/source_file.h"

static int read_mean_file(struct mn_transform *transform, const char *written, const char *net_path,
                          struct mn_error *err) {
    struct mn_shape shape, batch_of_one = {4, {1}};
    memcpy(batch_of_one.dims + 1, transform->record.dims, 3 * sizeof *shape.dims);
    MN_TRY(mn_source_read_blob(written, net_path, &shape, &transform->mean, err));
    if (mn_shape_equal(&shape, &batch_of_one) || mn_shape_equal(&shape, &transform->record))
        return MN_OK;
    char *shown = mn_redact(written);
    mn_error_set(err, MN_EINVAL, "the mean in %s is %s, but the records are %s before any crop",
                 shown, mn_shape_text(&shape).text, mn_shape_text(&transform->record).text);
    free(shown);
    return MN_EINVAL;
}

static int plan_mean(struct mn_transform *transform, const Caffe__TransformationParameter *param,
                     const char *net_path, struct mn_error *err) {
    if (param->mean_file && param->n_mean_value)
        return mn_fail(err, MN_EINVAL, "mean_file and mean_value cannot both be set");
    if (param->mean_file) return read_mean_file(transform, param->mean_file, net_path, err);
    if (!param->n_mean_value) return MN_OK;
    size_t channels = (size_t)transform->record.dims[0];
    if (param->n_mean_value != 1 && param->n_mean_value != channels)
        return mn_fail(err, MN_EINVAL,
                       "there are %zu of mean_value, but the records are %s; give "
                       "one, or one for each channel",
                       param->n_mean_value, mn_shape_text(&transform->record).text);
    transform->mean = mn_alloc(channels, sizeof *transform->mean);
    transform->mean_is_per_channel = true;
    for (size_t c = 0; c < channels; c++) {
        transform->mean[c] = param->mean_value[c % param->n_mean_value];
        if (!isfinite(transform->mean[c]))
            return mn_fail(err, MN_EINVAL, "mean_value is not finite");
    }
    return MN_OK;
}

int mn_transform_plan(struct mn_transform *transform, const Caffe__TransformationParameter *param,
                      Caffe__Phase phase, const char *net_path, const struct mn_sample *first,
                      struct mn_error *err) {
    static const Caffe__TransformationParameter plain = CAFFE__TRANSFORMATION_PARAMETER__INIT;
    if (!param) param = &plain;
    *transform = (struct mn_transform){
        .record = first->shape,
        .cut = first->shape,
        .is_bytes = first->is_bytes,
        .cuts_on_host = param->crop_size && !param->mean_file,
        .crops_at_random = phase == CAFFE__PHASE__TRAIN,
        .mirrors = param->mirror,
        .scale = param->scale,
    };
    if (!isfinite(param->scale)) return mn_fail(err, MN_EINVAL, "scale is not finite");
    if (param->crop_size > MN_MIN(first->shape.dims[1], first->shape.dims[2]))
        return mn_fail(err, MN_EINVAL, "crop_size is %" PRIu32 ", but the first record is only %s",
                       param->crop_size, mn_shape_text(&first->shape).text);
    if (param->crop_size) transform->cut.dims[1] = transform->cut.dims[2] = param->crop_size;
    transform->raw = transform->cuts_on_host ? transform->cut : transform->record;
    return plan_mean(transform, param, net_path, err);
}

static int check_fit(const struct mn_transform *transform, const struct mn_sample *sample,
                     struct mn_error *err) {
    const int64_t *dims = sample->shape.dims, *cut = transform->cut.dims;
    if (sample->is_bytes != transform->is_bytes)
        return mn_fail(err, MN_EINVAL, "records of bytes and of floats cannot be mixed");
    if (dims[0] != cut[0])
        return mn_fail(err, MN_EINVAL,
                       "it is %s, but the first record is %s; force_color or "
                       "force_gray gives encoded images the same channels",
                       mn_shape_text(&sample->shape).text, mn_shape_text(&transform->record).text);
    if (!transform->cuts_on_host && !mn_shape_equal(&sample->shape, &transform->record))
        return mn_fail(err, MN_EINVAL,
                       "it is %s, but the first record is %s; sizes may differ "
                       "only with a crop_size and no mean_file",
                       mn_shape_text(&sample->shape).text, mn_shape_text(&transform->record).text);
    if (dims[1] < cut[1] || dims[2] < cut[2])
        return mn_fail(err, MN_EINVAL, "it is %s, which is smaller than the crop_size of %" PRId64,
                       mn_shape_text(&sample->shape).text, cut[1]);
    return MN_OK;
}

static int32_t choose_offset(const struct mn_transform *transform, int64_t slack, uint64_t bits) {
    return (int32_t)(transform->crops_at_random ? bits % (uint64_t)(slack + 1)
                                                : (uint64_t)slack / 2);
}

int mn_transform_place(const struct mn_transform *transform, const struct mn_sample *sample,
                       uint64_t key, void *raw, struct mn_feed_crop *crop, struct mn_error *err) {
    MN_TRY(check_fit(transform, sample, err));
    const int64_t *dims = sample->shape.dims, *cut = transform->cut.dims;
    *crop = (struct mn_feed_crop){
        .top = choose_offset(transform, dims[1] - cut[1], mn_random_bits(key, 0)),
        .left = choose_offset(transform, dims[2] - cut[2], mn_random_bits(key, 1)),
        .mirror = transform->mirrors && mn_random_bits(key, 2) >> 63,
    };
    size_t item_bytes = transform->is_bytes ? 1 : sizeof(float);
    if (mn_shape_equal(&sample->shape, &transform->raw)) {
        memcpy(raw, sample->values, mn_shape_count(&transform->raw) * item_bytes);
        return MN_OK;
    }
    uint8_t *out = raw;
    size_t row_bytes = (size_t)cut[2] * item_bytes;
    for (int64_t c = 0; c < cut[0]; c++)
        for (int64_t y = 0; y < cut[1]; y++, out += row_bytes) {
            size_t first = (size_t)((c * dims[1] + crop->top + y) * dims[2] + crop->left);
            memcpy(out, (const uint8_t *)sample->values + first * item_bytes, row_bytes);
        }
    crop->top = crop->left = 0;
    return MN_OK;
}
