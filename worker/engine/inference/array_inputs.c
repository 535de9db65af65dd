#include "worker/engine/inference/array_inputs.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/redact.h"
#include "worker/engine/data/npy.h"

struct mn_array_input {
    const char *location;
    char *path; /* for messages: without credentials */
    struct mn_npy *array;
    size_t row_size;
    int64_t batch_rows;
    float *batch;
};

static bool has_name(const struct mn_array_inputs *inputs, const char *name) {
    for (size_t i = 0; i < inputs->count; i++)
        if (strcmp(inputs->names[i], name) == 0) return true;
    return false;
}

/* Inputs may differ in their first axis, as a recurrent net's steps and static input do. A short
 * batch then has no meaning. */
static int check_row_counts(const struct mn_array_input *a, const struct mn_array_input *b,
                            struct mn_error *err) {
    int64_t a_rows = mn_npy_shape(a->array)->dims[0], b_rows = mn_npy_shape(b->array)->dims[0];
    if (a->batch_rows == b->batch_rows) {
        if (a_rows == b_rows) return MN_OK;
        return mn_fail(err, MN_EINVAL, "%s and %s must have as many rows", a->path, b->path);
    }
    if (a_rows % a->batch_rows == 0 && b_rows % b->batch_rows == 0 &&
        a_rows / a->batch_rows == b_rows / b->batch_rows)
        return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s and %s must hold as many whole batches, of %" PRId64 " and %" PRId64 " rows",
                   a->path, b->path, a->batch_rows, b->batch_rows);
}

static int open_input(struct mn_array_input *input, const char *name, const struct mn_net *net,
                      struct mn_error *err) {
    const struct mn_shape *declared = mn_net_input_shape(net, name);
    if (!declared)
        return mn_fail(err, MN_EINVAL, "%s has no Input blob \"%s\"", mn_net_path(net), name);
    MN_TRY(mn_npy_open(input->location, &input->array, err));
    const struct mn_shape *shape = mn_npy_shape(input->array);
    struct mn_shape row = mn_shape_row(shape), declared_row = mn_shape_row(declared);
    if (!shape->rank || !declared->rank || !shape->dims[0] || !mn_shape_equal(&row, &declared_row))
        return mn_fail(err, MN_EINVAL,
                       "%s has shape %s, but input \"%s\" is %s; only the first axis may differ",
                       input->path, mn_shape_text(shape).text, name, mn_shape_text(declared).text);
    input->row_size = mn_shape_count(&row);
    input->batch_rows = declared->dims[0];
    return MN_OK;
}

int mn_array_inputs_open(struct mn_array_inputs *inputs, const char *const *words, size_t count,
                         const struct mn_net *net, struct mn_error *err) {
    inputs->names = mn_alloc(count, sizeof *inputs->names);
    inputs->items = mn_alloc(count, sizeof *inputs->items);
    for (size_t i = 0; i < count; i++) {
        const char *equals = strchr(words[i], '=');
        if (!equals)
            return mn_fail(err, MN_EUSAGE, "--input takes NAME=FILE.npy, not \"%s\"", words[i]);
        const char *name = mn_format("%.*s", (int)(equals - words[i]), words[i]);
        bool is_repeated = has_name(inputs, name);
        inputs->names[inputs->count++] = name;
        inputs->items[i].location = equals + 1;
        inputs->items[i].path = mn_redact(equals + 1);
        if (is_repeated) return mn_fail(err, MN_EUSAGE, "--input %s is given twice", name);
        MN_TRY(open_input(&inputs->items[i], name, net, err));
        MN_TRY(check_row_counts(&inputs->items[0], &inputs->items[i], err));
        inputs->rows = mn_npy_shape(inputs->items[0].array)->dims[0];
        inputs->batch_rows = inputs->items[0].batch_rows;
    }
    return MN_OK;
}

void mn_array_inputs_release(struct mn_array_inputs *inputs) {
    for (size_t i = 0; i < inputs->count; i++) {
        mn_npy_free(inputs->items[i].array);
        free(inputs->items[i].batch);
        free(inputs->items[i].path);
        free((char *)inputs->names[i]);
    }
    free(inputs->items);
    free(inputs->names);
}

int mn_array_inputs_expect_all(const struct mn_array_inputs *inputs, const struct mn_net *net,
                               struct mn_error *err) {
    for (size_t i = 0; i < mn_net_blob_count(net); i++) {
        const char *name = mn_net_blob(net, i)->name;
        if (mn_net_input_shape(net, name) && !has_name(inputs, name))
            return mn_fail(err, MN_EINVAL, "%s has an input \"%s\"; give --input %s=FILE.npy",
                           mn_net_path(net), name, name);
    }
    return MN_OK;
}

int mn_array_inputs_bind(struct mn_array_inputs *inputs, struct mn_net *net, struct mn_error *err) {
    for (size_t i = 0; i < inputs->count; i++) {
        struct mn_array_input *input = &inputs->items[i];
        if (!input->batch)
            input->batch = calloc((size_t)input->batch_rows * input->row_size, sizeof(float));
        if (!input->batch)
            return mn_fail(err, MN_ENOMEM, "out of memory for a batch of %s", input->path);
        mn_net_set_input(net, inputs->names[i], input->batch);
    }
    return MN_OK;
}

void mn_array_inputs_read(struct mn_array_inputs *inputs, uint64_t batch, int64_t rows) {
    for (size_t i = 0; i < inputs->count; i++) {
        const struct mn_array_input *input = &inputs->items[i];
        size_t own_rows = (size_t)(rows < inputs->batch_rows ? rows : input->batch_rows);
        mn_npy_read(input->array, batch * (size_t)input->batch_rows * input->row_size,
                    own_rows * input->row_size, input->batch);
    }
}
