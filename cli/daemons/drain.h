/* Moves all work off a node: for `monsoon drain`, and for a server that has had SIGTERM. */
#pragma once

#include "lib/node/lifecycle.h"

/* Has its jobs saved and its shards moved. Returns as soon as neither can be done any more. */
mn_shutdown_hook mn_server_shutdown;
