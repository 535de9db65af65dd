#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"
#include "support/unit.h"
#include "worker/engine/caffe/text_format.h"
#include "worker/engine/data/datum.h"
#include "worker/engine/data/feed.h"
#include "worker/engine/data/list_file.h"
#include "worker/engine/data/lmdb_writer.h"
#include "worker/engine/data/npy.h"
#include "worker/engine/data/order.h"

#define CASES MN_SOURCE_DIR "/test/cases/"
#define DATA_LAYER "type: 'Data' top: 'x' top: 'y' data_param { source: '%s' batch_size: %d } "

enum { PAGE_BYTES = 4096 };

static struct mn_net_spec *spec;
static struct mn_feed *feed;
static struct mn_feed_config config;
static struct mn_feed_batch batch;
static struct mn_error err;

static int reset(void **state) {
    (void)state;
    mn_feed_free(feed);
    mn_net_spec_free(spec);
    feed = NULL;
    spec = NULL;
    return 0;
}

static int open_first_layer(const char *path) {
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = CAFFE__PHASE__TRAIN;
    reset(NULL);
    assert_ok(mn_net_spec_read(path, &state, &spec, &err), &err);
    return mn_feed_open(spec, mn_net_spec_net(spec)->layer[0], &config, &feed, &err);
}

MN_PRINTF(1, 2) static int open_layer(const char *format, ...) {
    char fields[1024], text[1100];
    va_list args;
    va_start(args, format);
    vsnprintf(fields, sizeof fields, format, args);
    va_end(args);
    snprintf(text, sizeof text, "layer { %s }", fields);
    return open_first_layer(mn_test_file("net.prototxt", text));
}

/* Record i has label i. It is 4x4, or with `grows` 4x(4+i), and a pixel is 16 * row + column. */
static const char *make_database(const char *name, int count, const char *key_format, bool grows) {
    struct mn_lmdb_writer *writer;
    struct mn_scratch buffer = {0};
    const char *path = mn_test_path(name);
    assert_ok(mn_lmdb_writer_new(path, &writer, &err), &err);
    for (int i = 0; i < count; i++) {
        int width = 4 + (grows ? i : 0);
        uint8_t pixels[64];
        char key[32];
        for (int at = 0; at < 4 * width; at++) pixels[at] = (uint8_t)(at / width * 16 + at % width);
        struct mn_sample sample = {{3, {1, 4, width}}, true, pixels};
        struct mn_bytes record;
        assert_ok(mn_datum_pack(&(struct mn_datum){.sample = &sample, .label = i}, &buffer, &record,
                                &err),
                  &err);
        snprintf(key, sizeof key, key_format, i);
        assert_ok(mn_lmdb_writer_put(writer, key, record, &err), &err);
    }
    assert_ok(mn_lmdb_writer_commit(writer, &err), &err);
    mn_lmdb_writer_free(writer);
    free(buffer.data);
    return path;
}

static const float *take_labels(uint64_t number) {
    assert_ok(mn_feed_take(feed, number, &batch, &err), &err);
    return batch.raw[1];
}

/* More records than the reader keeps landmarks for, under keys that are and are not numbers. */
static void test_any_batch_in_any_order_whatever_the_hints(void **state) {
    (void)state;
    enum { COUNT = 70001, ROWS = 3 };
    static const char *const formats[] = {"%08d", "key%06d", "%06d0"};
    for (size_t f = 0; f < MN_COUNT(formats); f++) {
        assert_ok(open_layer(DATA_LAYER, make_database(formats[f], COUNT, formats[f], false), ROWS),
                  &err);
        uint64_t number = COUNT / ROWS;
        for (uint64_t turn = 0; turn < 2000; turn++) {
            const float *labels = take_labels(number);
            uint64_t bits = mn_random_bits(f, turn);
            for (uint64_t hint = 0; hint < bits % 5; hint++) mn_feed_prefetch(feed, number + hint);
            for (uint64_t row = 0; row < ROWS; row++)
                assert_int_equal(labels[row], (number * ROWS + row) % COUNT);
            number = bits >> 62 ? number + (bits >> 8) % 3 : bits % COUNT;
        }
    }
}

static void test_a_shuffled_epoch_holds_each_record_once(void **state) {
    (void)state;
    enum { COUNT = 100 };
    config.shuffle = true;
    int code = open_layer(DATA_LAYER, make_database("shuffled", COUNT, "%03d", false), COUNT);
    config.shuffle = false;
    assert_ok(code, &err);
    float epochs[2][COUNT];
    for (int epoch = 0; epoch < 2; epoch++) {
        int seen[COUNT] = {0};
        memcpy(epochs[epoch], take_labels((uint64_t)epoch), sizeof *epochs);
        for (int i = 0; i < COUNT; i++) assert_int_equal(++seen[(int)epochs[epoch][i]], 1);
    }
    assert_memory_not_equal(epochs[0], epochs[1], sizeof *epochs);
    assert_memory_equal(epochs[0], take_labels(0), sizeof *epochs);
    char *key;
    assert_ok(mn_feed_key(feed, COUNT + 5, &key, &err), &err);
    assert_int_equal(strtol(key, NULL, 10), epochs[1][5]);
    free(key);
}

