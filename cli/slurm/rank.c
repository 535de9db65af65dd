#include "cli/slurm/rank.h"

#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/slurm/role_lock.h"
#include "cli/slurm/signals.h"
#include "cli/words.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "proto/message.h"

enum { STOP_MS = 5000, LOOK_US = 5000, SHORT_LIFE_MS = 5000, MAX_SHORT_LIVES = 10 };
enum { WORKER, LEAD, SCHEDULER, FIRST_SERVER };

struct child {
    pid_t pid;
    int64_t started_ms;
    int short_lives; /* in a row */
};

struct rank {
    const struct mn_rendezvous *rendezvous;
    int signals;
    uint32_t servers;           /* 0 until there is a plan */
    struct mn_role_lock *roles; /* the scheduler's, then the servers' */
    struct child *children;
    struct mn_address address; /* of our scheduler; no port until we have had one */
};

static const char *role_of(size_t child) {
    static const char *const roles[] = {"worker", "job's leader", "scheduler", "server"};
    return roles[MN_MIN(child, FIRST_SERVER)];
}

static void describe_worker(const struct mn_allocation *allocation, struct mn_words *words,
                            struct mn_words *variables) {
    /* Its one task reserves nothing, and inherits all that the rank has. */
    mn_words_add(words, "--private");
    mn_words_add(words, "--slots=1");
    mn_words_add(words, "--gpus=0");
    mn_words_format(words, "--cores=%" PRIu32, allocation->cores);
    mn_words_format(variables, "MONSOON_CORES=%" PRIu32, allocation->cores);
    if (!getenv("OMP_NUM_THREADS"))
        mn_words_format(variables, "OMP_NUM_THREADS=%" PRIu32, allocation->cores);
    /* An OpenMP thread that spins between steps takes the core that a server needs just then. */
    if (!getenv("GOMP_SPINCOUNT") && !getenv("OMP_WAIT_POLICY"))
        mn_words_add(variables, "GOMP_SPINCOUNT=10000");
    char *gpus = mn_allocation_deal_gpus(allocation);
    if (gpus) mn_words_format(variables, "CUDA_VISIBLE_DEVICES=%s", gpus);
    free(gpus);
}

static void describe(const struct rank *rank, size_t child, struct mn_words *words,
                     struct mn_words *variables) {
    const struct mn_rendezvous *rendezvous = rank->rendezvous;
    mn_words_add(words, "monsoon");
    if (child == LEAD) {
        mn_words_add(words, "slurm");
        mn_words_format(words, "--lead=%s", mn_address_text(&rank->address).text);
        for (int i = 0; i < rendezvous->argc; i++) mn_words_add(words, rendezvous->argv[i]);
        return;
    }
    mn_words_add(words, role_of(child));
    mn_words_add(words, "--quiet");
    mn_words_add(words, "--ignore-sigterm");
    if (child == SCHEDULER) {
        mn_words_format(words, "--state=%s/scheduler", rendezvous->state);
        mn_words_format(words, "--listen=%s", mn_address_text(&rank->address).text);
        mn_words_format(words, "--node-timeout=%" PRId64, rendezvous->timeout_s);
        mn_words_add(words, "--history=1");
        return;
    }
    mn_words_format(words, "--cluster=%s", rendezvous->cluster_path);
    if (child == WORKER)
        describe_worker(&rendezvous->allocation, words, variables);
    else
        mn_words_format(words, "--state=%s/server-%zu", rendezvous->state, child - FIRST_SERVER);
}

static int start(struct rank *rank, size_t child, struct mn_error *err) {
    struct mn_words words = {0}, variables = {0};
    describe(rank, child, &words, &variables);
    /* A worker needs a moment to end what its task has started. */
    struct mn_process_spec spec = {.orphan_signal = child == WORKER ? SIGINT : SIGKILL,
                                   .ignores_sigterm = true};
    rank->children[child].started_ms = mn_now_ms();
    return mn_words_start(spec, &words, &variables, &rank->children[child].pid, err);
}

static void stop(struct child *child, int number) {
    if (!child->pid) return;
    kill(child->pid, number);
    for (int64_t kill_ms = mn_now_ms() + STOP_MS; waitpid(child->pid, NULL, WNOHANG) == 0;
         usleep(LOOK_US))
        if (mn_now_ms() > kill_ms) kill(child->pid, SIGKILL);
    child->pid = 0;
}

