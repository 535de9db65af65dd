#include "cli/jobs/earlier_export.h"

#include <endian.h>
#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/table_file.h"

enum { MAX_HEADER_BYTES = 100 << 20 /* the format's own limit */ };

/* NULL if there is no such file, or it is of another format. */
static json_t *read_header(const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    uint64_t bytes;
    json_t *header = NULL;
    if (fread(&bytes, sizeof bytes, 1, file) == 1 && (bytes = le64toh(bytes)) <= MAX_HEADER_BYTES) {
        char *text = mn_alloc(bytes, 1);
        if (fread(text, 1, bytes, file) == bytes) header = json_loadb(text, bytes, 0, NULL);
        free(text);
    }
    fclose(file);
    return header;
}

int mn_earlier_export_remove(const char *folder, struct mn_error *err) {
    char *path = mn_format("%s/" MN_MODEL_FILE, folder);
    json_t *header = read_header(path);
    char *names = mn_copy_text(
        json_string_value(json_object_get(json_object_get(header, "__metadata__"), MN_TABLES_KEY)));
    int code = MN_OK;
    for (char *rest = names, *name; code == MN_OK && (name = strsep(&rest, "/"));) {
        char *prefix = mn_format("%s/%s", folder, name);
        code = mn_table_files_remove(prefix, err);
        free(prefix);
    }
    if (code == MN_OK && unlink(path) != 0 && errno != ENOENT)
        code = mn_fail_errno(err, "cannot replace %s", path);
    free(names);
    json_decref(header);
    free(path);
    return code;
}
