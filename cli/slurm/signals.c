#include "cli/slurm/signals.h"

#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/signalfd.h>

#include "lib/base/process.h"

int mn_slurm_open_signals(int *fd, struct mn_error *err) {
    MN_TRY(mn_signals_open(true, fd, err));
    sigset_t set;
    sigprocmask(SIG_BLOCK, NULL, &set);
    sigaddset(&set, SIGUSR1);
    sigaddset(&set, SIGUSR2);
    sigprocmask(SIG_BLOCK, &set, NULL);
    /* Slurm signals every process of a step. A blocked signal reaches us even so. */
    signal(SIGUSR1, SIG_IGN);
    signal(SIGUSR2, SIG_IGN);
    return signalfd(*fd, &set, 0) >= 0 ? MN_OK : mn_fail_errno(err, "cannot watch for signals");
}

bool mn_slurm_await_signal(int fd, int64_t wait_ms) {
    poll(&(struct pollfd){fd, POLLIN, 0}, 1, (int)wait_ms);
    bool is_stop = false;
    for (int number; (number = mn_signals_next(fd));) is_stop |= number != SIGCHLD;
    return is_stop;
}
