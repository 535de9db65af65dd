/* monsoon describe: a net's layers, shapes, parameters, arithmetic and memory. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/caffe/net_choice.h"
#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "kernels/backend.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/data/feed.h"
#include "worker/engine/net/drawing.h"

struct cost {
    size_t parameters;
    uint64_t multiply_adds; /* of one forward pass, in convolutions and matrix products */
};

struct summary {
    const struct mn_net *net;
    const struct mn_param_table *table;
    struct cost *layers, total;
    size_t memory_bytes;
};

static uint64_t multiply_adds(const struct mn_op *op) {
    const struct mn_shape *w = &op->in[MN_W].shape;
    if (op->kind == MN_OP_GEMM) return mn_shape_count(&op->out[MN_Y].shape) * (uint64_t)w->dims[0];
    if (op->kind != MN_OP_CONVOLUTION && op->kind != MN_OP_CONVOLUTION_DATA_GRADIENT) return 0;
    const struct mn_tensor *y = op->kind == MN_OP_CONVOLUTION ? &op->out[MN_Y] : &op->in[MN_DY];
    return mn_shape_count(&y->shape) * mn_shape_span(w, 1, w->rank);
}

static struct summary summarize(const struct mn_net *net) {
    const struct mn_program *program = mn_net_program(net);
    struct summary summary = {net, mn_net_params(net), .memory_bytes = program->arena_bytes};
    summary.layers = mn_alloc(summary.table->owner_count, sizeof *summary.layers);
    for (size_t i = 0; i < program->op_count; i++)
        if (!program->ops[i].is_backward)
            summary.layers[program->ops[i].layer].multiply_adds += multiply_adds(&program->ops[i]);
    for (size_t i = 1; i < program->buffer_count; i++)
        if (program->buffers[i].kind != MN_BUFFER_SCRATCH)
            summary.memory_bytes += program->buffers[i].bytes;
    for (size_t i = 0; i < summary.table->owner_count; i++) {
        const struct mn_param_owner *owner = &summary.table->owners[i];
        struct cost *cost = &summary.layers[i];
        for (size_t j = 0; j < owner->blob_count; j++)
            cost->parameters += mn_shape_count(&owner->shapes[j]);
        summary.total.parameters += cost->parameters;
        summary.total.multiply_adds += cost->multiply_adds;
    }
    return summary;
}

static json_t *shape_json(const struct mn_shape *shape) {
    json_t *dims = json_array();
    for (int i = 0; i < shape->rank; i++) json_array_append_new(dims, json_integer(shape->dims[i]));
    return dims;
}

static json_t *names_json(char *const *names, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) json_array_append_new(list, json_string(names[i]));
    return list;
}

static json_t *layer_json(const struct mn_param_owner *owner, const struct cost *cost) {
    const Caffe__LayerParameter *layer = owner->layer;
    json_t *shapes = json_array();
    for (size_t i = 0; i < owner->blob_count; i++)
        json_array_append_new(shapes, shape_json(&owner->shapes[i]));
    return json_pack("{s:o?, s:s, s:o, s:o, s:o, s:I, s:I}", "name", json_string(layer->name),
                     "type", layer->type, "bottoms", names_json(layer->bottom, layer->n_bottom),
                     "tops", names_json(layer->top, layer->n_top), "parameter_shapes", shapes,
                     "parameters", (json_int_t)cost->parameters, "multiply_adds",
                     (json_int_t)cost->multiply_adds);
}

static void print_json(const struct summary *summary) {
    json_t *blobs = json_object(), *layers = json_array();
    for (size_t i = 0; i < mn_net_blob_count(summary->net); i++) {
        const struct mn_blob_info *blob = mn_net_blob(summary->net, i);
        json_object_set_new(blobs, blob->name, shape_json(&blob->shape));
    }
    for (size_t i = 0; i < summary->table->owner_count; i++)
        json_array_append_new(layers, layer_json(&summary->table->owners[i], &summary->layers[i]));
    mn_print_json(json_pack("{s:o?, s:I, s:I, s:I, s:o, s:o}", "name",
                            json_string(summary->table->net_name), "parameters",
                            (json_int_t)summary->total.parameters, "multiply_adds",
                            (json_int_t)summary->total.multiply_adds, "memory_bytes",
                            (json_int_t)summary->memory_bytes, "blobs", blobs, "layers", layers));
}

