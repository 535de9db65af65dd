/* Tables as NumPy files. That NumPy itself agrees is tested end to end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "lib/model/table_file.h"
#include "support/rows.h"
#include "support/unit.h"

enum { WIDTH = 500, ROWS = 1500 }; /* more than one page */

static Mn__Table adam_table(void) {
    Mn__Table table = mn_test_table(WIDTH);
    table.method = MONSOON_ADAM;
    return table;
}

static struct mn_segment export_rows(const char *prefix, uint32_t count, bool with_state,
                                     bool commits, struct mn_test_payload *payload) {
    static uint64_t ids[ROWS];
    for (size_t i = 0; i < count; i++) ids[i] = 2 - i;
    struct mn_segment rows =
        mn_test_add_rows(payload, 0, ids, count, with_state ? 3 * WIDTH : WIDTH, count);
    Mn__Table table = adam_table();
    struct mn_table_writer *writer;
    struct mn_error err;
    assert_ok(mn_table_writer_open(mn_test_path(prefix), &table, with_state, &writer, &err), &err);
    assert_ok(mn_table_writer_append(writer, &rows, &err), &err);
    if (commits) assert_ok(mn_table_writer_commit(writer, &err), &err);
    mn_table_writer_free(writer);
    return rows;
}

static void check_import(const char *prefix, struct mn_segment expected) {
    Mn__Table table = adam_table();
    struct mn_table_reader *reader;
    struct mn_error err;
    assert_ok(mn_table_reader_open(mn_test_path(prefix), &table, &reader, &err), &err);
    size_t count = 0;
    struct mn_segment rows;
    do {
        assert_ok(mn_table_reader_next(reader, &rows, &err), &err);
        assert_int_equal(rows.row_values, expected.row_values);
        assert_true(count + rows.count <= expected.count);
        assert_memory_equal(rows.ids, expected.ids + count, rows.count * sizeof(uint64_t));
        assert_memory_equal(rows.values, expected.values + count * rows.row_values,
                            sizeof(float) * rows.count * rows.row_values);
        count += rows.count;
    } while (rows.count);
    assert_int_equal(count, expected.count);
    mn_table_reader_free(reader);
}

static void an_export_replaces_all_of_the_last_or_nothing(void **state) {
    (void)state;
    struct mn_test_payload payloads[4] = {0};
    struct mn_segment first = export_rows("new/folder/words", ROWS, true, true, &payloads[0]);
    export_rows("new/folder/words", 7, false, false, &payloads[1]);
    check_import("new/folder/words", first);
    check_import("new/folder/words",
                 export_rows("new/folder/words", ROWS, false, true, &payloads[2]));
    check_import("new/folder/words", export_rows("new/folder/words", 0, true, true, &payloads[3]));
    for (size_t i = 0; i < MN_COUNT(payloads); i++) free(payloads[i].data);
}

static void write_array(const char *name, const char *type, const char *order, const char *shape,
                        const void *data, size_t bytes) {
    FILE *file = fopen(mn_test_path(name), "w");
    assert_non_null(file);
    fprintf(file, "\x93NUMPY%c%c%c%c", 1, 0, 118, 0);
    int length =
        fprintf(file, "{'descr': '%s', 'fortran_order': %s, 'shape': %s, }", type, order, shape);
    fprintf(file, "%*s", 118 - length, "\n");
    fwrite(data, 1, bytes, file);
    fclose(file);
}

static void check_refusal(const char *cause) {
    Mn__Table table = mn_test_table(2);
    struct mn_table_reader *reader;
    struct mn_error err;
    assert_int_not_equal(mn_table_reader_open(mn_test_path("t"), &table, &reader, &err), MN_OK);
    mn_test_assert_contains(err.text, cause);
}

static void files_that_do_not_fit_are_refused_by_name(void **state) {
    (void)state;
    const char zeros[32] = {0};
    check_refusal("t.ids.npy: No such file");
    mn_test_file("t.ids.npy", "1,2,3,4,5,6\n");
    check_refusal("t.ids.npy is not a NumPy array");
    write_array("t.ids.npy", "<f8", "False", "(2,)", zeros, 16);
    check_refusal("t.ids.npy must be a vector of 64-bit integers");
    write_array("t.ids.npy", "<i8", "False", "(2,)", zeros, 16);
    const char *const cases[][4] = {{"<f8", "False", "(2, 2)", "must hold float32"},
                                    {">f4", "False", "(2, 2)", "must hold float32"},
                                    {"<f4", "True", "(2, 2)", "Fortran order"},
                                    {"<f4", "False", "(2, 3)", "shape (n, 2) for table words"},
                                    {"<f4", "False", "(2, 1, 2)", "shape (n, 2)"},
                                    {"<f4", "False", "(3, 2)", "has 3 rows, but"}};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        write_array("t.values.npy", cases[i][0], cases[i][1], cases[i][2], zeros, 32);
        check_refusal(cases[i][3]);
    }
    write_array("t.values.npy", "<f4", "False", "(2, 2)", zeros, 15);
    check_refusal("t.values.npy is truncated");
    write_array("t.values.npy", "<f4", "False", "(2, 2)", zeros, 16);
    write_array("t.state.npy", "<f4", "False", "(2, 2)", zeros, 16);
    check_refusal("another optimizer's");
}

static void a_narrow_negative_id_is_the_wide_one(void **state) {
    (void)state;
    static const float values[WIDTH];
    write_array("narrow.ids.npy", "<i4", "False", "(1,)", (int32_t[]){-1}, 4);
    write_array("narrow.values.npy", "<f4", "False", "(1, 500)", values, sizeof values);
    check_import("narrow",
                 (struct mn_segment){0, 1, WIDTH, (mn_row_id[]){UINT64_MAX}, (float *)values});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_export_replaces_all_of_the_last_or_nothing),
        cmocka_unit_test(files_that_do_not_fit_are_refused_by_name),
        cmocka_unit_test(a_narrow_negative_id_is_the_wide_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
