#include <stdlib.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"
#include "lib/base/text.h"
#include "lib/control/dashboard_token.h"
#include "lib/control/job_json.h"

static int print_link(struct mn_remote *remote, const char *token, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_open(remote, err));
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_NODES, list_nodes, true), &response, err));
    const char *url = NULL;
    for (size_t i = 0; !url && i < response->nodes->n_nodes; i++)
        url = response->nodes->nodes[i]->dashboard;
    if (!url) return mn_fail(err, MN_ECLUSTER, "this cluster's scheduler serves no dashboard");
    char *link = mn_format("%s?token=%s", url, token);
    if (remote->as_json)
        mn_print_json(json_pack("{so ss so}", "url", mn_json_text(url), "token", token, "link",
                                mn_json_text(link)));
    else
        mn_print_line("%s", link);
    free(link);
    return MN_OK;
}

int mn_command_dashboard(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    bool wants_token = false;
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote),
                                    {"token", NULL,
                                     "Print the token alone, for the API or Prometheus",
                                     .present = &wants_token},
                                    MN_JSON_FLAG(remote),
                                    {0}};
    const struct mn_usage usage = {
        .command = "dashboard",
        .synopsis = "[FLAGS]",
        .about = "Prints a link to a cluster's dashboard. It has your token, so "
                 "keep it to yourself.",
        .example = "monsoon dashboard --cluster cluster.json",
        .flags = flags};
    MN_TRY(mn_flags_parse(&usage, argc, argv, err));
    MN_TRY(mn_cluster_load(remote.cluster_path, &remote.cluster, err));
    struct mn_dashboard_token token = mn_dashboard_token(&remote.cluster);
    int code = MN_OK;
    if (wants_token && !remote.as_json)
        mn_print_line("%s", token.text);
    else
        code = print_link(&remote, token.text, err);
    mn_remote_close(&remote);
    return code;
}
