#include "cli/daemons/drain.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/control/control.h"

enum { LOOK_US = 50000, COMPLAINT_MS = 3000 };
enum { ANSWER_MS = 10000 /* a scheduler that is only restarting is back by then */ };

enum drain_state { DRAINED, DRAIN_UNDER_WAY, DRAIN_LACKS_SERVER, DRAIN_DIED };

/* Unless the node is drained, `err` says what is left on it, and why. */
static enum drain_state look(const Mn__NodeList *nodes, uint64_t id, struct mn_error *err) {
    bool has_other_server = false, has_other_disk = false;
    const Mn__NodeStatus *node = NULL;
    for (size_t i = 0; i < nodes->n_nodes; i++) {
        const Mn__NodeStatus *each = nodes->nodes[i];
        if (each->id == id) node = each;
        if (each->id == id || each->role != MN__NODE_STATUS__ROLE__SERVER ||
            each->state > MN__NODE_STATUS__STATE__SUSPECT)
            continue;
        has_other_server = true;
        has_other_disk |= each->has_disk != 0;
    }
    if (!node || (node->load == 0 && node->parts_to_copy == 0)) return DRAINED;
    if (node->state == MN__NODE_STATUS__STATE__DEAD) {
        mn_error_set(
            err, MN_ECLUSTER, "the node died before it was drained%s",
            node->parts_to_copy
                ? "; start it again on its --state, which has checkpoints that no other has"
                : "");
        return DRAIN_DIED;
    }
    if (node->load > 0) {
        mn_error_set(err, MN_ETIMEOUT, "the node still holds %" PRIu64 " chunks%s", node->chunks,
                     has_other_server ? "" : ", and there is no other server to take them");
        return has_other_server ? DRAIN_UNDER_WAY : DRAIN_LACKS_SERVER;
    }
    const char *obstacle =
        has_other_disk ? node->copy_failure : "there is no other server with a --state folder";
    mn_error_set(err, MN_ETIMEOUT,
                 "the server still has %" PRIu32 " part%s of checkpoints to copy%s%s",
                 node->parts_to_copy, node->parts_to_copy == 1 ? "" : "s", obstacle ? ": " : "",
                 obstacle ? obstacle : "");
    return has_other_disk ? DRAIN_UNDER_WAY : DRAIN_LACKS_SERVER;
}

static int drain_node(struct mn_remote *remote, struct mn_error *err) {
    const char *name = remote->words.items[0];
    if (!*name || strlen(name) > 16 || name[strspn(name, "0123456789abcdefABCDEF")])
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a node's id; see `monsoon nodes`", name);
    uint64_t id = strtoull(name, NULL, 16);
    int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS;
    for (;; usleep(LOOK_US)) {
        const Mn__Response *response;
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(DRAIN, drain, id), &response, err));
        enum drain_state state = look(response->nodes, id, err);
        if (state == DRAINED) break;
        if (state == DRAIN_DIED) return err->code;
        if (mn_now_ms() + 2 * LOOK_US / 1000 >= remote->deadline_ms) return MN_ETIMEOUT;
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("Still waiting: %s", err->text);
        complaint_ms += COMPLAINT_MS;
    }
    if (remote->as_json)
        mn_print_json(
            json_pack("{so ss}", "id", json_sprintf("%016" PRIx64, id), "state", "draining"));
    else
        mn_print_line("%016" PRIx64 " is drained, and can be stopped", id);
    return MN_OK;
}

int mn_command_drain(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "drain",
        .synopsis = "NODE [FLAGS]",
        .about = "Moves all shards, checkpoints or tasks off a node, and waits for that. It "
                 "takes no more until it restarts.",
        .example = "monsoon drain 5be0c1d2a3f49687 --cluster cluster.json"};
    return mn_remote_run(usage, MN_TAKES_WORD, drain_node, argc, argv, err);
}

/* The save comes first, because the other servers may be stopping too, and then only the disks
 * remain. A draining server would be given no checkpoint to keep. */
struct shutdown {
    struct mn_control *control;
    uint64_t node;
    int64_t deadline_ms;
    const Mn__Response *response;
};

struct save {
    uint64_t job;
    uint32_t number;
};