enum column { LAYER, TYPE, TOP, SHAPE, PARAMETERS, MULTIPLY_ADDS, SIZE, COLUMN_COUNT };

struct table {
    char *(*rows)[COLUMN_COUNT];
    size_t row_count;
};

/* With commas between the thousands. */
static char *count_text(uint64_t count) {
    char text[32], *start = text + sizeof text;
    *--start = '\0';
    for (int digits = 0; count || !digits; count /= 10, digits++) {
        if (digits && digits % 3 == 0) *--start = ',';
        *--start = (char)('0' + count % 10);
    }
    return mn_copy_text(start);
}

static char *size_text(size_t bytes) {
    if (bytes < 1000) return mn_format("%zu B", bytes);
    if (bytes < 1000000) return mn_format("%.1f kB", (double)bytes / 1e3);
    return mn_format("%.1f MB", (double)bytes / 1e6);
}

static char **add_row(struct table *table) {
    table->rows = mn_resize(table->rows, mn_room_for(table->row_count + 1), sizeof *table->rows);
    return memset(table->rows[table->row_count++], 0, sizeof *table->rows);
}

static void add_layer(struct table *table, const struct summary *summary, size_t index) {
    const Caffe__LayerParameter *layer = summary->table->owners[index].layer;
    const struct cost *cost = &summary->layers[index];
    char **row = add_row(table);
    row[LAYER] = mn_copy_text(layer->name);
    row[TYPE] = mn_copy_text(layer->type);
    if (cost->parameters) row[PARAMETERS] = count_text(cost->parameters);
    if (cost->multiply_adds) row[MULTIPLY_ADDS] = count_text(cost->multiply_adds);
    for (size_t i = 0; i < layer->n_top; i++) {
        const struct mn_shape *shape = &mn_net_top_shapes(summary->net, index)[i];
        if (i > 0) row = add_row(table);
        row[TOP] = mn_copy_text(layer->top[i]);
        row[SHAPE] = mn_copy_text(mn_shape_text(shape).text);
        row[SIZE] = size_text(mn_shape_count(shape) * sizeof(float));
    }
}

static void print_and_free(struct table *table) {
    int widths[COLUMN_COUNT] = {0};
    for (size_t i = 0; i < table->row_count; i++)
        for (int column = 0; column < COLUMN_COUNT; column++) {
            char **cell = &table->rows[i][column];
            if (!*cell) *cell = mn_copy_text("");
            mn_make_printable(*cell);
            widths[column] = MN_MAX(widths[column], (int)strlen(*cell));
        }
    for (size_t i = 0; i < table->row_count; i++)
        for (int column = 0; column < COLUMN_COUNT; column++) {
            printf("%*s%s", column < PARAMETERS ? -widths[column] : widths[column],
                   table->rows[i][column], column + 1 < COLUMN_COUNT ? "  " : "\n");
            free(table->rows[i][column]);
        }
    free(table->rows);
}

static void print_table(const struct summary *summary, const char *phase) {
    static const char *const headings[COLUMN_COUNT] = {
        "Layer", "Type", "Top", "Shape", "Parameters", "Multiply-adds", "Size"};
    struct table table = {0};
    char **row = add_row(&table);
    for (int column = 0; column < COLUMN_COUNT; column++)
        row[column] = mn_copy_text(headings[column]);
    for (size_t i = 0; i < summary->table->owner_count; i++) add_layer(&table, summary, i);
    row = add_row(&table);
    row[LAYER] = mn_copy_text("Total");
    row[PARAMETERS] = count_text(summary->total.parameters);
    row[MULTIPLY_ADDS] = count_text(summary->total.multiply_adds);
    print_and_free(&table);
    char *memory = size_text(summary->memory_bytes);
    printf("\nA %s pass over a batch of %zu needs %s for parameters and blobs.\n", phase,
           mn_net_batch_size(summary->net), memory);
    free(memory);
}

