/* srun's own status is the worst of its tasks', even if the job outlived a killed one. So when we
 * run srun ourselves, we take the verdict from the ranks' folder. */
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/slurm/parts.h"
#include "lib/base/process.h"

enum { LOOK_MS = 100 };

static int start_srun(const struct mn_meeting *meeting, pid_t *pid, struct mn_error *err) {
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) <= 0)
        return mn_fail_errno(err, "cannot find this program");
    struct mn_words words = {0};
    mn_words_add(&words, "srun");
    /* Whatever the site's defaults, the step is to go on without a task or a node. */
    mn_words_add(&words, "--kill-on-bad-exit=0");
    mn_words_add(&words, "--wait=0");
    mn_words_add(&words, "--no-kill");
    if (getenv("SLURM_PTY_PORT")) mn_words_add(&words, "--overlap");
    unsetenv("SLURM_PTY_PORT");
    /* Some releases of srun do not inherit sbatch's --cpus-per-task. */
    const char *cores = getenv("SLURM_CPUS_PER_TASK");
    if (cores) setenv("SRUN_CPUS_PER_TASK", cores, 0);
    mn_words_add(&words, program);
    mn_words_add(&words, "slurm");
    for (int i = 0; i < meeting->argc; i++) mn_words_add(&words, meeting->argv[i]);
    mn_words_add(&words, NULL);
    /* If we are killed, the ranks still save: srun passes this signal on. */
    int code = mn_process_start(
        &(struct mn_process_spec){"srun", words.items, .orphan_signal = SIGUSR1}, pid, err);
    free(words.items);
    return code;
}

int mn_slurm_launch(const struct mn_meeting *meeting, int *status, struct mn_error *err) {
    int signals, ending;
    pid_t srun;
    MN_TRY(mn_slurm_open_signals(&signals, err));
    MN_TRY(start_srun(meeting, &srun, err));
    for (bool is_stopping = false; waitpid(srun, &ending, WNOHANG) == 0;) {
        is_stopping |= mn_slurm_await_signal(signals, LOOK_MS);
        if (!is_stopping) continue;
        if (mn_meeting_has(mn_meeting_path(meeting, ".")))
            mn_meeting_mark(mn_meeting_path(meeting, "stop"));
        else
            kill(srun, SIGTERM); /* it may be waiting for room, and there is nothing to save */
    }
    struct mn_verdict verdict;
    if (mn_meeting_read_verdict(meeting, &verdict)) {
        *status = verdict.status;
        mn_meeting_clear(meeting, verdict);
        return MN_OK;
    }
    if (mn_meeting_has_job(meeting))
        return mn_fail(err, MN_ECLUSTER,
                       "the step was ended before the job; the same command resumes it from %s",
                       meeting->state);
    mn_meeting_clear(meeting, (struct mn_verdict){0});
    *status = 1; /* srun or a rank has said why */
    return MN_OK;
}
