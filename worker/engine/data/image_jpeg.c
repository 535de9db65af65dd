#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "worker/engine/data/image_codec.h"

enum { EXIF_MARKER = JPEG_APP0 + 1 };

enum { QUALITY = 95 }; /* OpenCV's */

struct codec {
    union {
        struct jpeg_common_struct common;
        struct jpeg_decompress_struct reader;
        struct jpeg_compress_struct writer;
    };
    const char *failure; /* what to say before the library's message */
    bool lacks_end;
    struct jpeg_error_mgr errors;
    jmp_buf failed;
    struct mn_error *err;
};

static void on_error(j_common_ptr jpeg) {
    struct codec *codec = jpeg->client_data;
    char message[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, message);
    mn_error_set(codec->err, MN_EINVAL, "%s: %s", codec->failure, message);
    longjmp(codec->failed, 1);
}

/* libjpeg only warns of missing data, and paints it gray. A few warnings lose no pixel.
 * At the end of the file it warns and supplies an end marker; if pixels were still to come, a
 * second warning follows. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    ((struct codec *)jpeg->client_data)->lacks_end |= code == JWRN_JPEG_EOF;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL && code != JWRN_JPEG_EOF)
        on_error(jpeg);
}

static void read_orientation(jpeg_saved_marker_ptr marker, int *orientation) {
    static const char header[6] = "Exif\0";
    if (marker->data_length < sizeof header || memcmp(marker->data, header, sizeof header) != 0)
        return;
    struct mn_bytes tiff = {marker->data + sizeof header, marker->data_length - sizeof header};
    *orientation = mn_tiff_tag(tiff, MN_TIFF_ORIENTATION);
}

/* In place. Adobe stores the inks inverted. */
static void convert_inks(struct mn_image *image, bool to_gray) {
    uint8_t *out = image->scratch.data;
    for (size_t i = 0; i < image->height * image->width; i++) {
        const uint8_t *inks = image->scratch.data + 4 * i;
        uint8_t bgr[3];
        for (int c = 0; c < 3; c++)
            bgr[c] = (uint8_t)(inks[3] - ((255 - inks[2 - c]) * inks[3] >> 8));
        if (to_gray) *out++ = mn_gray_of(bgr);
        for (int c = 0; c < 3 && !to_gray; c++) *out++ = bgr[c];
    }
    image->channels = to_gray ? 1 : 3;
}

/* A file that is cut between two scans gives no second warning. Arithmetic coding never warns, so
 * it needs its end marker. */
static bool has_every_scan(struct jpeg_decompress_struct *jpeg) {
    if (!((struct codec *)jpeg->client_data)->lacks_end) return true;
    for (int c = 0; c < jpeg->num_components; c++) {
        if (!jpeg->comp_info[c].quant_table) return false;
        for (int i = 0; jpeg->coef_bits && i < DCTSIZE2; i++)
            if (jpeg->coef_bits[c][i] != 0) return false;
    }
    return !jpeg->arith_code;
}

static int read_image(struct jpeg_decompress_struct *jpeg, struct mn_image *image,
                      enum mn_color color, int *orientation, struct mn_error *err) {
    jpeg_save_markers(jpeg, EXIF_MARKER, UINT16_MAX);
    jpeg_read_header(jpeg, TRUE);
    for (jpeg_saved_marker_ptr marker = jpeg->marker_list; marker; marker = marker->next)
        read_orientation(marker, orientation);
    bool has_inks = jpeg->num_components == 4;
    bool is_gray =
        color == MN_COLOR_GRAY || (color == MN_COLOR_AS_STORED && jpeg->num_components == 1);
    jpeg->out_color_space = has_inks ? JCS_CMYK : (is_gray ? JCS_GRAYSCALE : JCS_EXT_BGR);
    jpeg_calc_output_dimensions(jpeg);
    MN_TRY(mn_image_prepare(image, (size_t)jpeg->output_components, jpeg->output_height,
                            jpeg->output_width, err));
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = image->scratch.data + jpeg->output_scanline * image->width * image->channels;
        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (!has_every_scan(jpeg))
        return mn_fail(err, MN_EINVAL, "the JPEG image is damaged: it ends early");
    if (has_inks) convert_inks(image, is_gray);
    return MN_OK;
}

static int try_reading(struct codec *codec, struct mn_image *image, struct mn_bytes encoded,
                       enum mn_color color, int *orientation) {
    if (setjmp(codec->failed)) return MN_EINVAL;
    jpeg_create_decompress(&codec->reader);
    jpeg_mem_src(&codec->reader, encoded.data, encoded.size);
    return read_image(&codec->reader, image, color, orientation, codec->err);
}

static void catch_errors(struct codec *codec) {
    codec->common.client_data = codec;
    codec->common.err = jpeg_std_error(&codec->errors);
    codec->errors.error_exit = on_error;
    codec->errors.emit_message = on_message;
}

int mn_jpeg_decode(struct mn_image *image, struct mn_bytes encoded, enum mn_color color,
                   int *orientation, struct mn_error *err) {
    struct codec codec = {.failure = "the JPEG image is damaged", .err = err};
    catch_errors(&codec);
    int code = try_reading(&codec, image, encoded, color, orientation);
    jpeg_destroy(&codec.common);
    return code;
}

static int try_writing(struct codec *codec, const struct mn_image *image,
                       struct mn_bytes *encoded) {
    struct jpeg_compress_struct *jpeg = &codec->writer;
    if (setjmp(codec->failed)) return MN_EINVAL;
    jpeg_create_compress(jpeg);
    jpeg_mem_dest(jpeg, (uint8_t **)&encoded->data, &encoded->size);
    jpeg->image_width = (JDIMENSION)image->width;
    jpeg->image_height = (JDIMENSION)image->height;
    jpeg->input_components = (int)image->channels;
    jpeg->in_color_space = image->channels == 1 ? JCS_GRAYSCALE : JCS_EXT_BGR;
    jpeg_set_defaults(jpeg);
    jpeg_set_quality(jpeg, QUALITY, TRUE);
    jpeg_start_compress(jpeg, TRUE);
    for (size_t y = 0; y < image->height; y++) {
        JSAMPROW row = image->scratch.data + y * image->width * image->channels;
        jpeg_write_scanlines(jpeg, &row, 1);
    }
    jpeg_finish_compress(jpeg);
    return MN_OK;
}

int mn_jpeg_encode(const struct mn_image *image, struct mn_bytes *encoded, struct mn_error *err) {
    struct codec codec = {.failure = "cannot encode a JPEG image", .err = err};
    catch_errors(&codec);
    int code = try_writing(&codec, image, encoded);
    jpeg_destroy(&codec.common);
    return code;
}
