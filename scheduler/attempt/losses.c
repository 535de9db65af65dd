#include "scheduler/attempt/losses.h"

#include "lib/base/memory.h"

enum {
    JITTER_MS = 5000,
    /* Machines that are restarted every night also end tasks of one age. */
    LONG_LIFE_MS = 6 * 3600 * 1000,
};

static bool is_much_longer(uint64_t life_ms, uint64_t other_ms) {
    return life_ms > MN_MIN(2 * other_ms + JITTER_MS, LONG_LIFE_MS);
}

static uint64_t life_of(uint64_t started_ms, uint64_t seen_ms) {
    return seen_ms - MN_MIN(seen_ms, started_ms);
}

void mn_losses_add(struct mn_losses *losses, uint64_t started_ms, uint64_t seen_ms,
                   uint64_t now_ms) {
    /* Only a replacement's loss is a repeat, so a rack that fails counts once. */
    if (started_ms < losses->latest_ms) return;
    uint64_t life_ms = life_of(started_ms, seen_ms);
    if (is_much_longer(life_ms, losses->life_ms) || is_much_longer(losses->life_ms, life_ms))
        losses->streak = 0;
    losses->streak++;
    losses->life_ms = life_ms;
    losses->latest_ms = now_ms;
}

void mn_losses_see_task(struct mn_losses *losses, uint64_t started_ms, uint64_t seen_ms) {
    if (started_ms >= losses->latest_ms &&
        is_much_longer(life_of(started_ms, seen_ms), losses->life_ms))
        losses->streak = 0;
}

void mn_losses_see_progress(struct mn_losses *losses, uint64_t iteration, float progress) {
    if (iteration > losses->iteration || progress > losses->progress) losses->streak = 0;
    losses->iteration = MN_MAX(losses->iteration, iteration);
    losses->progress = MN_MAX(losses->progress, progress);
}
