#include "worker/runner/inputs.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/parallel.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/runner/isolation/sandbox.h"

/* Linux takes no longer variable. */
enum { LONGEST_VARIABLE_BYTES = 120 << 10, COPY_BYTES = 1 << 30 };
enum { LARGE_BYTES = 16 << 20, MAX_HELD = 256 };

int mn_input_mode_parse(const char *text, enum mn_input_mode *mode, struct mn_error *err) {
    static const char *const names[] = {"whole", "divide", "list", "stream"};
    for (size_t i = 0; i < MN_COUNT(names); i++) {
        *mode = (enum mn_input_mode)i;
        if (strcmp(text, names[i]) == 0) return MN_OK;
    }
    return mn_fail(err, MN_EUSAGE, "--input-mode is whole, divide, list or stream, not \"%s\"",
                   text);
}

static int check_input(const struct mn_input *input, struct mn_error *err) {
    MN_TRY(mn_url_check(input->location, err));
    if (mn_is_inner_path(input->name)) return MN_OK;
    char *shown = mn_redact(input->location);
    mn_error_set(err, MN_EINVAL,
                 "the input %.500s cannot be called \"%.200s\"; end it with #NAME, a relative path "
                 "inside the task's folder",
                 shown, input->name);
    free(shown);
    return MN_EINVAL;
}

int mn_input_parse(const char *text, struct mn_input *input, struct mn_error *err) {
    const char *mark = strrchr(text, '#');
    input->location = mn_format("%.*s", (int)(mark ? (size_t)(mark - text) : strlen(text)), text);
    input->name = mark ? mn_copy_text(mark + 1) : mn_url_name(input->location);
    if (check_input(input, err) == MN_OK) return MN_OK;
    free(input->location);
    free(input->name);
    *input = (struct mn_input){0};
    return err->code;
}

/* Hadoop's convention for what is not data, such as _SUCCESS and .part-0.crc. */
static bool is_hidden(const char *name) {
    return *name == '_' || *name == '.' || strstr(name, "/_") || strstr(name, "/.");
}

/* Files are dealt in the order of their names, so that two folders with the same names, such as
 * images and labels, are divided alike. Inputs that are single files are dealt among themselves. */
static void keep_share(struct mn_listing *listing, const struct mn_inputs_request *request,
                       size_t *single_count) {
    size_t kept = 0, in_folder = 0, *turn = listing->is_folder ? &in_folder : single_count;
    for (size_t i = 0; i < listing->count; i++) {
        struct mn_object *object = &listing->objects[i];
        bool is_data = !listing->is_folder || !is_hidden(object->name);
        if (is_data && (*turn)++ % request->workers == request->rank)
            listing->objects[kept++] = *object;
        else
            mn_object_release(object);
    }
    listing->count = kept;
}

static int make_folder_for(const char *path, struct mn_error *err) {
    char *folder = mn_path_folder(path);
    int code = access(folder, F_OK) == 0 ? MN_OK : mn_make_writable_folder(folder, err);
    free(folder);
    return code;
}

/* The kernel shares the blocks where the file system can. Across two, it may refuse to copy. */
static int copy_file(const char *from, const char *to, struct mn_error *err) {
    int source = open(from, O_RDONLY | O_CLOEXEC);
    int target = source >= 0 ? open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666) : -1;
    ssize_t copied = target >= 0 ? 1 : -1;
    while (copied > 0) {
        copied = copy_file_range(source, NULL, target, NULL, COPY_BYTES, 0);
        if (copied < 0) copied = sendfile(target, source, NULL, COPY_BYTES);
    }
    int code = copied == 0 ? MN_OK : mn_fail_errno(err, "cannot write %s", to);
    if (source >= 0) close(source);
    if (target >= 0) close(target);
    return code;
}

struct delivery {
    const struct mn_listing *share;
    const char *path;
    bool only_reads;
};

