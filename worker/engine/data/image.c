#include "worker/engine/data/image.h"

#include <ctype.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "worker/engine/data/image_codec.h"

static void drop_encoded(struct mn_image *image) {
    free((void *)image->encoded.data);
    image->encoded = (struct mn_bytes){0};
}

void mn_image_release(struct mn_image *image) {
    drop_encoded(image);
    free(image->pixels.data);
    free(image->scratch.data);
    *image = (struct mn_image){0};
}

int mn_image_prepare(struct mn_image *image, size_t channels, size_t height, size_t width,
                     struct mn_error *err) {
    if (!height || !width || height > MN_IMAGE_MAX_PIXELS / width)
        return mn_fail(err, MN_EINVAL, "an image must have from 1 to %d pixels, not %zux%zu",
                       MN_IMAGE_MAX_PIXELS, height, width);
    image->channels = channels;
    image->height = height;
    image->width = width;
    return mn_scratch_reserve(&image->scratch, channels * height * width, err);
}

/* Zero where it lies outside. */
static size_t tiff_integer(struct mn_bytes tiff, size_t offset, size_t bytes) {
    size_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= tiff.size; i++)
        value = value << 8 | tiff.data[offset + (tiff.data[0] == 'M' ? i : bytes - 1 - i)];
    return value;
}

int mn_tiff_tag(struct mn_bytes tiff, size_t tag) {
    enum { ENTRY_BYTES = 12 };
    size_t directory = tiff_integer(tiff, 4, 4), entry_count = tiff_integer(tiff, directory, 2);
    for (size_t i = 0; i < entry_count; i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES;
        if (tiff_integer(tiff, entry, 2) == tag) return (int)tiff_integer(tiff, entry + 8, 2);
    }
    return 0;
}

/* Splits `scratch` into planes, turning the image upright on the way. */
static int make_planes(struct mn_image *image, int orientation, struct mn_error *err) {
    size_t channels = image->channels, area = image->height * image->width;
    MN_TRY(mn_scratch_reserve(&image->pixels, channels * area, err));
    const uint8_t *origin = image->scratch.data;
    ptrdiff_t across = (ptrdiff_t)channels, down = (ptrdiff_t)(channels * image->width);
    if (orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8) {
        origin += down - across;
        across = -across;
    }
    if (orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7) {
        origin += down * (ptrdiff_t)(image->height - 1);
        down = -down;
    }
    if (orientation >= 5 && orientation <= 8) {
        ptrdiff_t step = across;
        across = down;
        down = step;
        image->width = image->height;
        image->height = area / image->width;
    }
    uint8_t *out = image->pixels.data;
    ptrdiff_t height = (ptrdiff_t)image->height, width = (ptrdiff_t)image->width;
    for (size_t c = 0; c < channels; c++)
        for (ptrdiff_t y = 0; y < height; y++) {
            const uint8_t *row = origin + y * down + c;
            for (ptrdiff_t x = 0; x < width; x++) *out++ = row[x * across];
        }
    return MN_OK;
}

static bool has_at(struct mn_bytes bytes, size_t offset, const char *magic, size_t size) {
    return bytes.size >= offset + size && memcmp(bytes.data + offset, magic, size) == 0;
}

#define HAS_AT(bytes, offset, magic) has_at(bytes, offset, magic, sizeof(magic) - 1)

const char *mn_image_format(struct mn_bytes file) {
    if (HAS_AT(file, 0, "\x89PNG")) return "PNG";
    if (HAS_AT(file, 0, "\xff\xd8\xff")) return "JPEG";
    /* The zeros are the top of its header's size, and tell it from text. */
    if (HAS_AT(file, 0, "BM") && HAS_AT(file, 15, "\0\0\0")) return "BMP";
    if (HAS_AT(file, 0, "II*\0") || HAS_AT(file, 0, "MM\0*")) return "TIFF";
    if (HAS_AT(file, 0, "RIFF") && HAS_AT(file, 8, "WEBP")) return "WebP";
    if (HAS_AT(file, 0, "\0\0\0\x0cjP  ")) return "JPEG 2000";
    if (file.size > 2 && file.data[0] == 'P' && file.data[1] >= '1' && file.data[1] <= '6' &&
        isspace(file.data[2]))
        return "PNM";
    return NULL;
}

