/* The threads that run shards' turns: as many as there have been turns at once, so that no job
 * waits for another's reads. */
#pragma once

#include "server/turn.h"

struct mn_turn_threads;

int mn_turn_threads_new(struct mn_turn_threads **out, struct mn_error *err);

/* Waits for the turns that have begun. All stay the core's. */
void mn_turn_threads_free(struct mn_turn_threads *threads);

void mn_turn_threads_submit(struct mn_turn_threads *threads, struct mn_turn *turn);

/* The descriptor is readable while this may return a finished turn, rather than NULL. */
int mn_turn_threads_fd(const struct mn_turn_threads *threads);
struct mn_turn *mn_turn_threads_collect(struct mn_turn_threads *threads);
