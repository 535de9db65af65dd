#include "bench/harness/step.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/engine/caffe/model_file.h"

/* For each precision. A ReLU that rounding tips over moves a deep net's gradient by far more than
 * its outputs. In lower precisions the gradient's error is only reported. */
static const double output_tolerances[] = {1e-4, 5e-3, 4e-2};
static const double gradient_tolerances[] = {5e-2, INFINITY, INFINITY};

/* Plain loops take about a second for this. */
static const double most_plain_flops = 1e9;

size_t mn_learned_count(const struct mn_param *param) {
    return param->is_statistic ? 0 : mn_shape_count(&param->shape);
}

double mn_op_flops(const struct mn_op *op) {
    if (op->kind == MN_OP_GEMM)
        return 2 * (double)mn_shape_count(&op->in[MN_X].shape) * (double)op->in[MN_W].shape.dims[1];
    if (op->kind < MN_OP_CONVOLUTION || op->kind > MN_OP_CONVOLUTION_WEIGHT_GRADIENT) return 0;
    struct mn_convolution_shapes shapes = mn_convolution_shapes(op);
    return 2 * (double)mn_shape_count(shapes.y) *
           (double)mn_shape_span(shapes.w, 1, shapes.w->rank);
}

void mn_ignore_gradient(void *context, size_t param) {
    (void)context, (void)param;
}

static int run_first_pass(struct mn_bench_step *step, bool is_unfused, float *const *weights,
                          struct mn_error *err) {
    const struct mn_bench_step_config *config = &step->config;
    struct mn_net_config plan = {.seed = MN_BENCH_SEED,
                                 .shuffle = config->shuffle,
                                 .backward = config->backward,
                                 .unfused = is_unfused};
    MN_TRY(mn_make_temporary_folder("monsoon-bench", &step->sink_folder, err));
    plan.sink_folder = step->sink_folder;
    MN_TRY(mn_net_plan(config->spec, &plan, &step->net, err));
    const struct mn_param_table *params = mn_net_params(step->net);
    if (config->backward) MN_TRY(mn_weights_init(&step->gradients, params, err));
    if (!weights) {
        MN_TRY(mn_weights_init(&step->weights, params, err));
        weights = step->weights.values;
        mn_net_fill(step->net, weights);
        if (config->weights_paths)
            MN_TRY(mn_model_load(config->weights_paths, params, weights, NULL, err));
    }
    MN_TRY(mn_net_prepare(step->net, step->device, weights, step->gradients.values, err));
    return mn_net_run(step->net, &(struct mn_pass){0}, &step->loss, err);
}

int mn_bench_step_open(struct mn_bench_step *step, const struct mn_bench_step_config *config,
                       struct mn_error *err) {
    step->config = *config;
    MN_TRY(mn_device_open(&config->device, &step->device, err));
    return run_first_pass(step, false, NULL, err);
}

void mn_bench_step_close(struct mn_bench_step *step) {
    mn_net_free(step->net);
    mn_device_close(step->device);
    mn_weights_clear(&step->weights);
    mn_weights_clear(&step->gradients);
    if (step->sink_folder) mn_remove_tree(step->sink_folder);
    free(step->sink_folder);
}

struct squares {
    double differences, values;
};

static void compare(struct squares *squares, const float *got, const float *right, size_t count) {
    for (size_t i = 0; i < count; i++) {
        /* Such as the accuracy of a class that is not in the batch. */
        if (got[i] == right[i] && isinf(got[i])) continue;
        if (isnan(got[i]) && isnan(right[i])) continue;
        double difference = (double)got[i] - right[i];
        squares->differences += difference * difference;
        squares->values += (double)right[i] * right[i];
    }
}

/* Values that should be 0 are met by rounding errors alone. */
static double error_of(struct squares squares) {
    return sqrt(squares.differences / (squares.values + 1e-8));
}

static int compare_blob(struct squares *squares, struct mn_net *net, struct mn_net *right,
                        size_t blob, struct mn_error *err) {
    size_t count = mn_shape_count(&mn_net_blob(net, blob)->shape),
           bytes = 2 * count * sizeof(float);
    float *values = mn_pages_new(bytes, "a copy of the net's outputs", err);
    if (!values) return MN_ENOMEM;
    int code = mn_net_read_blob(net, blob, values, err);
    if (code == MN_OK) code = mn_net_read_blob(right, blob, values + count, err);
    if (code == MN_OK) compare(squares, values, values + count, count);
    mn_pages_free(values, bytes);
    return code;
}

/* A net with a loss is judged by that, since a near tie can tip an accuracy. */
static int compare_steps(const struct mn_bench_step *step, const struct mn_bench_step *right,
                         struct mn_step_check *check, struct mn_error *err) {
    struct squares outputs = {0}, gradients = {0};
    compare(&outputs, &step->loss, &right->loss, 1);
    for (size_t i = 0; right->loss == 0 && i < mn_net_blob_count(step->net); i++)
        if (mn_net_blob(step->net, i)->is_output)
            MN_TRY(compare_blob(&outputs, step->net, right->net, i, err));
    const struct mn_param_table *table = mn_net_params(step->net);
    for (size_t i = 0; step->config.backward && i < table->param_count; i++)
        compare(&gradients, step->gradients.values[i], right->gradients.values[i],
                mn_learned_count(&table->params[i]));
    check->output_error = error_of(outputs);
    check->gradient_error = error_of(gradients);
    int precision = mn_device_is_gpu(step->device) ? (int)step->config.device.precision : 0;
    if (check->output_error <= output_tolerances[precision] &&
        check->gradient_error <= gradient_tolerances[precision])
        return MN_OK;
    return mn_fail(err, MN_EDEVICE,
                   "%s is wrong: against %s, its outputs are off by %.2g and its gradients by %.2g",
                   mn_device_description(step->device), check->against, check->output_error,
                   check->gradient_error);
}

int mn_bench_step_verify(const struct mn_bench_step *step, struct mn_step_check *check,
                         struct mn_error *err) {
    if (!isfinite(step->loss))
        return mn_fail(err, MN_EINVAL, "%s: the first batch's loss is NaN or infinite",
                       mn_net_path(step->net));
    const struct mn_program *program = mn_net_program(step->net);
    double flops = 0;
    for (size_t i = 0; i < program->op_count; i++) flops += mn_op_flops(&program->ops[i]);
    bool is_small = flops <= most_plain_flops;
    check->against = is_small ? "plain loops" : "the unfused net on the CPU";
    const struct mn_backend *backend = is_small ? &mn_reference_backend : &mn_cpu_backend;
    struct mn_bench_step right = {.config = step->config};
    int code = backend->open(&step->config.device, &right.device, err);
    if (code == MN_OK) code = run_first_pass(&right, true, step->weights.values, err);
    if (code == MN_OK) code = compare_steps(step, &right, check, err);
    mn_bench_step_close(&right);
    return code;
}
