/* Times each layer of a net, forward and backward, as `caffe time` does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/harness/bench.h"
#include "bench/harness/report.h"
#include "bench/harness/step.h"
#include "cli/caffe/net_choice.h"
#include "cli/jobs/remote.h"
#include "cli/local/trace.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/usage.h"
#include "worker/engine/net/timeline.h"

enum { FORWARD, BACKWARD, DIRECTIONS };
enum { WARM_UP_PASSES = 2, MOST_ITERATIONS = 100000 };

struct bench {
    bool as_json;
    const char *plot_path, *trace_path;

    struct mn_bench_step step;
    const struct mn_program *program;
    size_t layer_count, iterations;
    uint64_t batch;
    struct mn_timeline *timeline; /* may be NULL */

    /* Each has a value for each iteration. */
    double *step_ms, *data_ms;
    double *layer_ms; /* for each layer and direction */
    double cpu_seconds;
};

static int run_pass(struct bench *bench, double *op_seconds, struct mn_error *err) {
    struct mn_pass pass = {
        .batch = ++bench->batch, .on_gradient = mn_ignore_gradient, .op_seconds = op_seconds};
    mn_net_prefetch(bench->step.net, pass.batch + 1);
    return mn_net_run(bench->step.net, &pass, &(float){0}, err);
}

static double *times_of(const struct bench *bench, size_t layer, int direction) {
    return bench->layer_ms + (layer * DIRECTIONS + (size_t)direction) * bench->iterations;
}

/* On a GPU, timing the ops stops them from overlapping, so there the step gets a pass of its own.
 */
static int time_iteration(struct bench *bench, size_t iteration, double *op_seconds,
                          struct mn_error *err) {
    struct mn_net *net = bench->step.net;
    memset(op_seconds, 0, bench->program->op_count * sizeof *op_seconds);
    int64_t earlier_wait_us = mn_net_data_wait_us(net);
    double start_cpu = mn_cpu_seconds(0), start_us = mn_timeline_now_us();
    MN_TRY(run_pass(bench, op_seconds, err));
    double step_us = mn_timeline_now_us() - start_us;
    double data_us = (double)(mn_net_data_wait_us(net) - earlier_wait_us);
    if (bench->timeline && !mn_timeline_is_full(bench->timeline)) {
        mn_timeline_add(bench->timeline, (struct mn_span){"step", "step", NULL, start_us, step_us});
        mn_timeline_add_ops(bench->timeline, net, start_us, data_us, op_seconds);
    }
    if (mn_device_is_gpu(bench->step.device)) {
        start_cpu = mn_cpu_seconds(0), start_us = mn_timeline_now_us();
        MN_TRY(run_pass(bench, NULL, err));
        step_us = mn_timeline_now_us() - start_us;
    }
    bench->cpu_seconds += mn_cpu_seconds(0) - start_cpu;
    bench->step_ms[iteration] = step_us / 1000;
    bench->data_ms[iteration] = data_us / 1000;
    for (size_t i = 0; i < bench->program->op_count; i++) {
        const struct mn_op *op = &bench->program->ops[i];
        if (op->kind != MN_OP_GRADIENT_READY)
            times_of(bench, op->layer, op->is_backward)[iteration] += op_seconds[i] * 1000;
    }
    return MN_OK;
}

static int measure(struct bench *bench, struct mn_error *err) {
    bench->program = mn_net_program(bench->step.net);
    bench->layer_count = mn_net_params(bench->step.net)->owner_count;
    bench->step_ms = mn_alloc(bench->iterations, sizeof(double));
    bench->data_ms = mn_alloc(bench->iterations, sizeof(double));
    bench->layer_ms = mn_alloc(bench->iterations * bench->layer_count * DIRECTIONS, sizeof(double));
    double *op_seconds = mn_alloc(bench->program->op_count, sizeof *op_seconds);
    int code = MN_OK;
    for (int i = 0; code == MN_OK && i < WARM_UP_PASSES; i++) code = run_pass(bench, NULL, err);
    for (size_t i = 0; code == MN_OK && i < bench->iterations; i++)
        code = time_iteration(bench, i, op_seconds, err);
    free(op_seconds);
    return code;
}

