#include "cli/slurm/allocation.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "scheduler/web/http.h"

/* From here on, numbers name the batch script, the interactive shell and the like. */
#define FIRST_SPECIAL_STEP INT64_C(0xfffffff0)

static int64_t number(const char *name, int64_t otherwise) {
    const char *text = getenv(name);
    int64_t value;
    return text && mn_parse_integer(text, &value) && value >= 0 ? value : otherwise;
}

static uint32_t count_items(const char *list) {
    uint32_t count = list && *list;
    for (; list && *list; list++) count += *list == ',';
    return count;
}

int mn_allocation_read(struct mn_allocation *out, struct mn_error *err) {
    *out = (struct mn_allocation){.job = number("SLURM_JOB_ID", -1)};
    if (out->job < 0)
        return mn_fail(err, MN_EUSAGE,
                       "this is no Slurm allocation (SLURM_JOB_ID is not set); put `srun -n TASKS` "
                       "before it, or run it from an sbatch script");
    /* Under `srun --pty` only one task has a shell, whatever their number. */
    out->is_step = number("SLURM_STEP_ID", FIRST_SPECIAL_STEP) < FIRST_SPECIAL_STEP &&
                   !getenv("SLURM_PTY_PORT");
    if (!out->is_step) return MN_OK;
    int64_t rank = number("SLURM_PROCID", -1);
    int64_t ranks = number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 0));
    if (rank < 0 || rank >= ranks || ranks > INT32_MAX)
        return mn_fail(err, MN_EINVAL, "SLURM_PROCID is not a rank below SLURM_STEP_NUM_TASKS");
    out->rank = (uint32_t)rank;
    out->ranks = (uint32_t)ranks;
    out->nodes = (uint32_t)MN_MIN(MN_MAX(number("SLURM_STEP_NUM_NODES", 1), 1), ranks);
    out->local_rank = (uint32_t)number("SLURM_LOCALID", 0);
    out->local_ranks = MN_MAX(count_items(getenv("SLURM_GTIDS")), out->local_rank + 1);
    out->cores = (uint32_t)MN_MAX(
        number("SLURM_CPUS_PER_TASK", number("SLURM_CPUS_ON_NODE", 1) / out->local_ranks), 1);
    return MN_OK;
}

static bool is_bound(uint32_t visible) {
    const char *binding = getenv("SLURM_GPU_BIND");
    if (!binding) binding = getenv("SLURM_TRES_BIND");
    if (binding) return strstr(binding, "none") == NULL;
    /* It is a count, or TYPE:COUNT. */
    const char *each = getenv("SLURM_GPUS_PER_TASK"), *colon = each ? strrchr(each, ':') : NULL;
    return (each && strtoul(colon ? colon + 1 : each, NULL, 10) == visible) ||
           visible < number("SLURM_GPUS_ON_NODE", 0);
}

/* With --gres or --gpus-per-node, every task sees all of the node's, and would take the first. */
char *mn_allocation_deal_gpus(const struct mn_allocation *allocation) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    uint32_t visible = count_items(list);
    if (visible < 2 || is_bound(visible)) return NULL;
    uint32_t each = MN_MAX(visible / allocation->local_ranks, 1);
    for (uint32_t skipped = allocation->local_rank * each % visible; skipped > 0; skipped--)
        list += strcspn(list, ",") + 1;
    size_t length = strcspn(list, ",");
    while (--each > 0) length += 1 + strcspn(list + length + 1, ",");
    return mn_format("%.*s", (int)length, list);
}

static bool is_loopback(const struct mn_address *address) {
    return strncmp(address->host, "127.", 4) == 0 || strcmp(address->host, "::1") == 0;
}

/* Of the named interface, or else of the first that leads somewhere. IPv4 goes first. */
static bool find_interface(const char *name, struct mn_address *out) {
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0) return false;
    bool is_found = false;
    for (int family = AF_INET; family && !is_found; family = family == AF_INET ? AF_INET6 : 0) {
        for (const struct ifaddrs *each = all; each && !is_found; each = each->ifa_next) {
            bool is_wanted = name ? strcmp(each->ifa_name, name) == 0
                                  : (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
            char host[sizeof out->host];
            is_found = is_wanted && each->ifa_addr && each->ifa_addr->sa_family == family &&
                       getnameinfo(each->ifa_addr, sizeof(struct sockaddr_storage), host,
                                   sizeof host, NULL, 0, NI_NUMERICHOST) == 0 &&
                       !strchr(host, '%');
            if (is_found) memcpy(out->host, host, sizeof host);
        }
    }
    freeifaddrs(all);
    return is_found;
}

int mn_allocation_choose_address(const struct mn_allocation *allocation, const char *interface,
                                 struct mn_address *out, struct mn_error *err) {
    *out = (struct mn_address){"127.0.0.1", 0};
    if (interface && !find_interface(interface, out)) {
        mn_address_of_this_host(out);
        return mn_fail(err, MN_EINVAL, "--interface: %s has no %s with an address", out->host,
                       interface);
    }
    if (!interface && allocation->nodes > 1) {
        /* Every node reaches srun. A host's own name often resolves to loopback. */
        const char *host = getenv("SLURM_LAUNCH_NODE_IPADDR");
        struct mn_address srun = {.port = 1};
        snprintf(srun.host, sizeof srun.host, "%s", host ? host : "127.0.0.1");
        if (mn_address_facing(&srun, out, err) != MN_OK || is_loopback(out))
            find_interface(NULL, out);
    }
    int holder;
    MN_TRY(mn_http_listen(out, &holder, err));
    close(holder);
    return MN_OK;
}
