#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text_file.h"
#include "proto/caffe.pb-c.h"
#include "support/unit.h"
#include "worker/engine/caffe/text_format.h"

#define NET (&caffe__net_parameter__descriptor)
#define SOLVER (&caffe__solver_parameter__descriptor)

static struct mn_document *document;
static struct mn_error err;

static int free_document(void **state) {
    (void)state;
    mn_document_free(document);
    document = NULL;
    return 0;
}

static void *parse(const ProtobufCMessageDescriptor *type, const char *text) {
    free_document(NULL);
    assert_ok(mn_text_format_parse("f", text, type, &document, &err), &err);
    return mn_document_root(document);
}

static const char *refusal(const ProtobufCMessageDescriptor *type, const char *text) {
    free_document(NULL);
    assert_int_equal(mn_text_format_parse("f", text, type, &document, &err), MN_EINVAL);
    return err.text;
}

static void test_every_spelling_gives_the_same_net(void **state) {
    (void)state;
    static const char *const spellings[] = {
        "layer { name: \"ab\" top: \"x\" top: \"y\" phase: TEST propagate_down: true }",
        "layer:<name:'ab';top:['x',\"y\"],phase:1;propagate_down:t>,",
        "layer: [{ name: 'a' \"b\" top: [] top: '\\x78' top: '\\171' phase: 0x1 propagate_down: 1 "
        "}]",
        "# one\r\nlayer\t[<name # two\r: '\\u0061'\r\n'b' top:'x'top:'y' phase:01 "
        "propagate_down:[True]>]#",
    };
    for (size_t i = 0; i < MN_COUNT(spellings); i++) {
        const Caffe__NetParameter *net = parse(NET, spellings[i]);
        assert_int_equal(net->n_layer, 1);
        const Caffe__LayerParameter *layer = net->layer[0];
        assert_string_equal(layer->name, "ab");
        assert_int_equal(layer->n_top, 2);
        assert_string_equal(layer->top[0], "x");
        assert_string_equal(layer->top[1], "y");
        assert_true(layer->has_phase && layer->phase == CAFFE__PHASE__TEST);
        assert_true(layer->n_propagate_down == 1 && layer->propagate_down[0]);
    }
}

static void test_numbers_in_all_their_forms(void **state) {
    (void)state;
    const Caffe__BlobProto *blob =
        parse(&caffe__blob_proto__descriptor,
              "num: -2147483648 channels: 0x1F height: 017 width: - 3 double_data: 0.1"
              " shape { dim: [9223372036854775807, -9223372036854775808] }"
              " data: [1, 2., .5, 1e2, 25E-2f, -3F, 1e+1, 0, inf, -Infinity, 1e99, NaN]");
    assert_true(blob->num == INT32_MIN && blob->channels == 31);
    assert_true(blob->height == 15 && blob->width == -3 && blob->double_data[0] == 0.1);
    assert_true(blob->shape->dim[0] == INT64_MAX && blob->shape->dim[1] == INT64_MIN);
    const float expected[] = {1, 2, 0.5f, 100, 0.25f, -3, 10, 0, INFINITY, -INFINITY, INFINITY};
    for (size_t i = 0; i < MN_COUNT(expected); i++) assert_true(blob->data[i] == expected[i]);
    assert_true(isnan(blob->data[MN_COUNT(expected)]));
}

static void test_escapes(void **state) {
    (void)state;
    const Caffe__NetParameter *net =
        parse(NET, "name: '\\t\\\\\\'\"#\\1011\\x4a\\u00e9\\ud83d\\ude00\\U0001F600'");
    assert_string_equal(net->name, "\t\\'\"#A1J\u00e9\U0001F600\U0001F600");
    const Caffe__Datum *datum = parse(&caffe__datum__descriptor, "data: 'a\\0' 'b'");
    assert_int_equal(datum->data.len, 3);
    assert_memory_equal(datum->data.data, "a\0b", 3);
}

static void test_errors_give_place_layer_and_cure(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"layer {\n  pooling_param { strid: 2 }\n  name: 'p'\n}",
         "f:2:19: layer \"p\": unknown field \"strid\" in pooling_param; did you mean stride?"},
        {"name: '\u00e9' name: 'b'", "f:1:11: name is given twice; the first is on line 1"},
        {"layer { name: 'a'\r\nlayer { }",
         "f:2:1: layer \"a\": layer does not belong in the layer"},
        {"layer { dropout_ratio: 1 }", "it belongs inside dropout_param { }"},
        {"layer {\n", "f:2:1: the layer that opens on line 1 needs a \"}\""},
        {"layer { >", "needs a \"}\", but found \">\""},
        {"}", "f:1:1: expected a field's name, but found \"}\""},
        {"layer { phase: train }", "did you mean TRAIN?"},
        {"layer { phase: 'TEST' }", "did you mean TEST, without quotes?"},
        {"layer { phase: 2 }", "phase takes one of TRAIN, TEST"},
        {"layer { type: RELU }", "type takes a quoted string"},
        {"name: 'a\nb'", "no closing quote"},
        {"name: 'C:\\data'", "unknown escape"},
        {"name: 'a\\0'", "cannot hold a NUL"},
        {"name: \u201ca\u201d", "curly quote"},
        {"name 'a'", "expected \":\" after name"},
        {"name: ['a']", "takes one value"},
        {"input_dim: [1 2]", "needs a \",\" or \"]\""},
        {"input_dim: [1,]", "takes a whole number"},
        {"input_dim: 1e3", "takes a whole number"},
        {"input_dim: 09", "takes a whole number"},
        {"input_dim: 2147483648", "from -2147483648 to 2147483647, not 2147483648"},
        {"input_shape { dim: 99999999999999999999 }", "must be from"},
        {"layer { pooling_param { pad: -1 } }", "from 0 to 4294967295, not -1"},
        {"layer { loss_weight: 0x10 }", "takes a decimal number"},
        {"layer { loss_weight: 1.2.3 }", "takes a decimal number"},
        {"force_backward: 2", "takes true or false"},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++)
        mn_test_assert_contains(refusal(NET, cases[i][0]), cases[i][1]);
    mn_test_assert_contains(refusal(SOLVER, "type: 'SGD' type: 'SGD'"), "given twice");
}

