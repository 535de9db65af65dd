#include "support/nets.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/backend.h"
#include "lib/base/memory.h"

enum { PROBES_PER_PARAM = 40 };

int mn_test_net_try(struct mn_test_net *net, const char *text, struct mn_test_net_options options,
                    struct mn_error *err) {
    *net = (struct mn_test_net){0};
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = options.in_test_phase ? CAFFE__PHASE__TEST : CAFFE__PHASE__TRAIN;
    options.config.backward = !options.in_test_phase;
    MN_TRY(mn_net_spec_read(mn_test_file("net.prototxt", text), &state, &net->spec, err));
    MN_TRY(mn_net_plan(net->spec, &options.config, &net->net, err));
    net->table = mn_net_params(net->net);
    MN_TRY(mn_weights_init(&net->weights, net->table, err));
    MN_TRY(mn_weights_init(&net->gradients, net->table, err));
    mn_net_fill(net->net, net->weights.values);
    struct mn_device_config device = {.kind = getenv("MONSOON_TEST_GPU") ? MN_DEVICE_GPU
                                                                         : MN_DEVICE_CPU,
                                      .threads = MN_MAX(options.threads, 1),
                                      .deterministic = true};
    MN_TRY((options.on_reference ? mn_reference_backend.open : mn_device_open)(&device,
                                                                               &net->device, err));
    return mn_net_prepare(net->net, net->device, net->weights.values,
                          options.in_test_phase ? NULL : net->gradients.values, err);
}

struct mn_test_net mn_test_net_open(const char *text, struct mn_test_net_options options) {
    struct mn_test_net net;
    struct mn_error err;
    assert_ok(mn_test_net_try(&net, text, options, &err), &err);
    return net;
}

void mn_test_net_close(struct mn_test_net *net) {
    mn_net_free(net->net);
    mn_device_close(net->device);
    mn_weights_clear(&net->weights);
    mn_weights_clear(&net->gradients);
    mn_net_spec_free(net->spec);
}

void mn_test_net_refused(const char *text, const char *part) {
    struct mn_test_net net;
    struct mn_error err = {0};
    int code = mn_test_net_try(&net, text, (struct mn_test_net_options){0}, &err);
    mn_test_net_close(&net);
    mn_test_assert_contains(code == MN_OK ? "the net was accepted" : err.text, part);
}

static size_t size_of(const struct mn_test_net *net, size_t param) {
    return mn_shape_count(&net->table->params[param].shape);
}

void mn_test_net_randomize(struct mn_test_net *net) {
    for (size_t i = 0; i < net->table->owner_count; i++) {
        const struct mn_param_owner *owner = &net->table->owners[i];
        bool is_positive = strcmp(owner->layer->type, "BatchNorm") == 0;
        for (size_t blob = 0; blob < owner->blob_count; blob++) {
            size_t param = owner->params[blob];
            for (size_t j = 0; j < size_of(net, param); j++) {
                float draw = mn_random_uniform(mn_random_key(1, param), j);
                net->weights.values[param][j] = is_positive ? draw + 0.5f : 2 * draw - 1;
            }
        }
    }
}

float mn_test_net_run(struct mn_test_net *net, uint64_t batch) {
    struct mn_error err;
    float loss;
    assert_ok(mn_net_run(net->net, &(struct mn_pass){.batch = batch}, &loss, &err), &err);
    return loss;
}

float *mn_test_net_blob(struct mn_test_net *net, const char *name, size_t *count) {
    for (size_t i = 0; i < mn_net_blob_count(net->net); i++) {
        if (strcmp(mn_net_blob(net->net, i)->name, name) != 0) continue;
        struct mn_error err;
        *count = mn_shape_count(&mn_net_blob(net->net, i)->shape);
        float *values = mn_alloc(*count, sizeof *values);
        assert_ok(mn_net_read_blob(net->net, i, values, &err), &err);
        return values;
    }
    mn_test_abort("no such blob", __FILE__, __LINE__);
}

static double magnitude(const float *values, size_t count) {
    double largest = 1;
    for (size_t i = 0; i < count; i++) largest = fmax(largest, fabsf(values[i]));
    return largest;
}

void mn_test_assert_close(const char *what, const float *actual, const float *expected,
                          size_t count, double tolerance) {
    tolerance *= magnitude(expected, count);
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(actual[i] - expected[i]) <= tolerance))
            fail_msg("%s: value %zu of %zu is %.7g, not %.7g", what, i, count, actual[i],
                     expected[i]);
}

