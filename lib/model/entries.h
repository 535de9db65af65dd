/* A model's dense tensors as people see them, in an export and through a reader. */
#pragma once

#include "lib/model/layout.h"

struct mn_placed_entry {
    Mn__Entry entry; /* borrows from the layout */
    uint64_t start;  /* of its bytes, in the model's flat range */
};

/* Each tensor, unless its name begins with a dot, and each of its further entries. Wider values
 * come first, so that all are aligned when laid end to end. Free the array. */
struct mn_placed_entry *mn_layout_entries(const struct mn_layout *layout, size_t *count);
