/* Ctrl-C for a command that has half-written files to remove. */
#pragma once

#include <stdbool.h>

/* A first SIGINT, SIGTERM or SIGHUP is only noted, and breaks off a blocked read. */
void mn_catch_interrupts(void);
bool mn_was_interrupted(void);
