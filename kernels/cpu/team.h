/* The threads of a CPU device. Work is cut into shares that follow from its size alone, and any
 * thread may take any share. The caller thus never waits for a thread that has not begun, as an
 * OpenMP barrier would whenever another process has that thread's core. */
#pragma once

#include <stdint.h>

struct mn_team;

/* The caller is one of the threads. */
struct mn_team *mn_team_new(int threads);
void mn_team_free(struct mn_team *team); /* accepts NULL */

struct mn_share {
    int64_t first, end;
    int index;  /* among the shares; partial sums belong to this, for the same bits in every run */
    int thread; /* that runs it; for scratch space only */
};

typedef void mn_share_function(const void *context, struct mn_share share);

/* Cuts `count` items into `shares` even shares, or `count` if that is less, and returns when all
 * have been run. */
void mn_team_divide(struct mn_team *team, int64_t count, int shares, mn_share_function *run,
                    const void *context);

/* How many shares suit a light pass over this many floats. */
int mn_shares_for(int threads, int64_t floats);

enum { MN_SHARES_PER_THREAD = 8 };