static int keep_running(struct rank *rank, size_t index, struct mn_error *err) {
    struct child *child = &rank->children[index];
    if (!child->pid) return start(rank, index, err);
    int status;
    if (waitpid(child->pid, &status, WNOHANG) != child->pid) return MN_OK;
    child->pid = 0;
    uint32_t number = rank->rendezvous->allocation.rank;
    if (WIFEXITED(status) && (WEXITSTATUS(status) != 0 || index == LEAD))
        return mn_fail(err, MN_ECLUSTER, "the %s of rank %" PRIu32 " exited with status %d",
                       role_of(index), number, WEXITSTATUS(status));
    const char *cause = strsignal(WIFSIGNALED(status) ? WTERMSIG(status) : SIGINT);
    if (mn_now_ms() - child->started_ms > SHORT_LIFE_MS) child->short_lives = 0;
    if (++child->short_lives > MAX_SHORT_LIVES)
        return mn_fail(err, MN_ECLUSTER, "the %s of rank %" PRIu32 " keeps dying (%s)",
                       role_of(index), number, cause);
    mn_log("The %s of rank %" PRIu32 " ended (%s); starting another", role_of(index), number,
           cause);
    return start(rank, index, err);
}

static int tend_role(struct rank *rank, uint32_t index, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = rank->rendezvous;
    struct mn_role_lock *role = &rank->roles[index];
    size_t child = SCHEDULER + index;
    bool was_ours = role->lock_fd >= 0, is_first = !*role->beat;
    if (!mn_role_lock_tend(role, rendezvous)) {
        stop(&rank->children[child], SIGKILL);
        if (child == SCHEDULER) stop(&rank->children[LEAD], SIGKILL);
        return MN_OK;
    }
    if (!was_ours && !(is_first && role->home == rendezvous->allocation.rank))
        mn_log("Rank %" PRIu32 " takes over the %s of a rank that is gone",
               rendezvous->allocation.rank, role_of(child));
    if (!was_ours && child == SCHEDULER)
        MN_TRY(mn_allocation_choose_address(&rendezvous->allocation, rendezvous->interface,
                                            &rank->address, err));
    MN_TRY(keep_running(rank, child, err));
    return child == SCHEDULER ? keep_running(rank, LEAD, err) : MN_OK;
}

/* Servers are spread from the last rank down, which with Slurm's usual layout is one a node. */
static int read_plan(struct rank *rank, struct mn_error *err) {
    MN_TRY(mn_rendezvous_read_plan(rank->rendezvous, &rank->servers, err));
    uint64_t ranks = rank->rendezvous->allocation.ranks;
    rank->servers = MN_MIN(rank->servers, MN_MAX_SERVERS);
    for (uint32_t i = 0; i < rank->servers; i++)
        rank->roles[1 + i] =
            mn_role_lock_start(1 + i, (uint32_t)(ranks - 1 - i * ranks / rank->servers));
    return MN_OK;
}

static int tend(struct rank *rank, struct mn_error *err) {
    if (rank->servers == 0) MN_TRY(read_plan(rank, err));
    for (uint32_t i = 0; i <= rank->servers; i++) MN_TRY(tend_role(rank, i, err));
    return rank->servers ? keep_running(rank, WORKER, err) : MN_OK;
}

/* The ranks of a large step look less often, to spare the file system. */
static int64_t tick_ms(const struct mn_rendezvous *rendezvous) {
    return MN_MIN(50 + 2 * (int64_t)rendezvous->allocation.ranks, rendezvous->timeout_s * 1000 / 8);
}

static struct mn_verdict await_verdict(struct rank *rank, bool is_stopping) {
    const struct mn_rendezvous *rendezvous = rank->rendezvous;
    struct mn_verdict verdict = {1, .keeps_state = true};
    for (int64_t deadline_ms = MN_NEVER;
         !mn_rendezvous_read_verdict(rendezvous, &verdict) && mn_now_ms() < deadline_ms;) {
        if (is_stopping) mn_rendezvous_mark(mn_rendezvous_path(rendezvous, "stop"));
        struct mn_error err;
        int code = deadline_ms != MN_NEVER ? MN_OK
                   : mn_rendezvous_has(mn_rendezvous_path(rendezvous, "."))
                       ? tend(rank, &err)
                       : mn_fail(&err, MN_EIO, "%s is gone", rendezvous->run);
        if (code != MN_OK) mn_rendezvous_fail(rendezvous, &err);
        /* Whoever has the last word may die before it is out. */
        if (code != MN_OK || mn_rendezvous_has(mn_rendezvous_path(rendezvous, "ending")))
            deadline_ms = MN_MIN(deadline_ms, mn_now_ms() + rendezvous->timeout_s * 1000);
        is_stopping = mn_slurm_await_signal(rank->signals, tick_ms(rendezvous));
    }
    return verdict;
}

