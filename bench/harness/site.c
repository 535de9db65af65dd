#include "bench/harness/site.h"

#include <inttypes.h>
#include <poll.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/jobs/job_status.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/usage.h"

enum { COMPLAINT_MS = 3000, CANCEL_MS = 2000, ENDING_PAUSE_MS = 10 };

struct mn_cpu_reading {
    uint64_t node;
    double cpu_seconds;
};

int mn_bench_site_open(struct mn_bench_site *site, const char *cluster_path,
                       const struct mn_local_cluster_config *local, int signals,
                       struct mn_error *err) {
    *site = (struct mn_bench_site){.remote.cluster_path = cluster_path, .signals = signals};
    if (cluster_path) return mn_remote_open(&site->remote, err);
    return mn_local_cluster_start(local, &site->local, &site->remote.control, err);
}

void mn_bench_site_close(struct mn_bench_site *site) {
    const Mn__Response *response;
    struct mn_error err;
    if (site->remote.job && !site->local &&
        mn_control_ask(site->remote.control, MN_REQUEST(CANCEL, cancel, site->remote.job),
                       mn_now_ms() + CANCEL_MS, -1, &response, &err) != MN_OK)
        mn_log("Job %" PRIu64 " could not be cancelled: %s", site->remote.job, err.text);
    mn_control_close(site->remote.control);
    mn_local_cluster_stop(site->local);
    free(site->readings);
}

int mn_bench_site_pause(struct mn_bench_site *site, int pause_ms, struct mn_error *err) {
    poll(&(struct pollfd){site->signals, POLLIN, 0}, 1, pause_ms);
    if (mn_signals_next(site->signals)) return mn_fail(err, MN_ECLUSTER, "interrupted");
    return site->local ? mn_local_cluster_tend(site->local, NULL, err) : MN_OK;
}

static int list_nodes(struct mn_bench_site *site, const Mn__NodeList **nodes,
                      struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(&site->remote, MN_REQUEST(LIST_NODES, list_nodes, true), &response, err));
    *nodes = response->nodes;
    return MN_OK;
}

static int check_size(struct mn_bench_site *site, const Mn__JobSpec *spec, struct mn_error *err) {
    const Mn__NodeList *nodes;
    MN_TRY(list_nodes(site, &nodes, err));
    uint32_t slots = 0, servers = 0;
    for (size_t i = 0; i < nodes->n_nodes; i++) {
        const Mn__NodeStatus *node = nodes->nodes[i];
        if (node->state > MN__NODE_STATUS__STATE__SUSPECT) continue;
        if (node->role == MN__NODE_STATUS__ROLE__WORKER) slots += node->slots;
        servers += node->role == MN__NODE_STATUS__ROLE__SERVER;
    }
    if (slots >= spec->min_workers && servers >= spec->min_servers) return MN_OK;
    return mn_fail(err, MN_ECLUSTER,
                   "the cluster is too small for --workers %" PRIu32 " --servers %" PRIu32
                   " (worker slots: %" PRIu32 ", servers: %" PRIu32 ")",
                   spec->min_workers, spec->min_servers, slots, servers);
}

int mn_bench_site_submit(struct mn_bench_site *site, Mn__JobSpec *spec, struct mn_error *err) {
    spec->min_workers = spec->workers;
    spec->min_servers = spec->servers;
    if (!site->local) MN_TRY(check_size(site, spec, err));
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(&site->remote, MN_REQUEST(SUBMIT, submit, spec), &response, err));
    site->remote.job = response->job->id;
    site->complaint_ms = mn_now_ms() + COMPLAINT_MS;
    return MN_OK;
}

int mn_bench_site_submit_tasks(struct mn_bench_site *site, Mn__JobSpec spec,
                               struct mn_words *command, struct mn_error *err) {
    const struct passwd *user = getpwuid(geteuid());
    spec.user = user ? user->pw_name : "";
    spec.folder = "";
    spec.n_command = command->count;
    spec.command = (char **)command->items;
    spec.is_builtin = spec.is_plain_async = spec.has_discards_model = spec.discards_model = true;
    int code = mn_bench_site_submit(site, &spec, err);
    mn_words_release(command);
    return code;
}