static void test_a_record_is_as_likely_in_one_place_as_another(void **state) {
    (void)state;
    int counts[5][5] = {{0}};
    for (uint64_t key = 0; key < 10000; key++)
        for (uint64_t at = 0; at < 5; at++)
            counts[at][mn_shuffled_index(mn_random_key(key, 0), 5, at)]++;
    for (int i = 0; i < 25; i++) assert_in_range(counts[i / 5][i % 5], 1800, 2200); /* 5 sigma */
}

static void test_crops_of_images_that_differ_in_size(void **state) {
    (void)state;
    const char *path = make_database("growing", 3, "%d", true);
    assert_ok(open_layer(DATA_LAYER "transform_param { crop_size: 2 mirror: true }", path, 600),
              &err);
    take_labels(0);
    bool seen[3][5] = {{false}};
    int mirrored = 0;
    for (int row = 0; row < 600; row++) {
        const uint8_t *crop = (const uint8_t *)batch.raw[0] + 4 * row;
        assert_int_equal(crop[3], crop[0] + 17);
        assert_in_range(crop[0] % 16, 0, 2 + row % 3);
        assert_in_range(crop[0] / 16, 0, 2);
        seen[crop[0] / 16][crop[0] % 16] = true;
        mirrored += batch.crops[row].mirror;
    }
    assert_null(memchr(seen, false, sizeof seen));
    assert_in_range(mirrored, 240, 360);

    assert_ok(open_layer(DATA_LAYER "phase: TEST transform_param { crop_size: 3 }", path, 3), &err);
    take_labels(0);
    const uint8_t *crops = batch.raw[0];
    assert_true(crops[0] == 0 && crops[9] == 1 && crops[18] == 1);

    assert_ok(open_layer(DATA_LAYER, path, 3), &err);
    assert_int_equal(mn_feed_check(feed, &err), MN_EINVAL);
    mn_test_assert_contains(err.text,
                            "record 1 (\"1\"): it is 1x4x5, but the first record is 1x4x4");
}

static void test_a_label_out_of_range_names_its_record(void **state) {
    (void)state;
    assert_ok(open_layer(DATA_LAYER, make_database("labels", 6, "k%d", false), 5), &err);
    mn_feed_expect_classes(feed, 1, 4, &(int32_t){4}, "loss");
    take_labels(0);
    mn_feed_prefetch(feed, 1);
    assert_int_equal(mn_feed_take(feed, 1, &batch, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, "record 5 (\"k5\"): label 5 is out of range: layer \"loss\"");
}

static void test_wrong_layers_and_sources_are_named(void **state) {
    (void)state;
    assert_int_equal(mkdir(mn_test_path("level"), 0777), 0);
    mn_test_file("level/CURRENT", "MANIFEST-000002\n");
    make_database("none", 0, "%d", false);
    make_database("sound", 1, "%d", false);
    static const char *const cases[][3] = {
        {"absent", "", "cannot open the database absent"},
        {"level", "", "is a LevelDB database, not an LMDB database; rebuild it"},
        {"none", "", "holds no records"},
        {"hdfs://host/db", "", "set MONSOON_WEBHDFS"},
        {CASES "data/hdf5/0.h5", "", "is an HDF5 file"},
        {"file:sound", "top: 'z'", "at most two tops"},
        {"sound/data.mdb", "transform_param { crop_size: 5 }", "the first record is only 1x4x4"},
        {"sound", "transform_param { mean_value: [1, 2] }", "give one, or one for each channel"},
        {"sound", "transform_param { mean_value: 1 mean_file: 'm' }", "cannot both be set"},
        {"sound", "transform_param { mean_file: '" CASES "data/color-mean.binaryproto' }",
         "but the records are 1x4x4"},
    };
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        assert_int_not_equal(open_layer(DATA_LAYER "%s", cases[i][0], 1, cases[i][1]), MN_OK);
        mn_test_assert_contains(err.text, cases[i][2]);
    }
    assert_int_equal(open_layer(DATA_LAYER, "sound", 0), MN_EINVAL);
}

