#include "worker/engine/data/prefetcher.h"

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>

#include "lib/base/memory.h"

enum slot_state { FREE, WANTED, FILLING, FILLED, TAKEN };

struct slot {
    enum slot_state state;
    uint64_t batch;
    uint64_t turn; /* the order of the hints */
    int code;
    struct mn_error error;
};

struct mn_prefetcher {
    mn_prefetch_fill *fill;
    void *context;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct slot slots[MN_PREFETCH_SLOTS];
    uint64_t turns;
    bool is_filling, is_paused, is_stopping;
};

static struct slot *slots_end(struct mn_prefetcher *prefetcher) {
    return prefetcher->slots + MN_PREFETCH_SLOTS;
}

static struct slot *oldest(struct mn_prefetcher *prefetcher, enum slot_state state) {
    struct slot *found = NULL;
    for (struct slot *slot = prefetcher->slots; slot < slots_end(prefetcher); slot++)
        if (slot->state == state && (!found || slot->turn < found->turn)) found = slot;
    return found;
}

/* The lowest, so that the memory of slots that are never needed stays untouched. */
static struct slot *claim(struct mn_prefetcher *prefetcher, uint64_t batch) {
    for (struct slot *slot = prefetcher->slots; slot < slots_end(prefetcher); slot++) {
        if (slot->state != FREE) continue;
        slot->state = WANTED;
        slot->batch = batch;
        slot->turn = ++prefetcher->turns;
        return slot;
    }
    return NULL;
}

static struct slot *holding(struct mn_prefetcher *prefetcher, uint64_t batch) {
    for (struct slot *slot = prefetcher->slots; slot < slots_end(prefetcher); slot++)
        if (slot->state != FREE && slot->batch == batch) return slot;
    return NULL;
}

/* Called with the lock, which it gives up meanwhile. */
static void fill_slot(struct mn_prefetcher *prefetcher, struct slot *slot) {
    slot->state = FILLING;
    prefetcher->is_filling = true;
    pthread_mutex_unlock(&prefetcher->lock);
    slot->code = prefetcher->fill(prefetcher->context, (size_t)(slot - prefetcher->slots),
                                  slot->batch, &slot->error);
    pthread_mutex_lock(&prefetcher->lock);
    slot->state = FILLED;
    prefetcher->is_filling = false;
    pthread_cond_broadcast(&prefetcher->changed);
}

static void *run(void *argument) {
    struct mn_prefetcher *prefetcher = argument;
    pthread_mutex_lock(&prefetcher->lock);
    while (!prefetcher->is_stopping) {
        struct slot *slot = oldest(prefetcher, WANTED);
        if (slot && !prefetcher->is_filling && !prefetcher->is_paused)
            fill_slot(prefetcher, slot);
        else
            pthread_cond_wait(&prefetcher->changed, &prefetcher->lock);
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return NULL;
}

/* The thread takes no signal but its own faults. If it cannot start, takes do the filling. */
static void start_thread(struct mn_prefetcher *prefetcher) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    prefetcher->has_thread = pthread_create(&prefetcher->thread, NULL, run, prefetcher) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct mn_prefetcher *mn_prefetcher_new(mn_prefetch_fill *fill, void *context) {
    struct mn_prefetcher *prefetcher = mn_alloc(1, sizeof *prefetcher);
    prefetcher->fill = fill;
    prefetcher->context = context;
    pthread_mutex_init(&prefetcher->lock, NULL);
    pthread_cond_init(&prefetcher->changed, NULL);
    return prefetcher;
}

void mn_prefetcher_free(struct mn_prefetcher *prefetcher) {
    if (!prefetcher) return;
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->is_stopping = true;
    pthread_cond_broadcast(&prefetcher->changed);
    pthread_mutex_unlock(&prefetcher->lock);
    if (prefetcher->has_thread) pthread_join(prefetcher->thread, NULL);
    pthread_cond_destroy(&prefetcher->changed);
    pthread_mutex_destroy(&prefetcher->lock);
    free(prefetcher);
}

void mn_prefetcher_hint(struct mn_prefetcher *prefetcher, uint64_t batch) {
    if (!prefetcher->has_thread) start_thread(prefetcher);
    pthread_mutex_lock(&prefetcher->lock);
    bool is_new = !holding(prefetcher, batch) && claim(prefetcher, batch);
    pthread_mutex_unlock(&prefetcher->lock);
    if (is_new) pthread_cond_broadcast(&prefetcher->changed);
}

/* Frees the slot last taken, and the hints that the caller has passed over. A batch that had no
 * hint passes over none, unless they fill the other slots and so may be keeping new hints out. */
static void make_room(struct mn_prefetcher *prefetcher, const struct slot *wanted) {
    uint64_t first_kept = wanted ? wanted->turn : (oldest(prefetcher, FREE) ? 0 : UINT64_MAX);
    for (struct slot *slot = prefetcher->slots; slot < slots_end(prefetcher); slot++)
        if (slot != wanted && slot->state != FILLING &&
            (slot->state == TAKEN || slot->turn < first_kept))
            slot->state = FREE;
}

int mn_prefetcher_take(struct mn_prefetcher *prefetcher, uint64_t batch, size_t *slot_index,
                       struct mn_error *err) {
    pthread_mutex_lock(&prefetcher->lock);
    struct slot *slot = holding(prefetcher, batch);
    make_room(prefetcher, slot);
    if (!slot) slot = claim(prefetcher, batch);
    prefetcher->is_paused = true; /* so that this batch is next */
    while (slot->state == WANTED || slot->state == FILLING) {
        if (prefetcher->is_filling)
            pthread_cond_wait(&prefetcher->changed, &prefetcher->lock);
        else
            fill_slot(prefetcher, slot);
    }
    prefetcher->is_paused = false;
    int code = slot->code;
    if (code != MN_OK) *err = slot->error;
    slot->state = code == MN_OK ? TAKEN : FREE;
    *slot_index = (size_t)(slot - prefetcher->slots);
    if (oldest(prefetcher, WANTED)) pthread_cond_broadcast(&prefetcher->changed);
    pthread_mutex_unlock(&prefetcher->lock);
    return code;
}

void mn_prefetcher_pause(struct mn_prefetcher *prefetcher) {
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->is_paused = true;
    while (prefetcher->is_filling) pthread_cond_wait(&prefetcher->changed, &prefetcher->lock);
    pthread_mutex_unlock(&prefetcher->lock);
}

void mn_prefetcher_resume(struct mn_prefetcher *prefetcher) {
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->is_paused = false;
    if (oldest(prefetcher, WANTED)) pthread_cond_broadcast(&prefetcher->changed);
    pthread_mutex_unlock(&prefetcher->lock);
}
