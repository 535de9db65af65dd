#include <inttypes.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/jobs/remote.h"

static void print(const Mn__QueueList *list, bool as_json) {
    json_t *array = as_json ? json_array() : NULL;
    if (!array)
        mn_print_line("%-16s  %5s  %4s  %7s  %6s  %5s  %4s", "QUEUE", "SHARE", "USE", "RUNNING",
                      "QUEUED", "TASKS", "GPUS");
    for (size_t i = 0; i < list->n_queues; i++) {
        const Mn__QueueStatus *status = list->queues[i];
        if (array)
            json_array_append_new(array, mn_queue_json(status));
        else
            mn_print_line("%-16s  %5" PRIu32 "  %3.0f%%  %7" PRIu32 "  %6" PRIu32 "  %5" PRIu32
                          "  %4" PRIu32,
                          status->queue->name, status->queue->share, 100 * status->use,
                          status->running, status->queued, status->tasks, status->reserved->gpus);
    }
    if (array) mn_print_json(array);
}

static int run(struct mn_remote *remote, const struct mn_usage *usage, int64_t share,
               struct mn_error *err) {
    const struct mn_words *words = usage->positional;
    const char *verb = words->count ? words->items[0] : "list";
    bool lists = strcmp(verb, "list") == 0 && words->count <= 1, sets = strcmp(verb, "set") == 0;
    if (!(lists || (words->count == 2 && (sets || strcmp(verb, "remove") == 0))) ||
        sets != (share > 0))
        return mn_fail(err, MN_EUSAGE, "usage: monsoon queues %s", usage->synopsis);
    MN_TRY(mn_remote_open(remote, err));
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_QUEUES, list_queues, true), &response, err));
    if (!lists) {
        Mn__Queue setting = {MN_MESSAGE(queue), .name = (char *)words->items[1],
                             .share = (uint32_t)share};
        bool is_known = false;
        for (size_t i = 0; i < response->queues->n_queues; i++)
            is_known |= strcmp(response->queues->queues[i]->queue->name, setting.name) == 0;
        if (!sets && !is_known)
            return mn_fail(err, MN_EINVAL, "there is no queue \"%s\"", setting.name);
        MN_TRY(mn_remote_ask(remote, MN_REQUEST(SET_QUEUE, set_queue, &setting), &response, err));
    }
    print(response->queues, remote->as_json);
    return MN_OK;
}

int mn_command_queues(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    int64_t share = 0;
    const struct mn_flag flags[] = {MN_REMOTE_FLAGS(remote),
                                    {"share", "N", "The queue's weight against the others",
                                     .integer = &share, .min = 1, .max = 1000000},
                                    MN_JSON_FLAG(remote),
                                    {0}};
    const struct mn_usage usage = {
        .command = "queues",
        .synopsis = "[list | set NAME --share N | remove NAME] [FLAGS]",
        .actions = (const char *[]){"list", "set", "remove", NULL},
        .about =
            "Lists the queues, or lets the operator set them up. A removed queue's jobs go on.",
        .example = "monsoon queues set research --share 3 --cluster cluster.json",
        .flags = flags,
        .positional = &remote.words};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = run(&remote, &usage, share, err);
    mn_remote_close(&remote);
    return code;
}
