#include "lib/control/artifact_client.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/transport/channel.h"

enum {
    /* A chunk may be long on its way, and each repeat would queue behind it. */
    FIRST_RESEND_MS = 500,
    LONGEST_RESEND_MS = 2000,
    COMPLAINT_MS = 3000,
    MAX_RESTARTS = 20, /* of one transfer */
};

struct mn_artifact_client {
    struct mn_channel *channel;
    struct mn_address_text address;
    int64_t patience_ms;
    uint64_t latest_serial;
    void (*moved)(void *context, uint64_t offset);
    void *context;
};

int mn_artifacts_dial(const struct mn_cluster *cluster, int64_t patience_ms,
                      struct mn_artifact_client **out, struct mn_error *err) {
    struct mn_channel *channel;
    MN_TRY(mn_channel_new(cluster, &channel, err));
    *out = mn_alloc(1, sizeof **out);
    **out = (struct mn_artifact_client){channel, mn_address_text(&cluster->scheduler_address),
                                        .patience_ms = patience_ms};
    return MN_OK;
}

void mn_artifacts_hang_up(struct mn_artifact_client *line) {
    if (line) mn_channel_free(line->channel);
    free(line);
}

void mn_artifacts_watch(struct mn_artifact_client *line,
                        void (*moved)(void *context, uint64_t offset), void *context) {
    line->moved = moved;
    line->context = context;
}

static int await_response(struct mn_artifact_client *line, uint64_t serial, int64_t deadline_ms,
                          const Mn__ArtifactResponse **response, struct mn_error *err) {
    for (struct mn_event event = {.now_ms = mn_now_ms()}; event.now_ms < deadline_ms;) {
        mn_channel_receive(line->channel, deadline_ms, -1, &event);
        const Mn__Envelope *message = event.message;
        if (message && message->body_case == MN__ENVELOPE__BODY_REFUSAL)
            return mn_fail(err, MN_ECLUSTER, "the scheduler refused: %s", message->refusal->reason);
        if (!message || message->body_case != MN__ENVELOPE__BODY_ARTIFACT_RESPONSE ||
            message->artifact_response->serial != serial)
            continue;
        *response = message->artifact_response;
        return (*response)->failure ? mn_fail(err, MN_ECLUSTER, "%s", (*response)->failure) : MN_OK;
    }
    return mn_fail(err, MN_ETIMEOUT,
                   "no answer from the scheduler at %s; it is down, out of reach, or has other "
                   "keys than this cluster file",
                   line->address.text);
}

int mn_artifacts_ask(struct mn_artifact_client *line, Mn__ArtifactRequest *request,
                     const Mn__ArtifactResponse **response, struct mn_error *err) {
    request->has_serial = true;
    request->serial = ++line->latest_serial;
    int64_t start_ms = mn_now_ms(), complaint_ms = start_ms + COMPLAINT_MS;
    int64_t deadline_ms = line->patience_ms == MN_NEVER ? MN_NEVER : start_ms + line->patience_ms;
    for (int64_t wait_ms = FIRST_RESEND_MS;; wait_ms = MN_MIN(2 * wait_ms, LONGEST_RESEND_MS)) {
        struct mn_outbox outbox = {0};
        mn_outbox_send(&outbox, MN_SCHEDULER,
                       MN_ENVELOPE(ARTIFACT_REQUEST, artifact_request, request));
        mn_channel_send(line->channel, &outbox, false);
        mn_outbox_release(&outbox);
        int code = await_response(line, request->serial, MN_MIN(mn_now_ms() + wait_ms, deadline_ms),
                                  response, err);
        if (code != MN_ETIMEOUT || mn_now_ms() >= deadline_ms) return code;
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("Still waiting: %s", err->text);
        complaint_ms = mn_now_ms() + COMPLAINT_MS;
    }
}

struct upload {
    Mn__Put put;
    int fd;
    uint8_t *chunk;
    bool is_digest_given;
    struct mn_digester digester;
    struct mn_digest digest;
};

