#include "scheduler/artifacts/logs.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

#define LETTERS "monsoonL"

enum {
    KEPT_FILES = 8,
    MAX_PIECE_BYTES = 128 << 10,
    READ_BYTES = 256 << 10,
    MAX_SOURCES = 4 * MN_MAX_WORKERS,
    /* An ended job's tasks are stopped, and still send what they said last. A lost one never does.
     */
    LAST_WORDS_MS = 3000,
};

struct source {
    uint64_t task, sequence;
    bool is_done;
};

/* A log that may still grow. All of this can be read back from its files. */
struct open_log {
    uint64_t job;
    uint32_t file;
    uint64_t end; /* of that file's last whole record; 0 if it is yet to be made */
    struct source *sources;
    size_t source_count;
    int64_t close_ms;
};

struct mn_logs {
    const struct mn_artifact_disk *disk;
    uint64_t file_bytes;
    struct open_log *open;
    size_t open_count;
};

/* Besides file 0, these exist. */
struct span {
    uint32_t first, last;
};

struct mn_logs *mn_logs_new(const struct mn_artifact_disk *disk, uint64_t limit_bytes) {
    struct mn_logs *logs = mn_alloc(1, sizeof *logs);
    *logs = (struct mn_logs){disk, .file_bytes = MN_MIN(limit_bytes / KEPT_FILES, 1u << 30)};
    return logs;
}

void mn_logs_free(struct mn_logs *logs) {
    if (!logs) return;
    for (size_t i = 0; i < logs->open_count; i++) free(logs->open[i].sources);
    free(logs->open);
    free(logs);
}

static struct mn_path file_path(const struct mn_logs *logs, uint64_t job, uint32_t file) {
    return mn_artifacts_job_path(logs->disk, job, mn_path("log-%" PRIu32, file).text);
}

static struct span find_span(const struct mn_logs *logs, uint64_t job) {
    DIR *listing = opendir(mn_artifacts_job_path(logs->disk, job, "").text);
    struct span span = {UINT32_MAX, 0};
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        int64_t file;
        if (strncmp(entry->d_name, "log-", 4) != 0 || !mn_parse_integer(entry->d_name + 4, &file) ||
            file < 1 || file >= UINT32_MAX)
            continue;
        span = (struct span){MN_MIN(span.first, (uint32_t)file), MN_MAX(span.last, (uint32_t)file)};
    }
    if (listing) closedir(listing);
    return span;
}

static uint32_t file_after(struct span span, uint32_t file) {
    return MN_MAX(file + 1, span.first);
}

/* `*fd` is -1 for a file that is missing, or that a crash left without its preamble. */
static int open_file(const struct mn_logs *logs, uint64_t job, uint32_t file, int *fd,
                     struct mn_error *err) {
    struct mn_path path = file_path(logs, job, file);
    *fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (*fd < 0) return errno == ENOENT ? MN_OK : mn_fail_errno(err, "cannot open %s", path.text);
    int code = mn_preamble_check(*fd, LETTERS, path.text, err);
    if (code == MN_OK) return MN_OK;
    close(*fd);
    *fd = -1;
    return code == MN_EIO ? MN_OK : code;
}

static struct source *find_source(struct open_log *log, uint64_t task) {
    for (size_t i = log->source_count; i-- > 0;)
        if (log->sources[i].task == task) return &log->sources[i];
    if (log->source_count == MAX_SOURCES)
        memmove(log->sources, log->sources + 1, --log->source_count * sizeof *log->sources);
    MN_APPEND(log->sources, log->source_count, (struct source){.task = task});
    return &log->sources[log->source_count - 1];
}

static void note_piece(struct open_log *log, const Mn__LogPiece *piece) {
    if (piece->task)
        *find_source(log, piece->task) =
            (struct source){piece->task, piece->sequence, piece->is_last};
}

static int load_log(const struct mn_logs *logs, struct open_log *log, struct mn_error *err) {
    struct span span = find_span(logs, log->job);
    for (uint32_t file = 0; file <= span.last; file = file_after(span, file)) {
        int fd;
        MN_TRY(open_file(logs, log->job, file, &fd, err));
        log->file = file;
        log->end = fd < 0 ? 0 : MN_PREAMBLE_BYTES;
        if (fd < 0) continue;
        for (Mn__LogPiece *piece;
             (piece = mn_record_read(fd, &mn__log_piece__descriptor, &log->end));
             mn_message_free(piece))
            note_piece(log, piece);
        close(fd);
    }
    return MN_OK;
}

static struct open_log *find_log(struct mn_logs *logs, uint64_t job) {
    for (size_t i = logs->open_count; i-- > 0;)
        if (logs->open[i].job == job) return &logs->open[i];
    return NULL;
}

static void sync_file(const struct mn_logs *logs, const struct open_log *log) {
    if (!logs->disk->is_durable) return;
    struct mn_path path = file_path(logs, log->job, log->file);
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    fsync(fd);
    close(fd);
    mn_sync_folder_of(path.text);
}

static void turn_to_next_file(const struct mn_logs *logs, struct open_log *log) {
    log->file++;
    log->end = 0;
    struct span span = find_span(logs, log->job);
    for (uint32_t file = span.first; file <= span.last && file + KEPT_FILES - 1 <= log->file;
         file++)
        unlink(file_path(logs, log->job, file).text);
}