static json_t *layer_row(const struct bench *bench, size_t layer) {
    const Caffe__LayerParameter *settings = mn_net_params(bench->step.net)->owners[layer].layer;
    size_t host = mn_net_fused_into(bench->step.net, layer);
    json_t *row = json_pack("{so so so}", "name", mn_json_text(settings->name), "type",
                            mn_json_text(settings->type), "fused_into",
                            mn_json_text(host == layer ? NULL : bench->program->layer_names[host]));
    double forward_ms = mn_percentile(times_of(bench, layer, FORWARD), bench->iterations, 0.5);
    double backward_ms = mn_percentile(times_of(bench, layer, BACKWARD), bench->iterations, 0.5);
    double flops = 0;
    for (size_t i = 0; i < bench->program->op_count; i++)
        if (bench->program->ops[i].layer == layer) flops += mn_op_flops(&bench->program->ops[i]);
    mn_row_set(row, "forward_ms", forward_ms);
    mn_row_set(row, "backward_ms", backward_ms);
    mn_row_set(row, "gflops", flops > 0 ? flops / (forward_ms + backward_ms) / 1e6 : NAN);
    return row;
}

static json_t *summarize(struct bench *bench, const struct mn_step_check *check,
                         uint64_t peak_bytes) {
    json_t *layers = json_array();
    double totals_ms[DIRECTIONS] = {0}, all_ms = 0;
    for (size_t i = 0; i < bench->layer_count; i++) {
        json_t *row = layer_row(bench, i);
        totals_ms[FORWARD] += mn_row_get(row, "forward_ms");
        totals_ms[BACKWARD] += mn_row_get(row, "backward_ms");
        json_array_append_new(layers, row);
    }
    for (size_t i = 0; i < bench->iterations; i++) all_ms += bench->step_ms[i];
    size_t batch_size = mn_net_batch_size(bench->step.net), count = bench->iterations;
    json_t *report =
        json_pack("{so so sI sI ss}", "net", mn_json_text(mn_net_path(bench->step.net)), "device",
                  mn_json_text(mn_device_description(bench->step.device)), "batch_size",
                  (json_int_t)batch_size, "iterations", (json_int_t)count, "verified_against",
                  check->against);
    mn_row_set(report, "output_error", check->output_error);
    mn_row_set(report, "gradient_error", check->gradient_error);
    mn_row_set(report, "forward_ms", totals_ms[FORWARD]);
    mn_row_set(report, "backward_ms", totals_ms[BACKWARD]);
    mn_row_set(report, "data_ms", mn_percentile(bench->data_ms, count, 0.5));
    mn_row_set_spread(report, "step_ms", bench->step_ms, count);
    mn_row_set(report, "p99_ms", mn_percentile(bench->step_ms, count, 0.99));
    mn_row_set(report, "samples_per_second", (double)(batch_size * count) * 1000 / all_ms);
    mn_row_set(report, "cpu_cores", bench->cpu_seconds * 1000 / all_ms);
    json_object_set_new(report, "peak_bytes", json_integer((json_int_t)peak_bytes));
    json_object_set_new(report, "layers", layers);
    return report;
}

static void print_report(const json_t *report) {
    static const struct mn_column columns[] = {{"Layer", .field = "name"},
                                               {"Type", .field = "type"},
                                               {"Forward ms", "forward_ms", .digits = 3},
                                               {"Backward ms", "backward_ms", .digits = 3},
                                               {"GFLOP/s", .field = "gflops"},
                                               {"Fused into", .field = "fused_into"},
                                               {0}};
    mn_report_table(json_object_get(report, "layers"), columns);
    printf("\nForward %.3f ms, backward %.3f ms, waiting for data %.3f ms\n",
           mn_row_get(report, "forward_ms"), mn_row_get(report, "backward_ms"),
           mn_row_get(report, "data_ms"));
    printf("A step of %.0f samples: %.3f ms (median of %.0f; %.3f to %.3f, p99 %.3f)\n",
           mn_row_get(report, "batch_size"), mn_row_get(report, "step_ms"),
           mn_row_get(report, "iterations"), mn_row_get(report, "step_ms_min"),
           mn_row_get(report, "step_ms_max"), mn_row_get(report, "p99_ms"));
    mn_print_line("%.0f samples/s on %s; %.2f cores busy, %.0f MB at most",
                  mn_row_get(report, "samples_per_second"),
                  json_string_value(json_object_get(report, "device")),
                  mn_row_get(report, "cpu_cores"), mn_row_get(report, "peak_bytes") / 1e6);
    printf("Checked against %s: outputs within %.1g, gradients within %.1g\n",
           json_string_value(json_object_get(report, "verified_against")),
           mn_row_get(report, "output_error"), mn_row_get(report, "gradient_error"));
}

static int write_trace(const struct bench *bench, const char *path, struct mn_error *err) {
    json_t *records = json_pack("[{so so}]", "title", mn_json_text(mn_net_path(bench->step.net)),
                                "device", mn_json_text(mn_device_description(bench->step.device)));
    mn_timeline_describe(bench->timeline, json_array_get(records, 0));
    int code = mn_trace_write(path, records, err);
    json_decref(records);
    return code;
}