static int ask(struct mn_bench_site *site, Mn__Request *request, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(&site->remote, request, &response, err));
    const Mn__JobStatus *status = site->status = response->job;
    if (mn_job_has_ended(status)) site->remote.job = 0;
    if (status->state == MN__JOB_STATUS__STATE__FAILED)
        return mn_fail(err, MN_ECLUSTER, "%s", status->reason);
    if (status->state == MN__JOB_STATUS__STATE__CANCELLED)
        return mn_fail(err, MN_ECLUSTER, "job %" PRIu64 " was cancelled", status->id);
    if (mn_job_is_held_up(status, &site->complaint_ms, COMPLAINT_MS))
        mn_log("Job %" PRIu64 ": %s", status->id, status->reason);
    return MN_OK;
}

int mn_bench_site_look(struct mn_bench_site *site, int pause_ms, struct mn_error *err) {
    MN_TRY(mn_bench_site_pause(site, pause_ms, err));
    Mn__Watch watch = {MN_MESSAGE(watch), .job = site->remote.job, .notes_seen = 0};
    return ask(site, MN_REQUEST(WATCH, watch, &watch), err);
}

size_t mn_bench_site_count_notes(const struct mn_bench_site *site, const char *start) {
    size_t count = 0;
    for (size_t i = 0; i < site->status->n_notes; i++)
        count += strncmp(site->status->notes[i], start, strlen(start)) == 0;
    return count;
}

int mn_bench_site_finish(struct mn_bench_site *site, struct mn_error *err) {
    MN_TRY(mn_bench_site_look(site, 0, err));
    if (site->remote.job) MN_TRY(ask(site, MN_REQUEST(STOP, stop, site->remote.job), err));
    while (site->remote.job) MN_TRY(mn_bench_site_look(site, ENDING_PAUSE_MS, err));
    return MN_OK;
}

static bool holds_a_shard(const Mn__NodeStatus *node) {
    return node->role == MN__NODE_STATUS__ROLE__SERVER && node->load > 0 &&
           node->state != MN__NODE_STATUS__STATE__DEAD;
}

int mn_bench_site_start_load(struct mn_bench_site *site, struct mn_error *err) {
    if (!site->local) return MN_OK;
    const Mn__NodeList *nodes;
    MN_TRY(list_nodes(site, &nodes, err));
    site->reading_count = 0;
    site->load_start_us = mn_now_us();
    for (size_t i = 0; i < nodes->n_nodes; i++)
        if (holds_a_shard(nodes->nodes[i]))
            MN_APPEND(site->readings, site->reading_count,
                      (struct mn_cpu_reading){nodes->nodes[i]->id,
                                              mn_cpu_seconds((pid_t)nodes->nodes[i]->pid)});
    return MN_OK;
}

int mn_bench_site_read_load(struct mn_bench_site *site, struct mn_server_load *load,
                            struct mn_error *err) {
    const Mn__NodeList *nodes;
    MN_TRY(list_nodes(site, &nodes, err));
    *load = (struct mn_server_load){0};
    double seconds = (double)(mn_now_us() - site->load_start_us) / 1e6;
    for (size_t i = 0; i < nodes->n_nodes; i++) {
        const Mn__NodeStatus *node = nodes->nodes[i];
        if (!holds_a_shard(node) || !node->usage) continue;
        double cores = node->usage->process_cores;
        double bytes = (double)node->usage->process_memory_bytes;
        for (size_t j = 0; j < site->reading_count; j++) {
            if (site->readings[j].node != node->id) continue;
            cores = (mn_cpu_seconds((pid_t)node->pid) - site->readings[j].cpu_seconds) / seconds;
            bytes = (double)mn_peak_bytes((pid_t)node->pid);
        }
        load->cores += cores;
        load->busiest_cores = MN_MAX(load->busiest_cores, cores);
        load->peak_bytes = MN_MAX(load->peak_bytes, bytes);
        load->host_busy = MN_MAX(load->host_busy, node->usage->cpu_busy);
    }
    return MN_OK;
}
