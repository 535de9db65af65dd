/* Makes a cluster's keys before any daemon runs. */
#include <stdlib.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/base/file.h"
#include "lib/base/text.h"
#include "lib/node/key_files.h"

static int write_both(struct mn_cluster *cluster, const char *own_path, const char *members_path,
                      struct mn_error *err) {
    const char *taken = access(own_path, F_OK) == 0       ? own_path
                        : access(members_path, F_OK) == 0 ? members_path
                                                          : NULL;
    if (taken)
        return mn_fail(err, MN_EINVAL,
                       "%s exists, and a cluster may depend on it; give another --output", taken);
    MN_TRY(mn_cluster_write(own_path, cluster, err));
    cluster->scheduler.secret_key[0] = '\0';
    if (mn_cluster_write(members_path, cluster, err) != MN_OK) {
        unlink(own_path);
        return err->code;
    }
    mn_key_files_note(own_path);
    mn_key_files_note(members_path);
    mn_print_line("%s is for `monsoon scheduler --keys` alone", own_path);
    mn_print_line("%s is for the servers, the workers and the operator", members_path);
    return MN_OK;
}

int mn_command_keys(int argc, char **argv, struct mn_error *err) {
    const char *address = NULL, *folder = NULL;
    bool trusts_network = false;
    const struct mn_flag flags[] = {
        {"scheduler", "HOST:PORT", "Where the nodes will find it; the name need not exist yet",
         .required = true, .text = &address},
        {"output", "DIR", "For scheduler.json and cluster.json", .required = true, .text = &folder},
        {"trusted-network", NULL, "Send tensors in the clear, after a token check",
         .present = &trusts_network},
        {0},
    };
    const struct mn_usage usage = {
        .command = "keys",
        .synopsis = "--scheduler HOST:PORT --output DIR [FLAGS]",
        .about =
            "Makes a new cluster's keys ahead of time, so that they can be handed out as secrets.",
        .example = "monsoon keys --scheduler monsoon-scheduler:7400 --output keys",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    struct mn_cluster cluster = {0};
    if (mn_address_parse(address, &cluster.scheduler_address, err) != MN_OK) {
        err->code = MN_EUSAGE;
        return mn_error_prefix(err, "--scheduler");
    }
    if (cluster.scheduler_address.port == 0 || mn_address_is_any(&cluster.scheduler_address))
        return mn_fail(err, MN_EUSAGE, "--scheduler takes an address that nodes can dial, not %s",
                       address);
    MN_TRY(mn_cluster_make_keys(&cluster, err));
    if (trusts_network) MN_TRY(mn_cluster_make_token(&cluster, err));
    MN_TRY(mn_make_writable_folder(folder, err));
    char *own_path = mn_format("%s/scheduler.json", folder);
    char *members_path = mn_format("%s/cluster.json", folder);
    int code = write_both(&cluster, own_path, members_path, err);
    free(own_path);
    free(members_path);
    return code;
}
