#include "cli/daemons/drain.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"

enum { LOOK_US = 50000, COMPLAINT_MS = 3000 };

enum mn_drain_state mn_drain_look(const Mn__NodeList *nodes, uint64_t id, struct mn_error *err) {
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
    if (!node || (node->load == 0 && node->parts_to_copy == 0)) return MN_DRAINED;
    if (node->state == MN__NODE_STATUS__STATE__DEAD) {
        mn_error_set(
            err, MN_ECLUSTER, "the node died before it was drained%s",
            node->parts_to_copy
                ? "; start it again on its --state, which has checkpoints that no other has"
                : "");
        return MN_DRAIN_DIED;
    }
    if (node->load > 0) {
        mn_error_set(err, MN_ETIMEOUT, "the node still holds %" PRIu64 " chunks%s", node->chunks,
                     has_other_server ? "" : ", and there is no other server to take them");
        return has_other_server ? MN_DRAIN_UNDER_WAY : MN_DRAIN_LACKS_SERVER;
    }
    const char *obstacle =
        has_other_disk ? node->copy_failure : "there is no other server with a --state folder";
    mn_error_set(err, MN_ETIMEOUT,
                 "the server still has %" PRIu32 " part%s of checkpoints to copy%s%s",
                 node->parts_to_copy, node->parts_to_copy == 1 ? "" : "s", obstacle ? ": " : "",
                 obstacle ? obstacle : "");
    return has_other_disk ? MN_DRAIN_UNDER_WAY : MN_DRAIN_LACKS_SERVER;
}

static int drain(struct mn_remote *remote, const char *name, struct mn_error *err) {
    if (!*name || strlen(name) > 16 || name[strspn(name, "0123456789abcdefABCDEF")])
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a node's id; see `monsoon nodes`", name);
    uint64_t id = strtoull(name, NULL, 16);
    int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS;
    for (;; usleep(LOOK_US)) {
        const Mn__Response *response;
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(DRAIN, drain, id), &response, err));
        enum mn_drain_state state = mn_drain_look(response->nodes, id, err);
        if (state == MN_DRAINED) break;
        if (state == MN_DRAIN_DIED) return err->code;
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
    struct mn_remote remote = {0};
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote), MN_JSON_FLAG(remote), {0}};
    const struct mn_usage usage = {
        .command = "drain",
        .synopsis = "NODE [FLAGS]",
        .about = "Moves all shards, checkpoints or tasks off a node, and waits for that. It "
                 "takes no more until it restarts.",
        .example = "monsoon drain 5be0c1d2a3f49687 --cluster cluster.json",
        .flags = flags};
    const char *name;
    int code = mn_remote_start(&remote, usage, argc, argv, &name, err);
    if (code == MN_OK) code = drain(&remote, name, err);
    mn_control_close(remote.control);
    return code;
}
