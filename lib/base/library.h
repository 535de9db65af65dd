/* Shared libraries that are loaded at first use, since linking them would slow every start, or
 * since they may be missing. None is ever unloaded. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "lib/base/error.h"

struct mn_library {
    const char *file;
    const char *const *names; /* of its symbols, ending with NULL; NULL for none */
    void *addresses;          /* gets a pointer for each name */
    bool (*start)(void);      /* may be NULL; called once the symbols are there */
    bool prefers_own_symbols; /* to the program's of the same names */
    atomic_bool is_loaded;
};

/* For any thread, and cheap once it has succeeded. A missing symbol is MN_EINVAL. */
int mn_library_load(struct mn_library *library, struct mn_error *err);

/* Defines `table`, with a typed pointer for each X(symbol) of SYMBOLS(X), and `table_library`,
 * which fills it. */
/* NOLINTBEGIN(bugprone-macro-parentheses): a declarator takes none */
#define MN_LIBRARY(table, file_name, SYMBOLS, start_function, ...)                                 \
    static struct { SYMBOLS(MN_SYMBOL_POINTER) } table;                                            \
    static struct mn_library table##_library = {                                                   \
        file_name, (const char *const[]){SYMBOLS(MN_SYMBOL_NAME) NULL}, &(table),                  \
        .start = (start_function), __VA_ARGS__}
#define MN_SYMBOL_POINTER(name) __typeof__ (&(name))(name);
#define MN_SYMBOL_NAME(name) #name,
/* NOLINTEND(bugprone-macro-parentheses) */
