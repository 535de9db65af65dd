#include "worker/runner/frameworks.h"

#include <ifaddrs.h>
#include <jansson.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/transport/address.h"
#include "worker/runner/task_setup.h"

enum { ANY_COUNT = 1024 };

/* One task's view of its job. */
struct mn_team {
    const Mn__TaskOrder *order;
    const char *folder;
    uint32_t workers, size;
    const char *role;
    uint32_t index;               /* among those of its role */
    struct mn_address *addresses; /* by rank */
    struct mn_framework_setup *setup;
    size_t variable_count;
};

static void set(struct mn_team *team, char *variable) {
    MN_APPEND(team->setup->variables, team->variable_count, variable);
}

static void set_command(struct mn_framework_setup *setup, const char *const *words, size_t count) {
    setup->command = mn_alloc(count + 1, sizeof *setup->command);
    for (size_t i = 0; i < count; i++) setup->command[i] = mn_copy_text(words[i]);
}

/* Returns how many tasks have the role, and sets the rank of the first. */
static uint32_t find_role(const struct mn_team *team, const char *name, uint32_t *first) {
    const Mn__JobSpec *spec = team->order->spec;
    *first = team->workers;
    for (size_t i = 0; i < spec->n_roles; *first += spec->roles[i++]->count)
        if (strcmp(spec->roles[i]->name, name) == 0) return spec->roles[i]->count;
    return 0;
}

static int find_leader(const struct mn_team *team, const char *role,
                       const struct mn_address **address, struct mn_error *err) {
    uint32_t rank;
    if (!find_role(team, role, &rank)) return mn_fail(err, MN_EINVAL, "the job has no %s", role);
    *address = &team->addresses[rank];
    return MN_OK;
}

/* Gloo would take the address of the host's name, which on many hosts only the host can reach. */
static void name_interface(struct mn_team *team) {
    struct ifaddrs *all;
    if (getenv("GLOO_SOCKET_IFNAME") || getifaddrs(&all) != 0) return;
    for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
        char host[NI_MAXHOST];
        bool is_six = each->ifa_addr && each->ifa_addr->sa_family == AF_INET6;
        socklen_t bytes = is_six ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in);
        if (!each->ifa_addr ||
            getnameinfo(each->ifa_addr, bytes, host, sizeof host, NULL, 0, NI_NUMERICHOST) != 0 ||
            strcmp(host, team->addresses[team->order->rank].host) != 0)
            continue;
        set(team, mn_format("GLOO_SOCKET_IFNAME=%s", each->ifa_name));
        break;
    }
    freeifaddrs(all);
}

static int set_up_pytorch(struct mn_team *team, struct mn_error *err) {
    (void)err;
    const struct mn_address *master = &team->addresses[0];
    set(team, mn_format("MASTER_ADDR=%s", master->host));
    set(team, mn_format("MASTER_PORT=%d", master->port));
    set(team, mn_format("RANK=%u", team->index));
    set(team, mn_format("WORLD_SIZE=%u", team->workers));
    set(team, mn_format("INIT_METHOD=tcp://%s", mn_address_text(master).text));
    name_interface(team);
    /* Programs pick their GPU by this number, and a task sees only its own. */
    set(team, mn_format("LOCAL_RANK=0"));
    set(team, mn_format("LOCAL_WORLD_SIZE=1"));
    /* So each task is a node of its own, and Lightning works out the rank from these. */
    set(team, mn_format("NODE_RANK=%u", team->index));
    set(team, mn_format("GROUP_RANK=%u", team->index));
    /* torchrun's defaults, for a task that starts a process on each of its GPUs. */
    const Mn__Resources *needs = team->order->needs;
    set(team, mn_format("PET_MASTER_ADDR=%s", master->host));
    set(team, mn_format("PET_MASTER_PORT=%d", master->port));
    set(team, mn_format("PET_NNODES=%u", team->workers));
    set(team, mn_format("PET_NODE_RANK=%u", team->index));
    if (!getenv("PET_NPROC_PER_NODE"))
        set(team, mn_format("PET_NPROC_PER_NODE=%u", needs && needs->gpus ? needs->gpus : 1));
    return MN_OK;
}

