#include "lib/base/background.h"

#include "lib/base/clock.h"

void mn_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool mn_background_start(struct mn_background *background, void *(*run)(void *), void *context) {
    *background = (struct mn_background){.lock = PTHREAD_MUTEX_INITIALIZER};
    mn_condition_init(&background->wake);
    return pthread_create(&background->thread, NULL, run, context) == 0;
}

void mn_background_sleep(struct mn_background *background, int64_t until_ms) {
    struct timespec until = {until_ms / 1000, until_ms % 1000 * 1000000};
    if (until_ms == MN_NEVER)
        pthread_cond_wait(&background->wake, &background->lock);
    else
        pthread_cond_timedwait(&background->wake, &background->lock, &until);
}

void mn_background_stop(struct mn_background *background) {
    pthread_mutex_lock(&background->lock);
    background->is_closing = true;
    pthread_cond_signal(&background->wake);
    pthread_mutex_unlock(&background->lock);
    pthread_join(background->thread, NULL);
}
