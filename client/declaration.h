/* Judges what a task declares, by itself and against what another has declared. */
#pragma once

#include "client/row_format.h"

enum {
    MN_MAX_TENSORS = 65536,
    MN_MAX_DIMENSIONS = 32,
    MN_MAX_GROUPS = 32768, /* a step with so many, and every tensor skipped, still fits a frame */
    MN_MAX_CUT_PERIODS = 16,
};

int mn_declaration_check(const Mn__Model *model, struct mn_error *err);

/* Fails, naming the first difference, unless the two are the same. */
int mn_declaration_compare(const Mn__Model *a, const Mn__Model *b, struct mn_error *err);