static void list_role(const struct mn_team *team, const char *role, uint32_t first, uint32_t count,
                      json_t *cluster) {
    if (!count) return;
    json_t *list = json_array();
    for (uint32_t rank = first; rank < first + count; rank++)
        json_array_append_new(list, json_string(team->order->addresses[rank]));
    json_object_set_new(cluster, role, list);
}

static int set_up_tensorflow(struct mn_team *team, struct mn_error *err) {
    json_t *cluster = json_object();
    list_role(team, "worker", 0, team->workers, cluster);
    /* TensorFlow counts no evaluator as a part of the training cluster. */
    static const char *const roles[] = {"chief", "ps"};
    for (size_t i = 0; i < MN_COUNT(roles); i++) {
        uint32_t first, count = find_role(team, roles[i], &first);
        list_role(team, roles[i], first, count, cluster);
    }
    json_t *config = json_pack("{s:O, s:{s:s, s:i}}", "cluster", cluster, "task", "type",
                               team->role, "index", (int)team->index);
    char *cluster_text = json_dumps(cluster, 0), *config_text = json_dumps(config, 0);
    int code =
        cluster_text && config_text ? MN_OK : mn_fail(err, MN_EINVAL, "cannot make TF_CONFIG");
    if (code == MN_OK) {
        set(team, mn_format("TF_CONFIG=%s", config_text));
        set(team, mn_format("TF_CLUSTER_DEF=%s", cluster_text));
        set(team, mn_format("TF_ROLE=%s", team->role));
        set(team, mn_format("TF_INDEX=%u", team->index));
    }
    free(cluster_text);
    free(config_text);
    json_decref(config);
    json_decref(cluster);
    return code;
}

static void set_dmlc(struct mn_team *team) {
    uint32_t first;
    set(team, mn_format("DMLC_ROLE=%s", team->role));
    set(team, mn_format("DMLC_TASK_ID=%u", team->index));
    set(team, mn_format("DMLC_NUM_WORKER=%u", team->workers));
    set(team, mn_format("DMLC_NUM_SERVER=%u", find_role(team, "server", &first)));
}

static int set_up_mxnet(struct mn_team *team, struct mn_error *err) {
    const struct mn_address *scheduler;
    MN_TRY(find_leader(team, "scheduler", &scheduler, err));
    set_dmlc(team);
    set(team, mn_format("DMLC_PS_ROOT_URI=%s", scheduler->host));
    set(team, mn_format("DMLC_PS_ROOT_PORT=%d", scheduler->port));
    set(team, mn_format("DMLC_NODE_HOST=%s", team->addresses[team->order->rank].host));
    if (strcmp(team->role, "worker") == 0) set(team, mn_format("DMLC_WORKER_ID=%u", team->index));
    if (strcmp(team->role, "server") == 0) set(team, mn_format("DMLC_SERVER_ID=%u", team->index));
    return MN_OK;
}

/* The tracker's protocol changes between releases, so it must come from the job's own XGBoost. */
static const char tracker_program[] =
    "import os\n"
    "from xgboost.tracker import RabitTracker\n"
    "workers = int(os.environ['DMLC_NUM_WORKER'])\n"
    "tracker = RabitTracker(host_ip=os.environ['DMLC_TRACKER_URI'], n_workers=workers,\n"
    "                       port=int(os.environ['DMLC_TRACKER_PORT']), sortby='task')\n"
    "if hasattr(tracker, 'wait_for'):\n"
    "    tracker.start()\n"
    "    tracker.wait_for()\n"
    "else:\n"
    "    tracker.start(workers)\n"
    "    tracker.join()\n";

static int set_up_xgboost(struct mn_team *team, struct mn_error *err) {
    const struct mn_address *tracker;
    MN_TRY(find_leader(team, "tracker", &tracker, err));
    set_dmlc(team);
    set(team, mn_format("DMLC_TRACKER_URI=%s", tracker->host));
    set(team, mn_format("DMLC_TRACKER_PORT=%d", tracker->port));
    if (strcmp(team->role, "tracker") != 0) return MN_OK;
    const char *program = team->order->spec->command[0];
    bool is_python = strncmp(mn_path_name(program), "python", strlen("python")) == 0;
    const char *words[] = {is_python ? program : "python3", "-c", tracker_program};
    set_command(team->setup, words, MN_COUNT(words));
    return MN_OK;
}

