/* The distinct ids of a list, slice by slice, each with the places where it stood. */
#pragma once

#include "lib/model/row_format.h"

#define MN_NO_PLACE UINT32_MAX

struct mn_row_ids {
    uint32_t place_count, slice_count;
    uint32_t *starts; /* of each slice and of their end, in the next two arrays */
    uint64_t *ids;
    uint32_t *first_places;
    uint32_t *next_places; /* for each place, the next with the same id, or MN_NO_PLACE */
};

/* `*out` starts zeroed, and stays so if this fails. */
int mn_row_ids_sort(size_t count, const uint64_t *ids, uint32_t slice_count, struct mn_row_ids *out,
                    struct mn_error *err);

/* Whether that is what the list would give. It costs far less than sorting. */
bool mn_row_ids_are_of(const struct mn_row_ids *sorted, size_t count, const uint64_t *ids);

void mn_row_ids_release(struct mn_row_ids *sorted);