static void test_a_file_cut_short_is_an_error_even_while_in_use(void **state) {
    (void)state;
    const char *path = make_database("cut", 2000, "%08d", false);
    assert_ok(open_layer(DATA_LAYER, path, 2000), &err);
    assert_int_equal(truncate(mn_test_path("cut/data.mdb"), 6 * PAGE_BYTES), 0);
    mn_feed_prefetch(feed, 0);
    assert_int_not_equal(mn_feed_take(feed, 0, &batch, &err), MN_OK);
    mn_test_assert_contains(err.text, "cut is damaged or truncated");
    for (off_t size = 6 * PAGE_BYTES; size > 0; size -= PAGE_BYTES / 2) {
        assert_int_equal(truncate(mn_test_path("cut/data.mdb"), size), 0);
        assert_int_equal(open_layer(DATA_LAYER, path, 1), MN_EINVAL);
        mn_test_assert_contains(err.text, "is truncated");
    }
}

static void test_a_damaged_page_header_never_changes_an_epoch_unnoticed(void **state) {
    (void)state;
    enum { COUNT = 1000, HEADER_BYTES = 16 };
    const char *path = make_database("damaged", COUNT, "%08d", false);
    int fd = open(mn_test_path("damaged/data.mdb"), O_RDWR | O_CLOEXEC), refused = 0;
    off_t pages = lseek(fd, 0, SEEK_END) / PAGE_BYTES;
    assert_ok(open_layer(DATA_LAYER, path, COUNT), &err);
    for (off_t turn = 0; turn < pages * HEADER_BYTES; turn++) {
        off_t offset = turn / HEADER_BYTES * PAGE_BYTES + turn % HEADER_BYTES;
        uint8_t sound, wrong = (uint8_t)mn_random_bits(1, (uint64_t)turn);
        assert_true(pread(fd, &sound, 1, offset) == 1 && pwrite(fd, &wrong, 1, offset) == 1);
        mn_feed_free(feed);
        if (mn_feed_open(spec, mn_net_spec_net(spec)->layer[0], &config, &feed, &err) != MN_OK ||
            mn_feed_take(feed, 0, &batch, &err) != MN_OK)
            refused++;
        else
            for (int i = 0; i < COUNT; i++) assert_int_equal(((const float *)batch.raw[1])[i], i);
        assert_int_equal(pwrite(fd, &sound, 1, offset), 1);
    }
    close(fd);
    assert_true(refused > pages);
}

/* The labels that Caffe read from each kind of source. */
static void test_sources_give_caffes_order(void **state) {
    (void)state;
    static const char *const cases[] = {"data-png", "data-floats", "image-data", "hdf5-data"};
    for (size_t i = 0; i < MN_COUNT(cases); i++) {
        char path[1024];
        struct mn_npy *expected;
        snprintf(path, sizeof path, CASES "%s/net.prototxt", cases[i]);
        assert_ok(open_first_layer(path), &err);
        snprintf(path, sizeof path, CASES "%s/expected-label.npy", cases[i]);
        assert_ok(mn_npy_open(path, &expected, &err), &err);
        size_t rows = mn_shape_count(&mn_feed_tops(feed)[1].shape);
        for (size_t at = 0; at < mn_shape_count(mn_npy_shape(expected)); at++) {
            float label;
            mn_npy_read(expected, at, 1, &label);
            assert_true(take_labels(at / rows)[at % rows] == label);
        }
        mn_npy_free(expected);
    }
}

static void test_a_listed_file_that_is_wrong_names_its_line(void **state) {
    (void)state;
    mn_test_file("images.txt", "\n" CASES "data/images/00.png 1\nimages.txt 2\n");
    assert_ok(open_layer("type: 'ImageData' top: 'x' image_data_param { source: 'images.txt' }"),
              &err);
    assert_int_equal(mn_feed_check(feed, &err), MN_EINVAL);
    mn_test_assert_contains(err.text, "images.txt:3: ");
    mn_test_assert_contains(err.text, "not a PNG, JPEG");

    const char *layer = "type: 'HDF5Data' top: 'labels' hdf5_data_param { batch_size: 1 source:";
    mn_test_file("tables.txt", CASES "data/hdf5/0.h5 # the first\n");
    assert_int_equal(open_layer("%s 'tables.txt' }", layer), MN_EINVAL);
    mn_test_assert_contains(err.text, "0.h5: it has no data set \"labels\"");
    assert_int_equal(open_layer("%s '" CASES "data/hdf5/0.h5' }", layer), MN_EINVAL);
    mn_test_assert_contains(err.text, "is an HDF5 file, not a text file that lists files");
}

