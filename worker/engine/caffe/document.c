#include "worker/engine/caffe/document.h"

#include <stdalign.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"

enum { BLOCK_BYTES = 32 << 10 };

struct block {
    struct block *previous;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

/* Where a field was written. */
struct mark {
    const struct mark *previous;
    const ProtobufCFieldDescriptor *field;
    struct mn_place place;
};

/* Lies just before each message. */
struct preface {
    alignas(max_align_t) struct mn_place place;
    const struct mark *last_mark; /* so an override is found before what it replaced */
};

struct mn_document {
    const char *path;
    void *root;
    struct block *last_block;
    size_t block_bytes;
};

static bool is_full(size_t count) {
    return (count & (count - 1)) == 0; /* lists double, so they are full at a power of two */
}

static void mark(struct mn_document *document, void *message, const ProtobufCFieldDescriptor *field,
                 struct mn_place place) {
    struct preface *preface = (struct preface *)message - 1;
    struct mark *mark = mn_document_alloc(document, 1, sizeof *mark);
    *mark = (struct mark){preface->last_mark, field, place};
    preface->last_mark = mark;
}

struct mn_document *mn_document_new(const char *path, const ProtobufCMessageDescriptor *type) {
    struct mn_document *document = mn_alloc(1, sizeof *document);
    document->path = mn_document_copy_text(document, path);
    document->root = mn_document_message(document, type, (struct mn_place){document->path, 0, 0});
    return document;
}

void mn_document_free(struct mn_document *document) {
    if (!document) return;
    while (document->last_block) {
        struct block *block = document->last_block;
        document->last_block = block->previous;
        free(block);
    }
    free(document);
}

void *mn_document_root(const struct mn_document *document) {
    return document->root;
}

const char *mn_document_path(const struct mn_document *document) {
    return document->path;
}

size_t mn_document_bytes(const struct mn_document *document) {
    return document->block_bytes;
}

void *mn_document_alloc(struct mn_document *document, size_t count, size_t item_bytes) {
    size_t bytes = mn_round_up(count * item_bytes, alignof(max_align_t));
    struct block *block = document->last_block;
    if (!block || block->capacity - block->used < bytes) {
        size_t capacity = MN_MAX(bytes, (size_t)BLOCK_BYTES);
        block = mn_alloc(1, sizeof *block + capacity);
        block->previous = document->last_block;
        block->capacity = capacity;
        document->last_block = block;
        document->block_bytes += capacity;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

char *mn_document_copy_text(struct mn_document *document, const char *text) {
    size_t bytes = strlen(text) + 1;
    return memcpy(mn_document_alloc(document, bytes, 1), text, bytes);
}

void *mn_document_message(struct mn_document *document, const ProtobufCMessageDescriptor *type,
                          struct mn_place place) {
    struct preface *preface =
        mn_document_alloc(document, 1, sizeof *preface + type->sizeof_message);
    preface->place = place;
    protobuf_c_message_init(type, preface + 1);
    return preface + 1;
}

static void *member(const void *message, size_t offset) {
    return (char *)message + offset;
}

static bool is_pointer(const ProtobufCFieldDescriptor *field) {
    return field->type == PROTOBUF_C_TYPE_STRING || field->type == PROTOBUF_C_TYPE_MESSAGE;
}

void *mn_document_add(struct mn_document *document, void *message,
                      const ProtobufCFieldDescriptor *field, struct mn_place place) {
    if (field->label != PROTOBUF_C_LABEL_REPEATED) {
        mark(document, message, field, place);
        if (field->quantifier_offset)
            *(protobuf_c_boolean *)member(message, field->quantifier_offset) = true;
        return member(message, field->offset);
    }
    size_t *count = member(message, field->quantifier_offset);
    void **items = member(message, field->offset);
    if (*count == 0) mark(document, message, field, place);
    if (is_full(*count)) {
        size_t item_bytes = mn_field_item_bytes(field);
        void *grown = mn_document_alloc(document, MN_MAX(*count * 2, 1), item_bytes);
        if (*count) memcpy(grown, *items, *count * item_bytes);
        *items = grown;
    }
    return mn_field_item(message, field, (*count)++);
}

struct mn_place mn_place_of(const void *message, const char *field_name) {
    const struct preface *preface = (const struct preface *)message - 1;
    for (const struct mark *mark = preface->last_mark; mark && field_name; mark = mark->previous)
        if (strcmp(mark->field->name, field_name) == 0) return mark->place;
    return preface->place;
}

int mn_place_blame(struct mn_place place, struct mn_error *err) {
    if (!place.line) return mn_error_prefix(err, "%s", place.source);
    return mn_error_prefix(err, "%s:%u:%u", place.source, place.line, place.column);
}

size_t mn_field_count(const void *message, const ProtobufCFieldDescriptor *field) {
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return *(size_t *)member(message, field->quantifier_offset);
    if (is_pointer(field)) {
        const void *value = *(void **)member(message, field->offset);
        return value && value != field->default_value;
    }
    return field->quantifier_offset &&
           *(protobuf_c_boolean *)member(message, field->quantifier_offset);
}

size_t mn_field_item_bytes(const ProtobufCFieldDescriptor *field) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_SINT64:
    case PROTOBUF_C_TYPE_SFIXED64:
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_DOUBLE: return sizeof(uint64_t);
    case PROTOBUF_C_TYPE_BYTES: return sizeof(ProtobufCBinaryData);
    default: return is_pointer(field) ? sizeof(void *) : sizeof(uint32_t);
    }
}

void *mn_field_item(const void *message, const ProtobufCFieldDescriptor *field, size_t index) {
    void *value = member(message, field->offset);
    if (field->label != PROTOBUF_C_LABEL_REPEATED) return value;
    return *(char **)value + index * mn_field_item_bytes(field);
}

void mn_field_clear(void *message, const ProtobufCFieldDescriptor *field) {
    void *value = member(message, field->offset);
    if (field->label == PROTOBUF_C_LABEL_REPEATED) {
        *(size_t *)member(message, field->quantifier_offset) = 0;
        return;
    }
    if (field->quantifier_offset)
        *(protobuf_c_boolean *)member(message, field->quantifier_offset) = false;
    if (is_pointer(field))
        *(const void **)value = field->default_value;
    else if (field->default_value)
        memcpy(value, field->default_value, mn_field_item_bytes(field));
    else
        memset(value, 0, mn_field_item_bytes(field));
}
