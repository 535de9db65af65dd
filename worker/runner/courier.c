#include "worker/runner/courier.h"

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

struct mn_courier {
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
static size_t take_lines(struct mn_courier *courier, size_t bytes, uint8_t *to) {
    bytes = MN_MIN(bytes, courier->unsent_bytes);
    const char *last = memrchr(courier->unsent, '\n', bytes);
    if (last) bytes = (size_t)(last + 1 - courier->unsent);
    if (to) memcpy(to, courier->unsent, bytes);
    courier->unsent_bytes -= bytes;
    memmove(courier->unsent, courier->unsent + bytes, courier->unsent_bytes);
    return bytes;
}

/* The first piece goes at once, however empty, so that a reader knows to wait for the last. */
static void fill_piece(struct mn_courier *courier) {
    Mn__LogPiece *piece = &courier->piece;
    pthread_mutex_lock(&courier->lock);
    courier->asked_ms = MN_NEVER;
    while (piece->sequence > 0 && !courier->unsent_bytes && !courier->is_finishing)
        pthread_cond_wait(&courier->has_work, &courier->lock);
    if (courier->dropped_bytes)
        piece->text.len = (size_t)snprintf(
            (char *)piece->text.data, PIECE_BYTES,
            "monsoon: %" PRIu64 " bytes of output were dropped while the scheduler was away\n",
            courier->dropped_bytes);
    else
        piece->text.len = take_lines(courier, PIECE_BYTES, piece->text.data);
    courier->dropped_bytes = 0;
    piece->sequence++;
    piece->has_is_last = piece->is_last = courier->is_finishing && !courier->unsent_bytes;
    courier->asked_ms = mn_now_ms();
    pthread_mutex_unlock(&courier->lock);
}

static void *carry(void *argument) {
    struct mn_courier *courier = argument;
    for (bool has_complained = false; !courier->piece.is_last;) {
        fill_piece(courier);
        eventfd_write(courier->wake_fd, 1);
        const Mn__ArtifactResponse *response;
        struct mn_error err;
        int code = mn_artifacts_ask(
            courier->line, MN_ARTIFACT_REQUEST(courier->job, APPEND, append, &courier->piece),
            &response, &err);
        if (code != MN_OK && !has_complained)
            mn_log("job %" PRIu64 " is losing lines of its log: %s", courier->job, err.text);
        has_complained |= code != MN_OK;
        if (!courier->piece.is_last && courier->piece.text.len > 0 &&
            courier->piece.text.len < PIECE_BYTES / 4)
            usleep(GATHER_US);
    }
    pthread_mutex_lock(&courier->lock);
    courier->is_done = true;
    pthread_mutex_unlock(&courier->lock);
    eventfd_write(courier->wake_fd, 1);
    return NULL;
}

int mn_courier_start(const struct mn_cluster *cluster, const Mn__TaskOrder *order, int wake_fd,
                     struct mn_courier **out, struct mn_error *err) {
    struct mn_artifact_client *line;
    MN_TRY(mn_artifacts_dial(cluster, MN_NEVER, &line, err));
    struct mn_courier *courier = *out = mn_alloc(1, sizeof *courier);
    *courier = (struct mn_courier){line,
                                   order->job,
                                   {MN_MESSAGE(log_piece), .task = order->task, .rank = order->rank,
                                    .text = {0, mn_resize(NULL, PIECE_BYTES, 1)}},
                                   wake_fd,
                                   PTHREAD_MUTEX_INITIALIZER,
                                   PTHREAD_COND_INITIALIZER,
                                   mn_resize(NULL, ROOM_BYTES, 1),
                                   .asked_ms = MN_NEVER};
    pthread_t thread;
    if (pthread_create(&thread, NULL, carry, courier) != 0)
        return mn_fail(err, MN_EIO, "cannot start a thread for the task's log");
    pthread_detach(thread);
    return MN_OK;
}

void mn_courier_add(struct mn_courier *courier, const char *line) {
    size_t bytes = MN_MIN(strlen(line), PIECE_BYTES - 1);
    pthread_mutex_lock(&courier->lock);
    if (courier->unsent_bytes + bytes + 1 > ROOM_BYTES)
        courier->dropped_bytes += take_lines(courier, FULL_BYTES, NULL);
    memcpy(courier->unsent + courier->unsent_bytes, line, bytes);
    courier->unsent_bytes += bytes;
    courier->unsent[courier->unsent_bytes++] = '\n';
    pthread_cond_signal(&courier->has_work);
    pthread_mutex_unlock(&courier->lock);
}

void mn_courier_say(struct mn_courier *courier, const char *format, ...) {
    char line[2048] = "monsoon: ";
    va_list args;
    va_start(args, format);
    vsnprintf(line + strlen(line), sizeof line - strlen(line), format, args);
    va_end(args);
    char *safe = mn_redact_output(line);
    mn_courier_add(courier, safe);
    free(safe);
}

int64_t mn_courier_ready_ms(struct mn_courier *courier) {
    pthread_mutex_lock(&courier->lock);
    int64_t ready_ms = courier->unsent_bytes < FULL_BYTES
                           ? 0
                           : MN_MIN(courier->asked_ms, mn_now_ms()) + SILENCE_MS;
    pthread_mutex_unlock(&courier->lock);
    return ready_ms;
}

bool mn_courier_finish(struct mn_courier *courier) {
    pthread_mutex_lock(&courier->lock);
    courier->is_finishing = true;
    pthread_cond_signal(&courier->has_work);
    bool is_done = courier->is_done;
    pthread_mutex_unlock(&courier->lock);
    return is_done;
}
