/* From names to numbers, so that the time to plan a net does not grow as the square of its layers.
 * It starts zeroed, and borrows the names. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mn_name_index {
    void *root;
};

void mn_name_index_set(struct mn_name_index *index, const char *name, size_t number);
bool mn_name_index_find(const struct mn_name_index *index, const char *name, size_t *number);
void mn_name_index_clear(struct mn_name_index *index);
