/* Models and solver states as binary protobuf. They are written field by field from the caller's
 * values: each size is worked out by a dry run with no stream. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/storage/redact.h"
#include "proto/message.h"
#include "worker/engine/caffe/blob.h"
#include "worker/engine/caffe/model_reader.h"

enum { NET_NAME = 1, NET_V1_LAYERS = 2, NET_LAYER = 100 };
enum { LAYER_NAME = 1, LAYER_BLOBS = 7, V1_V0_LAYER = 1, V1_NAME = 4, V1_BLOBS = 6, V0_BLOBS = 50 };
enum { STATE_ITERATION = 1, STATE_MODEL, STATE_HISTORY, STATE_CURRENT_STEP };

/* Room in a solver state for the path of its model, and its counters. */
enum { STATE_HEADER_BYTES = 8192 };

/* The blobs of one message that are still to be read. */
struct blob_run {
    struct mn_bytes rest;
    uint32_t tag;
};

static int read_next_blob(void *context, size_t index, struct mn_blob_target target,
                          struct mn_error *err) {
    (void)index;
    struct blob_run *run = context;
    struct mn_binary_field field = {0};
    while (mn_binary_next(&run->rest, &field) && field.tag != run->tag) continue;
    struct mn_stored_blob blob;
    MN_TRY(mn_blob_parse(field.bytes, &blob, err));
    if (!mn_blob_has_shape(&blob, target.shape))
        return mn_blob_refuse_shape(&blob.shape, target.shape, err);
    return mn_blob_read(&blob, target.values, err);
}

static char *copy_string(struct mn_bytes bytes) {
    char *text = mn_alloc(bytes.size + 1, 1);
    return bytes.size ? memcpy(text, bytes.data, bytes.size) : text;
}

static int read_layer(struct mn_model_loader *loader, struct mn_bytes message, uint32_t name_number,
                      uint32_t blobs_number, struct mn_error *err) {
    struct blob_run run = {message, MN_TAG(blobs_number, BYTES)};
    struct mn_bytes name = {0};
    struct mn_binary_field field;
    size_t blob_count = 0;
    while (mn_binary_next(&message, &field)) {
        if (blobs_number == V1_BLOBS && field.tag == MN_TAG(V1_V0_LAYER, BYTES))
            return read_layer(loader, field.bytes, LAYER_NAME, V0_BLOBS, err);
        if (field.tag == MN_TAG(name_number, BYTES)) name = field.bytes;
        blob_count += field.tag == run.tag;
    }
    if (message.size) return mn_fail(err, MN_EINVAL, "the model is damaged");
    char *text = copy_string(name);
    int code = mn_model_offer_layer(loader, text, blob_count, read_next_blob, &run, err);
    free(text);
    return code;
}

int mn_binary_model_read(struct mn_bytes file, struct mn_model_loader *loader,
                         struct mn_error *err) {
    struct mn_binary_field field;
    bool has_layer = false;
    while (mn_binary_next(&file, &field)) {
        if (field.tag == MN_TAG(NET_LAYER, BYTES))
            MN_TRY(read_layer(loader, field.bytes, LAYER_NAME, LAYER_BLOBS, err));
        else if (field.tag == MN_TAG(NET_V1_LAYERS, BYTES))
            MN_TRY(read_layer(loader, field.bytes, V1_NAME, V1_BLOBS, err));
        else
            continue;
        has_layer = true;
    }
    if (has_layer && !file.size) return MN_OK;
    return mn_fail(err, MN_EINVAL, "it is truncated, damaged or not a .caffemodel");
}

int mn_binary_state_read(struct mn_bytes file, const struct mn_history_loader *loader,
                         struct mn_solver_state *state, struct mn_error *err) {
    struct blob_run run = {file, MN_TAG(STATE_HISTORY, BYTES)};
    struct mn_bytes model = {0};
    struct mn_binary_field field;
    size_t blob_count = 0;
    bool has_iteration = false;
    while (mn_binary_next(&file, &field)) {
        has_iteration |= field.tag == MN_TAG(STATE_ITERATION, VARINT);
        if (field.tag == MN_TAG(STATE_ITERATION, VARINT)) state->iteration = (int32_t)field.integer;
        if (field.tag == MN_TAG(STATE_MODEL, BYTES)) model = field.bytes;
        if (field.tag == MN_TAG(STATE_CURRENT_STEP, VARINT))
            state->current_step = (int32_t)field.integer;
        blob_count += field.tag == run.tag;
    }
    if (file.size || !has_iteration)
        return mn_fail(err, MN_EINVAL, "it is truncated, damaged or not a .solverstate");
    state->model_path = copy_string(model);
    return mn_history_offer(loader, blob_count, read_next_blob, &run, err);
}

