#include "worker/engine/data/list_file.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/text.h"
#include "lib/base/text_file.h"
#include "worker/engine/caffe/file_kind.h"

enum { LIST_LIMIT_BYTES = 1 << 30, LONGEST_EXTENSION = 4 };

#define BLANKS " \t"
#define SEPARATORS BLANKS ",;"

static const char *trim_end(const char *start, const char *end, const char *unwanted) {
    while (end > start && strchr(unwanted, end[-1])) end--;
    return end;
}

static bool is_quoted(const char *start, const char *end) {
    return end - start > 2 && strchr("\"'", *start) && end[-1] == *start;
}

/* A line's parts. A label that is a number, but no whole one, is NAN. */
struct fields {
    const char *path_end;
    bool has_label;
    double label;
};

/* A spreadsheet may quote the label, and ends a row with a separator for each empty column. */
static struct fields split_label(const char *line, const char *end) {
    end = trim_end(line, end, SEPARATORS);
    const char *start = end;
    while (start > line && !strchr(SEPARATORS, start[-1])) start--;
    const char *path_end = trim_end(line, start, SEPARATORS);
    int quotes = is_quoted(start, end);
    char *parsed_end;
    double value = strtod(start + quotes, &parsed_end);
    if (path_end == line || parsed_end != end - quotes) return (struct fields){.path_end = end};
    bool is_whole = value >= INT32_MIN && value <= INT32_MAX && value == (int32_t)value;
    return (struct fields){path_end, true, is_whole ? value : NAN};
}

static bool starts_comment(const char *at) {
    return *at == '#' && strchr(BLANKS, at[-1]);
}

/* A # after a blank starts a comment if it follows a label, or on a line without one if a blank
 * follows it too. Any other is in the path. */
static struct fields split_line(const char *line, bool has_labels) {
    for (const char *end = line + 1; has_labels; end++) {
        if (*end && !starts_comment(end)) continue;
        struct fields fields = split_label(line, end);
        if (fields.has_label && (!*end || !isnan(fields.label))) return fields;
        if (!*end) break;
    }
    const char *end = line + 1;
    while (*end && !(starts_comment(end) && strchr(BLANKS, end[1]))) end++;
    return (struct fields){.path_end = trim_end(line + 1, end, SEPARATORS)};
}

/* In place. Inside quotes, a spreadsheet writes a quote twice. */
static char *cut_path(char *line, size_t bytes) {
    bool has_quotes = is_quoted(line, line + bytes);
    line[bytes - has_quotes] = '\0';
    if (!has_quotes) return line;
    char *end = line + 1;
    for (const char *next = end; *next;
         next += 1 + (*next == '"' && *line == '"' && next[1] == '"'))
        *end++ = *next;
    *end = '\0';
    return line + 1;
}