static int place_file(const struct mn_object *object, const char *path, bool only_reads,
                      struct mn_error *err) {
    MN_TRY(make_folder_for(path, err));
    struct mn_cached cached;
    MN_TRY(mn_cache_get(object, &cached, err));
    int code = MN_OK;
    /* A hard link cannot cross mounts, and a symbolic one needs its file held for good. */
    static atomic_int held_count;
    if (!mn_url_is_remote(object->location)) {
        code = symlink(cached.path, path) ? mn_fail_errno(err, "cannot create %s", path) : MN_OK;
    } else if (!only_reads || link(cached.path, path) != 0) {
        if (only_reads && object->bytes >= LARGE_BYTES && held_count++ < MAX_HELD &&
            symlink(cached.path, path) == 0)
            fcntl(cached.lock, F_DUPFD_CLOEXEC, 0);
        else
            code = copy_file(cached.path, path, err);
    }
    mn_cached_release(&cached);
    return code;
}

static int deliver_file(void *context, size_t index, struct mn_error *err) {
    const struct delivery *delivery = context;
    const struct mn_object *object = &delivery->share->objects[index];
    char *path = delivery->share->is_folder ? mn_format("%s/%s", delivery->path, object->name)
                                            : mn_copy_text(delivery->path);
    int code = place_file(object, path, delivery->only_reads, err);
    free(path);
    return code;
}

static int write_list(const struct mn_listing *share, const char *path, struct mn_error *err) {
    struct mn_output output;
    MN_TRY(make_folder_for(path, err));
    MN_TRY(mn_output_open(&output, path, 0600, err));
    for (size_t i = 0; i < share->count; i++) {
        if (strchr(share->objects[i].location, '\n')) {
            mn_output_discard(&output);
            return mn_fail(err, MN_EINVAL, "\"%s\" cannot be a line of a list",
                           share->objects[i].name);
        }
        fprintf(output.stream, "%s\n", share->objects[i].location);
    }
    return mn_output_commit(&output, err);
}

/* XLearning's programs read their lists from one JSON variable. */
static char *make_list_variable(const struct mn_inputs_request *request,
                                const struct mn_staged_inputs *staging) {
    json_t *lists = json_object();
    for (size_t i = 0; i < staging->share_count; i++) {
        json_t *list = json_array();
        for (size_t j = 0; j < staging->shares[i].count; j++)
            json_array_append_new(list, json_string(staging->shares[i].objects[j].location));
        json_object_set_new(lists, request->inputs[i].name, list);
    }
    char *text = json_dumps(lists, 0), *variable = NULL;
    if (text && strlen(text) < LONGEST_VARIABLE_BYTES)
        variable = mn_format("INPUT_FILE_LIST=%s", text);
    free(text);
    json_decref(lists);
    return variable;
}

/* An input inside another would be written through that one's link, into the user's own data. */
static int check_names(const struct mn_inputs_request *request, struct mn_error *err) {
    for (size_t i = 0; i < request->input_count && request->mode != MN_INPUT_STREAM; i++) {
        const char *name = request->inputs[i].name;
        size_t bytes = strlen(name);
        for (size_t j = 0; j < request->input_count; j++) {
            const char *other = request->inputs[j].name;
            if (i != j && strncmp(name, other, bytes) == 0 && strchr("/", other[bytes]))
                return mn_fail(err, MN_EINVAL,
                               "the inputs \"%s\" and \"%s\" overlap; give each its own #NAME",
                               name, other);
        }
    }
    return MN_OK;
}

/* An archive may have left a link on the way, which could lead out of the task's folder. */
static int check_place(char *path, size_t name_offset, struct mn_error *err) {
    struct stat info;
    bool is_taken = lstat(path, &info) == 0;
    for (char *slash = path + name_offset; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        is_taken |= lstat(path, &info) == 0 && !S_ISDIR(info.st_mode);
    }
    if (!is_taken) return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "the name of the input \"%s\" is taken in the task's folder; give it another "
                   "with #NAME",
                   path + name_offset);
}

