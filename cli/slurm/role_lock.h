/* A role is a duty that one rank at a time has: to run the scheduler, or one of the servers. It
 * starts with its home rank, and passes to a standby when its holder dies.
 *
 * The holder locks the role's file and keeps changing what it says. A standby takes over only if
 * the lock is free and the file has stood still. Either would do on a good file system: the lock
 * keeps a holder that is only slow, and the beat covers file systems whose locks end at the node.
 * Of several standbys, the one wins that makes the claim named after the last beat. */
#pragma once

#include "cli/slurm/rendezvous.h"

enum { MN_BEAT_BYTES = 32 };

struct mn_role_lock {
    uint32_t index, home;
    int lock_fd; /* -1 unless we hold it */
    char beat[MN_BEAT_BYTES];
    uint64_t beat_count;
    int64_t changed_ms;
};

struct mn_role_lock mn_role_lock_start(uint32_t index, uint32_t home);

/* Call often. Returns whether this rank holds the role now. */
bool mn_role_lock_tend(struct mn_role_lock *role, const struct mn_rendezvous *rendezvous);

/* Opens and locks a file; or gives -1 if another process has it locked. */
int mn_try_lock(struct mn_rendezvous_path path);
