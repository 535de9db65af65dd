/* A job's log and outputs, from the artifact store. They are for its owner and the operator. */
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/job_json.h"
#include "lib/storage/redact.h"
#include "scheduler/web/parts.h"

enum { PASS_MS = 60000 };

static int dial_artifact(struct mn_visit *visit) {
    struct mn_site *site = visit->site;
    if (site->is_stopping) return mn_refuse(visit, 503, "the scheduler is stopping");
    return site->artifacts
               ? MN_OK
               : mn_artifacts_dial(&site->cluster, MN_ANSWER_MS, &site->artifacts, &visit->err);
}

static int check_answer(struct mn_visit *visit, int code, unsigned refusal_status) {
    if (code != MN_OK) visit->reply.status = code == MN_ETIMEOUT ? 503 : refusal_status;
    return code;
}

static void add_line(void *lines, const struct mn_log_line *line) {
    json_array_append_new(lines,
                          json_pack("{sI so so}", "time_ms", (json_int_t)line->time_ms, "rank",
                                    line->rank < 0 ? json_null() : json_integer(line->rank), "text",
                                    mn_json_text(line->text)));
}

int mn_api_log(struct mn_visit *visit) {
    struct mn_log_reader reader = {.job = visit->job};
    MN_TRY(mn_visit_number(visit, "cursor", 0, INT64_MAX, &reader.cursor));
    MN_TRY(mn_visit_number(visit, "tail_bytes", 1, INT64_MAX, &reader.tail_bytes));
    MN_TRY(mn_access_own_job(visit));
    MN_TRY(dial_artifact(visit));
    json_t *lines = json_array();
    int code = mn_artifacts_read_log(visit->site->artifacts, &reader, add_line, lines, &visit->err);
    if (code != MN_OK) json_decref(lines);
    MN_TRY(check_answer(visit, code, 400));
    return mn_visit_reply(visit, json_pack("{so so sb sb}", "lines", lines, "cursor",
                                           json_sprintf("%" PRIu64, reader.cursor), "at_end",
                                           reader.is_at_end, "complete", reader.is_complete));
}

static json_t *location_json(const char *location) {
    if (!location) return json_null();
    char *redacted = mn_redact(location);
    json_t *text = mn_json_text(redacted);
    free(redacted);
    return text;
}

static json_t *snapshots_json(const Mn__Chart *chart) {
    json_t *list = json_array();
    for (size_t i = 0; chart && i < chart->n_saves; i++) {
        const Mn__Finding *save = chart->saves[i];
        json_array_append_new(
            list, json_pack("{sI sI so}", "iteration", (json_int_t)save->iteration, "time_ms",
                            (json_int_t)save->time_ms, "path", location_json(save->saved_model)));
    }
    return list;
}

static json_t *files_json(const struct mn_artifact_listing *listing) {
    json_t *list = json_array();
    for (size_t i = 0; i < listing->count; i++) {
        const Mn__KeptFile *file = listing->files[i];
        json_array_append_new(list, json_pack("{so sI sI so}", "name", mn_json_text(file->name),
                                              "bytes", (json_int_t)file->bytes, "time_ms",
                                              (json_int_t)file->time_ms, "location",
                                              location_json(file->location)));
    }
    return list;
}

int mn_api_files(struct mn_visit *visit) {
    MN_TRY(mn_access_own_job(visit));
    MN_TRY(dial_artifact(visit));
    struct mn_artifact_listing listing = {0};
    int code = mn_artifacts_list(visit->site->artifacts,
                                 (struct mn_artifact_place){visit->job, MN__SHELF__OUTPUTS},
                                 &listing, &visit->err);
    if (check_answer(visit, code, 500) == MN_OK) {
        /* A chart that cannot be read is no reason to withhold the files. */
        Mn__Chart *chart;
        mn_chart_store_read(visit->site->charts, visit->job, &chart, &visit->err);
        mn_visit_reply(visit, json_pack("{so so}", "files", files_json(&listing), "snapshots",
                                        snapshots_json(chart)));
        mn_message_free(chart);
    }
    mn_artifact_listing_release(&listing);
    return code;
}

