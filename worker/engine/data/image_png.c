#include <png.h>
#include <string.h>

#include "worker/engine/data/image_codec.h"

static void on_error(png_structp png, png_const_charp message) {
    mn_error_set(png_get_error_ptr(png), MN_EINVAL, "the PNG image is damaged: %s", message);
    png_longjmp(png, 1);
}

/* Warnings are about colour profiles and text, which do not touch the pixels. */
static void on_warning(png_structp png, png_const_charp message) {
    (void)png, (void)message;
}

static void read_bytes(png_structp png, png_bytep out, size_t size) {
    struct mn_bytes *rest = png_get_io_ptr(png);
    if (size > rest->size) png_error(png, "it ends early");
    memcpy(out, rest->data, size);
    rest->data += size;
    rest->size -= size;
}

static void choose_channels(png_structp png, png_infop info, enum mn_color color) {
    int type = png_get_color_type(png, info);
    bool has_color = type & PNG_COLOR_MASK_COLOR;
    bool has_alpha =
        (type & PNG_COLOR_MASK_ALPHA) || (has_color && png_get_valid(png, info, PNG_INFO_tRNS));
    bool keeps_alpha = color == MN_COLOR_AS_STORED && has_alpha;
    bool is_gray =
        color == MN_COLOR_GRAY || (color == MN_COLOR_AS_STORED && !has_color && !has_alpha);
    png_set_strip_16(png);
    png_set_expand(png);
    if (!keeps_alpha) png_set_strip_alpha(png);
    if (is_gray && has_color) png_set_rgb_to_gray(png, PNG_ERROR_ACTION_NONE, 0.299, 0.587);
    if (!is_gray && !has_color) png_set_gray_to_rgb(png);
    if (!is_gray) png_set_bgr(png);
}

static int read_image(png_structp png, png_infop info, struct mn_image *image, enum mn_color color,
                      struct mn_error *err) {
    png_read_info(png, info);
    choose_channels(png, info, color);
    int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    MN_TRY(mn_image_prepare(image, png_get_channels(png, info), png_get_image_height(png, info),
                            png_get_image_width(png, info), err));
    while (passes--)
        for (size_t y = 0; y < image->height; y++)
            png_read_row(png, image->scratch.data + y * image->width * image->channels, NULL);
    png_read_end(png, NULL);
    return MN_OK;
}

static int try_reading(png_structp png, png_infop info, struct mn_image *image, enum mn_color color,
                       struct mn_error *err) {
    if (setjmp(png_jmpbuf(png))) return MN_EINVAL;
    return read_image(png, info, image, color, err);
}

int mn_png_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                  struct mn_error *err) {
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    png_set_read_fn(png, &encoded, read_bytes);
    int code = info ? try_reading(png, info, image, color, err)
                    : mn_fail(err, MN_ENOMEM, "out of memory decoding a PNG image");
    png_destroy_read_struct(&png, &info, NULL);
    return code;
}

int mn_png_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err) {
    png_image png = {.version = PNG_IMAGE_VERSION,
                     .width = (png_uint_32)image->width,
                     .height = (png_uint_32)image->height,
                     .format = image->channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_BGR};
    png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
    uint8_t *data = malloc(size);
    encoded->data = data;
    if (!data || !png_image_write_to_memory(&png, data, &size, 0, image->scratch.data, 0, NULL))
        return mn_fail(err, MN_ENOMEM, "cannot encode a PNG image: %s",
                       data ? png.message : "out of memory");
    encoded->size = size;
    return MN_OK;
}
