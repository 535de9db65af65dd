/* Times one net's training step on the GPU, with no servers, after checking it against the CPU.
 * Prints JSON, with a profile. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/harness/step.h"
#include "cli/caffe/net_choice.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "worker/engine/net/net.h"

static size_t parameter_count(const struct mn_net *net) {
    const struct mn_param_table *table = mn_net_params(net);
    size_t count = 0;
    for (size_t i = 0; i < table->param_count; i++) count += mn_learned_count(&table->params[i]);
    return count;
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

/* One step with its ops timed one by one, so that each figure includes the gap of a launch. */
static int time_ops(struct mn_net *net, double kind_seconds[MN_OP_KIND_COUNT],
                    struct mn_error *err) {
    const struct mn_program *program = mn_net_program(net);
    double *seconds = mn_alloc(program->op_count, sizeof *seconds);
    struct mn_pass pass = {.is_partial = true, .same_weights = true, .op_seconds = seconds};
    float loss;
    int code = mn_net_run(net, &pass, &loss, err);
    for (size_t i = 0; i < program->op_count; i++) kind_seconds[program->ops[i].kind] += seconds[i];
    free(seconds);
    return code;
}

static int measure(const struct mn_bench_step *gpu, int64_t duration_ms, struct mn_error *err) {
    struct mn_step_check check = {.gradient_error = NAN};
    /* A GPU may be at hand only once, so a step that is off by too much is timed before it fails.
     */
    int verdict = mn_bench_step_verify(gpu, &check, err);
    if (!isfinite(check.gradient_error)) return verdict;
    struct timing whole, resident;
    MN_TRY(time_steps(gpu->net, (struct mn_pass){.on_gradient = mn_ignore_gradient}, duration_ms,
                      &whole, err));
    MN_TRY(time_steps(gpu->net, (struct mn_pass){.is_partial = true, .same_weights = true},
                      duration_ms, &resident, err));
    double kind_seconds[MN_OP_KIND_COUNT] = {0}, conversion_seconds;
    MN_TRY(time_ops(gpu->net, kind_seconds, err));
    MN_TRY(gpu->device->backend->time_conversions(mn_net_executable(gpu->net), &conversion_seconds,
                                                  err));
    printf("{\"batch_size\": %zu, \"parameters\": %zu, \"gradient_error\": %.3g, "
           "\"launch_us\": %.1f, \"with_transfers\": %.6g, \"compute_only\": %.6g, "
           "\"conversions_ms\": %.4g, \"ops_ms\": {",
           mn_net_batch_size(gpu->net), parameter_count(gpu->net), check.gradient_error,
           whole.launch_us, whole.samples_per_second, resident.samples_per_second,
           1000 * conversion_seconds);
    const char *separator = "";
    for (int kind = 0; kind < MN_OP_KIND_COUNT; kind++) {
        if (kind_seconds[kind] == 0) continue;
        printf("%s\"%s\": %.4g", separator, mn_op_name(kind), 1000 * kind_seconds[kind]);
        separator = ", ";
    }
    puts("}}");
    return verdict;
}

int main(int argc, char **argv) {
    struct mn_net_choice choice = {.phase = CAFFE__PHASE__TRAIN, .level = MN_NO_LEVEL};
    int precision = MN_PRECISION_F32;
    int64_t duration_ms = 1000;
    const struct mn_flag flags[] = {
        {"model", "NET", "the net's prototxt file", .required = true, .text = &choice.model},
        {"precision", NULL, "(default f32)", .choice = &precision, .choices = mn_precision_names},
        {"milliseconds", "T", "for each timing (default 1000)", .integer = &duration_ms,
         .max = 60000},
        {0},
    };
    const struct mn_usage usage = {.command = "gpu_step",
                                   .synopsis = "--model NET [FLAGS]",
                                   .about = "Times a step on the GPU.",
                                   .example = "gpu_step --model alexnet.prototxt",
                                   .flags = flags};
    struct mn_net_spec *spec = NULL;
    struct mn_bench_step gpu = {0};
    struct mn_error err;
    int code = mn_flags_parse(&usage, argc - 1, argv + 1, &err);
    struct mn_device_config on_gpu = {.kind = MN_DEVICE_GPU, .precision = precision};
    if (code == MN_OK) code = mn_net_choice_read(&choice, &spec, &err);
    struct mn_bench_step_config config = {spec, .device = on_gpu, .backward = true};
    if (code == MN_OK) code = mn_bench_step_open(&gpu, &config, &err);
    if (code == MN_OK) code = measure(&gpu, duration_ms, &err);
    mn_bench_step_close(&gpu);
    mn_net_spec_free(spec);
    if (code > MN_OK) mn_log("gpu_step: %s", err.text);
    return code > MN_OK;
}
