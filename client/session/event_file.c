#include "client/session/event_file.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/measures.h"
#include "proto/tensorboard.pb-c.h"

struct mn_event_file {
    char *folder, *path;
    uint64_t edition;
    FILE *stream; /* NULL after a failure */
};

struct mn_event_file *mn_event_file_new(const char *folder) {
    struct mn_event_file *file = mn_alloc(1, sizeof *file);
    file->folder = mn_copy_text(folder);
    return file;
}

static void close_stream(struct mn_event_file *file) {
    if (file->stream) fclose(file->stream);
    file->stream = NULL;
}

void mn_event_file_free(struct mn_event_file *file) {
    if (!file) return;
    close_stream(file);
    free(file->folder);
    free(file->path);
    free(file);
}

/* CRC-32C, rotated and offset as the TFRecord format has it. */
static uint32_t masked_checksum(const uint8_t *bytes, size_t count) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < count; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0x82f63b78 : 0);
    }
    crc = ~crc;
    return ((crc >> 15) | (crc << 17)) + 0xa282ead8;
}

/* Little-endian, like the floats on monsoon's wire. */
static void put_checked(FILE *stream, const void *bytes, size_t count) {
    uint32_t checksum = masked_checksum(bytes, count);
    fwrite(bytes, 1, count, stream);
    fwrite(&checksum, sizeof checksum, 1, stream);
}

static void put_event(FILE *stream, const Mn__Board__Event *event) {
    uint8_t *packed = mn_alloc(mn__board__event__get_packed_size(event), 1);
    uint64_t bytes = mn__board__event__pack(event, packed);
    put_checked(stream, &bytes, sizeof bytes);
    put_checked(stream, packed, bytes);
    free(packed);
}

static Mn__Board__Event event_at(uint64_t time_ms, uint64_t step) {
    return (Mn__Board__Event){MN_MESSAGE(board__event), .wall_time_s = (double)time_ms / 1000,
                              .step = (int64_t)step};
}

static void put_scalars(FILE *stream, Mn__Board__Event event, Mn__Board__Scalar *scalars,
                        size_t count) {
    Mn__Board__Summary summary = {MN_MESSAGE(board__summary), .n_scalars = count,
                                  .scalars = mn_alloc(count, sizeof *summary.scalars)};
    for (size_t i = 0; i < count; i++) summary.scalars[i] = &scalars[i];
    event.summary = &summary;
    put_event(stream, &event);
    free(summary.scalars);
}

static void put_stretch(FILE *stream, const Mn__Stretch *stretch) {
    struct mn_measures measures = mn_measures_of(stretch);
    Mn__Board__Scalar scalars[MN_MEASURES];
    size_t count = 0;
    for (const struct mn_measure *item = measures.items; item < measures.items + MN_MEASURES;
         item++)
        if (item->is_known)
            scalars[count++] = (Mn__Board__Scalar){
                MN_MESSAGE(board__scalar), .tag = (char *)item->tag, .value = (float)item->value};
    put_scalars(stream, event_at(stretch->end_ms, stretch->end_iteration - 1), scalars, count);
}

static void put_test(FILE *stream, const Mn__Finding *test) {
    Mn__Board__Scalar *scalars = mn_alloc(test->n_scores, sizeof *scalars);
    for (size_t i = 0; i < test->n_scores; i++) {
        char *tag = mn_format("test/%s", test->scores[i]->name);
        /* TensorBoard drops an event whose text is not UTF-8. */
        json_t *checked = json_string(tag);
        for (char *c = tag; !checked && *c; c++)
            if ((unsigned char)*c > 0x7f) *c = '?';
        json_decref(checked);
        scalars[i] = (Mn__Board__Scalar){MN_MESSAGE(board__scalar), .tag = tag,
                                         .value = test->scores[i]->value};
    }
    put_scalars(stream, event_at(test->time_ms, test->iteration), scalars, test->n_scores);
    for (size_t i = 0; i < test->n_scores; i++) free(scalars[i].tag);
    free(scalars);
}

/* TensorBoard reads files in the order of their names. An edition is the scheduler's time in
 * microseconds, so that the order does not depend on the hosts' clocks. */
static int begin_edition(struct mn_event_file *file, const Mn__ChartNews *news,
                         struct mn_error *err) {
    close_stream(file);
    free(file->path);
    file->edition = news->edition;
    file->path = mn_format("%s/events.out.tfevents.%010" PRIu64 ".%06" PRIu64 ".monsoon",
                           file->folder, news->edition / 1000000, news->edition % 1000000);
    MN_TRY(mn_make_writable_folder(file->folder, err));
    file->stream = fopen(file->path, "wbxe");
    if (!file->stream) return mn_fail_errno(err, "cannot create %s", file->path);

    Mn__Board__Event version = event_at(news->edition / 1000, 0);
    version.file_version = "brain.Event:2";
    put_event(file->stream, &version);
    Mn__Board__Event start = event_at(news->edition / 1000, news->chart->first_iteration);
    start.session_log = &(Mn__Board__SessionLog){MN_MESSAGE(board__session_log),
                                                 .status = MN__BOARD__SESSION_LOG__STATUS__START};
    put_event(file->stream, &start);
    return MN_OK;
}

int mn_event_file_write(struct mn_event_file *file, const Mn__ChartNews *news,
                        struct mn_error *err) {
    if (news->edition != file->edition) MN_TRY(begin_edition(file, news, err));
    if (!file->stream) return MN_OK;
    const Mn__Chart *chart = news->chart;
    for (size_t i = 0; i < chart->n_stretches; i++) put_stretch(file->stream, chart->stretches[i]);
    for (size_t i = 0; i < chart->n_tests; i++) put_test(file->stream, chart->tests[i]);
    if (fflush(file->stream) == 0 && !ferror(file->stream)) return MN_OK;
    mn_error_set_errno(err, "cannot write %s", file->path);
    close_stream(file);
    return MN_EIO;
}
