/* A node as `monsoon nodes --json` and the dashboard's API give it. */
#pragma once

#include <jansson.h>

#include "proto/message.h"

const char *mn_node_role_name(Mn__NodeStatus__Role role);
const char *mn_node_state_name(Mn__NodeStatus__State state);

json_t *mn_nodes_json(const Mn__NodeList *nodes);
