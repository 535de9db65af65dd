/* What surrounds the ops in a step on the GPU: transfers, state, callbacks, encoding and faults. */
#include <stdlib.h>
#include <string.h>

#include "cuda/program.h"
#include "lib/base/memory.h"
#include "support/nets.h"

/* Large enough for each to travel in a bucket of its own, and not whole blocks. */
enum { PARAMS = 3, VALUES = 70001, STATISTIC = PARAMS - 1 };

static struct mn_device *gpu;

/* A chain x -> x w[0] -> ... with noise, and a state that adds up the inputs. Gradient i is the
 * chain's end times w[i]. A last parameter has no gradient. */
struct chain {
    struct program *program;
    struct mn_tensor x, labels, weights[PARAMS], gradients[PARAMS];
};

static struct mn_tensor vector(struct program *program, enum mn_buffer_kind kind) {
    return add_buffer(program, kind, mn_tensor_row_major(&SHAPE(VALUES)));
}

static void compute(struct program *program, struct mn_tensor y, int function, struct mn_tensor a,
                    struct mn_tensor b) {
    add_op(program, function_op(MN_OP_MAP, function, y, (struct mn_tensor[]){a, b}));
}

static struct chain chain_new(void) {
    struct chain chain = {.program = program_new()};
    struct program *program = chain.program;
    chain.labels = add_buffer(program, MN_BUFFER_INPUT, mn_tensor_row_major(&SHAPE(300)));
    add_op(program, (struct mn_op){MN_OP_CHECK, .in[MN_INDEX] = chain.labels,
                                   .range = {10, true, -7, "label"}});
    chain.x = vector(program, MN_BUFFER_INPUT);
    struct mn_tensor sum = vector(program, MN_BUFFER_STATE), y = vector(program, MN_BUFFER_SCRATCH);
    struct mn_tensor positions = mn_tensor_row_major(&y.shape);
    compute(program, y, MN_UNIFORM, positions, positions);
    compute(program, y, MN_ADD, y, chain.x);
    compute(program, sum, MN_ADD, sum, y);
    for (int i = 0; i < PARAMS; i++) {
        chain.weights[i] = vector(program, MN_BUFFER_WEIGHTS);
        compute(program, y, MN_MULTIPLY, y, chain.weights[i]);
    }
    for (int i = PARAMS; i-- > 0;) {
        chain.gradients[i] = vector(program, MN_BUFFER_GRADIENT);
        compute(program, chain.gradients[i], MN_MULTIPLY, y, chain.weights[i]);
        add_op(program,
               (struct mn_op){MN_OP_GRADIENT_READY, .in[MN_X] = chain.gradients[i], .param = i});
    }
    add_op(program, (struct mn_op){MN_OP_GRADIENT_READY, .param = PARAMS});
    compute(program, vector(program, MN_BUFFER_OUTPUT), MN_ADD, y, sum);
    for (int side = 0; side < SIDE_COUNT; side++)
        program->sides[side].buffers[chain.gradients[STATISTIC].buffer].keep = 0.5f;
    return chain;
}

static void randomize(float *values, uint64_t key) {
    for (int i = 0; i < VALUES; i++) values[i] = 2 * mn_random_uniform(key, i) - 1;
}

static void renew(struct chain *chain, uint64_t batch, bool with_weights) {
    randomize(values_of(chain->program, ON_GPU, chain->x), batch);
    for (int side = 0; with_weights && side < SIDE_COUNT; side++)
        for (int i = 0; i < PARAMS; i++)
            randomize(values_of(chain->program, side, chain->weights[i]), 100 * batch + i + 50);
}

static void run_both(struct chain *chain, struct mn_step step) {
    assert_null(program_run(chain->program, ON_REFERENCE,
                            (struct mn_step){step.batch, .accumulate = step.accumulate})
                    .op);
    assert_null(program_run(chain->program, ON_GPU, step).op);
}

struct receiver {
    struct chain *chain;
    size_t calls;
};

