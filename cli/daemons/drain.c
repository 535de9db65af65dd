#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"

enum { LOOK_US = 50000, COMPLAINT_MS = 3000 };

/* Unless the node is empty, `err` says what is awaited. */
static int look(const Mn__NodeList *nodes, uint64_t id, bool *is_empty, struct mn_error *err) {
    bool has_other_server = false;
    const Mn__NodeStatus *node = NULL;
    for (size_t i = 0; i < nodes->n_nodes; i++) {
        const Mn__NodeStatus *each = nodes->nodes[i];
        if (each->id == id) node = each;
        has_other_server |= each->role == MN__NODE_STATUS__ROLE__SERVER &&
                            each->state == MN__NODE_STATUS__STATE__ALIVE;
    }
    *is_empty = !node || node->load == 0;
    if (!*is_empty && node->state == MN__NODE_STATUS__STATE__DEAD)
        return mn_fail(err, MN_ECLUSTER, "the node died before it was drained");
    if (!*is_empty)
        mn_error_set(err, MN_ETIMEOUT, "the node still holds %" PRIu64 " chunks%s", node->chunks,
                     has_other_server ? "" : ", and there is no other server to take them");
    return MN_OK;
}

static int drain(struct mn_remote *remote, const char *name, struct mn_error *err) {
    if (!*name || strlen(name) > 16 || name[strspn(name, "0123456789abcdefABCDEF")])
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a node's id; see `monsoon nodes`", name);
    uint64_t id = strtoull(name, NULL, 16);
    int64_t complaint_ms = mn_now_ms() + COMPLAINT_MS;
    for (bool is_empty = false;; usleep(LOOK_US)) {
        const Mn__Response *response;
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(DRAIN, drain, id), &response, err));
        MN_TRY(look(response->nodes, id, &is_empty, err));
        if (is_empty) break;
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
        .about = "Moves all shards or tasks off a node, and waits for that. It "
                 "takes no more until it restarts.",
        .example = "monsoon drain 5be0c1d2a3f49687 --cluster cluster.json",
        .flags = flags};
    const char *name;
    int code = mn_remote_start(&remote, usage, argc, argv, &name, err);
    if (code == MN_OK) code = drain(&remote, name, err);
    mn_control_close(remote.control);
    return code;
}
