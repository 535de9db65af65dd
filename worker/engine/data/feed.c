#include "worker/engine/data/feed.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/guard.h"
#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/data/order.h"
#include "worker/engine/data/prefetcher.h"
#include "worker/engine/data/source.h"
#include "worker/engine/data/transform.h"

enum { CHECK_BYTES = 8 << 20, CHECK_RECORDS = 8192 };

/* The parts of the job's seed. Order and skip leave the layer out, so that layers stay aligned. */
enum { ORDER_KEY = 0xfeed0, SKIP_KEY, CROP_KEY };

static const struct mn_source_type *const source_types[] = {
    &mn_source_data, &mn_source_memory_data, &mn_source_image_data, &mn_source_hdf5_data,
    &mn_source_cos_data};

struct class_rule {
    size_t top;
    int64_t classes;
    bool has_ignored;
    int32_t ignored;
    char *reader;
};

struct slot {
    size_t rows;
    void **raw;
    struct mn_feed_crop *crops;
};

struct mn_feed {
    const Caffe__LayerParameter *layer;
    struct mn_data_source *source;
    uint64_t order_key, crop_key, skip;

    struct mn_feed_top *tops;
    size_t *record_values;     /* by top, in the raw batch */
    struct mn_sample *samples; /* of the record being read */
    struct mn_transform transform;
    struct class_rule *rules;
    size_t rule_count;

    struct mn_prefetcher *prefetcher;
    struct slot slots[MN_PREFETCH_SLOTS];
};

static const struct mn_source_type *find_type(const char *layer_type) {
    for (size_t i = 0; i < MN_COUNT(source_types); i++)
        if (strcmp(source_types[i]->layer_type, layer_type) == 0) return source_types[i];
    return NULL;
}

bool mn_feed_handles(const char *layer_type) {
    return find_type(layer_type) != NULL;
}

static size_t record_bytes(const struct mn_feed *feed, size_t top) {
    return feed->record_values[top] * (feed->tops[top].raw_is_bytes ? 1 : sizeof(float));
}

static uint64_t index_at(const struct mn_feed *feed, uint64_t position) {
    uint64_t count = feed->source->record_count;
    position += feed->skip;
    if (!feed->source->shuffles) return position % count;
    return mn_shuffled_index(mn_random_key(feed->order_key, position / count), count,
                             position % count);
}

static int check_classes(const struct mn_feed *feed, const struct class_rule *rule, const void *raw,
                         struct mn_error *err) {
    const struct mn_feed_top *top = &feed->tops[rule->top];
    /* Of an image, only the back end knows the values that a mean or scale leaves. */
    if (top->is_image && (top->mean || top->scale != 1)) return MN_OK;
    for (size_t i = 0; i < feed->record_values[rule->top]; i++) {
        float value =
            top->raw_is_bytes ? (float)((const uint8_t *)raw)[i] : ((const float *)raw)[i];
        if (value >= 0 && value < (float)rule->classes && value == (float)(int64_t)value) continue;
        if (rule->has_ignored && value == (float)rule->ignored) continue;
        return mn_fail(
            err, MN_EINVAL,
            "label %.9g is out of range: layer \"%s\" takes whole numbers from 0 to %" PRId64,
            value, rule->reader, rule->classes - 1);
    }
    return MN_OK;
}

static int check_finite(const float *values, size_t count, const char *top, struct mn_error *err) {
    size_t bad = mn_first_non_finite(values, count);
    if (bad == count) return MN_OK;
    return mn_fail(err, MN_EINVAL, "value %zu for \"%s\" is %g", bad, top, values[bad]);
}

