/* How far a drain has come, for the command and for a server that drains itself. */
#pragma once

#include "proto/message.h"

enum mn_drain_state { MN_DRAINED, MN_DRAIN_UNDER_WAY, MN_DRAIN_LACKS_SERVER, MN_DRAIN_DIED };

/* Unless the node is drained, `err` says what is left on it, and why. */
enum mn_drain_state mn_drain_look(const Mn__NodeList *nodes, uint64_t id, struct mn_error *err);
