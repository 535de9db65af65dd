#include "server/checkpoints/part_store.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "lib/base/background.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "server/checkpoints/part_file.h"

#define FILE_NAME "job-%" PRIu64 "-checkpoint-%" PRIu64 "-part-%" PRIu32

enum { MAX_OPEN_PARTS = 128 };

struct open_part {
    struct mn_part_name name;
    struct mn_part_writer *writer;
    struct mn_part_reader *reader;
};

struct mn_part_store {
    char *folder;
    int event_fd;
    struct mn_background background; /* its lock is over the queues */
    struct mn_disk_queue waiting, finished;

    struct open_part *parts; /* the thread's own */
    size_t part_count;
};

static void close_part(struct mn_part_store *store, struct open_part *part) {
    mn_part_writer_free(part->writer);
    mn_part_reader_free(part->reader);
    *part = store->parts[--store->part_count];
}

static int perform_on(struct open_part *part, const char *path, struct mn_disk_request *request) {
    struct mn_error *err = &request->error;
    switch (request->verb) {
    case MN_DISK_APPEND:
        if (!part->writer)
            MN_TRY(mn_part_writer_open(path, part->name, request->iteration, &part->writer, err));
        return mn_part_writer_append(part->writer, request->chunk, request->plane, request->data,
                                     request->bytes, err);
    case MN_DISK_COMMIT:
        return part->writer ? mn_part_writer_commit(part->writer, err)
                            : mn_fail(err, MN_EIO, "%s was never begun", path);
    case MN_DISK_READ_NTH:
        if (!part->reader)
            MN_TRY(mn_part_reader_open(path, part->name, MN_ANY_ITERATION, &part->reader, err));
        MN_TRY(mn_part_reader_find_nth(part->reader, request, err));
        return mn_part_reader_read(part->reader, request->chunk, request->plane, &request->data,
                                   &request->bytes, err);
    case MN_DISK_READ:
        if (!part->reader)
            MN_TRY(mn_part_reader_open(path, part->name, request->iteration, &part->reader, err));
        return mn_part_reader_read(part->reader, request->chunk, request->plane, &request->data,
                                   &request->bytes, err);
    default:
        return unlink(path) == 0 || errno == ENOENT ? MN_OK
                                                    : mn_fail_errno(err, "cannot remove %s", path);
    }
}

/* Parts of ended jobs stay for long after they were last read. */
static void close_readers(struct mn_part_store *store) {
    for (size_t i = store->part_count; i-- > 0;)
        if (!store->parts[i].writer) close_part(store, &store->parts[i]);
}

static void perform(struct mn_part_store *store, struct mn_disk_request *request) {
    if (store->part_count > MAX_OPEN_PARTS) close_readers(store);
    struct mn_part_name name = request->name;
    size_t i = 0;
    while (i < store->part_count && !mn_part_name_equal(store->parts[i].name, name)) i++;
    if (i == store->part_count)
        MN_APPEND(store->parts, store->part_count, (struct open_part){.name = name});
    struct open_part *part = &store->parts[i];
    struct mn_path path =
        mn_path("%s/" FILE_NAME, store->folder, name.job, name.checkpoint, name.part);
    perform_on(part, path.text, request);
    if (request->verb == MN_DISK_COMMIT || request->verb == MN_DISK_REMOVE ||
        !(part->writer || part->reader))
        close_part(store, part);
}

static void *work(void *context) {
    struct mn_part_store *store = context;
    pthread_mutex_lock(&store->background.lock);
    while (!store->background.is_closing) {
        struct mn_disk_request *request = mn_disk_queue_pop(&store->waiting);
        if (!request) {
            pthread_cond_wait(&store->background.wake, &store->background.lock);
            continue;
        }
        pthread_mutex_unlock(&store->background.lock);
        perform(store, request);
        pthread_mutex_lock(&store->background.lock);
        mn_disk_queue_push(&store->finished, request);
        eventfd_write(store->event_fd, 1);
    }
    pthread_mutex_unlock(&store->background.lock);
    return NULL;
}

static int scan(const char *folder, struct mn_part_name **found, size_t *found_count,
                struct mn_error *err) {
    DIR *listing = opendir(folder);
    if (!listing) return mn_fail_errno(err, "cannot read the folder %s", folder);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct mn_part_name name;
        int length = 0;
        if (sscanf(entry->d_name, FILE_NAME "%n", &name.job, &name.checkpoint, &name.part,
                   &length) != 3)
            continue;
        const char *ending = strrchr(entry->d_name + length, '.');
        if (!entry->d_name[length]) MN_APPEND(*found, *found_count, name);
        if (ending && strcmp(ending, ".tmp") == 0) unlinkat(dirfd(listing), entry->d_name, 0);
    }
    closedir(listing);
    return MN_OK;
}

int mn_part_store_open(const char *folder, struct mn_part_store **out, struct mn_part_name **found,
                       size_t *found_count, struct mn_error *err) {
    MN_TRY(mn_make_writable_folder(folder, err));
    MN_TRY(scan(folder, found, found_count, err));
    struct mn_part_store *store = mn_alloc(1, sizeof *store);
    store->folder = mn_copy_text(folder);
    store->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (store->event_fd >= 0 && mn_background_start(&store->background, work, store)) {
        *out = store;
        return MN_OK;
    }
    if (store->event_fd >= 0) close(store->event_fd);
    free(store->folder);
    free(store);
    return mn_fail(err, MN_EIO, "cannot start the thread that writes checkpoints");
}

void mn_part_store_close(struct mn_part_store *store) {
    if (!store) return;
    mn_background_stop(&store->background);
    while (store->part_count > 0) close_part(store, &store->parts[store->part_count - 1]);
    mn_disk_queue_release(&store->waiting);
    mn_disk_queue_release(&store->finished);
    close(store->event_fd);
    free(store->parts);
    free(store->folder);
    free(store);
}

void mn_part_store_submit(struct mn_part_store *store, struct mn_disk_request *request) {
    pthread_mutex_lock(&store->background.lock);
    mn_disk_queue_push(&store->waiting, request);
    pthread_cond_signal(&store->background.wake);
    pthread_mutex_unlock(&store->background.lock);
}

int mn_part_store_fd(const struct mn_part_store *store) {
    return store->event_fd;
}

struct mn_disk_request *mn_part_store_collect(struct mn_part_store *store) {
    pthread_mutex_lock(&store->background.lock);
    struct mn_disk_request *request = mn_disk_queue_pop(&store->finished);
    if (!request) eventfd_read(store->event_fd, &(eventfd_t){0});
    pthread_mutex_unlock(&store->background.lock);
    return request;
}