static int ask(struct shutdown *shutdown, Mn__Request *request, struct mn_error *err) {
    int code = mn_control_ask(shutdown->control, request,
                              MN_MIN(mn_now_ms() + ANSWER_MS, shutdown->deadline_ms), -1,
                              &shutdown->response, err);
    if (code == MN_OK || mn_now_ms() < shutdown->deadline_ms) return code;
    return mn_fail(err, MN_ETIMEOUT, "--drain-timeout has passed");
}

static int watch(struct shutdown *shutdown, uint64_t job, struct mn_error *err) {
    Mn__Watch body = {MN_MESSAGE(watch), .job = job, .notes_seen = UINT64_MAX,
                      .has_wants_details = true, .wants_details = true};
    return ask(shutdown, MN_REQUEST(WATCH, watch, &body), err);
}

static int ask_for_save(struct shutdown *shutdown, struct save *save, struct mn_error *err) {
    MN_TRY(watch(shutdown, save->job, err));
    const Mn__JobStatus *job = shutdown->response->job;
    bool is_here = false;
    for (size_t i = 0; i < job->n_shards; i++) is_here |= job->shards[i]->node == shutdown->node;
    if (!is_here || job->workers == 0) return MN_OK;
    int code = ask(shutdown, MN_REQUEST(SAVE, save, save->job), err);
    if (code == MN_OK) save->number = shutdown->response->job->saves_asked;
    return code == MN_ETIMEOUT ? code : MN_OK; /* it may have ended meanwhile */
}

/* A save needs one of the job's tasks. */
static int await_save(struct shutdown *shutdown, const struct save *save, int64_t deadline_ms,
                      struct mn_error *err) {
    for (; save->number && mn_now_ms() < deadline_ms; usleep(LOOK_US)) {
        MN_TRY(watch(shutdown, save->job, err));
        const Mn__JobStatus *job = shutdown->response->job;
        if (mn_job_has_ended(job) || job->workers == 0) break;
        if (job->saves_done < save->number) continue;
        if (job->has_checkpoint)
            mn_log("job %" PRIu64 " has a checkpoint of iteration %" PRIu64, job->id,
                   job->checkpoint);
        break;
    }
    return MN_OK;
}

static int save_jobs(struct shutdown *shutdown, struct mn_error *err) {
    int64_t halfway_ms = (mn_now_ms() + shutdown->deadline_ms) / 2;
    Mn__JobQuery query = {MN_MESSAGE(job_query), .n_states = 1,
                          .states = &(Mn__JobStatus__State){MN__JOB_STATUS__STATE__RUNNING}};
    MN_TRY(ask(shutdown, MN_REQUEST(LIST_JOBS, list_jobs, &query), err));
    size_t count = shutdown->response->jobs->n_jobs;
    struct save *saves = mn_alloc(count, sizeof *saves);
    for (size_t i = 0; i < count; i++) saves[i].job = shutdown->response->jobs->jobs[i]->id;
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < count; i++)
        code = ask_for_save(shutdown, &saves[i], err);
    for (size_t i = 0; code == MN_OK && i < count; i++)
        code = await_save(shutdown, &saves[i], halfway_ms, err);
    free(saves);
    return code;
}

static int drain(struct shutdown *shutdown, struct mn_error *err) {
    for (;; usleep(LOOK_US)) {
        MN_TRY(ask(shutdown, MN_REQUEST(DRAIN, drain, shutdown->node), err));
        enum drain_state state = look(shutdown->response->nodes, shutdown->node, err);
        if (state == DRAINED) return MN_OK;
        if (state != DRAIN_UNDER_WAY) return err->code;
        if (mn_now_ms() + 2 * LOOK_US / 1000 >= shutdown->deadline_ms)
            return mn_error_prefix(err, "--drain-timeout has passed");
    }
}

void mn_server_shutdown(const struct mn_cluster *cluster, uint64_t node, int64_t deadline_ms) {
    struct shutdown shutdown = {.node = node, .deadline_ms = deadline_ms};
    struct mn_error err;
    mn_log("draining before it stops");
    if (mn_control_open(cluster, &shutdown.control, &err) == MN_OK &&
        save_jobs(&shutdown, &err) == MN_OK && drain(&shutdown, &err) == MN_OK)
        mn_log("drained");
    else
        mn_log("stopping undrained: %s", err.text);
    mn_control_close(shutdown.control);
}