/* A layer names its data and mean file by URLs, and a model is given to other people. */
static void redact_urls(ProtobufCMessage *message) {
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        if (field->type != PROTOBUF_C_TYPE_STRING && field->type != PROTOBUF_C_TYPE_MESSAGE)
            continue;
        bool is_repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
        void *member = (char *)message + field->offset;
        void **items = is_repeated ? *(void ***)member : member;
        size_t count = is_repeated ? *(size_t *)((char *)message + field->quantifier_offset) : 1;
        for (size_t j = 0; j < count; j++) {
            void *item = items[j];
            if (!item || item == field->default_value) continue;
            if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
                redact_urls(item);
            } else if (strstr(item, ":/")) {
                items[j] = mn_redact(item);
                free(item);
            }
        }
    }
}

static size_t write_layer_contents(FILE *stream, const struct mn_param_owner *owner,
                                   float *const *values) {
    Caffe__LayerParameter settings = *owner->layer;
    settings.n_blobs = 0;
    Caffe__LayerParameter *shown = mn_message_copy(&settings);
    redact_urls(&shown->base);
    size_t bytes = caffe__layer_parameter__get_packed_size(shown);
    if (stream) {
        uint8_t *packed = mn_alloc(bytes, 1);
        fwrite(packed, 1, caffe__layer_parameter__pack(shown, packed), stream);
        free(packed);
    }
    mn_message_free(shown);
    for (size_t i = 0; i < owner->blob_count; i++)
        bytes += mn_blob_write(stream, LAYER_BLOBS, &owner->shapes[i],
                               stream ? values[owner->params[i]] : NULL);
    return bytes;
}

static size_t write_model(FILE *stream, const struct mn_param_table *table, float *const *values) {
    const char *name = table->net_name ? table->net_name : "";
    size_t bytes = mn_binary_write_bytes(stream, NET_NAME, name, strlen(name));
    for (size_t i = 0; i < table->owner_count; i++) {
        const struct mn_param_owner *owner = &table->owners[i];
        bytes += mn_binary_write_header(stream, NET_LAYER, write_layer_contents(NULL, owner, NULL));
        if (stream) write_layer_contents(stream, owner, values);
    }
    return bytes;
}

static size_t write_history(FILE *stream, const struct mn_param_table *table, size_t history_count,
                            float *const *history) {
    size_t bytes = 0;
    for (size_t i = 0; i < history_count * table->param_count; i++)
        bytes += mn_blob_write(stream, STATE_HISTORY, &table->params[i % table->param_count].shape,
                               stream ? history[i] : NULL);
    return bytes;
}

int mn_model_check_size(const struct mn_param_table *table, size_t history_count,
                        struct mn_error *err) {
    size_t model_bytes = write_model(NULL, table, NULL);
    size_t state_bytes = write_history(NULL, table, history_count, NULL) + STATE_HEADER_BYTES;
    if (MN_MAX(model_bytes, state_bytes) <= INT32_MAX) return MN_OK;
    bool is_model = model_bytes > INT32_MAX;
    return mn_fail(err, MN_EINVAL,
                   "the net's %s would take %.2f GB, and the format ends at 2.14 GB",
                   is_model ? ".caffemodel" : ".solverstate",
                   (double)(is_model ? model_bytes : state_bytes) / 1e9);
}

int mn_model_save(const char *path, const struct mn_param_table *table, float *const *values,
                  struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_model_check_size(table, 0, err));
    MN_TRY(mn_output_open(&output, path, 0666, err));
    write_model(output.stream, table, values);
    return mn_output_commit(&output, err);
}

int mn_solver_state_save(const char *path, const struct mn_param_table *table, size_t history_count,
                         float *const *history, const struct mn_solver_state *state,
                         struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_model_check_size(table, history_count, err));
    MN_TRY(mn_output_open(&output, path, 0666, err));
    mn_binary_write_integer(output.stream, STATE_ITERATION, state->iteration);
    mn_binary_write_bytes(output.stream, STATE_MODEL, state->model_path, strlen(state->model_path));
    write_history(output.stream, table, history_count, history);
    mn_binary_write_integer(output.stream, STATE_CURRENT_STEP, state->current_step);
    return mn_output_commit(&output, err);
}
