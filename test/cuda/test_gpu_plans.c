/* The real cuDNN must build a plan for every convolution of the example nets, at their full size
 * and in every precision. A deterministic device is the test, since it has the fewest engines to
 * choose from. This reads the stand-in's trace, and needs none of its arithmetic. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cuda/program.h"
#include "lib/base/file.h"
#include "lib/base/text.h"
#include "worker/engine/net/net.h"
#include "worker/engine/net/weights.h"

static char *trace_path;

struct usage {
    size_t executions, in_precision, fused, nondeterministic;
};

/* The executions in the last step that was captured. */
static struct usage read_usage(enum mn_precision precision) {
    struct usage usage = {0};
    FILE *trace = fopen(trace_path, "r");
    assert_non_null(trace);
    for (char line[200]; fgets(line, sizeof line, trace);) {
        if (strstr(line, "cudaStreamBeginCapture")) usage = (struct usage){0};
        if (!strstr(line, "cudnnBackendExecute")) continue;
        usage.executions++;
        usage.in_precision +=
            strstr(line, precision == MN_PRECISION_F32 ? " f32" : mn_precision_names[precision]) !=
            NULL;
        usage.fused += strstr(line, "fused") != NULL;
        usage.nondeterministic += strstr(line, "nondeterministic") != NULL;
    }
    fclose(trace);
    assert_int_equal(truncate(trace_path, 0), 0);
    return usage;
}

/* The net's file, with a blank batch of Fashion-MNIST's shape in place of its Data layers. */
static struct mn_net_spec *read_example(const char *name) {
    char *path = mn_format("%s/examples/%s/%s.prototxt", MN_SOURCE_DIR, name, name), *text;
    size_t bytes;
    struct mn_error err;
    assert_ok(mn_file_read(path, 1 << 20, &text, &bytes, &err), &err);
    char *edited =
        !strstr(text, "fashion")
            ? mn_copy_text(text)
            : mn_format("layer { name: 'in' type: 'Input' top: 'data' top: 'label' input_param { "
                        "shape { dim: [64, 1, 28, 28] } shape { dim: 64 } } }%s",
                        strstr(strstr(text, "fashion_test_lmdb"), "\nlayer"));
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = CAFFE__PHASE__TRAIN;
    struct mn_net_spec *spec;
    assert_ok(mn_net_spec_read(mn_test_file("net.prototxt", edited), &state, &spec, &err), &err);
    free(edited), free(text), free(path);
    return spec;
}

static struct usage load(const struct mn_net_spec *spec, enum mn_precision precision) {
    struct mn_error err;
    struct mn_net *net;
    struct mn_weights weights, gradients;
    struct mn_device *gpu = open_gpu(precision, true);
    assert_ok(mn_net_plan(spec, &(struct mn_net_config){.backward = true}, &net, &err), &err);
    assert_ok(mn_weights_init(&weights, mn_net_params(net), &err), &err);
    assert_ok(mn_weights_init(&gradients, mn_net_params(net), &err), &err);
    assert_ok(mn_net_prepare(net, gpu, weights.values, gradients.values, &err), &err);
    mn_net_free(net);
    mn_device_close(gpu);
    mn_weights_clear(&weights);
    mn_weights_clear(&gradients);
    return read_usage(precision);
}

static void check(const char *name, size_t layers, size_t fused_layers) {
    struct mn_net_spec *spec = read_example(name);
    for (int precision = MN_PRECISION_F32; precision <= MN_PRECISION_BF16; precision++) {
        struct usage usage = load(spec, precision);
        print_message("%s in %s: %zu plans, %zu in that precision, %zu fused\n", name,
                      mn_precision_names[precision], usage.executions, usage.in_precision,
                      usage.fused);
        assert_int_equal(usage.executions, 3 * layers - 1); /* the data needs no gradient */
        assert_int_equal(usage.nondeterministic, 0);
        /* cuDNN may rank a float32 engine above those for TF32. */
        assert_in_range(usage.in_precision, precision == MN_PRECISION_TF32 ? 1 : usage.executions,
                        usage.executions);
        assert_int_equal(usage.fused, precision == MN_PRECISION_BF16 ? 0 : fused_layers);
    }
    mn_net_spec_free(spec);
}

static void test_example_nets(void **state) {
    (void)state;
    check("lenet", 2, 2);
    check("resnet20", 21, 0);
    check("alexnet", 5, 0); /* each has a ReLU, which is fused only by timing */
    check("resnet50", 53, 0);
}

int main(void) {
    setenv("STANDIN_TRACE", mn_test_path(""), 1);
    trace_path = mn_format("%s/%d", mn_test_path(""), (int)getpid());
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_example_nets)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
