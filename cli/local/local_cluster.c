#include "cli/local/local_cluster.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/daemons/host.h"
#include "cli/words.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/control/dashboard_token.h"

enum { SCHEDULER, FIRST_WORKER /* and then the servers */ };
enum {
    START_MS = 30000,
    STOP_MS = 3000,
    LOOK_US = 1000,
    SHORT_LIFE_MS = 5000,
    MAX_SHORT_LIVES = 30
};

struct mn_local_cluster {
    struct mn_local_cluster_config config;
    char *folder, *cluster_path;
    char *scratch; /* the tasks' temporary files, in the folder */
    bool is_kept, has_started;
    struct mn_cluster cluster;
    pid_t *pids; /* 0 once waited for */
    int64_t *started_ms;
    size_t daemon_count;
    int short_lives; /* in a row */
};

static size_t first_server(const struct mn_local_cluster *local) {
    return FIRST_WORKER + local->config.workers;
}

static const char *role_of(const struct mn_local_cluster *local, size_t daemon) {
    return daemon == SCHEDULER ? "scheduler" : daemon < first_server(local) ? "worker" : "server";
}

static void describe(const struct mn_local_cluster *local, size_t daemon, struct mn_words *words) {
    const struct mn_local_cluster_config *config = &local->config;
    mn_words_add(words, "monsoon");
    mn_words_add(words, role_of(local, daemon));
    mn_words_add(words, "--quiet");
    if (daemon == SCHEDULER) {
        mn_words_keep(words, config->state_folder ? mn_format("--history=1")
                                                  : mn_format("--temporary-for=%d", (int)getpid()));
        mn_words_add_flag(words, "--state", local->folder);
        mn_words_format(words, "--node-timeout=%" PRId64, config->timeout_s);
        if (config->is_trusted) mn_words_add(words, "--trusted-network");
        if (!local->has_started) mn_words_add(words, "--cancel-open-jobs");
        return;
    }
    bool is_worker = daemon < first_server(local);
    if (is_worker)
        mn_words_format(words, "--slots=%u", config->slots);
    else
        mn_words_format(words, "--state=%s/server-%zu", local->folder,
                        daemon - first_server(local));
    /* The servers share this host with one another, the tasks and the page cache. */
    size_t row_bytes = config->row_memory_bytes
                           ? config->row_memory_bytes
                           : mn_host_memory_bytes() / 2 / MN_MAX(config->servers, 1);
    if (!is_worker) mn_words_format(words, "--row-memory=%zu", row_bytes);
    mn_words_add_flag(words, "--cluster", local->cluster_path);
    if (is_worker) mn_words_add(words, "--private");
}

static int start_daemon(struct mn_local_cluster *local, size_t daemon, struct mn_error *err) {
    struct mn_words words = {0}, variables = {0};
    describe(local, daemon, &words);
    for (const char *const *each = local->config.variables; each && *each; each++)
        mn_words_add(&variables, *each);
    /* The tasks' temporary files then go with the cluster's, however it ends. */
    mn_words_format(&variables, "TMPDIR=%s", local->scratch);
    struct mn_process_spec spec = {.orphan_signal = daemon == SCHEDULER ? SIGTERM : SIGKILL};
    local->started_ms[daemon] = mn_now_ms();
    return mn_words_start(spec, &words, &variables, &local->pids[daemon], err);
}

int mn_local_cluster_tend(struct mn_local_cluster *local, struct mn_progress *progress,
                          struct mn_error *err) {
    for (size_t daemon = 0; daemon < local->daemon_count; daemon++) {
        int status;
        pid_t pid = local->pids[daemon];
        if (!pid || waitpid(pid, &status, WNOHANG) != pid) continue;
        local->pids[daemon] = 0;
        if (WIFEXITED(status) && WEXITSTATUS(status) != 0)
            return mn_fail(err, MN_ECLUSTER, "the %s (process %d) exited with status %d",
                           role_of(local, daemon), pid, WEXITSTATUS(status));
        /* A server that the kernel kills for its memory would otherwise be started for ever. */
        if (mn_now_ms() - local->started_ms[daemon] > SHORT_LIFE_MS) local->short_lives = 0;
        const char *cause = strsignal(WIFSIGNALED(status) ? WTERMSIG(status) : SIGTERM);
        if (++local->short_lives > MAX_SHORT_LIVES)
            return mn_fail(err, MN_ECLUSTER, "daemons keep dying; the last was the %s (%s)",
                           role_of(local, daemon), cause);
        mn_progress_log(progress, "The %s (process %d) ended (%s); starting another",
                        role_of(local, daemon), pid, cause);
        MN_TRY(start_daemon(local, daemon, err));
    }
    return MN_OK;
}

/* An earlier cluster's keys stay, since they name its checkpoints' folders. Its port may be taken.
 */
static int forget_address(const struct mn_local_cluster *local, struct mn_error *err) {
    char *path = mn_format("%s/scheduler.json", local->folder);
    struct mn_cluster earlier;
    bool exists = access(path, F_OK) == 0;
    int code = exists ? mn_cluster_read(path, &earlier, err) : MN_OK;
    earlier.scheduler_address.port = 0;
    if (exists && code == MN_OK) code = mn_cluster_write(path, &earlier, err);
    if (exists && code == MN_OK) unlink(local->cluster_path);
    free(path);
    return code;
}

static bool has_server_folder(const struct mn_local_cluster *local, uint32_t server) {
    char *path = mn_format("%s/server-%" PRIu32, local->folder, server);
    bool exists = access(path, F_OK) == 0;
    free(path);
    return exists;
}

