#include "worker/engine/caffe/text_format_value.h"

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

struct mn_token_text mn_token_text(const struct mn_lexer *lexer) {
    struct mn_token_text out;
    size_t shown = MN_MIN(lexer->length, sizeof out.text - 4);
    while (shown && shown < lexer->length && (lexer->start[shown] & 0xc0) == 0x80) shown--;
    snprintf(out.text, sizeof out.text, "%.*s%s", (int)shown, lexer->start,
             shown < lexer->length ? "..." : "");
    return out;
}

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

int mn_text_unexpected(const struct mn_lexer *lexer, struct mn_error *err, const char *wanted,
                       ...) {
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

static bool take_minus(struct mn_lexer *lexer) {
    if (!mn_lexer_at(lexer, "-")) return false;
    mn_lexer_advance(lexer);
    return true;
}

/* `*bits` is the value in two's complement. Leaves the lexer on the digits. */
static int read_integer(struct mn_lexer *lexer, const char *name, bool is_signed, uint64_t most,
                        uint64_t *bits, struct mn_error *err) {
    bool negative = take_minus(lexer);
    char *end = NULL;
    errno = 0;
    *bits = lexer->kind == MN_TOKEN_NUMBER ? strtoull(lexer->start, &end, 0) : 0;
    if (end != lexer->start + lexer->length)
        return mn_text_unexpected(lexer, err, "%s takes a whole number", name);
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
    bool negative = take_minus(lexer);
    double value;
    if (!parse_real(lexer, &value))
        return mn_text_unexpected(lexer, err, "%s takes a decimal number", field->name);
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
        return mn_text_unexpected(lexer, err, "%s takes true or false", name);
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
        return mn_text_unexpected(lexer, err, "%s takes a name such as %s", field->name,
                                  type->values[type->n_values / 2].name);
    return mn_text_unexpected(lexer, err, "%s takes one of %s", field->name, names);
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
    if (!capacity) return mn_text_unexpected(lexer, err, "%s takes a quoted string", field->name);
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

int mn_text_value_read(struct mn_lexer *lexer, struct mn_document *document,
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
