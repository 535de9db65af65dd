#include "lib/model/entries.h"

#include "lib/base/memory.h"

struct mn_placed_entry *mn_layout_entries(const struct mn_layout *layout, size_t *count) {
    struct mn_placed_entry *entries = NULL;
    *count = 0;
    for (size_t width = sizeof(uint64_t); width > 0; width /= 2)
        for (size_t i = 0; i < layout->model->n_tensors; i++) {
            Mn__Tensor *tensor = layout->model->tensors[i];
            bool is_flat = tensor->n_shape == 0 && tensor->count > 1;
            Mn__Entry own = {MN_MESSAGE(entry), .name = tensor->name, .type = "F32",
                             .n_shape = is_flat ? 1 : tensor->n_shape,
                             .shape = is_flat ? &tensor->count : tensor->shape};
            for (size_t j = tensor->name[0] == '.'; j <= tensor->n_entries; j++) {
                struct mn_placed_entry each = {j ? *tensor->entries[j - 1] : own,
                                               layout->offsets[i] * sizeof(float)};
                if (mn_entry_value_bytes(&each.entry) == width) MN_APPEND(entries, *count, each);
            }
        }
    return entries;
}
