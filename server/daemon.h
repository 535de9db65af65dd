/* The server's shell: sockets, the disk, signals and the clock. */
#pragma once

#include <stddef.h>

#include "lib/node/lifecycle.h"

struct mn_server_options {
    const struct mn_cluster *cluster;
    const char *state_folder; /* NULL: it keeps no checkpoints, and all rows in memory */
    const char *listen;       /* NULL: the interface that reaches the scheduler, and any port */
    const char *advertise;    /* NULL: where it listens */
    size_t memory_bytes;      /* 0: all that the host has */
    size_t row_memory_bytes;  /* of that, for rows that can go to the disk; 0: all that is free */
    bool quiet;
    struct mn_lifecycle *lifecycle;
};

/* Runs until its lifecycle says to stop. */
int mn_server_run(const struct mn_server_options *options, struct mn_error *err);
