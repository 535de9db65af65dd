/* Times one net's training step on the GPU, with no servers, after checking it against the CPU.
 * Prints JSON. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/flags.h"
#include "worker/net/net.h"
#include "worker/net/weights.h"

/* A ReLU that rounding tips over moves a deep net's gradient by far more than its loss. In lower
 * precisions the gradient's error is only reported. */
static const double loss_tolerances[] = {1e-4, 5e-3, 4e-2}, f32_gradient_tolerance = 5e-2;

struct subject {
    struct mn_device *device;
    struct mn_net *net;
    struct mn_weights weights, gradients;
    float loss;
};

static int run_first_step(const struct mn_net_spec *spec, struct mn_device_config config,
                          struct subject *subject, struct mn_error *err) {
    MN_TRY(mn_net_plan(spec, &(struct mn_net_config){.seed = 1, .backward = true}, &subject->net,
                       err));
    MN_TRY(mn_weights_init(&subject->weights, mn_net_params(subject->net), err));
    MN_TRY(mn_weights_init(&subject->gradients, mn_net_params(subject->net), err));
    mn_net_fill(subject->net, subject->weights.values);
    MN_TRY(mn_device_open(&config, &subject->device, err));
    MN_TRY(mn_net_prepare(subject->net, subject->device, subject->weights.values,
                          subject->gradients.values, err));
    return mn_net_run(subject->net, &(struct mn_pass){0}, &subject->loss, err);
}

static void release(struct subject *subject) {
    mn_net_free(subject->net);
    mn_device_close(subject->device);
    mn_weights_clear(&subject->weights);
    mn_weights_clear(&subject->gradients);
}

static size_t learned_count(const struct mn_param *param) {
    return param->is_statistic ? 0 : mn_shape_count(&param->shape);
}

static size_t parameter_count(const struct mn_net *net) {
    const struct mn_param_table *table = mn_net_params(net);
    size_t count = 0;
    for (size_t i = 0; i < table->param_count; i++) count += learned_count(&table->params[i]);
    return count;
}

static double gradient_error(const struct subject *gpu, const struct subject *cpu) {
    const struct mn_param_table *table = mn_net_params(cpu->net);
    double differences = 0, squares = 0;
    for (size_t i = 0; i < table->param_count; i++) {
        size_t count = learned_count(&table->params[i]);
        for (size_t j = 0; j < count; j++) {
            double right = cpu->gradients.values[i][j], wrong = gpu->gradients.values[i][j] - right;
            differences += wrong * wrong, squares += right * right;
        }
    }
    return sqrt(differences / squares);
}

static void ignore_gradient(void *context, size_t param) {
    (void)context, (void)param;
}

struct timing {
    double samples_per_second, launch_us;
};

static int time_steps(struct mn_net *net, struct mn_pass pass, int64_t duration_ms,
                      struct timing *out, struct mn_error *err) {
    double launch_seconds = 0, steps = 0;
    int64_t start_us = mn_now_us();
    pass.launch_seconds = &launch_seconds;
    do {
        float loss;
        mn_net_prefetch(net, ++pass.batch + 1);
        MN_TRY(mn_net_run(net, &pass, &loss, err));
        steps++;
    } while (mn_now_us() - start_us < duration_ms * 1000);
    out->samples_per_second =
        steps * (double)mn_net_batch_size(net) * 1e6 / (double)(mn_now_us() - start_us);
    out->launch_us = launch_seconds * 1e6 / steps;
    return MN_OK;
}

static int measure(const struct subject *gpu, const struct subject *cpu, int precision,
                   int64_t duration_ms, struct mn_error *err) {
    double error = gradient_error(gpu, cpu);
    if (!(fabsf(gpu->loss - cpu->loss) <= loss_tolerances[precision] * fabsf(cpu->loss)) ||
        !(error <= (precision == MN_PRECISION_F32 ? f32_gradient_tolerance : INFINITY)))
        return mn_fail(err, MN_EDEVICE,
                       "the loss is %.7g on the GPU and %.7g on the CPU; gradients differ by %.2g",
                       gpu->loss, cpu->loss, error);
    struct timing whole, resident;
    MN_TRY(time_steps(gpu->net, (struct mn_pass){.on_gradient = ignore_gradient}, duration_ms,
                      &whole, err));
    MN_TRY(time_steps(gpu->net, (struct mn_pass){.is_partial = true, .same_weights = true},
                      duration_ms, &resident, err));
    printf("{\"batch_size\": %zu, \"parameters\": %zu, \"gradient_error\": %.3g, "
           "\"launch_us\": %.1f, \"with_transfers\": %.6g, \"compute_only\": %.6g}\n",
           mn_net_batch_size(gpu->net), parameter_count(gpu->net), error, whole.launch_us,
           whole.samples_per_second, resident.samples_per_second);
    return MN_OK;
}

int main(int argc, char **argv) {
    const char *model = NULL;
    int precision = MN_PRECISION_F32;
    int64_t duration_ms = 1000;
    const struct mn_flag flags[] = {
        {"model", "NET", "the net's prototxt file", .required = true, .text = &model},
        {"precision", NULL, "(default f32)", .choice = &precision, .choices = mn_precision_names},
        {"milliseconds", "T", "for each timing (default 1000)", .integer = &duration_ms,
         .max = 60000},
        {0},
    };
    const struct mn_usage usage = {"gpu_step",
                                   "--model NET [FLAGS]",
                                   "Times a step on the GPU.",
                                   "gpu_step --model alexnet.prototxt",
                                   flags,
                                   NULL};
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = CAFFE__PHASE__TRAIN;
    struct mn_net_spec *spec = NULL;
    struct subject gpu = {0}, cpu = {0};
    struct mn_error err;
    int code = mn_flags_parse(&usage, argc - 1, argv + 1, &err);
    struct mn_device_config on_gpu = {.kind = MN_DEVICE_GPU, .precision = precision};
    if (code == MN_OK) code = mn_net_spec_read(model, &state, &spec, &err);
    if (code == MN_OK) code = run_first_step(spec, on_gpu, &gpu, &err);
    if (code == MN_OK)
        code = run_first_step(spec, (struct mn_device_config){.kind = MN_DEVICE_CPU}, &cpu, &err);
    if (code == MN_OK) code = measure(&gpu, &cpu, precision, duration_ms, &err);
    release(&gpu);
    release(&cpu);
    mn_net_spec_free(spec);
    if (code > MN_OK) mn_log("gpu_step: %s", err.text);
    return code > MN_OK;
}
