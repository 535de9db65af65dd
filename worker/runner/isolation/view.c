#include "worker/runner/isolation/view.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "worker/runner/isolation/secrets.h"

static bool is_entered;

const char *mn_task_enter(void) {
    /* A user's command has no MONSOON_HANDOFF, so a `monsoon train` that it runs is left alone. */
    const char *origin = getenv("MONSOON_ORIGIN"), *output = getenv("MONSOON_OUTPUT");
    if (!origin || !output || !getenv("MONSOON_HANDOFF")) return NULL;
    mn_path_stand_in(origin, MN_SHIPPED_ROOT);
    mn_conceal_secret_variables();
    is_entered = true;
    return output;
}

bool mn_task_is_entered(void) {
    return is_entered;
}

static int ask_for_delivery(char is_last, struct mn_error *err) {
    if (!is_entered) return MN_OK;
    struct mn_error outcome = {0};
    ssize_t got = send(MN_DELIVERY_FD, &is_last, 1, MSG_NOSIGNAL);
    /* The runner waits for as long as the job lives, and ends this process when it does not. */
    if (got == 1)
        while ((got = read(MN_DELIVERY_FD, &outcome, sizeof outcome)) < 0 && errno == EINTR)
            continue;
    if (got != sizeof outcome) return mn_fail(err, MN_EIO, "the task's runner is gone");
    if (outcome.code != MN_OK) *err = outcome;
    return outcome.code;
}

int mn_task_deliver(struct mn_error *err) {
    return ask_for_delivery(0, err);
}

int mn_task_deliver_last(struct mn_error *err) {
    return ask_for_delivery(1, err);
}

const char *mn_task_handoff_folder(void) {
    return is_entered && getenv("MONSOON_STEPS") ? getenv("MONSOON_HANDOFF") : NULL;
}
