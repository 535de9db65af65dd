/* A whole file in memory: mapped where it can be, so that a model is not held twice. */
#pragma once

#include "lib/base/error.h"
#include "worker/engine/caffe/binary_format.h"

struct mn_mapped_file {
    struct mn_bytes bytes;
    bool is_mapped;
};

int mn_mapped_file_open(const char *path, struct mn_mapped_file *file, struct mn_error *err);
void mn_mapped_file_close(struct mn_mapped_file *file); /* accepts a zeroed one */
