/* LSTM and RNN, unrolled over axis 0, and the LSTM's single step as a layer of its own.
 *
 * Bottoms: x[steps,streams,...], cont[steps,streams], an optional static input [streams,...], and
 * with expose_hidden the first states. Without it the states carry over from the previous pass. As
 * in Caffe, no gradient crosses either end of a batch. */
#include <inttypes.h>

#include "worker/engine/layers/common.h"

enum { HIDDEN, CELL, MOST_STATES };
enum { INPUT_GATE, FORGET_GATE, OUTPUT_GATE, CANDIDATE, GATE_COUNT };

struct recurrence {
    struct mn_layer *layer;
    const Caffe__RecurrentParameter *settings;
    bool is_lstm, has_static_input;
    size_t state_count;
    int64_t steps, streams, width;
    struct mn_tensor states[MOST_STATES]; /* [streams, width], after the steps so far */
};

static struct mn_term *gate(struct mn_graph *graph, struct mn_tensor gates, int which) {
    int64_t width = gates.shape.dims[1] / GATE_COUNT;
    return mn_read(graph, mn_slice(gates, 1, which * width, width));
}

/* gates[streams, 4 * width], cont[streams, 1]. Writes `hidden`, and returns the new cell. */
static struct mn_tensor lstm_step(struct mn_graph *graph, struct mn_tensor gates,
                                  struct mn_tensor cont, struct mn_tensor cell,
                                  struct mn_tensor hidden) {
    struct mn_term *before = gate(graph, gates, FORGET_GATE);
    struct mn_term *f = mn_multiply(mn_unary(MN_SIGMOID, before), mn_read(graph, cont));
    /* Caffe's slope, which is the exact one where cont is 0 or 1. */
    f = mn_with_slope(f, before, mn_multiply(f, mn_subtract(mn_number(graph, 1), f)));
    struct mn_term *fresh = mn_multiply(mn_unary(MN_SIGMOID, gate(graph, gates, INPUT_GATE)),
                                        mn_unary(MN_TANH, gate(graph, gates, CANDIDATE)));
    cell = mn_map(mn_add(mn_multiply(f, mn_read(graph, cell)), fresh));
    mn_store(hidden, mn_multiply(mn_unary(MN_SIGMOID, gate(graph, gates, OUTPUT_GATE)),
                                 mn_unary(MN_TANH, mn_read(graph, cell))));
    return cell;
}

static int check_blob_counts(struct recurrence *r, struct mn_error *err) {
    const struct mn_layer *layer = r->layer;
    size_t exposed = r->settings->expose_hidden ? r->state_count : 0;
    r->has_static_input = layer->bottom_count == 3 + exposed;
    if ((r->has_static_input || layer->bottom_count == 2 + exposed) &&
        layer->top_count == 1 + exposed)
        return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s expose_hidden, %s takes %zu or %zu bottoms and %zu top%s",
                   exposed ? "with" : "without", layer->spec->type, 2 + exposed, 3 + exposed,
                   1 + exposed, exposed ? "s" : "");
}

static int check_bottoms(struct recurrence *r, struct mn_error *err) {
    const struct mn_layer *layer = r->layer;
    if (!r->settings || !r->settings->num_output)
        return mn_fail(err, MN_EINVAL, "recurrent_param needs a num_output of at least 1");
    MN_TRY(check_blob_counts(r, err));
    MN_TRY(mn_layer_expect_rank(layer, 0, 2, MN_MAX_RANK, err));
    r->steps = layer->bottoms[0].shape.dims[0];
    r->streams = layer->bottoms[0].shape.dims[1];
    r->width = r->settings->num_output;
    MN_TRY(mn_layer_expect_shape(layer, 1, MN_SHAPE(r->steps, r->streams), "steps x streams", err));
    if (r->has_static_input) {
        const struct mn_shape *shape = &layer->bottoms[2].shape;
        if (shape->rank == 0 || shape->dims[0] != r->streams)
            return mn_fail(err, MN_EINVAL,
                           "its static input \"%s\" is %s, but must have a row for each of %" PRId64
                           " streams",
                           layer->spec->bottom[2], mn_shape_text(shape).text, r->streams);
    }
    for (size_t i = r->has_static_input ? 3 : 2; i < layer->bottom_count; i++)
        MN_TRY(mn_layer_expect_shape(layer, i, MN_SHAPE(1, r->streams, r->width),
                                     "1 x streams x num_output", err));
    return mn_check_size(&MN_SHAPE(r->steps, r->streams, r->width), err);
}