int mn_image_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                    struct mn_error *err) {
    int orientation = 1;
    const char *format = mn_image_format(encoded);
    if (!format)
        return mn_fail(err, MN_EINVAL,
                       encoded.size ? "not a PNG, JPEG, BMP, PNM, TIFF, WebP or JPEG 2000 image"
                                    : "the image is empty");
    if (strcmp(format, "PNG") == 0)
        MN_TRY(mn_png_decode(image, encoded, color, err));
    else if (strcmp(format, "JPEG") == 0)
        MN_TRY(mn_jpeg_decode(image, encoded, color, &orientation, err));
    else
        MN_TRY(mn_other_image_decode(image, encoded, format, color, &orientation, err));
    /* OpenCV heeds the camera's orientation only when it is asked for gray or colour. */
    return make_planes(image, color == MN_COLOR_AS_STORED ? 1 : orientation, err);
}

int mn_image_read(struct mn_image *image, const char *path, enum mn_color color,
                  struct mn_error *err) {
    char *data;
    size_t bytes;
    drop_encoded(image);
    MN_TRY(mn_file_read(path, MN_IMAGE_MAX_FILE_BYTES, &data, &bytes, err));
    image->encoded = (struct mn_bytes){(uint8_t *)data, bytes};
    if (mn_image_decode(image, image->encoded, color, err) == MN_OK) return MN_OK;
    return mn_error_prefix(err, "%s", path);
}

int mn_image_encode(struct mn_image *image, struct mn_error *err) {
    size_t area = image->height * image->width, channels = image->channels;
    const char *format = mn_image_format(image->encoded);
    bool is_png = !format || strcmp(format, "JPEG") != 0;
    drop_encoded(image);
    MN_TRY(mn_scratch_reserve(&image->scratch, channels * area, err));
    for (size_t c = 0; c < channels; c++)
        for (size_t i = 0; i < area; i++)
            image->scratch.data[i * channels + c] = image->pixels.data[c * area + i];
    return (is_png ? mn_png_encode : mn_jpeg_encode)(image, &image->encoded, err);
}

/* The two pixels that make one, with OpenCV's weights of 11 bits. */
struct tap {
    size_t first, second;
    int first_weight, second_weight;
};

static struct tap tap_at(size_t index, size_t from, size_t to, bool is_across) {
    float centre = (float)(((double)index + 0.5) * (1 / ((double)to / (double)from)) - 0.5);
    ptrdiff_t first = (ptrdiff_t)floorf(centre), last = (ptrdiff_t)from - 1;
    float fraction = centre - (float)first;
    if (is_across && (first < 0 || first >= last)) fraction = 0;
    return (struct tap){(size_t)MN_MIN(MN_MAX(first, 0), last), (size_t)MN_MIN(first + 1, last),
                        (int)lrintf((1 - fraction) * 2048), (int)lrintf(fraction * 2048)};
}

static int blend_across(const uint8_t *row, const struct tap *tap) {
    return (row[tap->first] * tap->first_weight + row[tap->second] * tap->second_weight) >> 4;
}

int mn_image_resize(struct mn_image *image, size_t height, size_t width, struct mn_error *err) {
    size_t old_height = image->height, old_width = image->width;
    if (height == old_height && width == old_width) return MN_OK;
    MN_TRY(mn_image_prepare(image, image->channels, height, width, err));
    size_t taps_offset = mn_round_up(image->channels * height * width, sizeof(struct tap));
    MN_TRY(mn_scratch_reserve(&image->scratch, taps_offset + width * sizeof(struct tap), err));
    struct tap *across = (struct tap *)(image->scratch.data + taps_offset);
    for (size_t x = 0; x < width; x++) across[x] = tap_at(x, old_width, width, true);

    uint8_t *out = image->scratch.data;
    for (size_t c = 0; c < image->channels; c++)
        for (size_t y = 0; y < height; y++) {
            struct tap down = tap_at(y, old_height, height, false);
            const uint8_t *upper = image->pixels.data + (c * old_height + down.first) * old_width;
            const uint8_t *lower = image->pixels.data + (c * old_height + down.second) * old_width;
            for (size_t x = 0; x < width; x++)
                *out++ =
                    (uint8_t)(((down.first_weight * blend_across(upper, &across[x]) >> 16) +
                               (down.second_weight * blend_across(lower, &across[x]) >> 16) + 2) >>
                              2);
        }
    struct mn_scratch resized = image->scratch;
    image->scratch = image->pixels;
    image->pixels = resized;
    return MN_OK;
}
