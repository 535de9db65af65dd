/* The token that opens the dashboard for the holder of a cluster file. It follows from the secret
 * that this file's key shares with the scheduler's, so nothing stores it, it reveals neither key,
 * and it ends when the key is revoked. */
#pragma once

#include "lib/transport/cluster_file.h"

/* The first digits name the holder's key. */
enum { MN_TOKEN_NAME_DIGITS = 8, MN_TOKEN_DIGITS = 56 };

struct mn_dashboard_token {
    char text[MN_TOKEN_DIGITS + 1]; /* hexadecimal; empty if a key is not valid */
};

/* As the holder of the file works it out. */
struct mn_dashboard_token mn_dashboard_token(const struct mn_cluster *cluster);

/* Whether `text` is the token of that public key. `cluster` is the scheduler's own file. */
bool mn_dashboard_token_fits(const char *text, const char *public_key,
                             const struct mn_cluster *cluster);