/* Declares the next weights [outputs, inputs], and returns their transpose. */
static int declare_weights(const struct recurrence *r, int64_t outputs, int64_t inputs,
                           struct mn_tensor *out, struct mn_error *err) {
    MN_TRY(mn_layer_param(r->layer, MN_SHAPE(outputs, inputs), r->settings->weight_filler, 0, out,
                          err));
    *out = mn_swap_axes(*out, 0, 1);
    return MN_OK;
}

static int project(const struct recurrence *r, struct mn_tensor rows, int64_t outputs,
                   bool has_bias, struct mn_tensor *out, struct mn_error *err) {
    struct mn_tensor weights, bias = MN_NO_TENSOR;
    MN_TRY(declare_weights(r, outputs, rows.shape.dims[1], &weights, err));
    if (has_bias)
        MN_TRY(
            mn_layer_param(r->layer, MN_SHAPE(outputs), r->settings->bias_filler, 0, &bias, err));
    *out = mn_product(r->layer->graph, rows, weights, bias);
    return MN_OK;
}

/* The inputs' share of the gates, for all steps in one product: [steps * streams, gate_width]. */
static int project_inputs(const struct recurrence *r, int64_t gate_width, struct mn_tensor *out,
                          struct mn_error *err) {
    struct mn_graph *graph = r->layer->graph;
    const struct mn_tensor *bottoms = r->layer->bottoms;
    MN_TRY(project(r, mn_as_rows(graph, bottoms[0], 2), gate_width, true, out, err));
    if (!r->has_static_input) return MN_OK;
    struct mn_tensor fixed;
    MN_TRY(project(r, mn_as_rows(graph, bottoms[2], 1), gate_width, false, &fixed, err));
    struct mn_tensor by_step = mn_reinterpret(*out, MN_SHAPE(r->steps, r->streams, gate_width));
    struct mn_tensor sum = mn_new_tensor(graph, by_step.shape);
    mn_store(sum, mn_add(mn_read(graph, by_step), mn_read(graph, mn_align(fixed, 1, 3))));
    *out = mn_reinterpret(sum, out->shape);
    return MN_OK;
}

/* Adds the recurrent share to each step's gates. Returns all the hidden states, step after step. */
static struct mn_tensor unroll(struct recurrence *r, struct mn_tensor all_gates,
                               struct mn_tensor weights) {
    struct mn_graph *graph = r->layer->graph;
    struct mn_tensor all_cont = mn_as_rows(graph, mn_detach(r->layer->bottoms[1]), 2);
    struct mn_tensor all_hidden = mn_new_tensor(graph, MN_SHAPE(r->steps * r->streams, r->width));
    for (int64_t step = 0; step < r->steps && !mn_graph_failed(graph); step++) {
        int64_t row = step * r->streams;
        struct mn_tensor gates = mn_slice(all_gates, 0, row, r->streams);
        struct mn_tensor cont = mn_slice(all_cont, 0, row, r->streams);
        struct mn_tensor hidden = mn_slice(all_hidden, 0, row, r->streams);
        struct mn_term *kept = mn_multiply(mn_read(graph, r->states[HIDDEN]), mn_read(graph, cont));
        mn_store_product(graph, gates, mn_map(kept), weights, true);
        if (r->is_lstm)
            r->states[CELL] = lstm_step(graph, gates, cont, r->states[CELL], hidden);
        else
            mn_store(hidden, mn_unary(MN_TANH, mn_read(graph, gates)));
        r->states[HIDDEN] = hidden;
    }
    return all_hidden;
}