static int load_chunk(struct upload *upload, struct mn_error *err) {
    Mn__Put *put = &upload->put;
    size_t bytes = (size_t)MN_MIN(put->file->bytes - put->offset, MN_BATCH_BYTES);
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(upload->fd, upload->chunk + done, bytes - done, (off_t)(put->offset + done));
        if (got == 0)
            return mn_fail(err, MN_EWITHDRAWN, "%s shrank while it was being sent",
                           put->file->name);
        if (got < 0 && errno != EINTR) return mn_fail_errno(err, "cannot read %s", put->file->name);
        if (got > 0) done += (size_t)got;
    }
    put->has_data = true;
    put->data = (ProtobufCBinaryData){bytes, upload->chunk};
    if (upload->is_digest_given) return MN_OK;
    if (put->offset == 0) mn_digester_start(&upload->digester);
    mn_digester_add(&upload->digester, upload->chunk, bytes);
    upload->digest = mn_digester_result(&upload->digester);
    put->file->has_digest = put->offset + bytes == put->file->bytes;
    put->file->digest = (ProtobufCBinaryData){MN_DIGEST_BYTES, upload->digest.bytes};
    return MN_OK;
}

static int send_file(struct mn_artifact_client *line, uint64_t job, struct upload *upload,
                     struct mn_error *err) {
    Mn__Put *put = &upload->put;
    /* A large file that the artifact store may have is worth a question first. */
    bool asks_first = put->file->location || (upload->is_digest_given && put->file->bytes > 4096);
    for (int restarts = 0; restarts < MAX_RESTARTS; asks_first = false) {
        if (!asks_first) MN_TRY(load_chunk(upload, err));
        const Mn__ArtifactResponse *response;
        MN_TRY(mn_artifacts_ask(line, MN_ARTIFACT_REQUEST(job, PUT, put, put), &response, err));
        if (response->is_kept) return MN_OK;
        put->offset += put->data.len;
        if (line->moved) line->moved(line->context, put->offset);
        if (response->received == put->offset && (asks_first || put->data.len > 0)) continue;
        /* The scheduler has restarted, and its part of the file went with it. */
        put->offset = 0;
        put->upload = ++line->latest_serial;
        restarts++;
    }
    return mn_fail(err, MN_ECLUSTER, "the scheduler keeps losing %s on its way", put->file->name);
}

int mn_artifacts_put(struct mn_artifact_client *line, struct mn_artifact_place place,
                     const Mn__KeptFile *file, int fd, struct mn_error *err) {
    Mn__KeptFile described = *file;
    struct upload upload = {{MN_MESSAGE(put), .shelf = place.shelf, .upload = ++line->latest_serial,
                             .file = &described},
                            fd,
                            mn_resize(NULL, MN_MIN(file->bytes, MN_BATCH_BYTES) + 1, 1),
                            .is_digest_given = file->has_digest};
    int code = send_file(line, place.job, &upload, err);
    free(upload.chunk);
    return code;
}

int mn_artifacts_read(struct mn_artifact_client *line, struct mn_artifacts_download *download,
                      ProtobufCBinaryData *chunk, struct mn_error *err) {
    const char *name = download->file->name;
    Mn__Get get = {MN_MESSAGE(get), .shelf = download->place.shelf,
                   .file = (Mn__KeptFile *)download->file, .offset = download->offset};
    const Mn__ArtifactResponse *response;
    MN_TRY(mn_artifacts_ask(line, MN_ARTIFACT_REQUEST(download->place.job, GET, get, &get),
                            &response, err));
    if (response->n_files != 1 || response->files[0]->digest.len != MN_DIGEST_BYTES)
        return mn_fail(err, MN_ECLUSTER, "the scheduler's answer about %s makes no sense", name);
    const Mn__KeptFile *kept = response->files[0];
    if (download->offset == 0) {
        download->bytes = kept->bytes;
        memcpy(download->expected.bytes, kept->digest.data, MN_DIGEST_BYTES);
        mn_digester_start(&download->digester);
    } else if (!mn_digest_is(&download->expected, kept->digest)) {
        return mn_fail(err, MN_EWITHDRAWN, "%s was replaced while it was being read", name);
    }
    *chunk = response->data;
    mn_digester_add(&download->digester, chunk->data, chunk->len);
    download->offset += chunk->len;
    if (line->moved) line->moved(line->context, download->offset);
    if (chunk->len > 0 && download->offset < download->bytes) return MN_OK;
    struct mn_digest digest = mn_digester_result(&download->digester);
    download->is_done = mn_digest_is(&digest, kept->digest);
    if (download->is_done) return MN_OK;
    return mn_fail(err, MN_EIO, "the scheduler's copy of %s is damaged", name);
}

