/* A server's last minutes, after SIGTERM. */
#pragma once

#include "client/attendant.h"

/* Has its jobs saved and its shards moved. Returns as soon as neither can be done any more. */
mn_farewell mn_server_farewell;
