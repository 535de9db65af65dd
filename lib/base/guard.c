#include "lib/base/guard.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdbool.h>

#include "lib/base/memory.h"

static const int faults[] = {SIGBUS, SIGSEGV, SIGFPE};
static struct sigaction previous_actions[MN_COUNT(faults)];
static _Thread_local sigjmp_buf *innermost;

void mn_guard_trip(void) {
    if (innermost) siglongjmp(*innermost, 1);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    bool was_sent = info->si_code <= 0;
    if (!was_sent) mn_guard_trip();
    /* Not ours. On return the instruction faults again, for the previous handler. */
    for (size_t i = 0; i < MN_COUNT(faults); i++)
        if (faults[i] == number) sigaction(number, &previous_actions[i], NULL);
    if (was_sent) raise(number);
}

void mn_guard_install(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    /* SA_NODEFER leaves the signal mask alone, so a guard need not save it by a system call. */
    struct sigaction ours = {.sa_sigaction = on_fault,
                             .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < MN_COUNT(faults); i++) {
        struct sigaction found;
        sigaction(faults[i], &ours, &found);
        if (found.sa_sigaction != on_fault) previous_actions[i] = found;
    }
    pthread_mutex_unlock(&lock);
}

int mn_guard_run(mn_guarded *work, void *context, const char *path, struct mn_error *err) {
    sigjmp_buf here, *outer = innermost;
    if (sigsetjmp(here, 0) != 0) {
        innermost = outer;
        return mn_fail(err, MN_EIO, "%s is damaged or truncated: it points outside itself", path);
    }
    innermost = &here;
    int code = work(context, err);
    innermost = outer;
    return code;
}