/* Copies the sample just read for top `t` to row `row` of the slot. */
static int place_sample(struct mn_feed *feed, size_t t, const struct slot *slot, size_t row,
                        uint64_t position, struct mn_error *err) {
    const struct mn_sample *sample = &feed->samples[t];
    size_t bytes = record_bytes(feed, t), count = feed->record_values[t];
    void *raw = (uint8_t *)slot->raw[t] + row * bytes;
    const void *placed = raw;
    if (feed->tops[t].is_image) {
        MN_TRY(mn_transform_place(&feed->transform, sample,
                                  mn_random_bits(feed->crop_key, position), raw, &slot->crops[row],
                                  err));
    } else if (feed->source->layouts[t].is_transposed) {
        placed = sample->values;
        for (size_t i = 0; i < count; i++)
            ((float *)slot->raw[t])[i * slot->rows + row] = ((const float *)placed)[i];
    } else {
        memcpy(raw, sample->values, bytes);
    }
    if (!feed->tops[t].raw_is_bytes) MN_TRY(check_finite(placed, count, feed->layer->top[t], err));
    for (size_t i = 0; i < feed->rule_count; i++)
        if (feed->rules[i].top == t) MN_TRY(check_classes(feed, &feed->rules[i], placed, err));
    return MN_OK;
}

static int read_record(struct mn_feed *feed, const struct slot *slot, size_t row, uint64_t position,
                       uint64_t index, struct mn_error *err) {
    MN_TRY(feed->source->type->read(feed->source, index, feed->samples, err));
    for (size_t t = 0; t < feed->layer->n_top; t++)
        if (place_sample(feed, t, slot, row, position, err) != MN_OK)
            return mn_source_blame(feed->source, index, err);
    return MN_OK;
}

static int slot_allocate(const struct mn_feed *feed, struct slot *slot, size_t rows,
                         struct mn_error *err) {
    size_t top_count = feed->layer->n_top;
    slot->rows = rows;
    if (!slot->raw) slot->raw = mn_alloc(top_count, sizeof *slot->raw);
    for (size_t t = 0; t < top_count; t++) {
        if (!slot->raw[t])
            slot->raw[t] = mn_pages_new(rows * record_bytes(feed, t), "a batch", err);
        if (!slot->raw[t]) return MN_ENOMEM;
    }
    if (!slot->crops) slot->crops = mn_pages_new(rows * sizeof *slot->crops, "a batch", err);
    return slot->crops ? MN_OK : MN_ENOMEM;
}

static void slot_release(const struct mn_feed *feed, struct slot *slot) {
    size_t rows = slot->rows;
    for (size_t t = 0; slot->raw && t < feed->layer->n_top; t++)
        mn_pages_free(slot->raw[t], rows * record_bytes(feed, t));
    mn_pages_free(slot->crops, rows * sizeof *slot->crops);
    free(slot->raw);
}

/* The arguments of work that runs under a guard. */
struct job {
    struct mn_feed *feed;
    struct slot *slot;
    uint64_t position;
    char **key;
};

static int read_batch(void *context, struct mn_error *err) {
    const struct job *job = context;
    for (size_t row = 0; row < job->feed->source->batch_size; row++) {
        uint64_t position = job->position + row;
        MN_TRY(
            read_record(job->feed, job->slot, row, position, index_at(job->feed, position), err));
    }
    return MN_OK;
}

static int fill_slot(void *context, size_t slot, uint64_t batch, struct mn_error *err) {
    struct mn_feed *feed = context;
    size_t rows = feed->source->batch_size;
    struct job job = {.feed = feed, .slot = &feed->slots[slot], .position = batch * rows};
    MN_TRY(slot_allocate(feed, job.slot, rows, err));
    return mn_guard_run(read_batch, &job, feed->source->path, err);
}

static int batch_shape(const struct mn_feed *feed, const struct mn_shape *record,
                       struct mn_shape *batch, struct mn_error *err) {
    *batch = (struct mn_shape){record->rank + 1, {feed->source->batch_size}};
    memcpy(batch->dims + 1, record->dims, (size_t)record->rank * sizeof *record->dims);
    if (mn_shape_count(record) <= INT32_MAX / feed->source->batch_size) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "a batch of %s is over the limit of 2^31 values; lower batch_size",
                   mn_shape_text(batch).text);
}

