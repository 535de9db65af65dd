#include "worker/runner/stream.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/sandbox.h"

/* A store writes to a descriptor, so a thread of its own fills a pipe from which we pass it on. */
struct reading {
    const struct mn_object *object;
    int to;
    struct mn_error err;
};

/* It is read as it was opened, since the task may be changing the links to it. */
static int read_local(struct mn_object object, int to, struct mn_error *err) {
    char *path = mn_url_local_path(object.location);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int code = fd < 0 ? mn_fail_errno(err, "cannot read %s", path) : mn_sandbox_check_file(fd, err);
    object.location = mn_format("/proc/self/fd/%d", fd);
    if (code == MN_OK && mn_store_read(&object, 0, to, err) != MN_OK)
        code = mn_error_prefix(err, "%s", path);
    if (fd >= 0) close(fd);
    free(object.location);
    free(path);
    return code;
}

static void *read_object(void *argument) {
    struct reading *reading = argument;
    reading->err.code = mn_url_is_remote(reading->object->location)
                            ? mn_store_read(reading->object, 0, reading->to, &reading->err)
                            : read_local(*reading->object, reading->to, &reading->err);
    close(reading->to);
    return NULL;
}

static bool write_all(int fd, const unsigned char *bytes, size_t count) {
    while (count > 0) {
        ssize_t written = write(fd, bytes, count);
        if (written < 0 && errno != EINTR) return false;
        if (written > 0) bytes += written, count -= (size_t)written;
    }
    return true;
}

static bool pass_on(struct mn_stream *stream, int from) {
    unsigned char bytes[64 << 10];
    bool is_text = true, is_first = true;
    for (ssize_t count; (count = read(from, bytes, sizeof bytes)) != 0;) {
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return false;
        for (ssize_t i = 0; is_text && i < count; i++)
            is_text = bytes[i] >= ' ' || isspace(bytes[i]);
        bool needs_newline = is_first && stream->is_within_line && is_text;
        if ((needs_newline && !write_all(stream->fd, (const unsigned char *)"\n", 1)) ||
            !write_all(stream->fd, bytes, (size_t)count))
            return false;
        stream->is_within_line = is_text && bytes[count - 1] != '\n';
        is_first = false;
    }
    return true;
}

int mn_stream_add(struct mn_stream *stream, const struct mn_object *object, struct mn_error *err) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot stream the input");
    struct reading reading = {object, .to = ends[1]};
    pthread_t thread;
    bool has_thread = (errno = pthread_create(&thread, NULL, read_object, &reading)) == 0;
    int code = has_thread && pass_on(stream, ends[0])
                   ? MN_OK
                   : mn_fail_errno(err, "cannot stream the input");
    close(ends[0]);
    if (has_thread)
        pthread_join(thread, NULL);
    else
        close(ends[1]);
    if (code == MN_OK && reading.err.code != MN_OK) *err = reading.err;
    return code == MN_OK ? reading.err.code : code;
}
