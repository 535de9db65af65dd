/* Monotonic time, for shells. A core gets the time as an argument instead. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MN_NEVER INT64_MAX

static inline int64_t mn_now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline int64_t mn_now_ms(void) {
    return mn_now_us() / 1000;
}
