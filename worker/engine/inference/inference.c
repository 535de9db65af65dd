#include "worker/engine/inference/inference.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "proto/message.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/inference/array_inputs.h"
#include "worker/engine/net/weights.h"

struct mn_inference {
    struct mn_inference_config config;
    struct mn_net *net;
    bool is_prepared;
    struct mn_device *device;
    struct mn_weights weights;
    struct mn_array_inputs inputs;
    uint64_t batch_rows, total_rows;
    Mn__BatchResult result; /* owns its blobs and keys */
};

/* `rows` is the inputs' batch size, or 0 for the one that the net declares. */
static int plan(struct mn_inference *inference, int64_t rows, struct mn_error *err) {
    struct mn_net_config config = {.kept_blobs = inference->config.blobs,
                                   .kept_blob_count = inference->config.blob_count,
                                   .input_rows = rows,
                                   .resized_inputs = inference->inputs.names,
                                   .resized_input_count = inference->inputs.count,
                                   .sink_folder = inference->config.sink_folder};
    struct mn_net *earlier = inference->net;
    inference->net = NULL;
    inference->is_prepared = false;
    int code = mn_net_plan(inference->config.spec, &config, &inference->net, err);
    if (code == MN_OK && earlier) mn_net_take_over_sinks(inference->net, earlier);
    mn_net_free(earlier);
    return code;
}

static void count_rows(struct mn_inference *inference) {
    const struct mn_array_inputs *inputs = &inference->inputs;
    uint64_t size =
        inputs->count ? (uint64_t)inputs->batch_rows : mn_net_batch_size(inference->net);
    uint64_t pass = inputs->count ? (uint64_t)inputs->rows : mn_net_record_count(inference->net);
    uint64_t asked = inference->config.batch_count * size;
    inference->batch_rows = size;
    inference->total_rows = pass ? pass : size;
    /* Records wrap round, and arrays end. */
    if (asked && (!inputs->count || asked < pass)) inference->total_rows = asked;
}

int mn_inference_open(const struct mn_inference_config *config, struct mn_inference **out,
                      struct mn_error *err) {
    struct mn_inference *inference = *out = mn_alloc(1, sizeof *inference);
    inference->config = *config;
    inference->result = (Mn__BatchResult){MN_MESSAGE(batch_result)};
    int code = plan(inference, 0, err);
    if (code == MN_OK)
        code = mn_array_inputs_open(&inference->inputs, config->inputs, config->input_count,
                                    inference->net, err);
    if (code == MN_OK && config->blob_count)
        code = mn_array_inputs_expect_all(&inference->inputs, inference->net, err);
    if (code != MN_OK) {
        mn_inference_free(inference);
        *out = NULL;
        return code;
    }
    count_rows(inference);
    return MN_OK;
}

static void clear_keys(Mn__BatchResult *result) {
    while (result->n_keys) free(result->keys[--result->n_keys]);
}

static void clear_blobs(Mn__BatchResult *result) {
    while (result->n_blobs) {
        Mn__BlobValues *blob = result->blobs[--result->n_blobs];
        free(blob->values.data);
        free(blob->dims);
        free(blob);
    }
}

void mn_inference_free(struct mn_inference *inference) {
    if (!inference) return;
    clear_keys(&inference->result);
    clear_blobs(&inference->result);
    free(inference->result.keys);
    free(inference->result.blobs);
    mn_net_free(inference->net);
    mn_array_inputs_release(&inference->inputs);
    mn_weights_clear(&inference->weights);
    mn_device_close(inference->device);
    free(inference);
}

uint64_t mn_inference_batch_count(const struct mn_inference *inference) {
    return (inference->total_rows + inference->batch_rows - 1) / inference->batch_rows;
}

const char *mn_inference_why_serial(const struct mn_inference *inference) {
    if (mn_net_carries_state(inference->net))
        return "the net carries recurrent state from batch to batch";
    return mn_net_has_sinks(inference->net) ? "an HDF5Output layer writes one file" : NULL;
}

static int expect_weights(const struct mn_inference *inference, struct mn_error *err) {
    if (inference->config.weights_paths || !mn_net_params(inference->net)->param_count)
        return MN_OK;
    return mn_fail(err, MN_EUSAGE, "--weights is required, since the net has parameters");
}

int mn_inference_check_weights(const struct mn_inference *inference, struct mn_error *err) {
    const char *paths = inference->config.weights_paths;
    MN_TRY(expect_weights(inference, err));
    return paths ? mn_model_load(paths, mn_net_params(inference->net), NULL, NULL, err) : MN_OK;
}

static int load_weights(struct mn_inference *inference, struct mn_error *err) {
    const struct mn_param_table *table = mn_net_params(inference->net);
    const char *paths = inference->config.weights_paths;
    MN_TRY(expect_weights(inference, err));
    MN_TRY(mn_weights_init(&inference->weights, table, err));
    if (!paths) return MN_OK;
    bool *loaded = mn_alloc(table->param_count, sizeof *loaded);
    float **missing = mn_alloc(table->param_count, sizeof *missing);
    int code = mn_model_load(paths, table, inference->weights.values, loaded, err);
    for (size_t i = 0; i < table->param_count; i++)
        if (!loaded[i]) missing[i] = inference->weights.values[i];
    char *report = NULL;
    if (code == MN_OK) mn_net_fill(inference->net, missing);
    if (code == MN_OK && !inference->config.is_quiet)
        code = mn_model_survey(paths, table, &report, err);
    if (report) mn_log("%s", report);
    free(report);
    free(missing);
    free(loaded);
    return code;
}