/* The end of the first extension, such as ".png", that a separator or the end follows; or NULL. */
static const char *find_extension_end(const char *path) {
    for (const char *dot = path; (dot = strchr(dot, '.')); dot++) {
        size_t bytes = 0;
        while (isalnum((unsigned char)dot[1 + bytes])) bytes++;
        if (isalpha((unsigned char)dot[1]) && bytes <= LONGEST_EXTENSION &&
            strchr(SEPARATORS "\"'", dot[1 + bytes]))
            return dot + 1 + bytes;
    }
    return NULL;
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

struct parsing {
    const char *path;
    const struct mn_list_rules *rules;
    struct mn_list *list;
    bool first_has_label, is_past_titles;
};

static int ask_for_file(const struct parsing *parsing, const char *name, bool *exists,
                        struct mn_error *err) {
    const struct mn_list_rules *rules = parsing->rules;
    *exists = false;
    return rules->find_file ? rules->find_file(rules->context, name, exists, err) : MN_OK;
}

/* Only the files tell a name that begins with # from a line that was commented out. */
static int names_file(const struct parsing *parsing, const char *line, struct fields fields,
                      bool *exists, struct mn_error *err) {
    char *name = mn_format("%.*s", (int)(fields.path_end - line), line);
    *exists = false;
    int code = !strchr(BLANKS, name[1]) || find_extension_end(name)
                   ? ask_for_file(parsing, name, exists, err)
                   : MN_OK;
    free(name);
    return code;
}

/* A first line such as "path,label" gives the titles of a table's columns. */
static int drop_titles(struct parsing *parsing, const char *second, bool has_label,
                       struct mn_error *err) {
    const char *first = parsing->list->entries[0].path;
    parsing->is_past_titles = true;
    if (parsing->first_has_label || strpbrk(first, "./") || !(has_label || strchr(second, '.')))
        return MN_OK;
    bool exists;
    MN_TRY(ask_for_file(parsing, first, &exists, err));
    if (!exists) parsing->list->count = 0;
    return MN_OK;
}

static int take_line(struct parsing *parsing, char *line, uint32_t number, struct mn_error *err) {
    struct mn_list *list = parsing->list;
    struct fields fields = split_line(line, parsing->rules->has_labels);
    bool is_entry = true;
    if (*line == '#') MN_TRY(names_file(parsing, line, fields, &is_entry, err));
    if (!is_entry) return MN_OK;
    if (list->count && !parsing->is_past_titles)
        MN_TRY(drop_titles(parsing, line, fields.has_label, err));
    if (!list->count) parsing->first_has_label = fields.has_label;
    if (fields.has_label && !parsing->first_has_label)
        return mn_fail(err, MN_EINVAL, "%s:%u: \"%.200s\" has no label, though line %u has one",
                       parsing->path, list->entries[0].line, list->entries[0].path, number);
    if (isnan(fields.label) || fields.has_label != parsing->first_has_label)
        return mn_fail(err, MN_EINVAL,
                       "%s:%u: expected a path and then a whole number, its label, but found "
                       "\"%.200s\"",
                       parsing->path, number, line);
    const char *path = cut_path(line, (size_t)(fields.path_end - line));
    return mn_list_add(list, (struct mn_list_entry){path, (int32_t)fields.label, number}, err);
}

static int parse(struct parsing *parsing, struct mn_error *err) {
    uint32_t number = 1;
    for (char *next = parsing->list->text; *next; number++) {
        char *line = next + strspn(next, BLANKS), *end = line + strcspn(line, "\r\n");
        next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
        *end = '\0';
        bool names_separator =
            number == 1 && strncasecmp(line, "sep=", 4) == 0 && strlen(line) == 5;
        if (line[strspn(line, SEPARATORS "\"")] && !names_separator)
            MN_TRY(take_line(parsing, line, number, err));
    }
    return parsing->list->count ? MN_OK
                                : mn_fail(err, MN_EINVAL, "%s lists no files", parsing->path);
}

int mn_list_read(const char *path, const struct mn_list_rules *rules, struct mn_list *list,
                 struct mn_error *err) {
    *list = (struct mn_list){0};
    if (mn_text_file_read(path, LIST_LIMIT_BYTES, &list->text, err) == MN_OK &&
        parse(&(struct parsing){.path = path, .rules = rules, .list = list}, err) == MN_OK)
        return MN_OK;
    return mn_file_kind_explain(path, MN_FILE_LIST, err);
}

void mn_list_explain_missing(const struct mn_list_entry *entry, struct mn_error *err) {
    const char *rest = find_extension_end(entry->path);
    if (!rest || !*rest || strchr(rest, '/') || find_extension_end(rest)) return;
    mn_error_set(err, MN_EINVAL,
                 "a line takes one label, a whole number, but \"%.200s\" is followed by more or by "
                 "something else; several labels need an HDF5Data layer",
                 entry->path);
}

void mn_list_release(struct mn_list *list) {
    free(list->entries);
    free(list->text);
    *list = (struct mn_list){0};
}