static void compare_results(const char *text, struct mn_test_net *actual,
                            struct mn_test_net *expected) {
    char what[2048];
    for (size_t i = 0; i < mn_net_blob_count(expected->net); i++) {
        const struct mn_blob_info *blob = mn_net_blob(expected->net, i);
        if (!blob->is_output) continue;
        size_t count;
        float *ours = mn_test_net_blob(actual, blob->name, &count);
        float *right = mn_test_net_blob(expected, blob->name, &count);
        snprintf(what, sizeof what, "%s\nblob %s", text, blob->name);
        mn_test_assert_close(what, ours, right, count, 2e-5);
        free(ours);
        free(right);
    }
    for (size_t i = 0; i < expected->table->param_count; i++) {
        const struct mn_param *param = &expected->table->params[i];
        snprintf(what, sizeof what, "%s\ngradient %zu of %s", text, param->index, param->layer);
        mn_test_assert_close(what, actual->gradients.values[i], expected->gradients.values[i],
                             size_of(expected, i), 1e-4);
    }
}

void mn_test_compare_back_ends(const char *text) {
    struct mn_test_net expected = mn_test_net_open(
        text, (struct mn_test_net_options){.on_reference = true, .config.unfused = true});
    mn_test_net_randomize(&expected);
    mn_test_net_run(&expected, 0);
    for (int threads = 1; threads <= 3; threads += 2) {
        struct mn_test_net actual =
            mn_test_net_open(text, (struct mn_test_net_options){.threads = threads});
        mn_test_net_randomize(&actual);
        /* A first pass on other weights leaves its values in every buffer. State would carry over.
         */
        if (!mn_net_carries_state(actual.net)) {
            for (size_t i = 0; i < actual.table->param_count; i++) actual.weights.values[i][0] += 1;
            mn_test_net_run(&actual, 1);
            mn_test_net_randomize(&actual);
        }
        mn_test_net_run(&actual, 0);
        compare_results(text, &actual, &expected);
        mn_test_net_close(&actual);
    }
    mn_test_net_close(&expected);
}

static double loss_at(struct mn_test_net *net, float *weight, float change) {
    float original = *weight;
    *weight += change;
    double loss = mn_test_net_run(net, 0);
    *weight = original;
    return loss;
}

/* A step that crosses a kink, such as a ReLU's, proves nothing, so shorter ones are tried. */
static bool matches_slope(struct mn_test_net *net, float *weight, double gradient, double scale,
                          double *slope) {
    static const float steps[] = {1e-2f, 2e-3f, 4e-4f};
    for (size_t i = 0; i < MN_COUNT(steps); i++) {
        *slope =
            (loss_at(net, weight, steps[i]) - loss_at(net, weight, -steps[i])) / (2 * steps[i]);
        if (fabs(*slope - gradient) <= 5e-3 * scale) return true;
    }
    return false;
}

void mn_test_check_net(const char *text) {
    mn_test_compare_back_ends(text);
    struct mn_test_net net =
        mn_test_net_open(text, (struct mn_test_net_options){.on_reference = true});
    mn_test_net_randomize(&net);
    bool has_gradient = false;
    for (size_t i = 0; i < net.table->param_count; i++) {
        const struct mn_param *param = &net.table->params[i];
        if (param->lr_mult == 0) continue;
        size_t count = size_of(&net, i), probes = MN_MIN(count, PROBES_PER_PARAM);
        mn_test_net_run(&net, 0);
        float *gradient =
            memcpy(mn_alloc(count, sizeof(float)), net.gradients.values[i], count * sizeof(float));
        for (size_t probe = 0; probe < probes; probe++) {
            size_t j = count == probes ? probe : mn_random_bits(i, probe) % count;
            double slope;
            has_gradient |= gradient[j] != 0;
            if (!matches_slope(&net, &net.weights.values[i][j], gradient[j],
                               magnitude(gradient, count), &slope))
                fail_msg("%s\nvalue %zu of blob %zu of %s: the gradient is %g, the slope %g", text,
                         j, param->index, param->layer, gradient[j], slope);
        }
        free(gradient);
    }
    assert_true(has_gradient);
    mn_test_net_close(&net);
}
