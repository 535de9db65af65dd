/* Rewrites the older spellings of a net in today's, as Caffe does when it reads one. */
#pragma once

#include "proto/caffe.pb-c.h"
#include "worker/engine/caffe/document.h"

/* Afterwards `net` has only `layer` entries, each with a name and a type. Doing it twice is
 * harmless. */
int mn_net_upgrade(struct mn_document *document, Caffe__NetParameter *net, struct mn_error *err);

/* Puts `FILE:LINE:COLUMN: layer "NAME": ` before the error's text, and returns its code. */
int mn_layer_blame(const void *layer, const char *name, struct mn_error *err);