static const char *make_named_fields(void) {
    struct mn_lmdb_writer *writer;
    const char *path = mn_test_path("rows");
    assert_ok(mn_lmdb_writer_new(path, &writer, &err), &err);
    for (int i = 0; i < 2; i++) {
        char text[512];
        uint8_t packed[512];
        struct mn_document *row;
        snprintf(text, sizeof text,
                 "field { name: 'words' value { float_data: [%d, 2, 3] } }"
                 "field { name: 'label' value { data: '1%d' } }"
                 "field { name: 'image' value { data: 'abc%d' } }",
                 i, i, i);
        assert_ok(mn_text_format_parse("row", text, &caffe__named_fields__descriptor, &row, &err),
                  &err);
        struct mn_bytes record = {packed, protobuf_c_message_pack(mn_document_root(row), packed)};
        assert_ok(mn_lmdb_writer_put(writer, i ? "b" : "a", record, &err), &err);
        mn_document_free(row);
    }
    assert_ok(mn_lmdb_writer_commit(writer, &err), &err);
    mn_lmdb_writer_free(writer);
    return path;
}

static void test_named_fields_fill_typed_tops(void **state) {
    (void)state;
    const char *path = make_named_fields();
    const char *start = "type: 'CoSData' top: ['y', 'x', 'w'] cos_data_param { batch_size: 2"
                        " top { name: 'label' type: STRING sample_num_axes: 0 }"
                        " top { name: 'image' type: RAW_IMAGE channels: 1 height: 2 width: 2 }"
                        " top { type: INT_ARRAY sample_num_axes: 1 transpose: true";
    assert_ok(open_layer("%s name: 'words' channels: 3 } source: '%s' }", start, path), &err);
    assert_ok(mn_feed_check(feed, &err), &err);
    take_labels(0);
    assert_memory_equal(batch.raw[0], ((float[]){10, 11}), 2 * sizeof(float));
    assert_memory_equal(batch.raw[1], "abc0abc1", 8);
    assert_memory_equal(batch.raw[2], ((float[]){0, 1, 2, 2, 3, 3}), 6 * sizeof(float));
    assert_string_equal(mn_shape_text(&mn_feed_tops(feed)[2].shape).text, "3x2");

    assert_int_equal(open_layer("%s name: 'words' channels: 4 } source: '%s' }", start, path),
                     MN_EINVAL);
    mn_test_assert_contains(err.text, "field \"words\": it holds 3 values, but its top is 4");
    assert_int_equal(open_layer("%s name: 'word' channels: 3 } source: '%s' }", start, path),
                     MN_EINVAL);
    mn_test_assert_contains(err.text,
                            "record 0 (\"a\"): field \"word\": the record has no such field");
}

static void test_lists_as_people_write_them(void **state) {
    (void)state;
    struct mn_list list;
    const char *path =
        mn_test_file("list", "\xef\xbb\xbf# images\r\n\r\n my caf\u00e9 2.png \t 1 \r\n"
                             "\"a b.png\",2\rx #1.png 3.0 # not 4\nz.png\t-1");
    const struct mn_list_rules rules = {.has_labels = true};
    assert_ok(mn_list_read(path, &rules, &list, &err), &err);
    static const struct mn_list_entry expected[] = {
        {"my caf\u00e9 2.png", 1, 3}, {"a b.png", 2, 4}, {"x #1.png", 3, 5}, {"z.png", -1, 6}};
    assert_int_equal(list.count, MN_COUNT(expected));
    for (size_t i = 0; i < list.count; i++) {
        assert_string_equal(list.entries[i].path, expected[i].path);
        assert_int_equal(list.entries[i].label, expected[i].label);
        assert_int_equal(list.entries[i].line, expected[i].line);
    }
    mn_list_release(&list);
    assert_int_equal(mn_list_read(mn_test_file("list", "input/a 1\nb 1.5"), &rules, &list, &err),
                     MN_EINVAL);
    mn_test_assert_contains(err.text, "list:2: expected a path and then a whole number");
    mn_list_release(&list);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_batch_in_any_order_whatever_the_hints),
        cmocka_unit_test(test_a_shuffled_epoch_holds_each_record_once),
        cmocka_unit_test(test_a_record_is_as_likely_in_one_place_as_another),
        cmocka_unit_test(test_crops_of_images_that_differ_in_size),
        cmocka_unit_test(test_a_label_out_of_range_names_its_record),
        cmocka_unit_test(test_wrong_layers_and_sources_are_named),
        cmocka_unit_test(test_a_file_cut_short_is_an_error_even_while_in_use),
        cmocka_unit_test(test_a_damaged_page_header_never_changes_an_epoch_unnoticed),
        cmocka_unit_test(test_sources_give_caffes_order),
        cmocka_unit_test(test_a_listed_file_that_is_wrong_names_its_line),
        cmocka_unit_test(test_named_fields_fill_typed_tops),
        cmocka_unit_test(test_lists_as_people_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, reset);
}
