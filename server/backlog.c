#include "server/backlog.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

/* Room comes in four sizes for each power of two, and is kept for the next entry of its size: fresh
 * pages cost more than the copy does. */
enum { SIZES_PER_DOUBLING = 4, SIZES = 64 * SIZES_PER_DOUBLING, LEAST_ROOM_BYTES = 256 };

struct mn_backlog_entry {
    void *data; /* NULL if it is in the file */
    off_t offset;
    size_t bytes, room_bytes;
    unsigned size;
    struct mn_backlog_entry *next; /* while it is idle */
};

struct mn_backlog {
    pthread_mutex_t lock;
    const char *folder;
    size_t budget_bytes, reserve_bytes;
    size_t memory_bytes, idle_bytes; /* all its room in memory, and the part of that not in use */
    struct mn_backlog_entry *idle_in_memory[SIZES], *idle_in_file[SIZES];
    int fd;
    off_t file_bytes;
    size_t entries_in_file;
    char *failure;
};

struct mn_backlog *mn_backlog_new(const char *folder) {
    struct mn_backlog *backlog = mn_alloc(1, sizeof *backlog);
    pthread_mutex_init(&backlog->lock, NULL);
    backlog->folder = folder;
    backlog->reserve_bytes = SIZE_MAX;
    backlog->fd = -1;
    return backlog;
}

static struct mn_backlog_entry *take_idle(struct mn_backlog *backlog,
                                          struct mn_backlog_entry **list) {
    struct mn_backlog_entry *entry = *list;
    if (entry) *list = entry->next;
    if (entry && entry->data) backlog->idle_bytes -= entry->room_bytes;
    return entry;
}

/* Frees idle room until the memory is down to `most_bytes`, or none is left. */
static void shrink(struct mn_backlog *backlog, size_t most_bytes) {
    for (unsigned size = 0; size < SIZES && backlog->idle_bytes > 0; size++) {
        while (backlog->memory_bytes > most_bytes && backlog->idle_in_memory[size]) {
            struct mn_backlog_entry *entry = take_idle(backlog, &backlog->idle_in_memory[size]);
            backlog->memory_bytes -= entry->room_bytes;
            free(entry->data);
            free(entry);
        }
    }
}

/* So that entries of changing sizes do not make the file grow for ever. */
static void rewind_file(struct mn_backlog *backlog) {
    for (unsigned size = 0; size < SIZES; size++)
        while (backlog->idle_in_file[size]) free(take_idle(backlog, &backlog->idle_in_file[size]));
    backlog->file_bytes = 0;
}

void mn_backlog_free(struct mn_backlog *backlog) {
    if (!backlog) return;
    shrink(backlog, 0);
    assert(backlog->memory_bytes == 0 && backlog->entries_in_file == 0);
    rewind_file(backlog);
    if (backlog->fd >= 0) close(backlog->fd);
    pthread_mutex_destroy(&backlog->lock);
    free(backlog->failure);
    free(backlog);
}

void mn_backlog_set_budget(struct mn_backlog *backlog, size_t bytes) {
    pthread_mutex_lock(&backlog->lock);
    backlog->budget_bytes = bytes;
    shrink(backlog, bytes);
    pthread_mutex_unlock(&backlog->lock);
}

void mn_backlog_set_reserve(struct mn_backlog *backlog, size_t bytes) {
    pthread_mutex_lock(&backlog->lock);
    backlog->reserve_bytes = bytes;
    pthread_mutex_unlock(&backlog->lock);
}

static size_t reserve_used(const struct mn_backlog *backlog) {
    return backlog->memory_bytes - MN_MIN(backlog->memory_bytes, backlog->budget_bytes);
}

size_t mn_backlog_reserve_used(struct mn_backlog *backlog) {
    pthread_mutex_lock(&backlog->lock);
    size_t bytes = reserve_used(backlog);
    pthread_mutex_unlock(&backlog->lock);
    return bytes;
}

const char *mn_backlog_failure(struct mn_backlog *backlog) {
    pthread_mutex_lock(&backlog->lock);
    const char *failure = backlog->failure;
    pthread_mutex_unlock(&backlog->lock);
    return failure;
}

static struct mn_backlog_entry room_for(size_t bytes) {
    size_t last = MN_MAX(bytes, LEAST_ROOM_BYTES) - 1;
    unsigned doublings = 63 - (unsigned)__builtin_clzll(last);
    size_t grain = ((size_t)1 << doublings) / SIZES_PER_DOUBLING;
    unsigned size = doublings * SIZES_PER_DOUBLING + last / grain % SIZES_PER_DOUBLING;
    return (struct mn_backlog_entry){.room_bytes = (last / grain + 1) * grain, .size = size};
}

static struct mn_backlog_entry *add_memory(struct mn_backlog *backlog,
                                           struct mn_backlog_entry room) {
    room.data = mn_resize(NULL, room.room_bytes, 1);
    backlog->memory_bytes += room.room_bytes;
    return mn_copy_bytes(&room, sizeof room);
}

