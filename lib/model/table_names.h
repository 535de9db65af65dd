/* Finding a model's tables by name. */
#pragma once

#include "proto/message.h"

bool mn_model_find_table(const Mn__Model *model, const char *name, uint32_t *index);

/* Likewise for the model of `job`, with an error that lists its tables. */
int mn_model_need_table(const Mn__Model *model, uint64_t job, const char *name, uint32_t *index,
                        struct mn_error *err);

/* For a message: the first few names, or "none". */
struct mn_table_names {
    char text[320];
};
struct mn_table_names mn_model_table_names(const Mn__Model *model);