static int plan_top(struct mn_feed *feed, size_t t, struct mn_error *err) {
    struct mn_feed_top *top = &feed->tops[t];
    const struct mn_top_layout *layout = &feed->source->layouts[t];
    const struct mn_sample *sample = &feed->samples[t];
    const struct mn_shape *cut = &sample->shape, *raw = &sample->shape;
    *top = (struct mn_feed_top){
        .raw_is_bytes = sample->is_bytes, .is_image = layout->is_image, .scale = 1};
    if (top->is_image) {
        struct mn_transform *transform = &feed->transform;
        MN_TRY(mn_transform_plan(transform, layout->transform, feed->layer->phase,
                                 feed->source->net_path, sample, err));
        top->mean = transform->mean;
        top->mean_is_per_channel = transform->mean_is_per_channel;
        top->scale = transform->scale;
        cut = &transform->cut;
        raw = &transform->raw;
    }
    feed->record_values[t] = mn_shape_count(raw);
    MN_TRY(batch_shape(feed, cut, &top->shape, err));
    MN_TRY(batch_shape(feed, raw, &top->raw_shape, err));
    if (layout->is_transposed)
        top->shape = top->raw_shape =
            (struct mn_shape){2, {raw->dims[0], feed->source->batch_size}};
    return MN_OK;
}

static int plan_tops(void *context, struct mn_error *err) {
    struct mn_feed *feed = context;
    MN_TRY(feed->source->type->read(feed->source, 0, feed->samples, err));
    for (size_t t = 0; t < feed->layer->n_top; t++) MN_TRY(plan_top(feed, t, err));
    return MN_OK;
}

static void derive_keys(struct mn_feed *feed, const struct mn_feed_config *config) {
    feed->order_key = mn_random_key(config->seed, ORDER_KEY);
    if (feed->source->rand_skip)
        feed->skip = mn_random_key(config->seed, SKIP_KEY) % feed->source->rand_skip;
    feed->crop_key = mn_random_key(config->seed, CROP_KEY + feed->layer->phase);
    for (const char *c = feed->layer->name; c && *c; c++)
        feed->crop_key = mn_random_key(feed->crop_key, (uint8_t)*c);
}

/* CaffeOnSpark's other classes name Parquet folders and SequenceFiles. */
static int explain_source_class(const Caffe__LayerParameter *layer, struct mn_error *err) {
    const char *name = layer->source_class;
    if (!name || strcmp(name, "com.yahoo.ml.caffe.LMDB") == 0) return err->code;
    return mn_error_prefix(
        err, "only monsoon.spark reads a source_class of %s; here the source must be an LMDB",
        name);
}

static int open_source(struct mn_feed *feed, struct mn_error *err) {
    const Caffe__LayerParameter *layer = feed->layer;
    if (!layer->n_top) return mn_fail(err, MN_EINVAL, "a %s layer needs a top", layer->type);
    if (feed->source->type->open(feed->source, err) != MN_OK)
        return feed->source->path ? explain_source_class(layer, err) : err->code;
    if (!feed->source->batch_size) return mn_fail(err, MN_EINVAL, "batch_size must be 1 or more");

    return mn_guard_run(plan_tops, feed, feed->source->path, err);
}

int mn_feed_open(const struct mn_net_spec *spec, const Caffe__LayerParameter *layer,
                 const struct mn_feed_config *config, struct mn_feed **out, struct mn_error *err) {
    const struct mn_source_type *type = find_type(layer->type);
    *out = NULL;
    if (!type) return mn_fail(err, MN_EINVAL, "a %s layer reads no data", layer->type);
    struct mn_feed *feed = mn_alloc(1, sizeof *feed);
    feed->layer = layer;
    feed->source = mn_alloc(1, type->state_bytes);
    *feed->source =
        (struct mn_data_source){type, layer, mn_net_spec_path(spec), .shuffles = config->shuffle};
    feed->source->layouts = mn_alloc(layer->n_top, sizeof *feed->source->layouts);
    feed->record_values = mn_alloc(layer->n_top, sizeof *feed->record_values);
    feed->tops = mn_alloc(layer->n_top, sizeof *feed->tops);
    feed->samples = mn_alloc(MN_MAX(layer->n_top, 2), sizeof *feed->samples);
    feed->prefetcher = mn_prefetcher_new(fill_slot, feed);
    int code = open_source(feed, err);
    if (code != MN_OK) {
        mn_feed_free(feed);
        return code;
    }
    derive_keys(feed, config);
    *out = feed;
    return MN_OK;
}

