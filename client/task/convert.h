/* The structs of monsoon.h, checked and turned into the messages that they travel as. */
#pragma once

#include "client/monsoon.h"
#include "lib/base/memory.h"
#include "proto/message.h"

/* Fails unless a public struct's reserved fields are zeros. */
int mn_check_zeros(const uint64_t *reserved, size_t count, const char *name, struct mn_error *err);
#define mn_check_reserved(reserved, name, err)                                                     \
    mn_check_zeros(reserved, MN_COUNT(reserved), name, err)

/* Fails, naming the number or group, if the model cannot be updated by it. Release the result with
 * mn_message_free. */
int mn_convert_step(const struct monsoon_step *step, const Mn__Model *model, Mn__Step **out,
                    struct mn_error *err);

/* The result borrows the name. */
int mn_describe_table(const struct monsoon_table *given, Mn__Table *table, struct mn_error *err);

/* These two add a copy to the model. */
int mn_convert_tensor(const struct monsoon_tensor *given, Mn__Model *model, struct mn_error *err);
int mn_convert_table(const struct monsoon_table *given, Mn__Model *model, struct mn_error *err);

/* The model borrows the plan's cut periods. */
int mn_convert_plan(const struct monsoon_plan *plan, Mn__Model *model, struct mn_error *err);