/* NULL if the budget has no room. */
static struct mn_backlog_entry *find_memory(struct mn_backlog *backlog,
                                            struct mn_backlog_entry room) {
    if (backlog->idle_in_memory[room.size])
        return take_idle(backlog, &backlog->idle_in_memory[room.size]);
    if (backlog->memory_bytes - backlog->idle_bytes + room.room_bytes > backlog->budget_bytes)
        return NULL;
    shrink(backlog, backlog->budget_bytes - room.room_bytes);
    return add_memory(backlog, room);
}

static int make_file_in(const char *folder) {
    if (!folder || !*folder) return -1;
    struct mn_path path = mn_path("%s/.monsoon-backlog-XXXXXX", folder);
    int fd = mkostemp(path.text, O_CLOEXEC);
    if (fd >= 0) unlink(path.text);
    return fd;
}

/* /tmp comes last, since it is often kept in memory. */
static int make_file(const char *folder) {
    const char *folders[] = {getenv("TMPDIR"), "/var/tmp", "/tmp"};
    int fd = make_file_in(folder);
    for (size_t i = 0; !folder && fd < 0 && i < MN_COUNT(folders); i++)
        fd = make_file_in(folders[i]);
    return fd;
}

/* NULL, with errno set, if there can be no file. */
static struct mn_backlog_entry *find_in_file(struct mn_backlog *backlog,
                                             struct mn_backlog_entry room) {
    if (backlog->fd < 0) backlog->fd = make_file(backlog->folder);
    if (backlog->fd < 0) return NULL;
    backlog->entries_in_file++;
    if (backlog->idle_in_file[room.size])
        return take_idle(backlog, &backlog->idle_in_file[room.size]);
    room.offset = backlog->file_bytes;
    backlog->file_bytes += (off_t)room.room_bytes;
    return mn_copy_bytes(&room, sizeof room);
}

/* Writes `from`, or else reads into `to`. Returns 0 or an errno. */
static int move_bytes(int fd, const struct mn_backlog_entry *entry, const char *from, char *to) {
    for (size_t done = 0; done < entry->bytes;) {
        off_t offset = entry->offset + (off_t)done;
        ssize_t count = from ? pwrite(fd, from + done, entry->bytes - done, offset)
                             : pread(fd, to + done, entry->bytes - done, offset);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return count < 0 ? errno : EIO;
        done += (size_t)count;
    }
    return 0;
}

static struct mn_backlog_entry *use_reserve(struct mn_backlog *backlog,
                                            struct mn_backlog_entry room, int cause) {
    pthread_mutex_lock(&backlog->lock);
    shrink(backlog, 0);
    struct mn_backlog_entry *entry = add_memory(backlog, room);
    if (reserve_used(backlog) > backlog->reserve_bytes && !backlog->failure)
        backlog->failure = mn_format(
            "the gradients that wait to be applied fit neither in its memory nor in %s (%s); make "
            "room there, or give it more --memory",
            backlog->folder ? backlog->folder : "$TMPDIR", strerror(cause));
    pthread_mutex_unlock(&backlog->lock);
    return entry;
}

struct mn_backlog_entry *mn_backlog_put(struct mn_backlog *backlog, const void *data,
                                        size_t bytes) {
    struct mn_backlog_entry room = room_for(bytes);
    pthread_mutex_lock(&backlog->lock);
    struct mn_backlog_entry *entry = find_memory(backlog, room);
    if (!entry) entry = find_in_file(backlog, room);
    int cause = errno, fd = backlog->fd;
    pthread_mutex_unlock(&backlog->lock);

    if (entry && !entry->data) {
        entry->bytes = bytes;
        cause = move_bytes(fd, entry, data, NULL);
        if (!cause) return entry;
        mn_backlog_drop(backlog, entry);
        entry = NULL;
    }
    if (!entry) entry = use_reserve(backlog, room, cause);
    entry->bytes = bytes;
    if (bytes) memcpy(entry->data, data, bytes);
    return entry;
}

const void *mn_backlog_read(struct mn_backlog *backlog, const struct mn_backlog_entry *entry,
                            void **buffer) {
    *buffer = NULL;
    if (entry->data) return entry->data;
    *buffer = mn_resize(NULL, entry->bytes, 1);
    int cause = move_bytes(backlog->fd, entry, NULL, *buffer);
    if (!cause) return *buffer;
    pthread_mutex_lock(&backlog->lock);
    if (!backlog->failure)
        backlog->failure =
            mn_format("a gradient cannot be read back from %s: %s",
                      backlog->folder ? backlog->folder : "$TMPDIR", strerror(cause));
    pthread_mutex_unlock(&backlog->lock);
    return memset(*buffer, 0, entry->bytes);
}

void mn_backlog_drop(struct mn_backlog *backlog, struct mn_backlog_entry *entry) {
    if (!entry) return;
    pthread_mutex_lock(&backlog->lock);
    struct mn_backlog_entry **idle = entry->data ? backlog->idle_in_memory : backlog->idle_in_file;
    entry->next = idle[entry->size];
    idle[entry->size] = entry;
    if (entry->data) {
        backlog->idle_bytes += entry->room_bytes;
        if (reserve_used(backlog) > 0) shrink(backlog, backlog->budget_bytes);
    } else if (--backlog->entries_in_file == 0) {
        rewind_file(backlog);
    }
    pthread_mutex_unlock(&backlog->lock);
}
