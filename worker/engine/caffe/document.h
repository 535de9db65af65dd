/* A tree of protobuf-c messages that was read from text. The document owns every part of the tree
 * and remembers where each was written. Callers may edit the tree and share parts within it. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>

#include "lib/base/error.h"

struct mn_document;

/* A place in a file, or with `line` 0 a command-line argument. */
struct mn_place {
    const char *source; /* must live as long as the document */
    unsigned line, column;
};

/* Starts with an empty root message. */
struct mn_document *mn_document_new(const char *path, const ProtobufCMessageDescriptor *type);
void mn_document_free(struct mn_document *document);

void *mn_document_root(const struct mn_document *document);
const char *mn_document_path(const struct mn_document *document);
size_t mn_document_bytes(const struct mn_document *document); /* of memory in use */

/* All three results live as long as the document. */
void *mn_document_alloc(struct mn_document *document, size_t count, size_t item_bytes); /* zeroed */
char *mn_document_copy_text(struct mn_document *document, const char *text);
void *mn_document_message(struct mn_document *document, const ProtobufCMessageDescriptor *type,
                          struct mn_place place);

/* Marks the field as set, and returns where to store its value: a new last item if it is repeated.
 * A repeated field must not have been filled in any other way. */
void *mn_document_add(struct mn_document *document, void *message,
                      const ProtobufCFieldDescriptor *field, struct mn_place place);

/* Where the field was written; if it is NULL or absent, where the message begins. The message
 * must be a document's own, not a copy. */
struct mn_place mn_place_of(const void *message, const char *field_name);

/* Puts "FILE:LINE:COLUMN: " before the error's text, and returns its code. */
int mn_place_blame(struct mn_place place, struct mn_error *err);

/* How many values the field holds: 0 or 1 unless it is repeated. */
size_t mn_field_count(const void *message, const ProtobufCFieldDescriptor *field);
size_t mn_field_item_bytes(const ProtobufCFieldDescriptor *field);
void *mn_field_item(const void *message, const ProtobufCFieldDescriptor *field, size_t index);
void mn_field_clear(void *message, const ProtobufCFieldDescriptor *field);
