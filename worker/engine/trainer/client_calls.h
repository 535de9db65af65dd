/* The client library's errors and notes, in the engine's terms. */
#pragma once

#include "client/monsoon.h"
#include "lib/base/error.h"

/* Passes on the code of a client call, with the session's error if it failed. */
int mn_client_check(struct monsoon_session *session, int code, struct mn_error *err);

/* Adds a line to the job's log. */
void mn_client_note(struct monsoon_session *session, const char *format, ...) MN_PRINTF(2, 3);
