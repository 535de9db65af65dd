#include "worker/engine/caffe/text_format.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/base/text_file.h"
#include "worker/engine/caffe/text_format_lexer.h"

/* The values of the text format that are not messages: numbers, booleans, enums and strings. */

/* Characters that word processors and other languages bring in, and that are hard to see. */
static const char *describe_stray(const struct mn_lexer *lexer) {
    if (lexer->kind == MN_TOKEN_END) return "the end of the text";
    if (lexer->kind == MN_TOKEN_OPEN_STRING) return "a string with no closing quote on its line";
    if (mn_lexer_at(lexer, "\u00a0")) return "a no-break space; use a plain one";
    if (mn_lexer_at(lexer, "\ufeff")) return "a byte-order mark in the middle of the text";
    if (mn_lexer_at(lexer, "\u201c") || mn_lexer_at(lexer, "\u201d") ||
        mn_lexer_at(lexer, "\u2018") || mn_lexer_at(lexer, "\u2019"))
        return "a curly quote; use a straight one";
    if (mn_lexer_at(lexer, "/")) return "\"/\"; comments start with #";
    if (lexer->kind == MN_TOKEN_SYMBOL && lexer->length == 1 && (*lexer->start & 0x80))
        return "a byte that is not UTF-8";
    return NULL;
}

/* Fails with "<wanted>, but found <the token>". */
static MN_PRINTF(3, 4) int text_unexpected(const struct mn_lexer *lexer, struct mn_error *err,
                                           const char *wanted, ...) {
    char start[512];
    va_list args;
    va_start(args, wanted);
    vsnprintf(start, sizeof start, wanted, args);
    va_end(args);
    const char *stray = describe_stray(lexer);
    if (stray) return mn_fail(err, MN_EINVAL, "%s, but found %s", start, stray);
    return mn_fail(err, MN_EINVAL,
                   lexer->kind == MN_TOKEN_STRING ? "%s, but found the string %s"
                                                  : "%s, but found \"%s\"",
                   start, mn_token_text(lexer).text);
}

static bool take(struct mn_lexer *lexer, const char *symbol) {
    if (!mn_lexer_at(lexer, symbol)) return false;
    mn_lexer_advance(lexer);
    return true;
}

/* `*bits` is the value in two's complement. Leaves the lexer on the digits. */
static int read_integer(struct mn_lexer *lexer, const char *name, bool is_signed, uint64_t most,
                        uint64_t *bits, struct mn_error *err) {
    bool negative = take(lexer, "-");
    char *end = NULL;
    errno = 0;
    *bits = lexer->kind == MN_TOKEN_NUMBER ? strtoull(lexer->start, &end, 0) : 0;
    if (end != lexer->start + lexer->length)
        return text_unexpected(lexer, err, "%s takes a whole number", name);
    uint64_t least = is_signed ? most + 1 : 0;
    if (errno == ERANGE || *bits > (negative ? least : most))
        return mn_fail(err, MN_EINVAL, "%s must be from %s%" PRIu64 " to %" PRIu64 ", not %s%s",
                       name, is_signed ? "-" : "", least, most, negative ? "-" : "",
                       mn_token_text(lexer).text);
    if (negative) *bits = -*bits;
    return MN_OK;
}

static int read_whole(struct mn_lexer *lexer, const ProtobufCFieldDescriptor *field, void *out,
                      struct mn_error *err) {
    bool is_wide = mn_field_item_bytes(field) == sizeof(uint64_t);
    bool is_signed =
        field->type != PROTOBUF_C_TYPE_UINT32 && field->type != PROTOBUF_C_TYPE_FIXED32 &&
        field->type != PROTOBUF_C_TYPE_UINT64 && field->type != PROTOBUF_C_TYPE_FIXED64;
    uint64_t bits, most = (is_wide ? UINT64_MAX : UINT32_MAX) >> is_signed;
    MN_TRY(read_integer(lexer, field->name, is_signed, most, &bits, err));
    if (is_wide)
        *(uint64_t *)out = bits;
    else
        *(uint32_t *)out = (uint32_t)bits;
    return MN_OK;
}

