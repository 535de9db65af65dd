/* Protobuf's text format, for any proto2 message of optional and repeated fields. An error reads
 * `FILE:LINE:COLUMN: layer "NAME": what is wrong`, with the layer where there is one. */
#pragma once

#include <stdbool.h>

#include "worker/engine/caffe/document.h"

enum { MN_TEXT_MAX_DEPTH = 32, MN_TEXT_MAX_TREE_BYTES = 256 << 20 };

int mn_text_format_read(const char *path, const ProtobufCMessageDescriptor *type,
                        struct mn_document **out, struct mn_error *err);

/* May fill `err` with a better account of an unknown field, and returns whether it has.
 * `layer_type` is that of the layer around the field, or NULL. */
typedef bool mn_text_explainer(const char *layer_type, const char *field, struct mn_error *err);
int mn_text_format_read_explained(const char *path, const ProtobufCMessageDescriptor *type,
                                  mn_text_explainer *explain, struct mn_document **out,
                                  struct mn_error *err);

/* `text` is UTF-8; `path` names it in errors. */
int mn_text_format_parse(const char *path, const char *text, const ProtobufCMessageDescriptor *type,
                         struct mn_document **out, struct mn_error *err);

/* Applies the FIELD=VALUE of a --set flag, or fails with MN_EUSAGE.
 *   FIELD  names with dots between; `name[2]` picks one of several messages.
 *   VALUE  in text format, though a string needs no quotes and a list no brackets; empty to unset.
 * The first override of a repeated field replaces the file's values, and later ones add to it. */
int mn_text_format_override(struct mn_document *document, const char *assignment,
                            struct mn_error *err);
