#include "lib/transport/region.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/memory.h"

#define REGION_NAME "monsoon-region"

/* The token's page, the gradients, then the weights. */
enum { PAGE_BYTES = 4096, PULSE_BYTES = 16 << 20 };

static size_t area_bytes(size_t count) {
    return mn_round_up(count * sizeof(float), PAGE_BYTES);
}

static size_t total_bytes(size_t count) {
    return PAGE_BYTES + 2 * area_bytes(count);
}

static struct mn_region *map(int fd, size_t count) {
    uint8_t *base = mmap(NULL, total_bytes(count), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return NULL;
    madvise(base, total_bytes(count), MADV_HUGEPAGE);
    struct mn_region *region = mn_alloc(1, sizeof *region);
    *region = (struct mn_region){.gradients = (float *)(base + PAGE_BYTES),
                                 .weights = (float *)(base + PAGE_BYTES + area_bytes(count)),
                                 .count = count,
                                 .fd = -1,
                                 .token = base};
    return region;
}

/* Returns -1 on failure. Sealed, since a server would get SIGBUS from a region that shrank. */
static int make_memory(size_t count) {
    int fd = memfd_create(REGION_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    uint8_t token[MN_REGION_TOKEN_BYTES];
    if (fd >= 0 && ftruncate(fd, (off_t)total_bytes(count)) == 0 &&
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 &&
        getrandom(token, sizeof token, 0) == sizeof token &&
        pwrite(fd, token, sizeof token, 0) == sizeof token)
        return fd;
    if (fd >= 0) close(fd);
    return -1;
}

static int fail_to_map(int fd, size_t count, struct mn_error *err) {
    mn_error_set_errno(err, "cannot map %.1f MB for weights and gradients",
                       (double)total_bytes(count) / 1e6);
    if (fd >= 0) close(fd);
    return MN_EIO;
}

int mn_region_new(size_t count, struct mn_region **out, struct mn_error *err) {
    int fd = make_memory(count);
    *out = fd >= 0 ? map(fd, count) : NULL;
    if (!*out) return fail_to_map(fd, count, err);
    (*out)->fd = fd;
    return MN_OK;
}

/* Copies the bytes from `at` to `end`. Pages that were never touched stay so. With `moves` it frees
 * each piece behind it, so that the next can reuse those pages. */
static bool copy_range(const struct mn_region *region, int fd, off_t at, off_t end, bool moves) {
    while ((at = lseek(region->fd, at, SEEK_DATA)) >= 0 && at < end) {
        for (off_t hole = MN_MIN(lseek(region->fd, at, SEEK_HOLE), end); at < hole;) {
            ssize_t written =
                pwrite(fd, region->token + at, (size_t)MN_MIN(hole - at, PULSE_BYTES), at);
            if (written <= 0) return false;
            if (moves)
                fallocate(region->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, written);
            if (written == PULSE_BYTES && region->pulse) region->pulse(region->pulse_context);
            at += written;
        }
    }
    return at >= 0 || errno == ENXIO;
}

/* What no server writes needs only one pass. A server that could still read it in the old pages is
 * of an earlier generation, whose work no longer counts. */
static bool copy_when_still(const struct mn_region *region, int fd, bool moves) {
    off_t written =
        (off_t)(PAGE_BYTES + region->own_count * sizeof(float) / PAGE_BYTES * PAGE_BYTES);
    off_t end = (off_t)total_bytes(region->count);
    if (region->watched_bytes == 0) return copy_range(region, fd, PAGE_BYTES, end, moves);
    bool is_copied = copy_range(region, fd, PAGE_BYTES, written, moves);
    for (bool has_changed = true; is_copied && has_changed;) {
        void *before = mn_copy_bytes(region->watched, region->watched_bytes);
        is_copied = copy_range(region, fd, written, end, false);
        has_changed = memcmp(before, region->watched, region->watched_bytes) != 0;
        free(before);
    }
    return is_copied;
}

int mn_region_renew(struct mn_region *region, bool keeps_gradients, struct mn_error *err) {
    int fd = make_memory(region->count);
    if (fd < 0 || !copy_when_still(region, fd, !keeps_gradients) ||
        mmap(region->token, total_bytes(region->count), PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
        return fail_to_map(fd, region->count, err);
    close(region->fd);
    region->fd = fd;
    return MN_OK;
}

struct mn_region *mn_region_open(uint32_t pid, uint32_t descriptor, const uint8_t *token,
                                 size_t count) {
    static const char expected[] = "/memfd:" REGION_NAME;
    char path[64], target[sizeof expected - 1];
    snprintf(path, sizeof path, "/proc/%u/fd/%u", pid, descriptor);
    /* From another host the pid is some stranger's here, whose files must not even be opened. */
    if (readlink(path, target, sizeof target) != sizeof target ||
        memcmp(target, expected, sizeof target) != 0)
        return NULL;
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return NULL;
    struct stat info;
    uint8_t found[MN_REGION_TOKEN_BYTES];
    int seals = fcntl(fd, F_GET_SEALS);
    bool genuine = seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(fd, &info) == 0 &&
                   (size_t)info.st_size == total_bytes(count) &&
                   pread(fd, found, sizeof found, 0) == sizeof found &&
                   sodium_memcmp(found, token, sizeof found) == 0;
    struct mn_region *region = genuine ? map(fd, count) : NULL;
    close(fd);
    return region;
}

struct mn_region *mn_region_share(struct mn_region *region) {
    region->sharers++;
    return region;
}

void mn_region_free(struct mn_region *region) {
    if (!region || region->sharers-- > 0) return;
    munmap(region->token, total_bytes(region->count));
    if (region->fd >= 0) close(region->fd);
    free(region);
}