/* Caffe's schema has no cycle, so this one is made by hand. */
static ProtobufCMessageDescriptor cycle;

static void init_cycle(ProtobufCMessage *message) {
    message->descriptor = &cycle;
}

static void test_nesting_is_limited(void **state) {
    (void)state;
    static ProtobufCFieldDescriptor field;
    cycle = caffe__parameter_parameter__descriptor;
    field = cycle.fields[0];
    field.descriptor = &cycle;
    cycle.fields = &field;
    cycle.message_init = init_cycle;
    char text[(MN_TEXT_MAX_DEPTH + 1) * 6 + 1] = "";
    for (size_t i = 0; i <= MN_TEXT_MAX_DEPTH; i++) memcpy(text + 6 * i, "shape{", 7);
    mn_test_assert_contains(refusal(&cycle, text), "deeper than the limit of 32");
}

static void test_encodings(void **state) {
    (void)state;
    static const struct {
        const char *bytes;
        size_t size;
    } files[] = {{"\xef\xbb\xbfx\xc3\xa9", 6},
                 {"\xff\xfex\0\xe9\0", 6},
                 {"\xfe\xff\0x\0\xe9", 6},
                 {"x\0\xe9\0", 4}};
    char *text;
    for (size_t i = 0; i < MN_COUNT(files); i++) {
        assert_ok(mn_text_decode("f", files[i].bytes, files[i].size, &text, &err), &err);
        assert_string_equal(text, "x\u00e9");
        free(text);
    }
    assert_int_equal(mn_text_decode("f", "name\0", 5, &text, &err), MN_EINVAL);
}

static void test_overrides(void **state) {
    (void)state;
    const Caffe__SolverParameter *solver =
        parse(SOLVER, "base_lr: 1 stepvalue: 1 stepvalue: 2 test_iter: 1 type: 'Adam' "
                      "test_state { stage: 'a' } test_state { stage: 'b' }");
    static const char *const overrides[] = {
        "base_lr=0.5", "stepvalue=7,8",         "stepvalue=[9]",       "test_iter=[]",
        "type=",       "net=my net#1.prototxt", "train_state.level=2", "test_state[1].stage='c'"};
    for (size_t i = 0; i < MN_COUNT(overrides); i++)
        assert_ok(mn_text_format_override(document, overrides[i], &err), &err);
    assert_true(solver->base_lr == 0.5f && solver->n_test_iter == 0 && solver->n_stepvalue == 3);
    assert_memory_equal(solver->stepvalue, ((int32_t[]){7, 8, 9}), 3 * sizeof(int32_t));
    assert_string_equal(solver->type, "SGD");
    assert_string_equal(solver->net, "my net#1.prototxt");
    assert_int_equal(solver->train_state->level, 2);
    assert_string_equal(solver->test_state[0]->stage[0], "a");
    assert_string_equal(solver->test_state[1]->stage[0], "c");

    static const char *const wrong[][2] = {
        {"base_rl=1", "--set base_rl=1: unknown field \"base_rl\"; did you mean base_lr?"},
        {"base_lr", "expected FIELD=VALUE"},
        {"base_lr=0,1", "expected the end of the value"},
        {"base_lr.x=1", "has no parts"},
        {"test_state.level=1", "pick one"},
        {"test_state[3].level=1", "an index from 0 to 2"},
    };
    for (size_t i = 0; i < MN_COUNT(wrong); i++) {
        assert_int_equal(mn_text_format_override(document, wrong[i][0], &err), MN_EUSAGE);
        mn_test_assert_contains(err.text, wrong[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_spelling_gives_the_same_net),
        cmocka_unit_test(test_numbers_in_all_their_forms),
        cmocka_unit_test(test_escapes),
        cmocka_unit_test(test_errors_give_place_layer_and_cure),
        cmocka_unit_test(test_nesting_is_limited),
        cmocka_unit_test(test_encodings),
        cmocka_unit_test(test_overrides),
    };
    return cmocka_run_group_tests(tests, NULL, free_document);
}
