/* Which of a worker's variables are secret, and which of a job's could lead them astray. */
#pragma once

#include <stdbool.h>

/* Each takes a NAME=VALUE. */

/* It is a credential, or names a file or socket with one. */
bool mn_variable_is_secret(const char *variable);

/* It cannot make one of our processes run other code, as LD_PRELOAD or OPENSSL_CONF can. */
bool mn_variable_is_harmless(const char *variable);

/* It says where requests to a store go, or which file has their settings, or is a token that the
 * job may send to any host. */
bool mn_variable_steers_stores(const char *variable);

/* Takes this process's secret variables out of /proc/self/environ, which a job could name as its
 * data. getenv still finds them. Call it before starting a thread. */
void mn_conceal_secret_variables(void);
