#include "worker/runner/gpus.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "proto/message.h"

uint64_t mn_gpus_reserve(uint64_t taken, uint32_t count) {
    uint64_t set = 0;
    for (uint32_t index = 0; count > 0 && index < MN_MAX_GPUS; index++) {
        if (taken >> index & 1) continue;
        set |= UINT64_C(1) << index;
        count--;
    }
    return set;
}

/* Like CUDA, this takes an entry such as "-1" for the end of the list. */
static uint32_t count_listed(const char *list) {
    uint32_t count = 0;
    for (; *list && *list != '-' && *list != ','; count++) {
        list += strcspn(list, ",");
        list += *list == ',';
    }
    return MN_MIN(count, MN_MAX_GPUS);
}

uint64_t mn_gpus_deal(uint32_t found, uint32_t slot, uint32_t slots) {
    const char *own = getenv("CUDA_VISIBLE_DEVICES");
    uint32_t count = found || !own ? found : count_listed(own);
    if (count == 0) return 0;
    uint32_t each = MN_MAX(count / slots, 1);
    return mn_gpus_reserve(0, each) << (slot * each % count);
}

void mn_gpus_name(uint64_t set, char *list, size_t room) {
    const char *own = getenv("CUDA_VISIBLE_DEVICES");
    *list = '\0';
    for (uint32_t index = 0; index < MN_MAX_GPUS; index++) {
        size_t used = strlen(list);
        const char *comma = used ? "," : "";
        if (set >> index & 1 && own && *own)
            snprintf(list + used, room - used, "%s%.*s", comma, (int)strcspn(own, ","), own);
        else if (set >> index & 1)
            snprintf(list + used, room - used, "%s%u", comma, index);
        own = own && strchr(own, ',') ? strchr(own, ',') + 1 : NULL;
    }
}