static int open_device(struct mn_inference *inference, struct mn_error *err) {
    const struct mn_device_config *config = &inference->config.device;
    MN_TRY(mn_device_open(config, &inference->device, err));
    MN_TRY(load_weights(inference, err));
    if (inference->config.is_quiet) return MN_OK;
    if (mn_array_inputs_expect_all(&inference->inputs, inference->net, &(struct mn_error){0}))
        mn_log(
            "Warning: the net's inputs are all zeros, as in Caffe; `features --input` feeds them");
    const char *why = mn_device_why_no_gpu(inference->device);
    mn_log("computing on %s%s%s", mn_device_description(inference->device), why ? "; " : "",
           why ? why : "");
    if (config->precision != MN_PRECISION_F32 && !mn_device_is_gpu(inference->device))
        mn_log("--precision %s is for a GPU; the CPU computes in f32",
               mn_precision_names[config->precision]);
    return MN_OK;
}

static size_t find_blob(const struct mn_net *net, const char *name) {
    size_t blob = 0;
    while (strcmp(mn_net_blob(net, blob)->name, name) != 0) blob++;
    return blob;
}

static int add_blob(Mn__BatchResult *result, const struct mn_blob_info *info,
                    struct mn_error *err) {
    Mn__BlobValues *blob = mn_alloc(1, sizeof *blob);
    *blob = (Mn__BlobValues){MN_MESSAGE(blob_values), .name = (char *)info->name,
                             .n_dims = (size_t)info->shape.rank,
                             .dims = mn_copy_bytes(info->shape.dims, sizeof info->shape.dims)};
    MN_APPEND(result->blobs, result->n_blobs, blob);
    blob->values.len = mn_shape_count(&info->shape) * sizeof(float);
    blob->values.data = malloc(blob->values.len);
    if (blob->values.data) return MN_OK;
    return mn_fail(err, MN_ENOMEM, "out of memory for blob \"%s\"", info->name);
}

static int prepare(struct mn_inference *inference, struct mn_error *err) {
    const struct mn_inference_config *config = &inference->config;
    struct mn_net *net = inference->net;
    if (!inference->device) MN_TRY(open_device(inference, err));
    MN_TRY(mn_net_prepare(net, inference->device, inference->weights.values, NULL, err));
    MN_TRY(mn_array_inputs_bind(&inference->inputs, net, err));
    clear_blobs(&inference->result);
    for (size_t i = 0; i < config->blob_count; i++)
        MN_TRY(
            add_blob(&inference->result, mn_net_blob(net, find_blob(net, config->blobs[i])), err));
    for (size_t i = 0; !config->blob_count && i < mn_net_blob_count(net); i++)
        if (mn_net_blob(net, i)->is_output)
            MN_TRY(add_blob(&inference->result, mn_net_blob(net, i), err));
    inference->is_prepared = true;
    return MN_OK;
}

static int read_keys(struct mn_inference *inference, uint64_t first, uint64_t count,
                     struct mn_error *err) {
    Mn__BatchResult *result = &inference->result;
    bool has_records = !inference->inputs.count && mn_net_record_count(inference->net);
    clear_keys(result);
    for (uint64_t position = first; position < first + count; position++) {
        char *key = has_records ? NULL : mn_format("%" PRIu64, position);
        if (has_records) MN_TRY(mn_net_record_key(inference->net, position, &key, err));
        MN_APPEND(result->keys, result->n_keys, key);
    }
    return MN_OK;
}

/* Of a blob that has a row for each record, only the first `rows` count. */
static int read_blob(struct mn_net *net, Mn__BlobValues *blob, int64_t net_rows, int64_t rows,
                     struct mn_error *err) {
    size_t index = find_blob(net, blob->name);
    struct mn_shape shape = mn_net_blob(net, index)->shape;
    blob->is_by_record = shape.rank && shape.dims[0] == net_rows;
    if (blob->is_by_record) shape.dims[0] = rows;
    blob->dims[0] = shape.dims[0];
    blob->values.len = mn_shape_count(&shape) * sizeof(float);
    return mn_net_read_blob(net, index, (float *)blob->values.data, err);
}

int mn_inference_run(struct mn_inference *inference, uint64_t batch, uint32_t shares,
                     const Mn__BatchResult **out, struct mn_error *err) {
    int64_t size = (int64_t)inference->batch_rows;
    uint64_t first = batch * inference->batch_rows;
    int64_t rows = (int64_t)MN_MIN(inference->batch_rows, inference->total_rows - first);
    /* A short last batch of arrays gets a net of its own, unless that would lose recurrent state:
     * then the steps left over from the batch before fill it. */
    bool is_resized = inference->inputs.count && rows < size &&
                      !(batch > 0 && mn_net_carries_state(inference->net));
    if (is_resized && plan(inference, rows, err) != MN_OK)
        return mn_error_prefix(err, "with a batch of %" PRId64 " rows", rows);
    if (!inference->is_prepared) MN_TRY(prepare(inference, err));

    Mn__BatchResult *result = &inference->result;
    *out = result;
    result->batch = batch;
    result->batch_count = mn_inference_batch_count(inference);
    result->shares = shares;
    if (inference->config.blob_count) MN_TRY(read_keys(inference, first, (uint64_t)rows, err));
    mn_array_inputs_read(&inference->inputs, batch, rows);
    struct mn_net *net = inference->net;
    if (batch < shares) mn_net_prefetch(net, batch);
    if (batch + shares < result->batch_count) mn_net_prefetch(net, batch + shares);
    float loss;
    MN_TRY(mn_net_run(net, &(struct mn_pass){.batch = batch, .same_weights = true}, &loss, err));
    for (size_t i = 0; i < result->n_blobs; i++)
        MN_TRY(read_blob(net, result->blobs[i], is_resized ? rows : size, rows, err));
    return MN_OK;
}
