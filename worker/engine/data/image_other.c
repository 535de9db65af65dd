/* Every format but PNG and JPEG, through FreeImage, which is loaded at first use. Those two have
 * decoders of their own because OpenCV's pixels come from their libraries' own conversions. */
#include <FreeImage.h>
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/library.h"
#include "lib/base/memory.h"
#include "worker/engine/data/image_codec.h"

enum { MAXIMUM_DIGITS = 5, TIFF_RGB = 2, UNASSOCIATED_ALPHA = 2 };

#define SYMBOLS(X)                                                                                 \
    X(FreeImage_SetOutputMessage)                                                                  \
    X(FreeImage_GetFIFFromFormat)                                                                  \
    X(FreeImage_LoadFromHandle)                                                                    \
    X(FreeImage_Unload)                                                                            \
    X(FreeImage_GetWidth)                                                                          \
    X(FreeImage_GetHeight)                                                                         \
    X(FreeImage_GetImageType)                                                                      \
    X(FreeImage_GetColorType)                                                                      \
    X(FreeImage_GetScanLine)                                                                       \
    X(FreeImage_ConvertToGreyscale)                                                                \
    X(FreeImage_ConvertTo32Bits)

static bool start_library(void);
MN_LIBRARY(loaded, MN_FREEIMAGE_LIBRARY, SYMBOLS, start_library,
           .prefers_own_symbols = MN_FREEIMAGE_HAS_CODECS);
static _Thread_local char first_message[200];

static void on_message(FREE_IMAGE_FORMAT format, const char *message) {
    (void)format;
    if (!*first_message) snprintf(first_message, sizeof first_message, "%s", message);
}

static bool start_library(void) {
    loaded.FreeImage_SetOutputMessage(on_message);
    return true;
}

/* Some of the library's readers go on with blank pixels when a file ends early, so we note it. */
struct stream {
    struct mn_bytes file;
    size_t offset;
    bool has_run_out;
};

static unsigned read_stream(void *out, unsigned item_bytes, unsigned count, fi_handle handle) {
    struct stream *stream = handle;
    size_t left = stream->file.size - MN_MIN(stream->offset, stream->file.size);
    size_t wanted = (size_t)item_bytes * count, bytes = MN_MIN(wanted, left);
    if (bytes) memcpy(out, stream->file.data + stream->offset, bytes);
    stream->offset += bytes;
    stream->has_run_out |= bytes < wanted;
    return bytes < wanted ? (unsigned)(bytes / item_bytes) : count;
}

static int seek_stream(fi_handle handle, long offset, int origin) {
    struct stream *stream = handle;
    size_t base = origin == SEEK_SET ? 0 : origin == SEEK_CUR ? stream->offset : stream->file.size;
    if (offset < -(long)base) return -1;
    stream->offset = base + (size_t)offset;
    return 0;
}

static long tell_stream(fi_handle handle) {
    return (long)((struct stream *)handle)->offset;
}

static int load(struct mn_bytes file, const char *format, int flags, FIBITMAP **bitmap,
                struct mn_error *err) {
    FreeImageIO calls = {read_stream, NULL, seek_stream, tell_stream};
    struct stream stream = {.file = file};
    bool is_jpeg_2000 =
        strcmp(format, "JPEG 2000") == 0; /* which is read in blocks, past its end */
    const char *name = is_jpeg_2000 ? "JP2" : strcmp(format, "PNM") == 0 ? "PPM" : format;
    *first_message = '\0';
    *bitmap = loaded.FreeImage_LoadFromHandle(loaded.FreeImage_GetFIFFromFormat(name), &calls,
                                              &stream, flags);
    bool ends_early = stream.has_run_out && !is_jpeg_2000;
    if (*bitmap && !ends_early && !*first_message) return MN_OK;
    loaded.FreeImage_Unload(*bitmap);
    return mn_fail(err, MN_EINVAL, "the %s image is damaged: %s", format,
                   ends_early       ? "it ends early"
                   : *first_message ? first_message
                                    : "it cannot be decoded");
}

static size_t count_channels(FIBITMAP *bitmap, enum mn_color color) {
    if (color != MN_COLOR_AS_STORED) return color == MN_COLOR_GRAY ? 1 : 3;
    FREE_IMAGE_COLOR_TYPE type = loaded.FreeImage_GetColorType(bitmap);
    return type == FIC_MINISBLACK || type == FIC_MINISWHITE ? 1 : type == FIC_RGBALPHA ? 4 : 3;
}

/* The library's rows go from the bottom up. OpenCV gets a TIFF's colours times their alpha. */
static void take_pixels(struct mn_image *image, FIBITMAP *colors, bool applies_alpha) {
    uint8_t *out = image->scratch.data;
    for (size_t y = image->height; y-- > 0;) {
        const uint8_t *in = loaded.FreeImage_GetScanLine(colors, (int)y);
        for (size_t x = 0; x < image->width; x++, in += 4) {
            uint8_t bgra[] = {in[FI_RGBA_BLUE], in[FI_RGBA_GREEN], in[FI_RGBA_RED],
                              in[FI_RGBA_ALPHA]};
            for (int c = 0; c < 3 && applies_alpha; c++)
                bgra[c] = (uint8_t)((bgra[c] * bgra[3] + 127) / 255);
            if (image->channels == 1) bgra[0] = mn_gray_of(bgra);
            out = mempcpy(out, bgra, image->channels);
        }
    }
}