static bool parse_real(const struct mn_lexer *lexer, double *value) {
    const char *text = lexer->start;
    if (lexer->kind == MN_TOKEN_WORD) {
        struct mn_token_text word = mn_token_text(lexer);
        *value = strcasecmp(word.text, "nan") == 0 ? NAN : INFINITY;
        return isnan(*value) || !strcasecmp(word.text, "inf") || !strcasecmp(word.text, "infinity");
    }
    /* Protobuf takes no hexadecimal or octal form for a real number. */
    if (lexer->kind != MN_TOKEN_NUMBER || (text[0] == '0' && strspn(text + 1, "0123456789xX")))
        return false;
    char *end;
    *value = strtod(text, &end);
    return end + (*end == 'f' || *end == 'F') == text + lexer->length;
}

static int read_real(struct mn_lexer *lexer, const ProtobufCFieldDescriptor *field, void *out,
                     struct mn_error *err) {
    bool negative = take(lexer, "-");
    double value;
    if (!parse_real(lexer, &value))
        return text_unexpected(lexer, err, "%s takes a decimal number", field->name);
    if (negative) value = -value;
    if (field->type == PROTOBUF_C_TYPE_DOUBLE)
        *(double *)out = value;
    else
        *(float *)out = (float)value; /* rounded twice, as protobuf does it */
    return MN_OK;
}

static int read_boolean(struct mn_lexer *lexer, const char *name, protobuf_c_boolean *out,
                        struct mn_error *err) {
    static const char *const words[] = {"false", "true", "False", "True", "f", "t"};
    for (size_t i = 0; i < MN_COUNT(words); i++) {
        *out = i % 2 == 1;
        if (mn_lexer_at(lexer, words[i])) return MN_OK;
    }
    uint64_t bits;
    if (lexer->kind != MN_TOKEN_NUMBER || read_integer(lexer, name, false, 1, &bits, err) != MN_OK)
        return text_unexpected(lexer, err, "%s takes true or false", name);
    *out = bits == 1;
    return MN_OK;
}

static int refuse_enum(const struct mn_lexer *lexer, const ProtobufCFieldDescriptor *field,
                       struct mn_error *err) {
    const ProtobufCEnumDescriptor *type = field->descriptor;
    struct mn_token_text word = mn_token_text(lexer);
    bool is_quoted = lexer->kind == MN_TOKEN_STRING;
    if (is_quoted) word.text[strlen(word.text) - 1] = '\0';
    struct mn_suggestion suggestion = {.word = word.text + is_quoted};
    char names[160] = "";
    size_t used = 0;
    for (unsigned i = 0; i < type->n_values; i++) {
        if (lexer->kind == MN_TOKEN_WORD || is_quoted)
            mn_suggestion_offer(&suggestion, type->values[i].name);
        if (used < sizeof names)
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "",
                                     type->values[i].name);
    }
    if (suggestion.best)
        return mn_fail(err, MN_EINVAL, "%s cannot be %s; did you mean %s%s?", field->name,
                       mn_token_text(lexer).text, suggestion.best,
                       is_quoted ? ", without quotes" : "");
    if (used >= sizeof names)
        return text_unexpected(lexer, err, "%s takes a name such as %s", field->name,
                               type->values[type->n_values / 2].name);
    return text_unexpected(lexer, err, "%s takes one of %s", field->name, names);
}

static int read_enum(struct mn_lexer *lexer, const ProtobufCFieldDescriptor *field, int *out,
                     struct mn_error *err) {
    const ProtobufCEnumValue *value = NULL;
    uint64_t bits;
    if (lexer->kind == MN_TOKEN_WORD)
        value = protobuf_c_enum_descriptor_get_value_by_name(field->descriptor,
                                                             mn_token_text(lexer).text);
    else if (read_integer(lexer, field->name, true, INT32_MAX, &bits, err) == MN_OK)
        value = protobuf_c_enum_descriptor_get_value(field->descriptor, (int)(int64_t)bits);
    if (!value) return refuse_enum(lexer, field, err);
    *out = value->value;
    return MN_OK;
}

