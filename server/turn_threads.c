#include "server/turn_threads.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"

struct mn_turn_threads {
    int event_fd;
    pthread_t *threads;
    size_t thread_count, turn_count; /* those that are out */

    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct mn_turn *waiting, *finished;
    bool is_closing;
};

int mn_turn_threads_new(struct mn_turn_threads **out, struct mn_error *err) {
    int event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (event_fd < 0) return mn_fail_errno(err, "cannot make a descriptor for the disk's threads");
    struct mn_turn_threads *threads = *out = mn_alloc(1, sizeof *threads);
    threads->event_fd = event_fd;
    pthread_mutex_init(&threads->lock, NULL);
    pthread_cond_init(&threads->wake, NULL);
    return MN_OK;
}

void mn_turn_threads_free(struct mn_turn_threads *threads) {
    if (!threads) return;
    pthread_mutex_lock(&threads->lock);
    threads->is_closing = true;
    pthread_cond_broadcast(&threads->wake);
    pthread_mutex_unlock(&threads->lock);
    for (size_t i = 0; i < threads->thread_count; i++) pthread_join(threads->threads[i], NULL);
    close(threads->event_fd);
    free(threads->threads);
    free(threads);
}

static void append(struct mn_turn_threads *threads, struct mn_turn **list, struct mn_turn *turn) {
    pthread_mutex_lock(&threads->lock);
    while (*list) list = &(*list)->next;
    turn->next = NULL;
    *list = turn;
    pthread_mutex_unlock(&threads->lock);
}

static void run(struct mn_turn_threads *threads, struct mn_turn *turn) {
    mn_turn_run(turn);
    append(threads, &threads->finished, turn);
    eventfd_write(threads->event_fd, 1);
}

static void *work(void *context) {
    struct mn_turn_threads *threads = context;
    mn_flush_subnormals();
    pthread_mutex_lock(&threads->lock);
    while (!threads->is_closing) {
        struct mn_turn *turn = threads->waiting;
        if (!turn) {
            pthread_cond_wait(&threads->wake, &threads->lock);
            continue;
        }
        threads->waiting = turn->next;
        pthread_mutex_unlock(&threads->lock);
        run(threads, turn);
        pthread_mutex_lock(&threads->lock);
    }
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

void mn_turn_threads_submit(struct mn_turn_threads *threads, struct mn_turn *turn) {
    pthread_t thread;
    if (++threads->turn_count > threads->thread_count &&
        pthread_create(&thread, NULL, work, threads) == 0)
        MN_APPEND(threads->threads, threads->thread_count, thread);
    if (threads->thread_count == 0) { /* slow for the other jobs, but right */
        run(threads, turn);
        return;
    }
    append(threads, &threads->waiting, turn);
    pthread_cond_signal(&threads->wake);
}

int mn_turn_threads_fd(const struct mn_turn_threads *threads) {
    return threads->event_fd;
}

struct mn_turn *mn_turn_threads_collect(struct mn_turn_threads *threads) {
    pthread_mutex_lock(&threads->lock);
    struct mn_turn *turn = threads->finished;
    if (turn) threads->finished = turn->next;
    if (!turn) eventfd_read(threads->event_fd, &(eventfd_t){0});
    pthread_mutex_unlock(&threads->lock);
    threads->turn_count -= turn != NULL;
    return turn;
}
