#include "cli/caffe/inference_team.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/interrupt.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "worker/engine/inference/relay.h"

enum { TRIES_PER_BATCH = 3, PIPE_BYTES = 1 << 20 };

struct member {
    pid_t pid;
    FILE *results;
};

struct mn_inference_team {
    const struct mn_inference_flags *flags;
    uint32_t size;
    struct member members[];
};

static int start_member(struct mn_inference_team *team, uint64_t batch, struct mn_error *err) {
    uint32_t rank = (uint32_t)(batch % team->size);
    struct member *member = &team->members[rank];
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot make a pipe");
    fcntl(ends[1], F_SETFD, 0);
    fcntl(ends[1], F_SETPIPE_SZ, PIPE_BYTES);
    member->results = fdopen(ends[0], "r");

    char *own[] = {mn_format("--relay-fd=%d", ends[1]), mn_format("--first-batch=%" PRIu64, batch)};
    char *variables[] = {mn_format("MONSOON_RANK=%" PRIu32, rank),
                         mn_format("MONSOON_LOCAL_RANK=%" PRIu32, rank),
                         mn_format("MONSOON_WORKERS=%" PRIu32, team->size), NULL};
    struct mn_words arguments = {0};
    mn_words_add(&arguments, "monsoon");
    mn_words_add(&arguments, mn_inference_kind_names[team->flags->kind]);
    for (size_t i = 0; i < team->flags->words.count; i++)
        mn_words_add(&arguments, team->flags->words.items[i]);
    mn_words_add(&arguments, "--part=share");
    for (size_t i = 0; i < MN_COUNT(own); i++) mn_words_add(&arguments, own[i]);
    mn_words_add(&arguments, NULL);
    struct mn_process_spec spec = {.arguments = arguments.items,
                                   .variables = (const char *const *)variables,
                                   .orphan_signal = SIGKILL};
    int code = member->results ? mn_process_start(&spec, &member->pid, err)
                               : mn_fail_errno(err, "cannot read a pipe");
    close(ends[1]);
    for (size_t i = 0; i < MN_COUNT(own); i++) free(own[i]);
    for (size_t i = 0; i < MN_COUNT(variables); i++) free(variables[i]);
    free(arguments.items);
    return code;
}

/* Returns the status with which it ended. */
static int stop_member(struct member *member) {
    int status = 0;
    if (member->pid) {
        kill(member->pid, SIGKILL);
        waitpid(member->pid, &status, 0);
    }
    if (member->results) fclose(member->results);
    *member = (struct member){0};
    return status;
}

int mn_inference_team_start(const struct mn_inference_flags *flags, uint32_t size,
                            struct mn_inference_team **out, struct mn_error *err) {
    *out = mn_alloc(1, sizeof **out + size * sizeof(struct member));
    (*out)->flags = flags;
    (*out)->size = size;
    for (uint32_t rank = 0; rank < size; rank++) MN_TRY(start_member(*out, rank, err));
    return MN_OK;
}

void mn_inference_team_free(struct mn_inference_team *team) {
    for (uint32_t rank = 0; team && rank < team->size; rank++) stop_member(&team->members[rank]);
    free(team);
}

int mn_inference_team_take(struct mn_inference_team *team, uint64_t batch, Mn__BatchResult **out,
                           struct mn_error *err) {
    uint32_t rank = (uint32_t)(batch % team->size);
    for (int tries = 1;; tries++) {
        int code = mn_relay_read(team->members[rank].results, batch, out, err);
        if (code != MN_EIO || mn_was_interrupted()) return code;
        int status = stop_member(&team->members[rank]);
        const char *how = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited";
        if (tries == TRIES_PER_BATCH)
            return mn_fail(err, MN_EIO, "worker %" PRIu32 " keeps dying at batch %" PRIu64 " (%s)",
                           rank, batch, how);
        mn_log("worker %" PRIu32 " was lost (%s); starting it again", rank, how);
        MN_TRY(start_member(team, batch, err));
    }
}