struct download {
    struct mn_artifacts_download source;
    struct mn_site *site;
    Mn__KeptFile file;
    uint8_t *chunk; /* a copy, since other requests use the line meanwhile */
    size_t chunk_bytes, sent_bytes;
};

static int next_chunk(struct download *download, struct mn_error *err) {
    ProtobufCBinaryData chunk = {0};
    MN_TRY(mn_artifacts_read(download->site->artifacts, &download->source, &chunk, err));
    free(download->chunk);
    download->chunk = chunk.len ? mn_copy_bytes(chunk.data, chunk.len) : NULL;
    download->chunk_bytes = chunk.len;
    download->sent_bytes = 0;
    return MN_OK;
}

/* If the file is damaged or replaced, the body falls short of its length, which clients report. */
static ssize_t read_download(void *context, uint64_t offset, char *buffer, size_t room) {
    (void)offset;
    struct download *download = context;
    struct mn_error err;
    if (download->sent_bytes == download->chunk_bytes &&
        (download->source.is_done || download->site->is_stopping ||
         next_chunk(download, &err) != MN_OK || !download->chunk))
        return -1;
    size_t bytes = MN_MIN(room, download->chunk_bytes - download->sent_bytes);
    memcpy(buffer, download->chunk + download->sent_bytes, bytes);
    download->sent_bytes += bytes;
    return (ssize_t)bytes;
}

static void close_download(void *context) {
    struct download *download = context;
    free(download->chunk);
    free(download->file.name);
    free(download);
}

static int send_file(struct mn_visit *visit, uint64_t job, const char *name) {
    MN_TRY(dial_artifact(visit));
    struct download *download = mn_alloc(1, sizeof *download);
    *download = (struct download){{{job, MN__SHELF__OUTPUTS}, .file = &download->file},
                                  visit->site,
                                  .file = {MN_MESSAGE(kept_file), .name = mn_copy_text(name)}};
    int code = check_answer(visit, next_chunk(download, &visit->err), 404);
    if (code != MN_OK) {
        close_download(download);
        return code;
    }
    visit->reply = (struct mn_http_reply){200, "application/octet-stream", download->source.bytes,
                                          .stream = {download, read_download, close_download},
                                          .file_name = mn_copy_text(mn_path_name(name))};
    return MN_OK;
}

int mn_api_file(struct mn_visit *visit) {
    MN_TRY(mn_access_own_job(visit));
    return send_file(visit, visit->job, visit->rest);
}

int mn_api_link(struct mn_visit *visit) {
    MN_TRY(mn_access_own_job(visit));
    struct mn_download_pass *pass = &visit->site->passes[visit->site->pass_count++ % MN_PASSES];
    free(pass->name);
    *pass =
        (struct mn_download_pass){"", mn_now_ms() + PASS_MS, visit->job, mn_copy_text(visit->rest)};
    uint8_t secret[MN_PASS_DIGITS / 2];
    randombytes_buf(secret, sizeof secret);
    sodium_bin2hex(pass->text, sizeof pass->text, secret, sizeof secret);
    return mn_visit_reply(visit,
                          json_pack("{so}", "url", json_sprintf("/download/%s", pass->text)));
}

int mn_api_pass(struct mn_visit *visit) {
    for (size_t i = 0; strlen(visit->rest) == MN_PASS_DIGITS && i < MN_PASSES; i++) {
        const struct mn_download_pass *pass = &visit->site->passes[i];
        if (mn_now_ms() < pass->expires_ms &&
            sodium_memcmp(pass->text, visit->rest, MN_PASS_DIGITS) == 0)
            return send_file(visit, pass->job, pass->name);
    }
    return mn_refuse(visit, 404, "this link has expired; download the file from the job's page");
}
