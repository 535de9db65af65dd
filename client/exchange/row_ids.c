#include "client/exchange/row_ids.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { REPEAT = UINT16_MAX };

/* Chains the places of each id, and gives each first place its slice and each other REPEAT. */
static void chain(size_t count, const uint64_t *ids, uint32_t *last_places, size_t slot_mask,
                  uint16_t *slices, struct mn_row_ids *out) {
    for (uint32_t place = 0; place < count; place++) {
        size_t slot = mn_row_hash(ids[place]) & slot_mask;
        while (last_places[slot] != MN_NO_PLACE && ids[last_places[slot]] != ids[place])
            slot = (slot + 1) & slot_mask;
        if (last_places[slot] == MN_NO_PLACE) {
            slices[place] = (uint16_t)mn_row_chunk_of(ids[place], out->slice_count);
            out->starts[slices[place] + 1]++;
        } else {
            slices[place] = REPEAT;
            out->next_places[last_places[slot]] = place;
        }
        last_places[slot] = place;
        out->next_places[place] = MN_NO_PLACE;
    }
}

int mn_row_ids_sort(size_t count, const uint64_t *ids, uint32_t slice_count, struct mn_row_ids *out,
                    struct mn_error *err) {
    if (count >= MN_NO_PLACE)
        return mn_fail(err, MN_EINVAL, "%zu ids are too many for one call; divide them", count);
    /* Taken slots cost a mispredicted branch each, so a table that fits the cache is kept sparse.
     */
    size_t slots = mn_room_for(count <= 16384 ? 4 * count : 2 * count);
    uint32_t *last_places = malloc(slots * sizeof *last_places + count * sizeof(uint16_t));
    out->ids = malloc((count + 1) * (sizeof *out->ids + 2 * sizeof(uint32_t)));
    out->starts = calloc(slice_count + 1, sizeof *out->starts);
    if (!last_places || !out->ids || !out->starts) {
        free(last_places);
        mn_row_ids_release(out);
        return mn_fail(err, MN_ENOMEM, "out of memory: sorting %zu ids", count);
    }
    out->place_count = (uint32_t)count;
    out->slice_count = slice_count;
    out->first_places = (uint32_t *)(out->ids + count);
    out->next_places = out->first_places + count;
    uint16_t *slices = (uint16_t *)(last_places + slots);
    memset(last_places, 0xff, slots * sizeof *last_places);
    chain(count, ids, last_places, slots - 1, slices, out);

    uint32_t ends[MN_MAX_ROW_CHUNKS];
    for (size_t slice = 0; slice < slice_count; slice++) {
        ends[slice] = out->starts[slice];
        out->starts[slice + 1] += out->starts[slice];
    }
    for (uint32_t place = 0; place < count; place++) {
        if (slices[place] == REPEAT) continue;
        uint32_t index = ends[slices[place]]++;
        out->ids[index] = ids[place];
        out->first_places[index] = place;
    }
    free(last_places);
    return MN_OK;
}

bool mn_row_ids_are_of(const struct mn_row_ids *sorted, size_t count, const uint64_t *ids) {
    if (!sorted->ids || sorted->place_count != count) return false;
    for (uint32_t i = 0; i < sorted->starts[sorted->slice_count]; i++)
        for (uint32_t place = sorted->first_places[i]; place != MN_NO_PLACE;
             place = sorted->next_places[place])
            if (ids[place] != sorted->ids[i]) return false;
    return true;
}

void mn_row_ids_release(struct mn_row_ids *sorted) {
    free(sorted->ids);
    free(sorted->starts);
    *sorted = (struct mn_row_ids){0};
}