static int link_local(const char *location, const char *path, struct mn_error *err) {
    char *target = mn_url_local_path(location);
    int code = access(target, R_OK) == 0 ? make_folder_for(path, err)
                                         : mn_fail_errno(err, "cannot read %s", target);
    if (code == MN_OK && symlink(target, path) != 0)
        code = mn_fail_errno(err, "cannot create %s", path);
    free(target);
    return code;
}

static int check_has_data(const struct mn_listing *listing, const char *name,
                          struct mn_error *err) {
    for (size_t i = 0; i < listing->count; i++)
        if (!listing->is_folder || !is_hidden(listing->objects[i].name)) return MN_OK;
    return mn_fail(
        err, MN_EINVAL,
        "the input \"%s\" has no files to divide, since names that start with _ or . are not dealt",
        name);
}

static int stage_input(const struct mn_inputs_request *request, const struct mn_input *input,
                       const char *path, struct mn_listing *share, size_t *single_count,
                       struct mn_error *err) {
    MN_TRY(mn_sandbox_check_location(input->location, err));
    if (request->mode == MN_INPUT_WHOLE && !mn_url_is_remote(input->location))
        return link_local(input->location, path, err);
    MN_TRY(mn_store_list(input->location, share, err));
    if (request->mode != MN_INPUT_WHOLE) MN_TRY(check_has_data(share, input->name, err));
    if (request->mode != MN_INPUT_WHOLE) keep_share(share, request, single_count);
    if (request->mode == MN_INPUT_STREAM) return MN_OK;
    if (request->mode == MN_INPUT_LIST) return write_list(share, path, err);
    if (share->is_folder) MN_TRY(mn_make_writable_folder(path, err));
    struct delivery delivery = {share, path, request->only_reads};
    int code = mn_parallel_each(share->count, deliver_file, &delivery, err);
    mn_listing_release(share);
    return code;
}

int mn_inputs_stage(const struct mn_inputs_request *request, struct mn_staged_inputs *staging,
                    struct mn_error *err) {
    staging->shares = mn_alloc(request->input_count, sizeof *staging->shares);
    staging->share_count = request->input_count;
    size_t single_count = 0;
    int code = request->workers ? check_names(request, err)
                                : mn_fail(err, MN_EINVAL, "the job has no workers");
    for (size_t i = 0; i < request->input_count && code == MN_OK; i++) {
        const struct mn_input *input = &request->inputs[i];
        char *path = mn_format("%s/%s", request->folder, input->name);
        code = check_input(input, err);
        if (code == MN_OK && request->mode != MN_INPUT_STREAM)
            code = check_place(path, strlen(request->folder) + 1, err);
        if (code == MN_OK)
            code = stage_input(request, input, path, &staging->shares[i], &single_count, err);
        free(path);
    }
    if (code == MN_OK && request->mode == MN_INPUT_LIST)
        staging->list_variable = make_list_variable(request, staging);
    return code;
}

/* Writing files one after another to a command's standard input. */

struct stream {
    int fd;              /* a blocking pipe */
    bool is_within_line; /* the file before was text, and had no newline at its end */
};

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

static bool pass_on(struct stream *stream, int from) {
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

/* A newline goes between two files only in that case and if the next is text too, so that two lines
 * never become one and binary records stay as they are. Text is whatever has no control character
 * but white space. */
static int stream_add(struct stream *stream, const struct mn_object *object, struct mn_error *err) {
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

static bool has_reader_left(int fd) {
    struct pollfd pipe_end = {.fd = fd};
    return poll(&pipe_end, 1, 0) > 0 && (pipe_end.revents & (POLLERR | POLLHUP));
}

int mn_inputs_stream(const struct mn_staged_inputs *staging, int fd, struct mn_error *err) {
    struct stream stream = {.fd = fd};
    for (size_t i = 0; i < staging->share_count; i++) {
        const struct mn_listing *share = &staging->shares[i];
        for (size_t j = 0; j < share->count; j++)
            if (stream_add(&stream, &share->objects[j], err) != MN_OK)
                return has_reader_left(fd) ? MN_OK : err->code;
    }
    return MN_OK;
}