/* Adjacent strings are joined. */
static int read_string(struct mn_lexer *lexer, struct mn_document *document,
                       const ProtobufCFieldDescriptor *field, void *out, struct mn_error *err) {
    size_t capacity = 0, used = 0;
    for (struct mn_lexer ahead = *lexer; ahead.kind == MN_TOKEN_STRING; mn_lexer_advance(&ahead))
        capacity += ahead.length;
    if (!capacity) return text_unexpected(lexer, err, "%s takes a quoted string", field->name);
    char *text = mn_document_alloc(document, capacity, 1);
    for (; lexer->kind == MN_TOKEN_STRING; mn_lexer_advance(lexer)) {
        size_t before = used;
        if (!mn_lexer_unquote(lexer, text, &used))
            return mn_fail(err, MN_EINVAL, "%s has an unknown escape; write a backslash as \\\\",
                           mn_token_text(lexer).text);
        if (field->type == PROTOBUF_C_TYPE_STRING && memchr(text + before, 0, used - before))
            return mn_fail(err, MN_EINVAL, "%s cannot hold a NUL character", field->name);
    }
    if (field->type == PROTOBUF_C_TYPE_STRING)
        *(char **)out = text;
    else
        *(ProtobufCBinaryData *)out = (ProtobufCBinaryData){used, (uint8_t *)text};
    return MN_OK;
}

/* Reads one value of `field` into `out` and moves past it. On failure the lexer stands at the token
 * to blame, and `err` holds no place yet. */
static int text_value_read(struct mn_lexer *lexer, struct mn_document *document,
                           const ProtobufCFieldDescriptor *field, void *out, struct mn_error *err) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_STRING:
    case PROTOBUF_C_TYPE_BYTES: return read_string(lexer, document, field, out, err);
    case PROTOBUF_C_TYPE_FLOAT:
    case PROTOBUF_C_TYPE_DOUBLE: MN_TRY(read_real(lexer, field, out, err)); break;
    case PROTOBUF_C_TYPE_BOOL: MN_TRY(read_boolean(lexer, field->name, out, err)); break;
    case PROTOBUF_C_TYPE_ENUM: MN_TRY(read_enum(lexer, field, out, err)); break;
    default: MN_TRY(read_whole(lexer, field, out, err));
    }
    mn_lexer_advance(lexer);
    return MN_OK;
}

/* A message that is being read. */
struct scope {
    void *message;
    const char *name;        /* of the field that holds it; NULL for the root */
    struct mn_lexer opening; /* at its brace */
};

/* After a failure the lexer stands at the token to blame, and the scopes are still open. */
struct parser {
    struct mn_document *document;
    struct mn_lexer lexer;
    const char *source;
    bool is_override;
    struct scope scopes[MN_TEXT_MAX_DEPTH + 1];
    int depth;
    mn_text_explainer *explain; /* may be NULL */
    struct mn_error *err;
};

static const ProtobufCMessageDescriptor *type_of(const void *message) {
    return ((const ProtobufCMessage *)message)->descriptor;
}

static const ProtobufCFieldDescriptor *field_named(const ProtobufCMessageDescriptor *type,
                                                   const char *name) {
    return protobuf_c_message_descriptor_get_field_by_name(type, name);
}

static struct mn_place here(const struct parser *parser) {
    if (parser->is_override) return (struct mn_place){.source = parser->source};
    return (struct mn_place){parser->source, parser->lexer.line, parser->lexer.column};
}

/* The one sub-message of `type` that has a field called `name`. */
static const char *only_holder_of(const ProtobufCMessageDescriptor *type, const char *name) {
    const char *holder = NULL;
    for (const ProtobufCFieldDescriptor *field = type->fields;
         field < type->fields + type->n_fields; field++) {
        if (field->type != PROTOBUF_C_TYPE_MESSAGE || !field_named(field->descriptor, name))
            continue;
        if (holder) return NULL;
        holder = field->name;
    }
    return holder;
}

/* Reads the scope's text again, since the field may come after the mistake. */
static bool find_string(const struct scope *scope, const char *field, struct mn_token_text *value) {
    struct mn_lexer lexer = scope->opening;
    int depth = 0;
    do {
        depth += mn_lexer_at(&lexer, "{") + mn_lexer_at(&lexer, "<");
        depth -= mn_lexer_at(&lexer, "}") + mn_lexer_at(&lexer, ">");
        bool is_field = depth == 1 && mn_lexer_at(&lexer, field);
        mn_lexer_advance(&lexer);
        if (!is_field || !take(&lexer, ":")) continue;
        if (lexer.kind != MN_TOKEN_STRING) return false;
        lexer.start++;
        lexer.length -= 2;
        *value = mn_token_text(&lexer);
        return true;
    } while (depth > 0 && lexer.kind != MN_TOKEN_END);
    return false;
}

