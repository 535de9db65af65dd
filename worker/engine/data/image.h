/* Images, decoded and resized as Caffe does through OpenCV. */
#pragma once

#include "worker/engine/caffe/binary_format.h"
#include "worker/engine/data/scratch.h"

enum { MN_IMAGE_MAX_PIXELS = 1 << 27, MN_IMAGE_MAX_FILE_BYTES = 1 << 29 };

enum mn_color { MN_COLOR_AS_STORED, MN_COLOR_GRAY, MN_COLOR_BGR };

/* Starts zeroed, and can be reused: each call replaces the pixels. */
struct mn_image {
    size_t channels, height, width;
    struct mn_scratch pixels; /* planes: gray; B, G, R; or B, G, R, alpha */
    struct mn_scratch scratch;
    struct mn_bytes encoded; /* from mn_image_read or mn_image_encode; the image owns it */
};
void mn_image_release(struct mn_image *image);

/* The name of the format that a file starts like, or NULL if it is none that can be decoded. */
const char *mn_image_format(struct mn_bytes file);

/* An error does not name the image; the caller adds that. */
int mn_image_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                    struct mn_error *err);

/* Decodes a file, and names it in errors. The file's bytes stay in `encoded`. */
int mn_image_read(struct mn_image *image, const char *path, enum mn_color color,
                  struct mn_error *err);

/* Replaces `encoded` by the pixels, gray or BGR: as JPEG if it was that, and otherwise as PNG. */
int mn_image_encode(struct mn_image *image, struct mn_error *err);

/* Bilinear, to the same bytes as OpenCV. */
int mn_image_resize(struct mn_image *image, size_t height, size_t width, struct mn_error *err);