static int set_up_lightgbm(struct mn_team *team, struct mn_error *err) {
    size_t room = team->workers * sizeof(struct mn_address_text) + 1;
    char *machines = mn_alloc(room, 1), *lines = mn_alloc(room, 1);
    char *machines_end = machines, *lines_end = lines;
    for (uint32_t rank = 0; rank < team->workers; rank++) {
        const struct mn_address *address = &team->addresses[rank];
        machines_end +=
            sprintf(machines_end, "%s%s:%d", rank ? "," : "", address->host, address->port);
        lines_end += sprintf(lines_end, "%s %d\n", address->host, address->port);
    }
    set(team, mn_format("LIGHTGBM_MACHINES=%s", machines));
    set(team, mn_format("LIGHTGBM_NUM_MACHINE=%u", team->workers));
    set(team, mn_format("LIGHTGBM_LOCAL_LISTEN_PORT=%d", team->addresses[team->order->rank].port));
    char *path = mn_format("%s/lightGBMlist.txt", team->folder);
    int code = mn_file_write(path, lines, (size_t)(lines_end - lines), 0666, err);
    free(path);
    free(machines);
    free(lines);
    return code;
}

static const struct mn_framework frameworks[] = {
    {"pytorch", .set_up = set_up_pytorch},
    {"tensorflow",
     {{"ps", 0, ANY_COUNT, true}, {"chief", 0, 1, false}, {"evaluator", 0, 1, false}},
     3,
     set_up_tensorflow},
    {"mxnet", {{"server", 1, ANY_COUNT, true}, {"scheduler", 1, 1, true}}, 2, set_up_mxnet},
    {"xgboost", {{"tracker", 1, 1, true}}, 1, set_up_xgboost},
    {"lightgbm", .set_up = set_up_lightgbm},
};

int mn_framework_find(const char *name, const struct mn_framework **framework,
                      struct mn_error *err) {
    for (size_t i = 0; i < MN_COUNT(frameworks); i++) {
        if (strcmp(frameworks[i].name, name) != 0) continue;
        *framework = &frameworks[i];
        return MN_OK;
    }
    return mn_fail(err, MN_EUSAGE,
                   "unknown framework \"%s\"; there are pytorch, tensorflow, mxnet, xgboost and "
                   "lightgbm",
                   name);
}

static void find_own_role(struct mn_team *team) {
    const Mn__TaskOrder *order = team->order;
    team->size = team->workers = order->has_workers ? order->workers : order->spec->workers;
    team->role = "worker";
    team->index = order->rank;
    for (size_t i = 0; i < order->spec->n_roles; team->size += order->spec->roles[i++]->count) {
        if (order->rank < team->size) continue;
        team->role = order->spec->roles[i]->name;
        team->index = order->rank - team->size;
    }
}

static int join_team(struct mn_team *team, struct mn_error *err) {
    const Mn__TaskOrder *order = team->order;
    const struct mn_framework *framework;
    MN_TRY(mn_framework_find(order->spec->framework, &framework, err));
    if (order->n_addresses != team->size || order->rank >= team->size)
        return mn_fail(err, MN_EINVAL, "task %u has %zu addresses for the job's %u tasks",
                       order->rank, order->n_addresses, team->size);
    team->addresses = mn_alloc(team->size, sizeof *team->addresses);
    for (uint32_t rank = 0; rank < team->size; rank++)
        MN_TRY(mn_address_parse(order->addresses[rank], &team->addresses[rank], err));
    return framework->set_up(team, err);
}

int mn_framework_set_up(const Mn__TaskOrder *order, const char *folder,
                        struct mn_framework_setup *setup, struct mn_error *err) {
    const Mn__JobSpec *spec = order->spec;
    struct mn_team team = {.order = order, .folder = folder, .setup = setup};
    *setup = (struct mn_framework_setup){0};
    if (!spec->n_command) return mn_fail(err, MN_EINVAL, "the job has no command");
    find_own_role(&team);
    set(&team, mn_format("MONSOON_ROLE=%s", team.role));
    int code = spec->framework && *spec->framework ? join_team(&team, err) : MN_OK;
    set(&team, NULL);
    if (!setup->command) set_command(setup, (const char *const *)spec->command, spec->n_command);
    free(team.addresses);
    return code;
}

void mn_framework_setup_release(struct mn_framework_setup *setup) {
    mn_words_free(setup->variables);
    mn_words_free(setup->command);
    *setup = (struct mn_framework_setup){0};
}