/* As a server does: reads the gradient at once, and overwrites the weights. */
static void receive(void *context, size_t param) {
    struct receiver *receiver = context;
    struct chain *chain = receiver->chain;
    size_t call = receiver->calls++;
    assert_int_equal(param, call < PARAMS ? PARAMS - 1 - call : PARAMS);
    if (param == PARAMS) return;
    mn_test_assert_close("gradient", values_of(chain->program, ON_GPU, chain->gradients[param]),
                         values_of(chain->program, ON_REFERENCE, chain->gradients[param]), VALUES,
                         1e-6);
    memset(values_of(chain->program, ON_GPU, chain->weights[param]), 0xff, VALUES * sizeof(float));
}

static void test_each_step_sees_new_weights_inputs_and_draws(void **state) {
    (void)state;
    struct chain chain = chain_new();
    program_load(chain.program, gpu);
    double seconds[MOST_OPS] = {0};
    for (uint64_t batch = 1; batch <= 4; batch++) {
        struct receiver receiver = {&chain, 0};
        renew(&chain, batch, true);
        run_both(&chain, (struct mn_step){batch, .on_gradient = receive, .context = &receiver,
                                          .op_seconds = batch == 3 ? seconds : NULL});
        assert_int_equal(receiver.calls, PARAMS + 1);
        program_compare(chain.program, "step", 1e-6);
    }
    assert_true(seconds[1] > 0);
    program_free(chain.program);
}

static void test_accumulation(void **state) {
    (void)state;
    struct chain chain = chain_new();
    program_load(chain.program, gpu);
    for (uint64_t batch = 0; batch < 6; batch++) {
        bool is_first = batch % 3 == 0, is_partial = batch == 3 || batch == 4;
        renew(&chain, batch, is_first);
        run_both(&chain,
                 (struct mn_step){batch, .accumulate = !is_first, .is_partial = is_partial});
        if (!is_partial) program_compare(chain.program, "sum of passes", 1e-6);
    }
    program_free(chain.program);
}

struct lookahead {
    struct chain *chain;
    uint64_t batch;
};

/* As a feed does, reuses the memory of the batch before. */
static const void *const *take_upcoming(void *context, uint64_t *batch) {
    struct lookahead *lookahead = context;
    renew(lookahead->chain, *batch = lookahead->batch, false);
    return lookahead->chain->program->inputs;
}

static void test_upcoming_inputs_are_used_only_for_their_batch(void **state) {
    (void)state;
    static const uint64_t batches[] = {1, 2, 3, 9, 4, 4}, guesses[] = {2, 3, 4, 4, 5, 6};
    struct chain chain = chain_new();
    program_load(chain.program, gpu);
    for (size_t i = 0; i < MN_COUNT(batches); i++) {
        struct lookahead lookahead = {&chain, guesses[i]};
        renew(&chain, batches[i], false);
        program_run(chain.program, ON_REFERENCE, (struct mn_step){.batch = batches[i]});
        if (i > 0 && guesses[i - 1] == batches[i]) renew(&chain, 77, false); /* it has been sent */
        program_run(chain.program, ON_GPU,
                    (struct mn_step){batches[i], .same_weights = true,
                                     .take_upcoming = take_upcoming,
                                     .upcoming_context = &lookahead});
        program_compare(chain.program, "step", 1e-6);
    }
    program_free(chain.program);
}

/* The two sides' gradients differ in their last bits, so a value may round the other way. */
static void check_encoded(const struct chain *chain, int param, float scale, float *residual) {
    enum mn_codec codec = chain->program->encoding.codec;
    size_t padded = mn_round_up(VALUES, MN_CODEC_BLOCK);
    float *wanted = mn_alloc(2 * padded, sizeof *wanted), *decoded = wanted + padded;
    const float *gradient = values_of(chain->program, ON_REFERENCE, chain->gradients[param]);
    for (int i = 0; i < VALUES; i++) wanted[i] = gradient[i] * scale + residual[i];
    const void *encoded =
        chain->program->sides[ON_GPU].buffers[chain->gradients[param].buffer].encoded;
    mn_codec_decode(codec, padded, encoded, decoded);
    for (size_t block = 0; block < padded; block += MN_CODEC_BLOCK) {
        float largest = 0;
        for (size_t i = block; i < block + MN_CODEC_BLOCK; i++)
            largest = fmaxf(largest, fabsf(wanted[i]));
        for (size_t i = block; i < block + MN_CODEC_BLOCK; i++) {
            float half_step = codec == MN_CODEC_INT8   ? largest / 254
                              : codec == MN_CODEC_BF16 ? fabsf(wanted[i]) / 256
                                                       : 0;
            assert_true(fabsf(decoded[i] - wanted[i]) <= half_step + 1e-6f * largest);
            if (i >= VALUES) assert_true(decoded[i] == 0);
            if (chain->program->encoding.carries_error) residual[i] = wanted[i] - decoded[i];
        }
    }
    free(wanted);
}

