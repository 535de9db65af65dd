/* Models, solver states and npy arrays. The snapshots in test/files are Caffe 1.0's own, in its two
 * formats, of one seeded run of a net with a 3x4 InnerProduct layer named "ip". */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "support/unit.h"
#include "worker/engine/caffe/model_file.h"
#include "worker/engine/caffe/text_format.h"
#include "worker/engine/data/npy.h"

#define FILES MN_SOURCE_DIR "/test/files/"
#define TWELVE "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12]"
#define BIAS "blobs { shape { dim: 3 } data: [13, 14, 15] }"

static const struct mn_shape shapes[] = {{2, {3, 4}}, {1, {3}}};
static const struct mn_param params[] = {{.layer = "ip", .index = 0, .shape = {2, {3, 4}}},
                                         {.layer = "ip", .index = 1, .shape = {1, {3}}}};
static Caffe__LayerParameter layer = CAFFE__LAYER_PARAMETER__INIT;
static const struct mn_param_owner owner = {&layer, 2, (const size_t[]){0, 1}, shapes};
static const struct mn_param_table table = {"net", 2, params, 1, &owner};

static float counting[15] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, got[15];
static float *const saved[] = {counting, counting + 12}, *const values[] = {got, got + 12};
static struct mn_error err;

/* Written by protobuf-c, so that the reader is not judged by its own writer. */
static const char *model_of(const char *name, const char *text) {
    struct mn_document *document;
    uint8_t packed[1024];
    assert_ok(mn_text_format_parse("f", text, &caffe__net_parameter__descriptor, &document, &err),
              &err);
    size_t bytes = protobuf_c_message_pack(mn_document_root(document), packed);
    mn_document_free(document);
    const char *path = mn_test_path(name);
    assert_ok(mn_file_write(path, packed, bytes, 0666, &err), &err);
    return path;
}

static void test_old_and_double_models_load(void **state) {
    (void)state;
    static const char *const texts[] = {
        "layer { name: 'ip' blobs { shape { dim: [3, 4] } double_data: " TWELVE " }" BIAS "}",
        "layers { name: 'ip' blobs { num: 1 channels: 1 height: 3 width: 4 data: " TWELVE " }"
        " blobs { num: 1 channels: 1 height: 1 width: 3 data: [13, 14, 15] } }",
        "layers { layer { name: 'ip' blobs { shape { dim: [3, 4] } data: " TWELVE " }" BIAS "} }",
    };
    for (size_t i = 0; i < MN_COUNT(texts); i++) {
        bool loaded[2] = {false, false};
        memset(got, 0, sizeof got);
        assert_ok(mn_model_load(model_of("m", texts[i]), &table, values, loaded, &err), &err);
        assert_memory_equal(got, counting, sizeof got);
        assert_true(loaded[0] && loaded[1]);
    }
}

static void test_later_files_win_and_are_reported(void **state) {
    (void)state;
    char *report, *paths = mn_format(FILES "BINARYPROTO_iter_3.caffemodel,%s",
                                     model_of("m", "layer { name: 'old'" BIAS "} layer { name: 'ip'"
                                                   " blobs { shape { dim: [3, 4] } data: " TWELVE
                                                   " }" BIAS "}"));
    assert_ok(mn_model_load(paths, &table, values, NULL, &err), &err);
    assert_memory_equal(got, counting, sizeof got);
    assert_ok(mn_model_survey(paths, &table, &report, &err), &err);
    assert_string_equal(report, "layers loaded: 1 (ip); skipped: 1 (old)");
    free(report);
    free(paths);
}

