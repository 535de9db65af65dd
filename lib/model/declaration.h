/* Judges what a task declares, by itself and against what another has declared. */
#pragma once

#include "client/monsoon.h"
#include "kernels/optimizers/optimizer.h"
#include "lib/model/row_format.h"

enum {
    MN_MAX_TENSORS = 65536,
    MN_MAX_DIMENSIONS = 32,
    MN_MAX_GROUPS = 32768, /* a step with so many, and every tensor skipped, still fits a frame */
    MN_MAX_CUT_PERIODS = 16,
};

int mn_declaration_check(const Mn__Model *model, struct mn_error *err);

/* Of one of the entry's values; 0 for an unknown type. */
size_t mn_entry_value_bytes(const Mn__Entry *entry);

/* Of all of them; UINT64_MAX if they are too many to count. */
uint64_t mn_entry_bytes(const Mn__Entry *entry);

/* Fails, naming the first difference, unless the two are the same. */
int mn_declaration_compare(const Mn__Model *a, const Mn__Model *b, struct mn_error *err);

/* For a model that goes on from one that is the same: rows that are yet to be made then begin as
 * they would have there, whichever release chose the seeds. */
void mn_declaration_keep_seeds(const Mn__Model *known, Mn__Model *model);

static inline uint32_t mn_tensor_method(const Mn__Model *model, const Mn__Tensor *tensor) {
    return tensor->has_method ? tensor->method : model->method;
}

/* For a declaration that has been checked. */
static inline const struct mn_optimizer *mn_tensor_optimizer(const Mn__Model *model,
                                                             const Mn__Tensor *tensor) {
    return mn_optimizer_of(mn_tensor_method(model, tensor));
}