static bool has_died(const struct mn_rendezvous *rendezvous, uint32_t rank) {
    struct mn_rendezvous_path path = mn_rendezvous_path(rendezvous, "rank-%" PRIu32, rank);
    int fd = mn_rendezvous_has(path) ? mn_try_lock(path) : -1;
    if (fd >= 0) close(fd);
    return fd >= 0;
}

/* All must have read the verdict, even a rank that has yet to start. */
static void await_others(const struct mn_rendezvous *rendezvous) {
    int64_t start_ms = mn_now_ms();
    bool has_met = mn_rendezvous_has(mn_rendezvous_path(rendezvous, "met"));
    int64_t patience_ms = has_met ? 2 * (int64_t)STOP_MS : mn_rendezvous_patience_ms(rendezvous);
    for (uint32_t rank = 0; rank < rendezvous->allocation.ranks; rank++) {
        while (!mn_rendezvous_has(mn_rendezvous_path(rendezvous, "left-%" PRIu32, rank)) &&
               mn_now_ms() < start_ms + patience_ms &&
               !(mn_now_ms() > start_ms + rendezvous->timeout_s * 1000 / 4 &&
                 has_died(rendezvous, rank)))
            usleep(4 * LOOK_US);
    }
}

/* Only rank 0 makes the run's folder, so finding it proves that the disk is shared. */
static int arrive(const struct rank *rank, bool *is_stopping, struct mn_error *err) {
    const struct mn_rendezvous *rendezvous = rank->rendezvous;
    if (rendezvous->allocation.rank == 0) {
        MN_TRY(mn_make_writable_folder(rendezvous->run, err));
        return chmod(rendezvous->state, 0700) == 0
                   ? MN_OK
                   : mn_fail_errno(err, "cannot keep others out of %s", rendezvous->state);
    }
    char *parent = mn_path_folder(rendezvous->state);
    int code = mn_make_writable_folder(parent, err);
    free(parent);
    for (int64_t deadline_ms = mn_now_ms() + mn_rendezvous_patience_ms(rendezvous);
         code == MN_OK;) {
        mn_refresh_folder_of(rendezvous->state);
        mn_refresh_folder_of(rendezvous->run);
        if (access(rendezvous->run, F_OK) == 0) break;
        *is_stopping |= mn_slurm_await_signal(rank->signals, tick_ms(rendezvous));
        if (mn_now_ms() > deadline_ms)
            code = mn_fail(err, MN_ETIMEOUT, "rank 0 has not come to %s", rendezvous->run);
    }
    return code;
}

int mn_slurm_serve(const struct mn_rendezvous *rendezvous, int *status, struct mn_error *err) {
    struct rank rank = {.rendezvous = rendezvous};
    bool is_stopping = false;
    MN_TRY(mn_slurm_open_signals(&rank.signals, err));
    signal(SIGINT, SIG_DFL); /* it stops our daemons, and a shell may have had it ignored */
    MN_TRY(arrive(&rank, &is_stopping, err));
    uint32_t number = rendezvous->allocation.rank;
    int presence = mn_try_lock(mn_rendezvous_path(rendezvous, "rank-%" PRIu32, number));
    rank.roles = mn_alloc(1 + MN_MAX_SERVERS, sizeof *rank.roles);
    rank.children = mn_alloc(FIRST_SERVER + MN_MAX_SERVERS, sizeof *rank.children);
    rank.roles[0] = mn_role_lock_start(0, 0);

    struct mn_verdict verdict = await_verdict(&rank, is_stopping);
    /* Only a worker has anything to finish; the others' files are always whole. */
    for (size_t i = FIRST_SERVER + rank.servers; i-- > 0;)
        stop(&rank.children[i], i == WORKER ? SIGINT : SIGKILL);
    if (presence >= 0) close(presence); /* NFS cannot remove a file that is open */
    for (uint32_t i = 0; i <= rank.servers; i++)
        if (rank.roles[i].lock_fd >= 0) close(rank.roles[i].lock_fd);
    mn_rendezvous_mark(mn_rendezvous_path(rendezvous, "left-%" PRIu32, number));
    if (rank.roles[0].lock_fd >= 0 && !getenv("MONSOON_SLURM_LAUNCH")) {
        await_others(rendezvous);
        mn_rendezvous_clear(rendezvous, verdict);
    }
    free(rank.roles);
    free(rank.children);
    *status = verdict.status;
    return MN_OK;
}
