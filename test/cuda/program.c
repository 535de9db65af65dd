#include "cuda/program.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "support/nets.h"

enum { SPARE_VALUES = 3 };

static uint64_t throws;

int roll(int least, int most) {
    return least + (int)(mn_random_bits(1, throws++) % (uint64_t)(most - least + 1));
}

struct mn_device *open_gpu(enum mn_precision precision, bool deterministic) {
    struct mn_device_config config = {MN_DEVICE_GPU, precision, .deterministic = deterministic};
    struct mn_device *device;
    struct mn_error err;
    assert_ok(mn_device_open(&config, &device, &err), &err);
    return device;
}

struct program *program_new(void) {
    struct program *program = mn_alloc(1, sizeof *program);
    program->buffer_count = 1;
    return program;
}

static bool is_shared(enum mn_buffer_kind kind) {
    return kind == MN_BUFFER_INPUT || kind == MN_BUFFER_CONSTANT;
}

void program_free(struct program *program) {
    for (int side = 0; side < SIDE_COUNT; side++) {
        program->sides[side].device->backend->unload(program->sides[side].executable);
        for (size_t i = 1; i < program->buffer_count; i++) {
            struct mn_buffer *buffer = &program->sides[side].buffers[i];
            if (side == ON_GPU || !is_shared(buffer->kind)) free(buffer->host);
            free(buffer->encoded);
        }
    }
    mn_device_close(program->sides[ON_REFERENCE].device);
    free(program);
}

void add_op(struct program *program, struct mn_op op) {
    assert_true(program->op_count < MOST_OPS);
    program->ops[program->op_count++] = op;
}

struct mn_op function_op(enum mn_op_kind kind, int function, struct mn_tensor y,
                         const struct mn_tensor *inputs) {
    int count = mn_argument_count(function);
    struct mn_op op = {.kind = kind, .out[MN_Y] = y, .input_count = MN_MAX(count, 1)};
    op.expression.length = count + 1;
    op.in[0] = inputs[0];
    for (int i = 0; i < count; i++) {
        op.in[i] = inputs[i];
        op.expression.code[i] = (struct mn_instruction){.function = MN_LOAD, .operand = i};
        op.expression.code[count].arguments[i] = (uint8_t)i;
    }
    op.expression.code[count].function = (uint8_t)function;
    return op;
}

struct mn_tensor add_buffer(struct program *program, enum mn_buffer_kind kind,
                            struct mn_tensor view) {
    assert_true(program->buffer_count < MOST_BUFFERS);
    view.buffer = (uint32_t)program->buffer_count++;
    int64_t last = mn_tensor_locate(&view, (int64_t)mn_shape_count(&view.shape) - 1);
    int64_t count = view.offset + last + 1 + (kind == MN_BUFFER_GRADIENT ? 0 : SPARE_VALUES);
    struct mn_buffer buffer = {kind, count * sizeof(float), program->arena_bytes,
                               .index = view.buffer, .keep = 1};
    if (kind == MN_BUFFER_SCRATCH)
        program->arena_bytes += mn_round_up(buffer.bytes, MN_ARENA_ALIGNMENT);
    uint64_t key = mn_random_key(2, throws++);
    for (int side = 0; side < SIDE_COUNT; side++) {
        if (kind != MN_BUFFER_SCRATCH && kind != MN_BUFFER_STATE && !(side && is_shared(kind))) {
            float *values = buffer.host = mn_alloc(count, sizeof *values);
            for (int64_t i = 0; i < count; i++) values[i] = 2 * mn_random_uniform(key, i) - 1;
        }
        program->sides[side].buffers[view.buffer] = buffer;
    }
    program->inputs[view.buffer] = buffer.host;
    if (kind == MN_BUFFER_OUTPUT) {
        struct mn_tensor positions = mn_tensor_row_major(&SHAPE(count)), whole = positions;
        whole.buffer = view.buffer;
        struct mn_op fill = function_op(MN_OP_MAP, MN_UNIFORM, whole, &positions);
        fill.expression.code[0].key = key;
        add_op(program, fill);
    }
    return view;
}

float *values_of(struct program *program, enum side side, struct mn_tensor tensor) {
    return (float *)program->sides[side].buffers[tensor.buffer].host + tensor.offset;
}

void program_load(struct program *program, struct mn_device *gpu) {
    static const char *const layer_names[] = {"test"};
    struct mn_error err;
    program->sides[ON_GPU].device = gpu;
    assert_ok(mn_reference_backend.open(&(struct mn_device_config){0},
                                        &program->sides[ON_REFERENCE].device, &err),
              &err);
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct mn_device *device = program->sides[side].device;
        program->sides[side].program = (struct mn_program){
            program->op_count,    program->ops, program->buffer_count, program->sides[side].buffers,
            program->arena_bytes, MOST_BUFFERS, layer_names,           program->encoding};
        assert_ok(device->backend->load(device, &program->sides[side].program,
                                        &program->sides[side].executable, &err),
                  &err);
    }
}

struct mn_fault program_run(struct program *program, enum side side, struct mn_step step) {
    struct mn_fault fault = {0};
    struct mn_error err;
    if (!step.inputs) step.inputs = program->inputs;
    assert_ok(program->sides[side].device->backend->run(program->sides[side].executable, &step,
                                                        &fault, &err),
              &err);
    return fault;
}

void program_compare(struct program *program, const char *what, double tolerance) {
    for (size_t i = 1; i < program->buffer_count; i++) {
        const struct mn_buffer *buffer = &program->sides[ON_GPU].buffers[i];
        if (buffer->kind != MN_BUFFER_OUTPUT &&
            (buffer->kind != MN_BUFFER_GRADIENT || buffer->encoded))
            continue;
        size_t count = buffer->bytes / sizeof(float);
        float *actual = buffer->host, *expected = program->sides[ON_REFERENCE].buffers[i].host;
        /* What matches but is not an ordinary number would otherwise widen the tolerance. */
        for (size_t j = 0; j < count; j++)
            if ((isnan(expected[j]) && isnan(actual[j])) ||
                (fabsf(expected[j]) > 1e30f && actual[j] == expected[j]))
                actual[j] = expected[j] = 0;
        mn_test_assert_close(what, actual, expected, count, tolerance);
    }
}

void program_check(struct program *program, struct mn_device *gpu, const char *what,
                   double tolerance) {
    program_load(program, gpu);
    for (uint64_t batch = 5; batch < 7; batch++) {
        for (int side = 0; side < SIDE_COUNT; side++)
            assert_null(program_run(program, side, (struct mn_step){.batch = batch}).op);
        program_compare(program, what, tolerance);
    }
    program_free(program);
}