static int take_folder(struct mn_local_cluster *local, struct mn_error *err) {
    const char *state = local->config.state_folder;
    if (state) {
        int lock;
        MN_TRY(mn_lock_folder(state, &lock, err));
        close(lock);
        local->is_kept = true;
        if (!(local->folder = realpath(state, NULL)))
            return mn_fail_errno(err, "cannot find %s", state);
    } else {
        MN_TRY(mn_make_temporary_folder("monsoon", &local->folder, err));
    }
    local->cluster_path = mn_format("%s/cluster.json", local->folder);
    local->scratch = mn_format("%s/%s", local->folder, state ? "monsoon-tasks" : "t");
    mn_remove_tree(local->scratch);
    MN_TRY(mn_make_writable_folder(local->scratch, err));
    /* Any of an earlier run's servers may have a part of its checkpoint. */
    while (has_server_folder(local, local->config.servers)) local->config.servers++;
    return forget_address(local, err);
}

static int start_all(struct mn_local_cluster *local, struct mn_error *err) {
    MN_TRY(take_folder(local, err));
    local->daemon_count = first_server(local) + local->config.servers;
    local->pids = mn_alloc(local->daemon_count, sizeof *local->pids);
    local->started_ms = mn_alloc(local->daemon_count, sizeof *local->started_ms);
    MN_TRY(start_daemon(local, SCHEDULER, err));
    for (int64_t deadline_ms = mn_now_ms() + START_MS; access(local->cluster_path, F_OK) != 0;) {
        MN_TRY(mn_local_cluster_tend(local, NULL, err));
        if (mn_now_ms() > deadline_ms)
            return mn_fail(err, MN_ETIMEOUT, "the scheduler did not write %s", local->cluster_path);
        usleep(LOOK_US);
    }
    local->has_started = true;
    for (size_t daemon = FIRST_WORKER; daemon < local->daemon_count; daemon++)
        MN_TRY(start_daemon(local, daemon, err));
    return mn_cluster_read(local->cluster_path, &local->cluster, err);
}

int mn_local_cluster_start(const struct mn_local_cluster_config *config,
                           struct mn_local_cluster **out, struct mn_control **control,
                           struct mn_error *err) {
    struct mn_local_cluster *local = mn_alloc(1, sizeof *local);
    local->config = *config;
    int code = start_all(local, err);
    if (code == MN_OK) code = mn_control_open(&local->cluster, control, err);
    if (code != MN_OK) mn_local_cluster_stop(local);
    *out = code == MN_OK ? local : NULL;
    return code;
}

static void stop_daemons(struct mn_local_cluster *local, size_t first, size_t end) {
    for (size_t daemon = first; daemon < end; daemon++) {
        if (!local->pids[daemon]) continue;
        kill(local->pids[daemon], SIGTERM);
        kill(local->pids[daemon], SIGCONT);
    }
    int64_t deadline_ms = mn_now_ms() + STOP_MS;
    for (size_t daemon = first; daemon < end; daemon++) {
        while (local->pids[daemon] && waitpid(local->pids[daemon], NULL, WNOHANG) == 0) {
            if (mn_now_ms() > deadline_ms) kill(local->pids[daemon], SIGKILL);
            usleep(LOOK_US);
        }
    }
}

void mn_local_cluster_stop(struct mn_local_cluster *local) {
    if (!local) return;
    /* The scheduler goes last, or the others would linger to tell it that they are leaving. */
    stop_daemons(local, FIRST_WORKER, local->daemon_count);
    stop_daemons(local, SCHEDULER, MN_MIN(FIRST_WORKER, local->daemon_count));
    if (local->scratch) mn_remove_tree(local->is_kept ? local->scratch : local->folder);
    free(local->scratch);
    free(local->started_ms);
    free(local->cluster_path);
    free(local->folder);
    free(local->pids);
    free(local);
}

void mn_local_cluster_signal(const struct mn_local_cluster *local, enum mn_local_role role,
                             uint32_t index, int signal_number) {
    size_t first[] = {SCHEDULER, FIRST_WORKER, first_server(local)};
    pid_t pid = local->pids[first[role] + index];
    if (pid) kill(pid, signal_number);
}

const char *mn_local_cluster_keep(struct mn_local_cluster *local) {
    local->is_kept = true;
    return local->config.state_folder ? local->config.state_folder : local->folder;
}

static bool is_private(int fd) {
    struct stat status;
    return isatty(fd) || (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
                          (status.st_mode & (S_IRGRP | S_IROTH)) == 0);
}

void mn_local_cluster_show_dashboard(const struct mn_local_cluster *local,
                                     struct mn_control *control, uint64_t job) {
    const Mn__Response *response;
    struct mn_error err; /* a scheduler that does not answer is reported by what follows */
    if (mn_control_ask(control, MN_REQUEST(LIST_NODES, list_nodes, true), mn_now_ms() + STOP_MS, -1,
                       &response, &err) != MN_OK)
        return;
    for (size_t i = 0; i < response->nodes->n_nodes; i++) {
        const char *url = response->nodes->nodes[i]->dashboard;
        if (url && is_private(STDERR_FILENO))
            mn_log("Dashboard: %s?token=%s#/jobs/%" PRIu64, url,
                   mn_dashboard_token(&local->cluster).text, job);
        else if (url)
            mn_log("Dashboard: %s (for a link with the token: monsoon dashboard --cluster %s)", url,
                   local->cluster_path);
    }
}
