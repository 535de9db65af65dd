/* What this host has to offer to tasks. */
#pragma once

#include <stddef.h>

/* Call it before starting any thread. */
int mn_host_gpus(void);

/* The physical memory, or the limit of this process's control group if that is lower. */
size_t mn_host_memory_bytes(void);