static void test_wrong_models_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"layer { name: 'ip' blobs { shape { dim: [4, 3] } data: " TWELVE " }" BIAS "}",
         "layer \"ip\", blob 0: its shape is 4x3 in the file, but 3x4 in the net"},
        {"layer { name: 'ip'" BIAS "}", "has 1 blob(s) in the file, but 2 in the net"},
        {"layer { name: 'ip' blobs { shape { dim: [3, 4] } data: 1 }" BIAS "}", "holds 1 values"},
        {"layer { name: 'ip' blobs { shape { dim: [3, 4] } data: " TWELVE " }"
         " blobs { shape { dim: 3 } data: [1, nan, 3] } }",
         "blob 1: value 1 is NaN or infinite"},
        {"layer { name: 'other'" BIAS "}", "no layer of this net; it has them for: other"},
        {"", "is an empty file"},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        assert_int_equal(mn_model_load(model_of("m", cases[i][0]), &table, NULL, NULL, &err),
                         MN_EINVAL);
        mn_test_assert_contains(err.text, cases[i][1]);
    }
    assert_int_equal(
        mn_model_load(FILES "BINARYPROTO_iter_3.solverstate", &table, NULL, NULL, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, "goes with --snapshot");
    struct mn_solver_state counters;
    assert_int_equal(mn_solver_state_load(FILES "BINARYPROTO_iter_3.solverstate", &table, 2, NULL,
                                          &counters, &err),
                     MN_EINVAL);
    mn_test_assert_contains(err.text, "2 history blobs, but this net and solver type need 4");
}

static void test_a_saved_model_is_plain_protobuf_and_no_part_of_it_loads(void **state) {
    (void)state;
    const char *path = mn_test_path("saved");
    char *data;
    size_t bytes;
    assert_ok(mn_model_save(path, &table, saved, &err), &err);
    assert_ok(mn_file_read(path, 1024, &data, &bytes, &err), &err);
    Caffe__NetParameter *net = caffe__net_parameter__unpack(NULL, bytes, (uint8_t *)data);
    assert_string_equal(net->layer[0]->name, "ip");
    assert_int_equal(net->layer[0]->blobs[0]->shape->dim[1], 4);
    assert_memory_equal(net->layer[0]->blobs[1]->data, counting + 12, 3 * sizeof(float));
    caffe__net_parameter__free_unpacked(net, NULL);
    free(data);
    while (bytes--) {
        assert_int_equal(truncate(path, (off_t)bytes), 0);
        assert_int_equal(mn_model_load(path, &table, values, NULL, &err), MN_EINVAL);
    }
}

