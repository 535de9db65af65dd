#include "worker/engine/data/image_codec.h"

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