static const char *find_data_top(const struct mn_net_spec *spec, const char *name, size_t bytes) {
    const Caffe__NetParameter *net = mn_net_spec_net(spec);
    for (size_t i = 0; i < net->n_layer; i++)
        for (size_t j = 0; mn_feed_handles(net->layer[i]->type) && j < net->layer[i]->n_top; j++) {
            const char *top = net->layer[i]->top[j];
            if (strlen(top) == bytes && strncmp(top, name, bytes) == 0) return top;
        }
    return NULL;
}

/* With nothing after the equals sign, a record is one number. */
static int read_shape(const struct mn_net_spec *spec, const char *text, struct mn_record_shape *out,
                      struct mn_error *err) {
    const char *next = strrchr(text, '=');
    if (!next || !(out->blob = find_data_top(spec, text, (size_t)(next - text))))
        return mn_fail(err, MN_EUSAGE, "--shape %s must begin with a data layer's top and \"=\"",
                       text);
    for (next++; *next;) {
        char *end;
        int64_t size = strtoll(next, &end, 10);
        if (size < 1 || size > INT32_MAX || out->shape.rank == MN_MAX_RANK - 1 ||
            (*end && (!strchr("x,", *end) || !end[1])))
            return mn_fail(err, MN_EUSAGE,
                           "--shape takes up to %d sizes, as in data=3x224x224, not %s",
                           MN_MAX_RANK - 1, text);
        out->shape.dims[out->shape.rank++] = size;
        next = end + (*end != '\0');
    }
    return MN_OK;
}

int mn_command_describe(int argc, char **argv, struct mn_error *err) {
    struct mn_net_choice choice = {.phase = CAFFE__PHASE__TRAIN, .level = MN_NO_LEVEL};
    bool as_json = false, as_graph = false;
    struct mn_words shapes = {0};
    const struct mn_flag flags[] = {
        {"model", "NET", "The net's prototxt file", .required = true, .text = &choice.model},
        MN_NET_RULE_FLAGS(choice),
        {"phase", NULL, "Which of the file's nets (default train)", .choice = &choice.phase,
         .choices = mn_phase_names},
        {"shape", "BLOB=CxHxW", "One record's shape, in place of the data; may be repeated",
         .repeated = &shapes},
        {"json", NULL, "Print JSON", .present = &as_json},
        {"graphviz", NULL, "Print a graph for `dot` to draw", .present = &as_graph},
        {0},
    };
    const struct mn_usage usage = {
        .command = "describe",
        .synopsis = "--model NET [FLAGS]",
        .about = "Lists a net's layers, with their shapes, parameters, arithmetic and memory.",
        .example = "monsoon describe --model lenet.prototxt --phase test",
        .flags = flags,
    };
    struct mn_net_spec *spec = NULL;
    struct mn_net *net = NULL;
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK && as_json && as_graph)
        code = mn_fail(err, MN_EUSAGE, "give --json or --graphviz, not both");
    if (code == MN_OK) code = mn_net_choice_read(&choice, &spec, err);
    struct mn_record_shape *records = mn_alloc(shapes.count, sizeof *records);
    for (size_t i = 0; i < shapes.count && code == MN_OK; i++)
        code = read_shape(spec, shapes.items[i], &records[i], err);
    struct mn_net_config config = {.backward = choice.phase == CAFFE__PHASE__TRAIN,
                                   .may_lack_data = true,
                                   .record_shapes = {records, shapes.count}};
    if (code == MN_OK) code = mn_net_plan(spec, &config, &net, err);
    if (code == MN_OK && as_graph) mn_net_draw(net, stdout);
    if (code == MN_OK && !as_graph) {
        struct summary summary = summarize(net);
        if (as_json)
            print_json(&summary);
        else
            print_table(&summary, mn_phase_names[choice.phase]);
        free(summary.layers);
    }
    mn_net_free(net);
    mn_net_spec_free(spec);
    free(records);
    free(shapes.items);
    free(choice.stages.items);
    return code;
}
