/* libFuzzer's entry points, and what the targets share. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerInitialize(int *argc, char ***argv); /* optional */

/* The path of a file in memory that holds the bytes, until the next call. */
const char *mn_fuzz_file(const uint8_t *data, size_t size);