static int run(struct bench *bench, const struct mn_bench_step_config *config,
               struct mn_error *err) {
    static const struct mn_plot plot = {"Time in each layer", "name", .y_label = "ms a step",
                                        .series = {"forward_ms", "backward_ms"}};
    MN_TRY(mn_check_output_path(bench->plot_path, err));
    MN_TRY(mn_check_output_path(bench->trace_path, err));
    if (bench->trace_path) bench->timeline = mn_timeline_new();
    MN_TRY(mn_bench_step_open(&bench->step, config, err));
    uint64_t peak_bytes = mn_peak_bytes(0); /* the check holds a second net */
    struct mn_step_check check;
    MN_TRY(mn_bench_step_verify(&bench->step, &check, err));
    MN_TRY(measure(bench, err));

    json_t *report = summarize(bench, &check, peak_bytes);
    if (bench->as_json)
        mn_print_json(json_incref(report));
    else
        print_report(report);
    int code = MN_OK;
    if (bench->plot_path)
        code = mn_report_bars(bench->plot_path, json_object_get(report, "layers"), &plot, err);
    json_decref(report);
    return code == MN_OK && bench->timeline ? write_trace(bench, bench->trace_path, err) : code;
}

static const char fields[] =
    "    layers: each one's name, type, median forward_ms and backward_ms, and gflops, as\n"
    "      if convolutions were summed directly. fused_into names the layer with its time.\n"
    "    forward_ms, backward_ms, data_ms: the layers' sums, and the wait for a batch.\n"
    "    step_ms, step_ms_min, step_ms_max, p99_ms: a whole step.\n"
    "    samples_per_second, cpu_cores, peak_bytes: over all the timed steps.\n"
    "    verified_against, output_error, gradient_error: how one batch was checked, with\n"
    "      nothing fused, and the relative errors.\n";

int mn_bench_time(int argc, char **argv, struct mn_error *err) {
    struct mn_net_choice choice = {.level = MN_NO_LEVEL};
    struct mn_bench_step_config config = {0};
    struct bench bench = {0};
    int64_t iterations = 50, threads = 0;
    int device = 0, precision = 0;
    const struct mn_flag flags[] = {
        {"model", "NET", "A Caffe net", .required = true, .text = &choice.model},
        {"weights", "FILE", "A .caffemodel (default: the fillers)", .text = &config.weights_paths},
        {"phase", NULL, "test runs forward only (default train)", .choice = &choice.phase,
         .choices = mn_phase_names},
        MN_NET_RULE_FLAGS(choice),
        {"iterations", "K", "Steps to time (default 50)", .integer = &iterations, .min = 1,
         .max = MOST_ITERATIONS},
        {"device", NULL, "Where to compute (default auto)", .choice = &device,
         .choices = mn_device_kind_names},
        {"precision", NULL, "Of a GPU's convolutions and products (default f32)",
         .choice = &precision, .choices = mn_precision_names},
        {"threads", "T", "(default: the cores)", .integer = &threads, .min = 1, .max = 1024},
        {"json", NULL, "Print JSON", .present = &bench.as_json},
        {"plot", "FILE", "Draw the layers' times, as SVG", .text = &bench.plot_path},
        MN_TRACE_FLAG(bench.trace_path),
        {0},
    };
    const struct mn_usage usage = {
        .command = "bench time",
        .synopsis = "--model NET [FLAGS]",
        .about = "Times each layer's forward and backward pass on this machine, with no servers.\n"
                 "A fused layer's time counts in the layer that it is fused into.",
        .fields = fields,
        .example = "monsoon bench time --model lenet.prototxt --threads 1",
        .flags = flags};
    struct mn_net_spec *spec = NULL;
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = mn_net_choice_read(&choice, &spec, err);
    config.spec = spec;
    config.backward = choice.phase == CAFFE__PHASE__TRAIN;
    config.device = (struct mn_device_config){.kind = (enum mn_device_kind)device,
                                              .precision = (enum mn_precision)precision,
                                              .threads = (int)threads};
    bench.iterations = (size_t)iterations;
    if (code == MN_OK) code = run(&bench, &config, err);
    mn_timeline_free(bench.timeline);
    mn_bench_step_close(&bench.step);
    mn_net_spec_free(spec);
    free(bench.step_ms);
    free(bench.data_ms);
    free(bench.layer_ms);
    free(choice.stages.items);
    return code;
}
