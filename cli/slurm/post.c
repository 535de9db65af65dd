#include "cli/slurm/post.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum { DEPUTIES = 8 /* so that a large step does not swamp the file system */, BEAT_MS = 250 };

struct mn_post mn_post_start(uint32_t index, uint32_t home) {
    return (struct mn_post){index, home, .lock_fd = -1, .changed_ms = mn_now_ms()};
}

int mn_post_lock(struct mn_meeting_path path) {
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return fd;
    close(fd);
    return -1;
}

/* They are spread evenly over the ranks, and so over the nodes. */
static bool is_deputy(const struct mn_post *post, const struct mn_allocation *allocation) {
    uint32_t distance = (allocation->rank + allocation->ranks - post->home) % allocation->ranks;
    return distance % MN_MAX(allocation->ranks / DEPUTIES, 1) == 0;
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

static void write_beat(struct mn_post *post, const char *path, uint32_t rank) {
    char beat[MN_BEAT_BYTES] = "";
    snprintf(beat, sizeof beat, "%" PRIu32 "-%" PRIu64, rank, ++post->beat_count);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd >= 0 && write(fd, beat, sizeof beat) == sizeof beat)
        memcpy(post->beat, beat, sizeof beat);
    if (fd >= 0) close(fd);
    post->changed_ms = mn_now_ms();
}

static void let_go(struct mn_post *post) {
    if (post->lock_fd >= 0) close(post->lock_fd);
    post->lock_fd = -1;
}

bool mn_post_tend(struct mn_post *post, const struct mn_meeting *meeting) {
    const struct mn_allocation *allocation = &meeting->allocation;
    if (!is_deputy(post, allocation)) return false;
    struct mn_meeting_path path = mn_meeting_path(meeting, "post-%" PRIu32, post->index);
    char beat[MN_BEAT_BYTES];
    if (!read_beat(path.text, beat)) return post->lock_fd >= 0;
    if (strcmp(beat, post->beat) != 0) {
        let_go(post);
        memcpy(post->beat, beat, sizeof beat);
        post->changed_ms = mn_now_ms();
    }
    int64_t still_ms = mn_now_ms() - post->changed_ms;
    if (post->lock_fd >= 0) {
        if (still_ms >= BEAT_MS) write_beat(post, path.text, allocation->rank);
        return true;
    }
    bool is_ours = !*beat && allocation->rank == post->home;
    if (!is_ours && still_ms < meeting->timeout_s * 1000 / 2) return false;
    post->lock_fd = mn_post_lock(path);
    if (post->lock_fd >= 0 &&
        mn_meeting_mark(mn_meeting_path(meeting, "claim-%" PRIu32 "-%s", post->index, beat)))
        write_beat(post, path.text, allocation->rank);
    else
        let_go(post);
    return post->lock_fd >= 0;
}
