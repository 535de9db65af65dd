#include "worker/runner/log_sender.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/control/artifact_client.h"
#include "lib/storage/redact.h"

enum {
    PIECE_BYTES = 64 << 10,
    FULL_BYTES = 1 << 20,
    ROOM_BYTES = 4 * FULL_BYTES,
    SILENCE_MS = 2000,
    GATHER_US = 10000, /* lets lines that come together go together */
};

struct mn_log_sender {
    struct mn_artifact_client *line;
    uint64_t job;
    Mn__LogPiece piece;
    int wake_fd;

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    char *unsent;
    size_t unsent_bytes;
    uint64_t dropped_bytes; /* just before `unsent` */
    int64_t asked_ms;
    bool is_finishing, is_done;
};

/* Moves whole lines, `bytes` of them at most, to `to` if it is given. */
static size_t take_lines(struct mn_log_sender *log_sender, size_t bytes, uint8_t *to) {
    bytes = MN_MIN(bytes, log_sender->unsent_bytes);
    const char *last = memrchr(log_sender->unsent, '\n', bytes);
    if (last) bytes = (size_t)(last + 1 - log_sender->unsent);
    if (to) memcpy(to, log_sender->unsent, bytes);
    log_sender->unsent_bytes -= bytes;
    memmove(log_sender->unsent, log_sender->unsent + bytes, log_sender->unsent_bytes);
    return bytes;
}

/* The first piece goes at once, however empty, so that a reader knows to wait for the last. */
static void fill_piece(struct mn_log_sender *log_sender) {
    Mn__LogPiece *piece = &log_sender->piece;
    pthread_mutex_lock(&log_sender->lock);
    log_sender->asked_ms = MN_NEVER;
    while (piece->sequence > 0 && !log_sender->unsent_bytes && !log_sender->is_finishing)
        pthread_cond_wait(&log_sender->has_work, &log_sender->lock);
    if (log_sender->dropped_bytes)
        piece->text.len = (size_t)snprintf(
            (char *)piece->text.data, PIECE_BYTES,
            "monsoon: %" PRIu64 " bytes of output were dropped while the scheduler was away\n",
            log_sender->dropped_bytes);
    else
        piece->text.len = take_lines(log_sender, PIECE_BYTES, piece->text.data);
    log_sender->dropped_bytes = 0;
    piece->sequence++;
    piece->has_is_last = piece->is_last = log_sender->is_finishing && !log_sender->unsent_bytes;
    log_sender->asked_ms = mn_now_ms();
    pthread_mutex_unlock(&log_sender->lock);
}

static void *carry(void *argument) {
    struct mn_log_sender *log_sender = argument;
    for (bool has_complained = false; !log_sender->piece.is_last;) {
        fill_piece(log_sender);
        eventfd_write(log_sender->wake_fd, 1);
        const Mn__ArtifactResponse *response;
        struct mn_error err;
        int code = mn_artifacts_ask(
            log_sender->line,
            MN_ARTIFACT_REQUEST(log_sender->job, APPEND, append, &log_sender->piece), &response,
            &err);
        if (code != MN_OK && !has_complained)
            mn_log("job %" PRIu64 " is losing lines of its log: %s", log_sender->job, err.text);
        has_complained |= code != MN_OK;
        if (!log_sender->piece.is_last && log_sender->piece.text.len > 0 &&
            log_sender->piece.text.len < PIECE_BYTES / 4)
            usleep(GATHER_US);
    }
    pthread_mutex_lock(&log_sender->lock);
    log_sender->is_done = true;
    pthread_mutex_unlock(&log_sender->lock);
    eventfd_write(log_sender->wake_fd, 1);
    return NULL;
}

int mn_log_sender_start(const struct mn_cluster *cluster, const Mn__TaskOrder *order, int wake_fd,
                        struct mn_log_sender **out, struct mn_error *err) {
    struct mn_artifact_client *line;
    MN_TRY(mn_artifacts_dial(cluster, MN_NEVER, &line, err));
    struct mn_log_sender *log_sender = *out = mn_alloc(1, sizeof *log_sender);
    *log_sender =
        (struct mn_log_sender){line,
                               order->job,
                               {MN_MESSAGE(log_piece), .task = order->task, .rank = order->rank,
                                .text = {0, mn_resize(NULL, PIECE_BYTES, 1)}},
                               wake_fd,
                               PTHREAD_MUTEX_INITIALIZER,
                               PTHREAD_COND_INITIALIZER,
                               mn_resize(NULL, ROOM_BYTES, 1),
                               .asked_ms = MN_NEVER};
    pthread_t thread;
    if (pthread_create(&thread, NULL, carry, log_sender) != 0)
        return mn_fail(err, MN_EIO, "cannot start a thread for the task's log");
    pthread_detach(thread);
    return MN_OK;
}

void mn_log_sender_add(struct mn_log_sender *log_sender, const char *line) {
    size_t bytes = MN_MIN(strlen(line), PIECE_BYTES - 1);
    pthread_mutex_lock(&log_sender->lock);
    if (log_sender->unsent_bytes + bytes + 1 > ROOM_BYTES)
        log_sender->dropped_bytes += take_lines(log_sender, FULL_BYTES, NULL);
    memcpy(log_sender->unsent + log_sender->unsent_bytes, line, bytes);
    log_sender->unsent_bytes += bytes;
    log_sender->unsent[log_sender->unsent_bytes++] = '\n';
    pthread_cond_signal(&log_sender->has_work);
    pthread_mutex_unlock(&log_sender->lock);
}

void mn_log_sender_note(struct mn_log_sender *log_sender, const char *format, ...) {
    char line[2048] = "monsoon: ";
    va_list args;
    va_start(args, format);
    vsnprintf(line + strlen(line), sizeof line - strlen(line), format, args);
    va_end(args);
    char *safe = mn_redact_output(line);
    mn_log_sender_add(log_sender, safe);
    free(safe);
}

int64_t mn_log_sender_ready_ms(struct mn_log_sender *log_sender) {
    pthread_mutex_lock(&log_sender->lock);
    int64_t ready_ms = log_sender->unsent_bytes < FULL_BYTES
                           ? 0
                           : MN_MIN(log_sender->asked_ms, mn_now_ms()) + SILENCE_MS;
    pthread_mutex_unlock(&log_sender->lock);
    return ready_ms;
}

bool mn_log_sender_finish(struct mn_log_sender *log_sender) {
    pthread_mutex_lock(&log_sender->lock);
    log_sender->is_finishing = true;
    pthread_cond_signal(&log_sender->has_work);
    bool is_done = log_sender->is_done;
    pthread_mutex_unlock(&log_sender->lock);
    return is_done;
}
