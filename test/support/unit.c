#include "support/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

static char *folder;
static char **paths;
static size_t path_count;

void mn_test_abort(const char *why, const char *file, int line) {
    print_error("%s\n", why);
    _fail(file, line);
    abort();
}

void mn_test_assert_contains(const char *text, const char *part) {
    if (!strstr(text, part)) fail_msg("\"%s\" does not contain \"%s\"", text, part);
}

static void remove_folder(void) {
    mn_remove_tree(folder);
    for (size_t i = 0; i < path_count; i++) free(paths[i]);
    free(paths);
    free(folder);
}

const char *mn_test_path(const char *name) {
    if (!folder) {
        struct mn_error err;
        assert_ok(mn_make_temporary_folder("monsoon-test", &folder, &err), &err);
        atexit(remove_folder);
    }
    paths = mn_resize(paths, path_count + 1, sizeof *paths);
    return paths[path_count++] = mn_format("%s/%s", folder, name);
}

const char *mn_test_file(const char *name, const char *text) {
    struct mn_error err;
    const char *path = mn_test_path(name);
    assert_ok(mn_file_write(path, text, strlen(text), 0666, &err), &err);
    return path;
}
