/* A post is a duty that one rank at a time has: to run the scheduler, or one of the servers. It
 * starts with its home rank, and passes to a deputy when its holder dies.
 *
 * The holder locks the post's file and keeps changing what it says. A deputy takes over only if the
 * lock is free and the file has stood still. Either would do on a good file system: the lock keeps
 * a holder that is only slow, and the beat covers file systems whose locks end at the node. Of
 * several deputies, the one wins that makes the claim named after the last beat. */
#pragma once

#include "cli/slurm/meeting.h"

enum { MN_BEAT_BYTES = 32 };

struct mn_post {
    uint32_t index, home;
    int lock_fd; /* -1 unless we hold it */
    char beat[MN_BEAT_BYTES];
    uint64_t beat_count;
    int64_t changed_ms;
};

struct mn_post mn_post_start(uint32_t index, uint32_t home);

/* Call often. Returns whether this rank holds the post now. */
bool mn_post_tend(struct mn_post *post, const struct mn_meeting *meeting);

/* Opens and locks a file; or gives -1 if another process has it locked. */
int mn_post_lock(struct mn_meeting_path path);
