/* A planned net as a Graphviz graph: a box for each layer, and an arrow for each blob that it
 * reads. */
#pragma once

#include <stdio.h>

#include "worker/engine/net/net.h"

void mn_net_draw(const struct mn_net *net, FILE *stream);