static bool find_in_layer(const struct parser *parser, const char *field,
                          struct mn_token_text *value) {
    for (int depth = parser->depth; depth > 0; depth--) {
        const struct scope *scope = &parser->scopes[depth];
        const char *name = scope->name ? scope->name : "";
        bool is_layer = strcmp(name, "layer") == 0 || strcmp(name, "layers") == 0;
        if (is_layer && find_string(scope, field, value)) return true;
    }
    return false;
}

static int refuse_field(struct parser *parser, const char *name) {
    struct mn_error *err = parser->err;
    const struct scope *scope = &parser->scopes[parser->depth];
    const ProtobufCMessageDescriptor *type = type_of(scope->message);
    const char *inside = scope->name ? " in " : "", *scope_name = scope->name ? scope->name : "";
    for (int depth = parser->depth - 1; depth >= 0 && !parser->is_override; depth--)
        if (field_named(type_of(parser->scopes[depth].message), name))
            return mn_fail(
                err, MN_EINVAL,
                "%s does not belong in the %s that opens on line %u; is a \"}\" missing?", name,
                scope_name, scope->opening.line);

    struct mn_token_text layer_type;
    bool is_in_layer = find_in_layer(parser, "type", &layer_type);
    if (parser->explain && parser->explain(is_in_layer ? layer_type.text : NULL, name, err))
        return MN_EINVAL;
    struct mn_suggestion suggestion = {.word = name};
    for (unsigned i = 0; i < type->n_fields; i++)
        mn_suggestion_offer(&suggestion, type->fields[i].name);
    const char *holder = only_holder_of(type, name);
    if (suggestion.best && (!holder || suggestion.distance <= 1))
        return mn_fail(err, MN_EINVAL, "unknown field \"%s\"%s%s; did you mean %s?", name, inside,
                       scope_name, suggestion.best);
    if (holder)
        return mn_fail(err, MN_EINVAL, "unknown field \"%s\"%s%s; it belongs inside %s { }", name,
                       inside, scope_name, holder);
    return mn_fail(err, MN_EINVAL, "unknown field \"%s\"%s%s%s", name, inside, scope_name,
                   parser->explain ? "; BVLC Caffe has none of that name, so it may be a fork's"
                                   : "");
}

/* Leaves the lexer on the name. */
static int find_field(struct parser *parser, const ProtobufCFieldDescriptor **field) {
    if (parser->lexer.kind != MN_TOKEN_WORD) {
        text_unexpected(&parser->lexer, parser->err, "expected a field's name");
        return MN_EINVAL;
    }
    struct mn_token_text name = mn_token_text(&parser->lexer);
    *field = field_named(type_of(parser->scopes[parser->depth].message), name.text);
    if (*field) return MN_OK;
    refuse_field(parser, name.text);
    return MN_EINVAL;
}

static int enter(struct parser *parser, const ProtobufCFieldDescriptor *field, void *message) {
    if (parser->depth == MN_TEXT_MAX_DEPTH)
        return mn_fail(parser->err, MN_EINVAL, "messages nest deeper than the limit of %d",
                       MN_TEXT_MAX_DEPTH);
    parser->scopes[++parser->depth] = (struct scope){message, field->name, parser->lexer};
    return MN_OK;
}

static void *add_message(struct parser *parser, const ProtobufCFieldDescriptor *field,
                         struct mn_place place) {
    void **slot =
        mn_document_add(parser->document, parser->scopes[parser->depth].message, field, place);
    *slot = mn_document_message(parser->document, field->descriptor, place);
    return *slot;
}

static int read_field(struct parser *parser);