static void test_a_state_finds_its_model_after_a_move(void **state) {
    (void)state;
    const char *path = mn_test_path("s.solverstate");
    struct mn_solver_state written = {7, 2, "/gone/s.caffemodel"}, read;
    assert_ok(mn_solver_state_save(path, &table, 1, saved, &written, &err), &err);
    assert_int_equal(mn_solver_state_load(path, &table, 1, values, &read, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, "its weights are in /gone/s.caffemodel");
    const char *moved = mn_test_file("s.caffemodel", "");
    assert_ok(mn_solver_state_load(path, &table, 1, values, &read, &err), &err);
    assert_true(read.iteration == 7 && read.current_step == 2);
    assert_string_equal(read.model_path, moved);
    assert_memory_equal(got, counting, sizeof got);
    free(read.model_path);
}

static void test_hdf5_snapshots_equal_binary_ones(void **state) {
    (void)state;
    static const char *const paths[] = {FILES "BINARYPROTO_iter_3.solverstate",
                                        FILES "HDF5_iter_3.solverstate.h5"};
    float all[2][30] = {{0}};
    for (size_t i = 0; i < 2; i++) {
        struct mn_solver_state read;
        float *const parts[] = {all[i], all[i] + 12, all[i] + 15, all[i] + 27};
        assert_ok(mn_solver_state_load(paths[i], &table, 1, parts, &read, &err), &err);
        assert_ok(mn_model_load(read.model_path, &table, parts + 2, NULL, &err), &err);
        assert_int_equal(read.iteration, 3);
        free(read.model_path);
    }
    for (size_t i = 0; i < 30; i++) assert_true(all[0][i] != 0 && all[0][i] == all[1][i]);
}

static void test_a_model_beyond_the_format_is_refused(void **state) {
    (void)state;
    struct mn_param large = {.layer = "ip", .shape = {2, {20000, 20000}}};
    struct mn_param_owner holder = {&layer, 1, owner.params, &large.shape};
    struct mn_param_table net = {"net", 1, &large, 1, &holder};
    assert_ok(mn_model_check_size(&net, 1, &err), &err);
    assert_int_equal(mn_model_check_size(&net, 2, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, ".solverstate would take 3.20 GB");
}

static void test_an_array_appears_at_its_commit(void **state) {
    (void)state;
    const char *path = mn_test_path("a.npy");
    struct mn_npy_writer *writer;
    struct mn_npy *array;
    assert_ok(mn_npy_writer_new(path, &shapes[1], &writer, &err), &err);
    assert_ok(mn_npy_writer_append(writer, counting, 4, &err), &err);
    assert_ok(mn_npy_writer_append(writer, counting + 12, 1, &err), &err);
    assert_int_not_equal(access(path, F_OK), 0);
    assert_ok(mn_npy_writer_commit(writer, &err), &err);
    mn_npy_writer_free(writer);
    assert_ok(mn_npy_open(path, &array, &err), &err);
    assert_string_equal(mn_shape_text(mn_npy_shape(array)).text, "5x3");
    mn_npy_read(array, 0, 15, got);
    assert_memory_equal(got, counting, sizeof got);
    mn_npy_free(array);
}

static int open_array(const char *type, const char *order, const char *data, size_t bytes,
                      struct mn_npy **array) {
    char file[256] = "\x93NUMPY\x01\x00\x76\x00";
    snprintf(file + 10, 118, "{'descr': '%s', 'fortran_order': %s, 'shape': (2, 3), }", type,
             order);
    memcpy(file + 128, data, bytes);
    const char *path = mn_test_path("b.npy");
    assert_ok(mn_file_write(path, file, 128 + bytes, 0666, &err), &err);
    return mn_npy_open(path, array, &err);
}

static void test_arrays_of_other_types_become_floats(void **state) {
    (void)state;
    const struct {
        const char *type, *order, *data;
        size_t bytes;
    } cases[] = {
        {"|i1", "True", "\1\4\xfe\5\3\6", 6},
        {">i2", "False", "\0\1\xff\xfe\0\3\0\4\0\5\0\6", 12},
        {"<f2", "False", "\0\x3c\0\xc0\0\x42\0\x44\0\x45\0\x46", 12},
        {"<f8", "False", (const char *)&(double[]){1, -2, 3, 4, 5, 6}, 48},
    };
    struct mn_npy *array;
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        assert_ok(open_array(cases[i].type, cases[i].order, cases[i].data, cases[i].bytes, &array),
                  &err);
        mn_npy_read(array, 0, 6, got);
        assert_memory_equal(got, ((float[]){1, -2, 3, 4, 5, 6}), 6 * sizeof *got);
        mn_npy_free(array);
    }
    assert_int_equal(open_array("<f4", "False", "1234", 4, &array), MN_EINVAL);
    mn_test_assert_contains(err.text, "is truncated");
    assert_int_equal(open_array("|O", "False", "", 0, &array), MN_EINVAL);
}

int main(void) {
    layer.name = "ip";
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_old_and_double_models_load),
        cmocka_unit_test(test_later_files_win_and_are_reported),
        cmocka_unit_test(test_wrong_models_are_named),
        cmocka_unit_test(test_a_saved_model_is_plain_protobuf_and_no_part_of_it_loads),
        cmocka_unit_test(test_a_state_finds_its_model_after_a_move),
        cmocka_unit_test(test_hdf5_snapshots_equal_binary_ones),
        cmocka_unit_test(test_a_model_beyond_the_format_is_refused),
        cmocka_unit_test(test_an_array_appears_at_its_commit),
        cmocka_unit_test(test_arrays_of_other_types_become_floats),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
