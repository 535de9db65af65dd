/* A net's description as one phase sees it: read, brought up to today's syntax, and filtered by
 * the include and exclude rules. It remembers where each part was written, for errors. */
#pragma once

#include "lib/base/error.h"
#include "proto/caffe.pb-c.h"
#include "worker/engine/caffe/document.h"

struct mn_net_spec;

/* `state` is merged over the file's own `state`; its phase must be set. */
int mn_net_spec_read(const char *path, const Caffe__NetState *state, struct mn_net_spec **out,
                     struct mn_error *err);

/* The same for a net written inside another file. It borrows `document`, and edits `net`. */
int mn_net_spec_inline(struct mn_document *document, Caffe__NetParameter *net,
                       const Caffe__NetState *state, struct mn_net_spec **out,
                       struct mn_error *err);
void mn_net_spec_free(struct mn_net_spec *spec);

/* Only the layers that passed the rules, each with `name`, `type` and `phase` set. Net-level
 * `input` fields have become an Input layer. Lives as long as the spec. */
const Caffe__NetParameter *mn_net_spec_net(const struct mn_net_spec *spec);

/* The file that holds the net; paths inside it go through mn_path_resolve with this. */
const char *mn_net_spec_path(const struct mn_net_spec *spec);

/* Puts `FILE:LINE:COLUMN: layer "NAME": ` before the error's text, and returns its code. */
int mn_net_spec_blame(const struct mn_net_spec *spec, const Caffe__LayerParameter *layer,
                      struct mn_error *err);

/* Protobuf's merge: what `from` sets replaces `into`'s, and stages add up. */
void mn_net_state_merge(struct mn_document *document, Caffe__NetState *into,
                        const Caffe__NetState *from);
