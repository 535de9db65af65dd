/* Child processes that cannot outlive their parent, and signals as a descriptor. */
#pragma once

#include <stdbool.h>
#include <sys/syscall.h>
#include <sys/types.h>

#include "lib/base/error.h"

/* The headers that go with glibc 2.28 lack these. They are the same on every architecture. */
#ifndef SYS_pidfd_send_signal
#define SYS_pidfd_send_signal 424
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_close_range
#define SYS_close_range 436
#endif

struct mn_process_spec {
    const char *program;          /* found on its PATH; NULL for this very program */
    const char *const *arguments; /* from argv[0], ending with NULL */
    const char *const
        *variables;          /* NAME=VALUE or, to remove one, NAME; NULL ends or stands for it */
    const char *folder;      /* may be NULL */
    int orphan_signal;       /* what the child gets when the calling thread ends */
    const int *descriptors;  /* become the child's 0, 1, 2 and so on; -1 for the usual */
    size_t descriptor_count; /* MN_MAX_DESCRIPTORS at most */
    bool ignores_sigterm;
    bool (*prepare)(void); /* may be NULL; runs in the child, allocates nothing, and sets errno */
};
enum { MN_MAX_DESCRIPTORS = 8 };

/* The child leads a process group of its own, so a terminal's Ctrl-C reaches only the parent. */
int mn_process_start(const struct mn_process_spec *spec, pid_t *pid, struct mn_error *err);

/* For root, before it starts a thread: becomes that user for good, with their main group alone
 * and their HOME. The user's other processes still cannot read this one's memory. */
int mn_become_user(uid_t user, struct mn_error *err);

/* Blocks SIGINT, SIGTERM and SIGHUP (unless that is ignored, as under nohup), and SIGCHLD if asked,
 * and gives a descriptor to read them from. Call it before starting any thread. */
int mn_signals_open(bool children, int *fd, struct mn_error *err);

/* The next pending signal, or 0. */
int mn_signals_next(int fd);

/* The cores that this process may run on, or its control group's CPU quota if that is less. */
int mn_core_count(void);

/* Raises the soft limit on open files to the hard one. Processes that are started later get the
 * limit that this one had before, since a program that uses select() breaks beyond it. */
void mn_raise_descriptor_limit(void);
