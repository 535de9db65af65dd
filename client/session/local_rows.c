/* The functions of monsoon.h that work on rows and ids in this process, with no session. */
#include <stdlib.h>
#include <string.h>

#include "client/task/convert.h"
#include "lib/model/row_initializer.h"

int monsoon_initial_rows(const struct monsoon_table *table, const uint64_t *ids, size_t count,
                         float *values) {
    Mn__Table declared;
    struct mn_error err;
    if (!table || (count && (!ids || !values))) return MN_EINVAL;
    MN_TRY(mn_describe_table(table, &declared, &err));
    for (size_t i = 0; i < count; i++)
        mn_row_initialize(&declared, ids[i], values + i * declared.width);
    return MN_OK;
}

/* Numbers one list's ids from `*found` on. A slot has 1 + an id's number within the list, or 0. */
static void number_ids(const uint64_t *ids, size_t count, uint32_t *slots,
                       const struct monsoon_id_index *index, int64_t *places, int64_t *found) {
    size_t mask = mn_room_for(4 * count) - 1;
    memset(slots, 0, (mask + 1) * sizeof *slots);
    uint64_t *distinct = index->distinct + *found;
    uint32_t own = 0;
    for (size_t i = 0; i < count; i++) {
        size_t at = mn_row_hash(ids[i]) & mask;
        while (slots[at] && distinct[slots[at] - 1] != ids[i]) at = (at + 1) & mask;
        /* Whether an id is new cannot be predicted, so neither case branches. */
        uint32_t is_new = slots[at] == 0;
        distinct[own] = ids[i];
        own += is_new;
        slots[at] += is_new * own;
        places[i] = *found + slots[at] - 1;
    }
    *found += own;
}

/* A counting sort, which leaves each id's uses in their order. */
static void list_uses(const struct monsoon_id_index *index, int64_t count, int64_t distinct) {
    int64_t *bounds = index->use_bounds;
    memset(bounds, 0, (size_t)(distinct + 1) * sizeof *bounds);
    for (int64_t i = 0; i < count; i++) bounds[index->places[i]]++;
    for (int64_t i = 1; i <= distinct; i++) bounds[i] += bounds[i - 1];
    for (int64_t i = count; i-- > 0;) index->uses[--bounds[index->places[i]]] = i;
}

int monsoon_index_ids(const uint64_t *ids, const int64_t *bounds, size_t list_count,
                      const struct monsoon_id_index *index) {
    if (!bounds || bounds[0] != 0 || !index || !index->distinct_bounds || !index->use_bounds)
        return MN_EINVAL;
    int64_t longest = 0, found = 0;
    for (size_t list = 0; list < list_count; list++) {
        if (bounds[list + 1] < bounds[list]) return MN_EINVAL;
        longest = MN_MAX(longest, bounds[list + 1] - bounds[list]);
    }
    if (longest > INT32_MAX ||
        (longest && (!ids || !index->distinct || !index->places || !index->uses)))
        return MN_EINVAL;
    uint32_t *slots = malloc(mn_room_for(4 * (size_t)longest) * sizeof *slots);
    if (!slots) return MN_ENOMEM;
    for (size_t list = 0; list < list_count; list++) {
        int64_t first = bounds[list], count = bounds[list + 1] - first;
        index->distinct_bounds[list] = found;
        if (count)
            number_ids(ids + first, (size_t)count, slots, index, index->places + first, &found);
    }
    index->distinct_bounds[list_count] = found;
    free(slots);
    list_uses(index, bounds[list_count], found);
    return MN_OK;
}