static void check_encoding(struct mn_encoding encoding) {
    struct chain chain = chain_new();
    chain.program->encoding = encoding;
    for (int i = 0; i < STATISTIC; i++)
        chain.program->sides[ON_GPU].buffers[chain.gradients[i].buffer].encoded =
            mn_alloc(mn_codec_bytes(encoding.codec, VALUES), 1);
    program_load(chain.program, gpu);
    size_t padded = mn_round_up(VALUES, MN_CODEC_BLOCK);
    float *residuals = mn_alloc(STATISTIC * padded, sizeof *residuals);
    for (uint64_t batch = 0; batch < 4; batch++) {
        renew(&chain, batch, batch % 2 == 0);
        run_both(&chain,
                 (struct mn_step){batch, .accumulate = batch % 2, .is_partial = !(batch % 2)});
        if (batch % 2 == 0) continue;
        double squares = 0;
        for (int i = 0; i < STATISTIC; i++)
            for (int j = 0; j < VALUES; j++)
                squares += pow(values_of(chain.program, ON_REFERENCE, chain.gradients[i])[j], 2);
        double scale = encoding.clip_norm > 0 ? fmin(1, encoding.clip_norm / sqrt(squares)) : 1;
        for (int i = 0; i < STATISTIC; i++)
            check_encoded(&chain, i, (float)scale, residuals + i * padded);
        program_compare(chain.program, "the statistic, which is neither clipped nor encoded", 1e-6);
    }
    free(residuals);
    program_free(chain.program);
}

static void test_clipping_and_codecs(void **state) {
    (void)state;
    check_encoding((struct mn_encoding){MN_CODEC_F32, .clip_norm = 3});
    check_encoding((struct mn_encoding){MN_CODEC_BF16, .clip_norm = 1e9f});
    check_encoding((struct mn_encoding){.codec = MN_CODEC_INT8});
    check_encoding((struct mn_encoding){MN_CODEC_INT8, .clip_norm = 3, .carries_error = true});
}

static void test_a_bad_index_is_reported_and_stops_the_gradients(void **state) {
    (void)state;
    struct chain chain = chain_new();
    program_load(chain.program, gpu);
    float *labels = values_of(chain.program, ON_GPU, chain.labels);
    labels[7] = -7, labels[290] = 10;
    struct receiver receiver = {&chain, 0};
    struct mn_fault fault = program_run(
        chain.program, ON_GPU, (struct mn_step){.on_gradient = receive, .context = &receiver});
    assert_ptr_equal(fault.op, &chain.program->ops[0]);
    assert_true(fault.value == 10);
    assert_int_equal(receiver.calls, 0);
    labels[290] = 9;
    assert_null(program_run(chain.program, ON_GPU, (struct mn_step){0}).op);
    program_free(chain.program);
}

static void test_executables_share_host_weights(void **state) {
    (void)state;
    struct chain chain = chain_new();
    program_load(chain.program, gpu);
    struct mn_executable *first = chain.program->sides[ON_GPU].executable;
    struct mn_error err;
    assert_ok(gpu->backend->load(gpu, &chain.program->sides[ON_GPU].program,
                                 &chain.program->sides[ON_GPU].executable, &err),
              &err);
    gpu->backend->unload(first);
    renew(&chain, 1, true);
    run_both(&chain, (struct mn_step){.batch = 1});
    program_compare(chain.program, "step", 1e-6);
    program_free(chain.program);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_step_sees_new_weights_inputs_and_draws),
        cmocka_unit_test(test_accumulation),
        cmocka_unit_test(test_upcoming_inputs_are_used_only_for_their_batch),
        cmocka_unit_test(test_clipping_and_codecs),
        cmocka_unit_test(test_a_bad_index_is_reported_and_stops_the_gradients),
        cmocka_unit_test(test_executables_share_host_weights),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    gpu = open_gpu(MN_PRECISION_F32, true);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    mn_device_close(gpu);
    return failures;
}
