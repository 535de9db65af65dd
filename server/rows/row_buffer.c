#include "server/rows/row_buffer.h"

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

/* NULL if the disk has no room. */
static char *map_file(const char *folder, size_t bytes) {
    char *path = mn_format("%s/rows-XXXXXX", folder);
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd >= 0) unlink(path);
    free(path);
    if (fd < 0) return NULL;
    void *data = posix_fallocate(fd, 0, (off_t)bytes) == 0
                     ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
    close(fd);
    return data == MAP_FAILED ? NULL : data;
}

static bool grow_in_memory(struct mn_row_buffer *buffer, struct mn_row_pool *pool, size_t room,
                           bool insists) {
    if (!mn_row_pool_hold(pool, room - buffer->room, insists)) return false;
    char *data = realloc(buffer->data, room);
    if (!data) {
        mn_row_pool_let_go(pool, room - buffer->room);
        return false;
    }
    buffer->data = data;
    buffer->room = room;
    return true;
}

bool mn_row_buffer_reserve(struct mn_row_buffer *buffer, struct mn_row_pool *pool, size_t more) {
    size_t end = buffer->count + more, room = buffer->room ? end + end / 4 : end;
    if (end <= buffer->room) return true;
    if (!buffer->is_mapped && grow_in_memory(buffer, pool, room, false)) return true;
    const char *folder = mn_row_pool_folder(pool);
    if (!folder) return false;
    room = buffer->room ? 2 * end : end;
    struct mn_row_buffer larger = {map_file(folder, room), buffer->count, room, true};
    /* To go past the limit for a while is better than to lose the push to a full disk. */
    if (!larger.data) larger = (struct mn_row_buffer){.count = buffer->count};
    if (!larger.data && !grow_in_memory(&larger, pool, room, true)) return false;
    if (buffer->count) memcpy(larger.data, buffer->data, buffer->count);
    mn_row_buffer_release(buffer, pool);
    *buffer = larger;
    return true;
}

bool mn_row_buffer_append(struct mn_row_buffer *buffer, struct mn_row_pool *pool, const void *data,
                          size_t bytes) {
    if (!mn_row_buffer_reserve(buffer, pool, bytes)) return false;
    if (bytes) memcpy(buffer->data + buffer->count, data, bytes);
    buffer->count += bytes;
    mn_row_buffer_rest(buffer);
    return true;
}

void mn_row_buffer_release(struct mn_row_buffer *buffer, struct mn_row_pool *pool) {
    if (buffer->is_mapped) {
        munmap(buffer->data, buffer->room);
    } else if (buffer->data) {
        free(buffer->data);
        mn_row_pool_let_go(pool, buffer->room);
    }
    *buffer = (struct mn_row_buffer){0};
}

void mn_row_buffer_rest(const struct mn_row_buffer *buffer) {
    if (buffer->is_mapped) mn_shared_pages_rest(buffer->data, buffer->room);
}

void mn_shared_pages_rest(const void *start, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), lead = -(uintptr_t)start % page;
    if (lead + page <= bytes)
        madvise((char *)start + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}