/* Sets the tops that expose the last states, if any, and returns all the hidden states. */
static struct mn_tensor run_from_first_states(struct recurrence *r, struct mn_tensor gates,
                                              struct mn_tensor weights) {
    struct mn_layer *layer = r->layer;
    struct mn_graph *graph = layer->graph;
    const struct mn_tensor *given = layer->bottoms + layer->bottom_count - r->state_count;
    bool is_exposed = r->settings->expose_hidden;
    struct mn_tensor first[MOST_STATES] = {0};
    for (size_t i = 0; i < r->state_count; i++)
        r->states[i] = first[i] = is_exposed ? mn_as_rows(graph, mn_detach(given[i]), 2)
                                             : mn_new_state(graph, MN_SHAPE(r->streams, r->width));
    struct mn_tensor hidden = unroll(r, gates, weights);
    for (size_t i = 0; i < r->state_count; i++) {
        struct mn_tensor last = mn_detach(r->states[i]);
        if (is_exposed)
            layer->tops[1 + i] = mn_align(last, 1, 3);
        else
            mn_store(first[i], mn_read(graph, last));
    }
    return hidden;
}

static int plan_recurrent(struct mn_layer *layer, bool is_lstm, struct mn_error *err) {
    struct recurrence r = {.layer = layer,
                           .settings = layer->spec->recurrent_param,
                           .is_lstm = is_lstm,
                           .state_count = is_lstm ? 2 : 1};
    MN_TRY(check_bottoms(&r, err));
    int64_t gate_width = is_lstm ? GATE_COUNT * r.width : r.width;
    struct mn_tensor gates, weights;
    MN_TRY(project_inputs(&r, gate_width, &gates, err));
    MN_TRY(declare_weights(&r, gate_width, r.width, &weights, err));
    struct mn_tensor y = run_from_first_states(&r, gates, weights);
    if (!is_lstm) {
        MN_TRY(project(&r, y, r.width, true, &y, err));
        y = mn_map(mn_unary(MN_TANH, mn_read(layer->graph, y)));
    }
    layer->tops[0] = mn_reshape(layer->graph, y, MN_SHAPE(r.steps, r.streams, r.width));
    return MN_OK;
}

int mn_plan_lstm(struct mn_layer *layer, struct mn_error *err) {
    return plan_recurrent(layer, true, err);
}

int mn_plan_rnn(struct mn_layer *layer, struct mn_error *err) {
    return plan_recurrent(layer, false, err);
}

/* Bottoms: the cell, the gates and cont. Tops: the new cell and the hidden state. */
int mn_plan_lstm_unit(struct mn_layer *layer, struct mn_error *err) {
    struct mn_graph *graph = layer->graph;
    const struct mn_tensor *bottoms = layer->bottoms;
    MN_TRY(mn_layer_expect_rank(layer, 0, 3, 3, err));
    int64_t streams = bottoms[0].shape.dims[1], width = bottoms[0].shape.dims[2];
    MN_TRY(mn_layer_expect_shape(layer, 0, MN_SHAPE(1, streams, width), "one step's cells", err));
    MN_TRY(mn_layer_expect_shape(layer, 1, MN_SHAPE(1, streams, GATE_COUNT * width),
                                 "four gates for each cell", err));
    MN_TRY(mn_layer_expect_shape(layer, 2, MN_SHAPE(1, streams), "1 x streams", err));
    struct mn_tensor gates = mn_as_rows(graph, bottoms[1], 2);
    struct mn_tensor cont = mn_as_rows(graph, mn_detach(bottoms[2]), 2);
    struct mn_tensor cell = mn_as_rows(graph, bottoms[0], 2);
    struct mn_tensor hidden = mn_new_tensor(graph, cell.shape);
    layer->tops[0] = mn_align(lstm_step(graph, gates, cont, cell, hidden), 1, 3);
    layer->tops[1] = mn_align(hidden, 1, 3);
    return MN_OK;
}
