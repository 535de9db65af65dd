#include "cli/interrupt.h"

#include <signal.h>

#include "lib/base/memory.h"

static volatile sig_atomic_t was_interrupted;

static void on_interrupt(int number) {
    (void)number;
    was_interrupted = true;
}

/* The handler runs once, so a second signal ends a command that is stuck. */
void mn_catch_interrupts(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < MN_COUNT(signals); i++) {
        struct sigaction ours = {.sa_handler = on_interrupt, .sa_flags = SA_RESETHAND}, before;
        sigaction(signals[i], NULL, &before);
        if (before.sa_handler != SIG_IGN) sigaction(signals[i], &ours, NULL);
    }
}

bool mn_was_interrupted(void) {
    return was_interrupted;
}
