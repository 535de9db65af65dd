/* cmocka with the headers that it needs, and scratch files for a test. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/error.h"

/* Fails the test with the error's text unless `call` returns MN_OK. */
#define assert_ok(call, err)                                                                       \
    do {                                                                                           \
        if ((call) != MN_OK) mn_test_abort((err)->text, __FILE__, __LINE__);                       \
    } while (0)

_Noreturn void mn_test_abort(const char *why, const char *file, int line);

void mn_test_assert_contains(const char *text, const char *part);

/* The path of `name` in a folder that is removed at exit. The string lives until then. */
const char *mn_test_path(const char *name);

/* Writes `text` to mn_test_path(name) and returns that path. */
const char *mn_test_file(const char *name, const char *text);
