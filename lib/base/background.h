/* An object's own thread, with the lock over what it shares with the object's callers. The thread
 * sleeps while it has no work, and returns once it has seen `is_closing`. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct mn_background {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool is_closing;
};

/* One whose timed waits go by the monotonic clock. */
void mn_condition_init(pthread_cond_t *condition);

/* Sets up all the fields. Returns whether the thread runs; if not, there is nothing to stop. */
bool mn_background_start(struct mn_background *background, void *(*run)(void *), void *context);

/* For the thread, which has the lock: waits for `wake`, or until that time (which may be MN_NEVER).
 * It may return early. */
void mn_background_sleep(struct mn_background *background, int64_t until_ms);

/* Tells the thread to end, and waits for it. */
void mn_background_stop(struct mn_background *background);
