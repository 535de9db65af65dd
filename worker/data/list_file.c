#include "worker/data/list_file.h"

#include <stdlib.h>
#include <string.h>

#include "proto/text_file.h"
#include "worker/caffe/file_kind.h"

enum { LIST_LIMIT_BYTES = 1 << 30 };

#define BLANKS " \t"

static char *trim_end(const char *start, char *end, const char *unwanted) {
    while (end > start && strchr(unwanted, end[-1])) end--;
    return end;
}

/* Reads the label that ends at `end`. Returns where the path before it ends, or NULL. */
static char *split_label(const char *line, char *end, int32_t *label) {
    char *start = end, *parsed_end;
    while (start > line && !strchr(BLANKS ",;", start[-1])) start--;
    double value = strtod(start, &parsed_end);
    if (start == end || parsed_end != end || !(value >= INT32_MIN && value <= INT32_MAX) ||
        value != (int32_t)value)
        return NULL;
    *label = (int32_t)value;
    char *path_end = trim_end(line, start, BLANKS ",;");
    return path_end > line ? path_end : NULL;
}

/* A # after a blank starts a comment, unless it comes before the label and so is in the path. */
static char *find_path_end(char *line, bool has_labels, int32_t *label) {
    for (char *end = line + 1;; end++) {
        if (*end && (*end != '#' || !strchr(BLANKS, end[-1]))) continue;
        char *path_end = trim_end(line, end, BLANKS);
        if (has_labels) path_end = split_label(line, path_end, label);
        bool is_in_path = !has_labels && *end && end[1] && !strchr(BLANKS, end[1]);
        if ((path_end && !is_in_path) || !*end) return path_end;
    }
}

static bool parse_line(char *line, bool has_labels, struct mn_list_entry *entry) {
    char *end = find_path_end(line, has_labels, &entry->label);
    if (!end) return false;
    if (end - line > 2 && strchr("\"'", *line) && end[-1] == *line) {
        line++;
        end--;
    }
    *end = '\0';
    entry->path = line;
    return true;
}

int mn_list_add(struct mn_list *list, struct mn_list_entry entry, struct mn_error *err) {
    if ((list->count & (list->count - 1)) == 0) {
        struct mn_list_entry *grown =
            reallocarray(list->entries, 2 * list->count + 1, sizeof entry);
        if (!grown) return mn_fail(err, MN_ENOMEM, "out of memory for a list of files");
        list->entries = grown;
    }
    list->entries[list->count++] = entry;
    return MN_OK;
}

int mn_list_parse(const char *path, bool has_labels, struct mn_list *list, struct mn_error *err) {
    uint32_t number = 1;
    for (char *next = list->text; *next; number++) {
        char *line = next + strspn(next, BLANKS), *end = line + strcspn(line, "\r\n");
        next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
        *end = '\0';
        if (!*line || *line == '#') continue;
        struct mn_list_entry entry = {.line = number};
        if (!parse_line(line, has_labels, &entry))
            return mn_fail(err, MN_EINVAL,
                           "%s:%u: expected a path and then a whole number, its label, but found "
                           "\"%.200s\"",
                           path, number, line);
        MN_TRY(mn_list_add(list, entry, err));
    }
    return list->count ? MN_OK : mn_fail(err, MN_EINVAL, "%s lists no files", path);
}

int mn_list_read(const char *path, bool has_labels, struct mn_list *list, struct mn_error *err) {
    *list = (struct mn_list){0};
    if (mn_text_file_read(path, LIST_LIMIT_BYTES, &list->text, err) == MN_OK &&
        mn_list_parse(path, has_labels, list, err) == MN_OK)
        return MN_OK;
    return mn_file_kind_explain(path, MN_FILE_LIST, err);
}

void mn_list_release(struct mn_list *list) {
    free(list->entries);
    free(list->text);
    *list = (struct mn_list){0};
}
