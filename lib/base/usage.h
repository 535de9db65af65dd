/* What a process on this host has used. A pid of 0 is this one. Both give 0 if it is gone. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Over all its threads. */
double mn_cpu_seconds(pid_t pid);

/* Resident, shared pages included. */
uint64_t mn_peak_bytes(pid_t pid);
