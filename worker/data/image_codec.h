/* What image.c needs of each file format. A decoder sets the image's sizes and leaves its pixels in
 * `scratch`, row by row with the channels of a pixel together. */
#pragma once

#include "worker/data/image.h"

int mn_png_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                  struct mn_error *err);

/* `*orientation` is the EXIF tag, from 1 to 8, and is left alone if there is none. */
int mn_jpeg_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                   int *orientation, struct mn_error *err);

/* Encoders take the pixels in the same form. `*encoded` is for the caller to free, also after a
 * failure. */
int mn_png_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err);
int mn_jpeg_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err);

/* Sets the sizes if they are within the limit, and makes room in `scratch`. */
int mn_image_prepare(struct mn_image *image, size_t channels, size_t height, size_t width,
                     struct mn_error *err);