void mn_feed_free(struct mn_feed *feed) {
    if (!feed) return;
    mn_prefetcher_free(feed->prefetcher);
    for (size_t i = 0; i < MN_PREFETCH_SLOTS; i++) slot_release(feed, &feed->slots[i]);
    for (size_t i = 0; i < feed->rule_count; i++) free(feed->rules[i].reader);
    free(feed->transform.mean);
    feed->source->type->close(feed->source);
    free(feed->source->path);
    free(feed->source->layouts);
    free(feed->record_values);
    free(feed->source);
    free(feed->rules);
    free(feed->samples);
    free(feed->tops);
    free(feed);
}

const struct mn_feed_top *mn_feed_tops(const struct mn_feed *feed) {
    return feed->tops;
}

uint64_t mn_feed_record_count(const struct mn_feed *feed) {
    return feed->source->record_count;
}

void mn_feed_expect_classes(struct mn_feed *feed, size_t top, int64_t classes,
                            const int32_t *ignored, const char *reader) {
    mn_prefetcher_pause(feed->prefetcher);
    struct class_rule rule = {top, classes, ignored != NULL, ignored ? *ignored : 0,
                              mn_copy_text(reader)};
    MN_APPEND(feed->rules, feed->rule_count, rule);
    mn_prefetcher_resume(feed->prefetcher);
}

static int run_between_fills(mn_guarded *work, struct job *job, struct mn_error *err) {
    mn_prefetcher_pause(job->feed->prefetcher);
    int code = mn_guard_run(work, job, job->feed->source->path, err);
    mn_prefetcher_resume(job->feed->prefetcher);
    return code;
}

static int read_first_records(void *context, struct mn_error *err) {
    const struct job *job = context;
    struct mn_feed *feed = job->feed;
    uint64_t count = MN_MIN(feed->source->record_count, CHECK_RECORDS);
    for (uint64_t index = 0, bytes = 0; index < count && bytes < CHECK_BYTES; index++) {
        MN_TRY(read_record(feed, job->slot, 0, index, index, err));
        for (size_t t = 0; t < feed->layer->n_top; t++) bytes += record_bytes(feed, t);
    }
    return MN_OK;
}

int mn_feed_check(struct mn_feed *feed, struct mn_error *err) {
    struct slot slot = {0};
    int code = slot_allocate(feed, &slot, 1, err);
    if (code == MN_OK)
        code =
            run_between_fills(read_first_records, &(struct job){.feed = feed, .slot = &slot}, err);
    slot_release(feed, &slot);
    return code;
}

void mn_feed_prefetch(struct mn_feed *feed, uint64_t batch) {
    mn_prefetcher_hint(feed->prefetcher, batch);
}

int mn_feed_take(struct mn_feed *feed, uint64_t batch, struct mn_feed_batch *out,
                 struct mn_error *err) {
    size_t slot;
    MN_TRY(mn_prefetcher_take(feed->prefetcher, batch, &slot, err));
    *out =
        (struct mn_feed_batch){(const void *const *)feed->slots[slot].raw, feed->slots[slot].crops};
    return MN_OK;
}

static int read_key(void *context, struct mn_error *err) {
    const struct job *job = context;
    return job->feed->source->type->key(job->feed->source, index_at(job->feed, job->position),
                                        job->key, err);
}

int mn_feed_key(struct mn_feed *feed, uint64_t position, char **key, struct mn_error *err) {
    *key = NULL;
    return run_between_fills(read_key,
                             &(struct job){.feed = feed, .position = position, .key = key}, err);
}
