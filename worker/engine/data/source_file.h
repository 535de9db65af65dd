/* A path or URL that is written inside the file `named_in`. */
#pragma once

#include "lib/base/error.h"
#include "lib/base/shape.h"

/* A URL stays as it is, and a path is resolved as by mn_path_resolve. Free it. */
char *mn_source_resolve(const char *written, const char *named_in);

/* Reads the file of one blob. Free `*values`. */
int mn_source_read_blob(const char *written, const char *named_in, struct mn_shape *shape,
                        float **values, struct mn_error *err);