static int get_once(struct mn_artifact_client *line, struct mn_artifacts_download download,
                    const char *path, struct mn_error *err) {
    struct mn_output output;
    MN_TRY(mn_output_open(&output, path, download.file->is_executable ? 0777 : 0666, err));
    output.is_scratch = download.place.shelf != MN__SHELF__OUTPUTS; /* it is for a task */
    int code = MN_OK;
    while (code == MN_OK && !download.is_done && !ferror(output.stream)) {
        ProtobufCBinaryData chunk = {0};
        code = mn_artifacts_read(line, &download, &chunk, err);
        if (code == MN_OK && chunk.len) fwrite(chunk.data, 1, chunk.len, output.stream);
    }
    if (code == MN_OK) return mn_output_commit(&output, err);
    mn_output_discard(&output);
    return code;
}

int mn_artifacts_get(struct mn_artifact_client *line, struct mn_artifact_place place,
                     const Mn__KeptFile *file, const char *path, struct mn_error *err) {
    int code = MN_EWITHDRAWN;
    for (int tries = 0; code == MN_EWITHDRAWN && tries < MAX_RESTARTS; tries++)
        code = get_once(line, (struct mn_artifacts_download){place, .file = file}, path, err);
    return code;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(Mn__KeptFile *const *)a)->name, (*(Mn__KeptFile *const *)b)->name);
}

int mn_artifacts_list(struct mn_artifact_client *line, struct mn_artifact_place place,
                      struct mn_artifact_listing *listing, struct mn_error *err) {
    *listing = (struct mn_artifact_listing){0};
    Mn__List list = {MN_MESSAGE(list), .shelf = place.shelf, .after = NULL};
    do {
        const Mn__ArtifactResponse *response;
        int code = mn_artifacts_ask(line, MN_ARTIFACT_REQUEST(place.job, LIST, list, &list),
                                    &response, err);
        free(list.after);
        MN_TRY(code);
        for (size_t i = 0; i < response->n_files; i++)
            MN_APPEND(listing->files, listing->count, mn_message_copy(response->files[i]));
        if (!listing->output_folder) listing->output_folder = mn_copy_text(response->output_folder);
        listing->has_destination = response->has_destination;
        list.after = mn_copy_text(response->next_page);
    } while (list.after);
    if (listing->count)
        qsort(listing->files, listing->count, sizeof *listing->files, compare_names);
    return MN_OK;
}

void mn_artifact_listing_release(struct mn_artifact_listing *listing) {
    for (size_t i = 0; i < listing->count; i++) mn_message_free(listing->files[i]);
    free(listing->files);
    free(listing->output_folder);
    *listing = (struct mn_artifact_listing){0};
}

static void visit_piece(const Mn__LogPiece *piece, mn_log_visitor *visit, void *context) {
    char *text = mn_alloc(piece->text.len + 1, 1);
    struct mn_log_line line = {piece->time_ms, piece->task ? (int64_t)piece->rank : -1, text};
    for (size_t i = 0; i < piece->text.len; i++) {
        uint8_t byte = piece->text.data[i];
        if (byte != '\n') text[i] = byte ? (char)byte : '?';
        if (byte != '\n' && i + 1 < piece->text.len) continue;
        mn_make_printable_but_tabs(text + (line.text - text));
        visit(context, &line);
        line.text = text + i + 1;
    }
    free(text);
}

int mn_artifacts_read_log(struct mn_artifact_client *line, struct mn_log_reader *reader,
                          mn_log_visitor *visit, void *context, struct mn_error *err) {
    Mn__ReadLog read = {MN_MESSAGE(read_log), .cursor = reader->cursor,
                        .has_tail_bytes = reader->tail_bytes > 0, .tail_bytes = reader->tail_bytes};
    const Mn__ArtifactResponse *response;
    MN_TRY(mn_artifacts_ask(line, MN_ARTIFACT_REQUEST(reader->job, READ_LOG, read_log, &read),
                            &response, err));
    if (response->skips)
        visit(context, &(struct mn_log_line){response->n_pieces ? response->pieces[0]->time_ms : 0,
                                             -1, "(lines are left out here: the log is too long)"});
    for (size_t i = 0; i < response->n_pieces; i++)
        visit_piece(response->pieces[i], visit, context);
    reader->cursor = response->cursor;
    reader->is_at_end = response->is_at_end;
    reader->is_ending = response->is_ending;
    reader->is_complete = response->is_complete;
    return MN_OK;
}
