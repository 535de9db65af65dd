#include "scheduler/cluster/amount.h"

#include <inttypes.h>
#include <stdio.h>

#include "lib/base/memory.h"

struct mn_amount mn_amount_of(uint32_t slots, const Mn__Resources *resources) {
    if (!resources) return (struct mn_amount){{slots}};
    return (struct mn_amount){{slots, resources->gpus, resources->cores,
                               (int64_t)MN_MIN(resources->memory_bytes, MN_MAX_MEMORY_BYTES)}};
}

Mn__Resources mn_amount_resources(struct mn_amount amount) {
    return mn_resources((uint32_t)amount.of[MN_GPUS], (uint32_t)amount.of[MN_CORES],
                        (uint64_t)amount.of[MN_MEMORY]);
}

void mn_amount_add(struct mn_amount *sum, int64_t times, struct mn_amount amount) {
    for (int i = 0; i < MN_DIMENSIONS; i++) sum->of[i] += times * amount.of[i];
}

int64_t mn_amount_fits(struct mn_amount room, struct mn_amount task) {
    int64_t count = INT64_MAX;
    for (int i = 0; i < MN_DIMENSIONS; i++)
        if (task.of[i] > 0) count = MN_MIN(count, room.of[i] / task.of[i]);
    return MN_MAX(count, 0);
}

double mn_amount_part(struct mn_amount amount, struct mn_amount whole) {
    double part = 0;
    for (int i = 0; i < MN_DIMENSIONS; i++)
        if (whole.of[i] > 0) part = MN_MAX(part, (double)amount.of[i] / (double)whole.of[i]);
    return part;
}

struct mn_amount_text mn_amount_text(struct mn_amount amount, struct mn_amount shown) {
    struct mn_amount_text out = {""};
    size_t used = 0;
    for (int i = MN_GPUS; i < MN_DIMENSIONS; i++) {
        if (shown.of[i] == 0) continue;
        int64_t value = amount.of[i];
        const char *comma = used ? ", " : "";
        bool is_large = value >= 1 << 30;
        if (i == MN_MEMORY)
            snprintf(out.text + used, sizeof out.text - used, "%s%.5g %s of memory", comma,
                     (double)value / (1 << (is_large ? 30 : 20)), is_large ? "GiB" : "MiB");
        else
            used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64 " %s%s",
                                     comma, value, i == MN_GPUS ? "GPU" : "core",
                                     value == 1 ? "" : "s");
    }
    return out;
}
