#include "kernels/cpu/team.h"

#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

enum {
    LEAST_SHARE_FLOATS = 1 << 14,
    /* Waking a sleeper takes tens of microseconds, so an idle helper first looks for work for this
     * long, yielding its core to anything else that wants it. */
    HELPER_PATIENCE_US = 400,
    /* The caller does not yield, since it could lose the core for a whole time slice. */
    CALLER_PATIENCE_US = 150,
    LINE_BYTES = 64,
};

/* A thread takes its own shares from the front, so that it tends to find in its cache what it wrote
 * in the op before, and then others' from the back. */
struct member {
    _Atomic uint64_t shares; /* the first in the high half, and the end in the low */
    struct mn_team *team;
    pthread_t thread;
    bool is_started;
    char padding[LINE_BYTES];
};

struct mn_team {
    int size;
    struct member *members;

    /* Read only by a thread that holds a share, and so cannot change under it. */
    mn_share_function *run;
    const void *context;
    int64_t count;
    int share_count;

    char padding[LINE_BYTES];
    atomic_int round, sleeping_helpers;
    atomic_bool is_closing;
    char more_padding[LINE_BYTES];
    atomic_int unfinished;
    atomic_bool caller_sleeps;
};

static void sleep_while(atomic_int *word, int value) {
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

static void wake(atomic_int *word, int threads) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, threads, NULL, NULL, 0);
}

static void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* Returns -1 if the member has none left. */
static int take_share(struct member *member, bool from_front) {
    uint64_t shares = member->shares, rest;
    uint32_t first, end;
    do {
        first = (uint32_t)(shares >> 32), end = (uint32_t)shares;
        if (first == end) return -1;
        rest = from_front ? shares + (UINT64_C(1) << 32) : shares - 1;
    } while (!atomic_compare_exchange_weak(&member->shares, &shares, rest));
    return (int)(from_front ? first : end - 1);
}

static struct mn_share share_at(int64_t count, int shares, int index, int thread) {
    return (struct mn_share){count * index / shares, count * (index + 1) / shares, index, thread};
}

static void work(struct mn_team *team, int thread) {
    for (int i = 0; i < team->size; i++) {
        struct member *owner = &team->members[(thread + i) % team->size];
        for (int index; (index = take_share(owner, i == 0)) >= 0;) {
            team->run(team->context, share_at(team->count, team->share_count, index, thread));
            if (--team->unfinished == 0 && team->caller_sleeps) wake(&team->unfinished, 1);
        }
    }
}

static void await_round(struct mn_team *team, int seen) {
    for (int64_t end_us = mn_now_us() + HELPER_PATIENCE_US; mn_now_us() < end_us; sched_yield())
        if (team->round != seen) return;
    team->sleeping_helpers++;
    sleep_while(&team->round, seen);
    team->sleeping_helpers--;
}

static void *help(void *context) {
    struct member *member = context;
    struct mn_team *team = member->team;
    omp_set_num_threads(1); /* for oneDNN */
    for (;;) {
        int round = team->round;
        if (team->is_closing) return NULL;
        work(team, (int)(member - team->members));
        await_round(team, round);
    }
}

static void await_shares(struct mn_team *team) {
    if (team->unfinished == 0) return;
    for (int64_t end_us = mn_now_us() + CALLER_PATIENCE_US; mn_now_us() < end_us; relax())
        if (team->unfinished == 0) return;
    team->caller_sleeps = true;
    for (int left; (left = team->unfinished) != 0;) sleep_while(&team->unfinished, left);
    team->caller_sleeps = false;
}

void mn_team_divide(struct mn_team *team, int64_t count, int shares, mn_share_function *run,
                    const void *context) {
    shares = (int)MN_MIN(shares, count);
    if (shares <= 1 || team->size == 1) {
        for (int i = 0; i < shares; i++) run(context, share_at(count, shares, i, 0));
        return;
    }
    team->run = run;
    team->context = context;
    team->count = count;
    team->unfinished = team->share_count = shares;
    for (int i = 0; i < team->size; i++) {
        struct mn_share own = share_at(shares, team->size, i, i);
        team->members[i].shares = (uint64_t)own.first << 32 | (uint64_t)own.end;
    }
    team->round++;
    if (team->sleeping_helpers) wake(&team->round, shares - 1);
    work(team, 0);
    await_shares(team);
}

int mn_shares_for(int threads, int64_t floats) {
    int64_t most = threads == 1 ? 1 : (int64_t)threads * MN_SHARES_PER_THREAD;
    return (int)MN_MAX(MN_MIN(floats / LEAST_SHARE_FLOATS, most), 1);
}

/* A helper that cannot start only leaves its shares to the others. */
struct mn_team *mn_team_new(int threads) {
    struct mn_team *team = mn_alloc(1, sizeof *team);
    team->size = threads;
    team->members = mn_alloc((size_t)threads, sizeof *team->members);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int i = 1; i < threads; i++) {
        struct member *member = &team->members[i];
        member->team = team;
        member->is_started = pthread_create(&member->thread, NULL, help, member) == 0;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team;
}

void mn_team_free(struct mn_team *team) {
    if (!team) return;
    team->is_closing = true;
    team->round++;
    wake(&team->round, INT_MAX);
    for (int i = 1; i < team->size; i++)
        if (team->members[i].is_started) pthread_join(team->members[i].thread, NULL);
    free(team->members);
    free(team);
}
