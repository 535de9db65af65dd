#include "cli/slurm/role_lock.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum { STANDBYS = 8 /* so that a large step does not swamp the file system */, BEAT_MS = 250 };

struct mn_role_lock mn_role_lock_start(uint32_t index, uint32_t home) {
    return (struct mn_role_lock){index, home, .lock_fd = -1, .changed_ms = mn_now_ms()};
}

int mn_try_lock(struct mn_rendezvous_path path) {
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return fd;
    close(fd);
    return -1;
}

/* They are spread evenly over the ranks, and so over the nodes. */
static bool is_standby(const struct mn_role_lock *role, const struct mn_allocation *allocation) {
    uint32_t distance = (allocation->rank + allocation->ranks - role->home) % allocation->ranks;
    return distance % MN_MAX(allocation->ranks / STANDBYS, 1) == 0;
}

/* NFS shows a change only to whoever opens the file after the writer has closed it. */
static bool read_beat(const char *path, char beat[MN_BEAT_BYTES]) {
    memset(beat, 0, MN_BEAT_BYTES);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return errno == ENOENT;
    bool is_read = read(fd, beat, MN_BEAT_BYTES - 1) >= 0;
    close(fd);
    return is_read;
}

static void write_beat(struct mn_role_lock *role, const char *path, uint32_t rank) {
    char beat[MN_BEAT_BYTES] = "";
    snprintf(beat, sizeof beat, "%" PRIu32 "-%" PRIu64, rank, ++role->beat_count);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd >= 0 && write(fd, beat, sizeof beat) == sizeof beat)
        memcpy(role->beat, beat, sizeof beat);
    if (fd >= 0) close(fd);
    role->changed_ms = mn_now_ms();
}

static void let_go(struct mn_role_lock *role) {
    if (role->lock_fd >= 0) close(role->lock_fd);
    role->lock_fd = -1;
}

bool mn_role_lock_tend(struct mn_role_lock *role, const struct mn_rendezvous *rendezvous) {
    const struct mn_allocation *allocation = &rendezvous->allocation;
    if (!is_standby(role, allocation)) return false;
    struct mn_rendezvous_path path = mn_rendezvous_path(rendezvous, "role-%" PRIu32, role->index);
    char beat[MN_BEAT_BYTES];
    if (!read_beat(path.text, beat)) return role->lock_fd >= 0;
    if (strcmp(beat, role->beat) != 0) {
        let_go(role);
        memcpy(role->beat, beat, sizeof beat);
        role->changed_ms = mn_now_ms();
    }
    int64_t still_ms = mn_now_ms() - role->changed_ms;
    if (role->lock_fd >= 0) {
        if (still_ms >= BEAT_MS) write_beat(role, path.text, allocation->rank);
        return true;
    }
    bool is_ours = !*beat && allocation->rank == role->home;
    if (!is_ours && still_ms < rendezvous->timeout_s * 1000 / 2) return false;
    role->lock_fd = mn_try_lock(path);
    if (role->lock_fd >= 0 && mn_rendezvous_mark(mn_rendezvous_path(
                                  rendezvous, "claim-%" PRIu32 "-%s", role->index, beat)))
        write_beat(role, path.text, allocation->rank);
    else
        let_go(role);
    return role->lock_fd >= 0;
}
