#include <string.h>

#include "lib/base/memory.h"
#include "support/unit.h"
#include "worker/engine/data/image.h"
#include "worker/engine/data/npy.h"

#define FILES MN_SOURCE_DIR "/test/files/"

static const char *const paths[] = {FILES "gray-alpha.png", FILES "palette.png", FILES "cmyk.jpg",
                                    FILES "turned.jpg"};
static struct mn_image image;
static struct mn_error err;

static int release_image(void **state) {
    (void)state;
    mn_image_release(&image);
    return 0;
}

static void assert_next_pixels(const struct mn_npy *expected, size_t *at) {
    for (size_t i = 0; i < image.channels * image.height * image.width; i++) {
        float value;
        mn_npy_read(expected, (*at)++, 1, &value);
        assert_int_equal(image.pixels.data[i], value);
    }
}

/* decoded.npy holds what Caffe's ImageData layer made of each file: gray, colour, and 8x4 colour.
 */
static void test_pixels_are_caffes(void **state) {
    (void)state;
    struct mn_npy *expected;
    size_t at = 0;
    assert_ok(mn_npy_open(FILES "decoded.npy", &expected, &err), &err);
    for (size_t i = 0; i < MN_COUNT(paths); i++) {
        assert_ok(mn_image_read(&image, paths[i], MN_COLOR_GRAY, &err), &err);
        assert_next_pixels(expected, &at);
        assert_ok(mn_image_read(&image, paths[i], MN_COLOR_BGR, &err), &err);
        assert_next_pixels(expected, &at);
        assert_ok(mn_image_resize(&image, 8, 4, &err), &err);
        assert_next_pixels(expected, &at);
    }
    assert_int_equal(at, mn_shape_count(mn_npy_shape(expected)));
    mn_npy_free(expected);
}

static void test_no_part_of_a_file_passes_for_the_whole(void **state) {
    (void)state;
    for (size_t i = 0; i < MN_COUNT(paths); i++) {
        assert_ok(mn_image_read(&image, paths[i], MN_COLOR_AS_STORED, &err), &err);
        struct mn_bytes part = image.encoded;
        if (part.data[0] == 0xff) part.size -= 2; /* a JPEG's end marker holds no pixels */
        while (part.size-- > 0)
            assert_int_equal(mn_image_decode(&image, part, MN_COLOR_BGR, &err), MN_EINVAL);
    }
}

static void test_encoding_keeps_format_and_colours(void **state) {
    (void)state;
    for (size_t i = 0; i < MN_COUNT(paths); i++) {
        assert_ok(mn_image_read(&image, paths[i], MN_COLOR_BGR, &err), &err);
        uint8_t mark = image.encoded.data[0];
        size_t area = image.height * image.width;
        for (size_t c = 0; c < 3; c++) memset(image.pixels.data + c * area, 50 + 70 * (int)c, area);
        assert_ok(mn_image_encode(&image, &err), &err);
        assert_int_equal(image.encoded.data[0], mark);
        memset(image.pixels.data, 0, 3 * area);
        assert_ok(mn_image_decode(&image, image.encoded, MN_COLOR_AS_STORED, &err), &err);
        for (size_t c = 0; c < 3; c++)
            assert_in_range(image.pixels.data[c * area], 48 + 70 * c, 52 + 70 * c);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_pixels_are_caffes),
        cmocka_unit_test(test_no_part_of_a_file_passes_for_the_whole),
        cmocka_unit_test(test_encoding_keeps_format_and_colours),
    };
    return cmocka_run_group_tests(tests, NULL, release_image);
}