static int write_piece(const struct mn_logs *logs, struct open_log *log, const Mn__LogPiece *piece,
                       struct mn_error *err) {
    MN_TRY(mn_artifacts_check_room(logs->disk, piece->text.len, err));
    if (log->end > MN_PREAMBLE_BYTES && log->end + piece->text.len > logs->file_bytes)
        turn_to_next_file(logs, log);
    struct mn_path path = file_path(logs, log->job, log->file);
    if (log->end == 0) mn_artifacts_make_way(logs->disk, path.text);
    int fd = open(path.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) return mn_fail_errno(err, "cannot write %s", path.text);
    int code = log->end == 0 ? mn_preamble_write(fd, LETTERS, path.text, err) : MN_OK;
    if (code == MN_OK) {
        log->end = MN_MAX(log->end, MN_PREAMBLE_BYTES);
        code = mn_record_write(fd, piece, &log->end, path.text, err);
    }
    close(fd);
    return code;
}

int mn_logs_append(struct mn_logs *logs, uint64_t job, bool has_ended, const Mn__LogPiece *piece,
                   struct mn_error *err) {
    if (piece->text.len > MAX_PIECE_BYTES)
        return mn_fail(err, MN_EINVAL, "a piece of a log is over %d bytes", MAX_PIECE_BYTES);
    struct open_log *log = find_log(logs, job);
    if (!log) {
        struct open_log loaded = {job, .close_ms = MN_NEVER};
        int code = load_log(logs, &loaded, err);
        if (code != MN_OK) free(loaded.sources);
        MN_TRY(code);
        MN_APPEND(logs->open, logs->open_count, loaded);
        log = &logs->open[logs->open_count - 1];
    }
    if (has_ended) log->close_ms = mn_now_ms() + LAST_WORDS_MS;
    if (piece->task && piece->sequence <= find_source(log, piece->task)->sequence) return MN_OK;
    Mn__LogPiece dated = *piece;
    dated.time_ms = mn_wall_clock_ms();
    note_piece(log, piece);
    return write_piece(logs, log, &dated, err);
}

static uint64_t cursor_at(uint32_t file, uint64_t offset) {
    return file * (UINT64_C(1) << 32) + offset;
}

/* The cursor that lies `bytes` before the end, which may be in the middle of a record. */
static uint64_t find_tail(const struct mn_logs *logs, uint64_t job, struct span span,
                          uint64_t bytes) {
    for (uint32_t file = span.last;; file = file > span.first ? file - 1 : 0) {
        struct stat info;
        uint64_t size =
            stat(file_path(logs, job, file).text, &info) == 0 ? (uint64_t)info.st_size : 0;
        if (size >= bytes || file == 0) return cursor_at(file, size - MN_MIN(size, bytes));
        bytes -= size;
    }
}

/* Takes the pieces that end after `start`. Returns whether it came to the end of the file. */
static bool read_pieces(int fd, uint64_t *offset, uint64_t start, Mn__ArtifactResponse *response) {
    for (size_t bytes = 0; bytes < READ_BYTES;) {
        Mn__LogPiece *piece = mn_record_read(fd, &mn__log_piece__descriptor, offset);
        if (!piece) return true;
        if (*offset <= start || piece->text.len == 0) {
            mn_message_free(piece);
            continue;
        }
        bytes += piece->text.len + sizeof *piece;
        MN_APPEND(response->pieces, response->n_pieces, piece);
    }
    return false;
}

static bool has_sources(const struct open_log *log) {
    for (size_t i = 0; log && i < log->source_count; i++)
        if (!log->sources[i].is_done) return true;
    return false;
}

int mn_logs_read(struct mn_logs *logs, uint64_t job, bool has_ended, const Mn__ReadLog *read,
                 Mn__ArtifactResponse *response, struct mn_error *err) {
    response->has_cursor = response->has_skips = true;
    response->has_is_at_end = response->has_is_complete = true;
    struct span span = find_span(logs, job);
    bool wants_tail = read->cursor == 0 && read->has_tail_bytes;
    uint64_t cursor = wants_tail ? find_tail(logs, job, span, read->tail_bytes) : read->cursor;
    uint32_t file = (uint32_t)(cursor >> 32);
    uint64_t start = (uint32_t)cursor, offset = wants_tail ? 0 : start;
    if (file > 0 && file < span.first && file <= span.last) {
        response->skips = true;
        file = span.first;
        start = offset = 0;
    }
    int fd;
    MN_TRY(open_file(logs, job, file, &fd, err));
    offset = MN_MAX(offset, MN_PREAMBLE_BYTES);
    bool is_file_done = fd < 0 || read_pieces(fd, &offset, start, response);
    if (fd >= 0) close(fd);
    response->is_at_end = is_file_done && file >= span.last;
    response->is_complete = response->is_at_end && has_ended && !has_sources(find_log(logs, job));
    response->has_is_ending = response->is_ending = has_ended && !response->is_complete;
    response->cursor =
        is_file_done && file < span.last ? cursor_at(file + 1, 0) : cursor_at(file, offset);
    return MN_OK;
}

void mn_logs_end_job(struct mn_logs *logs, uint64_t job) {
    struct open_log *log = find_log(logs, job);
    if (log) log->close_ms = mn_now_ms() + LAST_WORDS_MS;
}

void mn_logs_await_task(struct mn_logs *logs, uint64_t task) {
    for (size_t at = 0; at < logs->open_count; at++) {
        struct open_log *log = &logs->open[at];
        for (size_t i = 0; log->close_ms != MN_NEVER && i < log->source_count; i++)
            if (log->sources[i].task == task) log->close_ms = mn_now_ms() + LAST_WORDS_MS;
    }
}

int64_t mn_logs_tidy(struct mn_logs *logs) {
    int64_t now_ms = mn_now_ms(), next_ms = MN_NEVER;
    for (size_t i = logs->open_count; i-- > 0;) {
        struct open_log *log = &logs->open[i];
        if (log->close_ms > now_ms) {
            next_ms = MN_MIN(next_ms, log->close_ms);
            continue;
        }
        sync_file(logs, log);
        free(log->sources);
        *log = logs->open[--logs->open_count];
    }
    return next_ms;
}