static int read_message(struct parser *parser, const ProtobufCFieldDescriptor *field,
                        struct mn_place place) {
    struct mn_lexer *lexer = &parser->lexer;
    if (!mn_lexer_at(lexer, "{") && !mn_lexer_at(lexer, "<"))
        return text_unexpected(lexer, parser->err, "%s takes a block in { }", field->name);
    const char *closing = *lexer->start == '{' ? "}" : ">";
    MN_TRY(enter(parser, field, add_message(parser, field, place)));
    mn_lexer_advance(lexer);
    while (!take(lexer, closing)) {
        if (lexer->kind == MN_TOKEN_END || mn_lexer_at(lexer, "}") || mn_lexer_at(lexer, ">"))
            return text_unexpected(lexer, parser->err,
                                   "the %s that opens on line %u needs a \"%s\"", field->name,
                                   parser->scopes[parser->depth].opening.line, closing);
        MN_TRY(read_field(parser));
    }
    parser->depth--;
    return MN_OK;
}

static int read_value(struct parser *parser, const ProtobufCFieldDescriptor *field,
                      struct mn_place place) {
    if (mn_document_bytes(parser->document) > MN_TEXT_MAX_TREE_BYTES)
        return mn_fail(parser->err, MN_EINVAL,
                       "the text needs more than the limit of %d MB to hold",
                       MN_TEXT_MAX_TREE_BYTES >> 20);
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) return read_message(parser, field, place);
    void *slot =
        mn_document_add(parser->document, parser->scopes[parser->depth].message, field, place);
    return text_value_read(&parser->lexer, parser->document, field, slot, parser->err);
}

static int read_value_or_list(struct parser *parser, const ProtobufCFieldDescriptor *field,
                              struct mn_place place) {
    if (!mn_lexer_at(&parser->lexer, "[")) return read_value(parser, field, place);
    if (field->label != PROTOBUF_C_LABEL_REPEATED)
        return mn_fail(parser->err, MN_EINVAL, "%s takes one value, not a list", field->name);
    mn_lexer_advance(&parser->lexer);
    if (take(&parser->lexer, "]")) return MN_OK;
    do MN_TRY(read_value(parser, field, here(parser)));
    while (take(&parser->lexer, ","));
    if (take(&parser->lexer, "]")) return MN_OK;
    return text_unexpected(&parser->lexer, parser->err, "the list of %s needs a \",\" or \"]\"",
                           field->name);
}

static int read_field(struct parser *parser) {
    const void *message = parser->scopes[parser->depth].message;
    const ProtobufCFieldDescriptor *field;
    MN_TRY(find_field(parser, &field));
    if (field->label != PROTOBUF_C_LABEL_REPEATED && mn_field_count(message, field))
        return mn_fail(parser->err, MN_EINVAL, "%s is given twice; the first is on line %u",
                       field->name, MN_MAX(mn_place_of(message, field->name).line, 1));
    struct mn_place place = here(parser);
    mn_lexer_advance(&parser->lexer);
    if (!take(&parser->lexer, ":") && field->type != PROTOBUF_C_TYPE_MESSAGE)
        return text_unexpected(&parser->lexer, parser->err, "expected \":\" after %s", field->name);
    MN_TRY(read_value_or_list(parser, field, place));
    if (!take(&parser->lexer, ";")) take(&parser->lexer, ",");
    return MN_OK;
}

static int blame(const struct parser *parser) {
    struct mn_token_text name;
    if (find_in_layer(parser, "name", &name))
        mn_error_prefix(parser->err, "layer \"%s\"", name.text);
    return mn_place_blame(here(parser), parser->err);
}

static int parse(const char *path, const char *text, const ProtobufCMessageDescriptor *type,
                 mn_text_explainer *explain, struct mn_document **out, struct mn_error *err) {
    *out = mn_document_new(path, type);
    struct parser parser = {.document = *out,
                            .lexer = mn_lexer_start(text),
                            .source = mn_document_path(*out),
                            .scopes = {{.message = mn_document_root(*out)}},
                            .explain = explain,
                            .err = err};
    while (parser.lexer.kind != MN_TOKEN_END) {
        if (read_field(&parser) == MN_OK) continue;
        blame(&parser);
        mn_document_free(*out);
        *out = NULL;
        return MN_EINVAL;
    }
    return MN_OK;
}

int mn_text_format_parse(const char *path, const char *text, const ProtobufCMessageDescriptor *type,
                         struct mn_document **out, struct mn_error *err) {
    return parse(path, text, type, NULL, out, err);
}