static int convert(struct mn_image *image, FIBITMAP *stored, enum mn_color color,
                   bool applies_alpha, struct mn_error *err) {
    MN_TRY(mn_image_prepare(image, count_channels(stored, color),
                            loaded.FreeImage_GetHeight(stored), loaded.FreeImage_GetWidth(stored),
                            err));
    /* Of 16 bits, the upper 8 are kept, as in OpenCV. */
    FIBITMAP *gray = loaded.FreeImage_GetImageType(stored) == FIT_UINT16
                         ? loaded.FreeImage_ConvertToGreyscale(stored)
                         : NULL;
    FIBITMAP *colors = loaded.FreeImage_ConvertTo32Bits(gray ? gray : stored);
    if (colors) take_pixels(image, colors, applies_alpha);
    loaded.FreeImage_Unload(colors);
    loaded.FreeImage_Unload(gray);
    return colors
               ? MN_OK
               : mn_fail(err, MN_EINVAL, "an image must hold unsigned integers of up to 16 bits");
}

static uint32_t read_u32(const uint8_t *at) {
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

/* The library knows only the BMP header of 40 bytes, though most programs now write a longer one.
 * Any masks lie just where it expects them, so only a palette has to move up. */
static void shorten_bmp_header(uint8_t *file, size_t bytes) {
    enum { PIXELS_AT = 10, HEADER = 14, BITS = 28, KNOWN_BYTES = 40 };
    if (bytes < HEADER + KNOWN_BYTES) return;
    size_t end = HEADER + (size_t)read_u32(file + HEADER), pixels = read_u32(file + PIXELS_AT);
    if (end <= HEADER + KNOWN_BYTES || end > pixels || pixels > bytes) return;
    memcpy(file + HEADER, (uint8_t[]){KNOWN_BYTES, 0, 0, 0}, 4);
    if (file[BITS] <= 8) memmove(file + HEADER + KNOWN_BYTES, file + end, pixels - end);
}

/* The library stretches a binary PGM's or PPM's samples so that its stated maximum is white. OpenCV
 * does not, which matters to a mask of class numbers. So the maximum becomes the largest that the
 * samples can hold. Returns the new size; `file` has room for it. */
static size_t raise_pnm_maximum(uint8_t *file, size_t bytes) {
    size_t start = 2, end = 2, maximum = 0;
    for (int number = 0; number < 3; number++) {
        bool is_comment = false;
        for (start = end; start < bytes && (is_comment || !isdigit(file[start])); start++)
            is_comment = file[start] == '#' || (is_comment && file[start] != '\n');
        for (end = start, maximum = 0; end < bytes && isdigit(file[end]); end++)
            maximum = MN_MIN(10 * maximum + (file[end] - '0'), (size_t)INT32_MAX);
    }
    if (!maximum || maximum > UINT16_MAX) return bytes;
    const char *raised = maximum > UINT8_MAX ? "65535" : "00255";
    memmove(file + start + MAXIMUM_DIGITS, file + end, bytes - end);
    memcpy(file + start, raised, MAXIMUM_DIGITS);
    return start + MAXIMUM_DIGITS + bytes - end;
}

static int decode(struct mn_image *image, struct mn_bytes file, const char *format,
                  enum mn_color color, bool applies_alpha, struct mn_error *err) {
    /* The header first, so that an image over the limit is refused before it takes any memory. */
    FIBITMAP *bitmap;
    MN_TRY(load(file, format, FIF_LOAD_NOPIXELS, &bitmap, err));
    size_t height = loaded.FreeImage_GetHeight(bitmap), width = loaded.FreeImage_GetWidth(bitmap);
    loaded.FreeImage_Unload(bitmap);
    MN_TRY(mn_image_prepare(image, 1, height, width, err));

    MN_TRY(load(file, format, 0, &bitmap, err));
    int code = convert(image, bitmap, color, applies_alpha, err);
    loaded.FreeImage_Unload(bitmap);
    return code;
}

int mn_other_image_decode(struct mn_image *image, struct mn_bytes encoded, const char *format,
                          enum mn_color color, int *orientation, struct mn_error *err) {
    MN_TRY(mn_library_load(&loaded_library, err));
    bool is_tiff = strcmp(format, "TIFF") == 0, is_bmp = strcmp(format, "BMP") == 0;
    if (is_tiff) *orientation = mn_tiff_tag(encoded, MN_TIFF_ORIENTATION);
    if (is_bmp || (strcmp(format, "PNM") == 0 && encoded.data[1] >= '5')) {
        /* The planes are made only after this copy has served. */
        MN_TRY(mn_scratch_reserve(&image->pixels, encoded.size + MAXIMUM_DIGITS, err));
        uint8_t *copy = memcpy(image->pixels.data, encoded.data, encoded.size);
        if (is_bmp) shorten_bmp_header(copy, encoded.size);
        encoded =
            (struct mn_bytes){copy, is_bmp ? encoded.size : raise_pnm_maximum(copy, encoded.size)};
    }
    bool applies_alpha = is_tiff && mn_tiff_tag(encoded, MN_TIFF_PHOTOMETRIC) == TIFF_RGB &&
                         mn_tiff_tag(encoded, MN_TIFF_EXTRA_SAMPLES) == UNASSOCIATED_ALPHA;
    return decode(image, encoded, format, color, applies_alpha, err);
}
