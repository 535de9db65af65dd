/* Clears a folder of the model that was exported there before. That model's file names its tables,
 * so no other file is touched. */
#pragma once

#include "lib/base/error.h"

#define MN_MODEL_FILE "model.safetensors"
#define MN_TABLES_KEY "tables" /* in its metadata: the tables' prefixes, between slashes */

int mn_earlier_export_remove(const char *folder, struct mn_error *err);