int mn_text_format_read_explained(const char *path, const ProtobufCMessageDescriptor *type,
                                  mn_text_explainer *explain, struct mn_document **out,
                                  struct mn_error *err) {
    char *text;
    *out = NULL;
    MN_TRY(mn_text_file_read(path, MN_TEXT_LIMIT_BYTES, &text, err));
    int code = parse(path, text, type, explain, out, err);
    free(text);
    return code;
}

int mn_text_format_read(const char *path, const ProtobufCMessageDescriptor *type,
                        struct mn_document **out, struct mn_error *err) {
    return mn_text_format_read_explained(path, type, NULL, out, err);
}

/* Steps into the message that `field` and an optional [index] name, making it if it is the next. */
static int descend(struct parser *parser, const ProtobufCFieldDescriptor *field) {
    void *message = parser->scopes[parser->depth].message;
    size_t count = mn_field_count(message, field);
    int64_t index = 0;
    if (field->type != PROTOBUF_C_TYPE_MESSAGE)
        return mn_fail(parser->err, MN_EINVAL, "%s has no parts; set it as a whole", field->name);
    if (field->label == PROTOBUF_C_LABEL_REPEATED && take(&parser->lexer, "[")) {
        if (!mn_parse_integer(mn_token_text(&parser->lexer).text, &index) || (size_t)index > count)
            return text_unexpected(&parser->lexer, parser->err, "%s takes an index from 0 to %zu",
                                   field->name, count);
        mn_lexer_advance(&parser->lexer);
        if (!take(&parser->lexer, "]"))
            return text_unexpected(&parser->lexer, parser->err, "expected ]");
    } else if (count > 1) {
        return mn_fail(parser->err, MN_EINVAL, "there are %zu of %s; pick one, as in %s[0]", count,
                       field->name, field->name);
    }
    if (!take(&parser->lexer, "."))
        return text_unexpected(&parser->lexer, parser->err, "expected a dot");
    return enter(parser, field,
                 (size_t)index < count ? *(void **)mn_field_item(message, field, (size_t)index)
                                       : add_message(parser, field, here(parser)));
}

/* The lexer stands at the equals sign. */
static int assign(struct parser *parser, const ProtobufCFieldDescriptor *field) {
    struct mn_document *document = parser->document;
    void *message = parser->scopes[parser->depth].message;
    const char *value = parser->lexer.start + 1;
    bool is_repeated = field->label == PROTOBUF_C_LABEL_REPEATED;
    if (!is_repeated || !*value || mn_place_of(message, field->name).line)
        mn_field_clear(message, field);
    if (!*value) return MN_OK;
    if (field->type == PROTOBUF_C_TYPE_STRING && !strchr(is_repeated ? "\"'[" : "\"'", *value)) {
        *(char **)mn_document_add(document, message, field, here(parser)) =
            mn_document_copy_text(document, value);
        return MN_OK;
    }
    mn_lexer_advance(&parser->lexer);
    do MN_TRY(read_value_or_list(parser, field, here(parser)));
    while (is_repeated && take(&parser->lexer, ","));
    if (parser->lexer.kind == MN_TOKEN_END) return MN_OK;
    return text_unexpected(&parser->lexer, parser->err, "expected the end of the value");
}

static int read_override(struct parser *parser) {
    if (!strchr(parser->lexer.start, '='))
        return mn_fail(parser->err, MN_EINVAL, "expected FIELD=VALUE");
    for (;;) {
        const ProtobufCFieldDescriptor *field;
        MN_TRY(find_field(parser, &field));
        mn_lexer_advance(&parser->lexer);
        if (mn_lexer_at(&parser->lexer, "=")) return assign(parser, field);
        MN_TRY(descend(parser, field));
    }
}

int mn_text_format_override(struct mn_document *document, const char *assignment,
                            struct mn_error *err) {
    char *source = mn_format("--set %s", assignment);
    struct parser parser = {.document = document,
                            .lexer = mn_lexer_start(assignment),
                            .source = mn_document_copy_text(document, source),
                            .is_override = true,
                            .scopes = {{.message = mn_document_root(document)}},
                            .err = err};
    free(source);
    if (read_override(&parser) == MN_OK) return MN_OK;
    blame(&parser);
    err->code = MN_EUSAGE;
    return MN_EUSAGE;
}
