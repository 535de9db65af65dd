/* What image.c needs of each file format. A decoder sets the image's sizes and leaves its pixels in
 * `scratch`, row by row with the channels of a pixel together. */
#pragma once

#include "worker/engine/data/image.h"

int mn_png_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                  struct mn_error *err);

/* `*orientation` is the EXIF tag, and is left alone if there is none. */
int mn_jpeg_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                   int *orientation, struct mn_error *err);

/* `format` names it in errors. */
int mn_other_image_decode(struct mn_image *image, struct mn_bytes encoded, const char *format,
                          enum mn_color color, int *orientation, struct mn_error *err);

/* A 16-bit tag of a TIFF file, or of the same structure inside a JPEG's EXIF marker; or 0. */
enum { MN_TIFF_PHOTOMETRIC = 0x106, MN_TIFF_ORIENTATION = 0x112, MN_TIFF_EXTRA_SAMPLES = 0x152 };
int mn_tiff_tag(struct mn_bytes tiff, size_t tag);

/* With OpenCV's weights. */
static inline uint8_t mn_gray_of(const uint8_t bgr[3]) {
    return (uint8_t)((bgr[0] * 1868 + bgr[1] * 9617 + bgr[2] * 4899 + 8192) >> 14);
}

/* Encoders take the pixels in the same form. `*encoded` is for the caller to free, also after a
 * failure. */
int mn_png_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err);
int mn_jpeg_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err);

/* Sets the sizes if they are within the limit, and makes room in `scratch`. */
int mn_image_prepare(struct mn_image *image, size_t channels, size_t height, size_t width,
                     struct mn_error *err);
