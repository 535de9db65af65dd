#include "lib/control/dashboard_token.h"

#include <sodium.h>
#include <string.h>
#include <zmq.h>

enum { NAME_BYTES = MN_TOKEN_NAME_DIGITS / 2, TOKEN_BYTES = MN_TOKEN_DIGITS / 2, KEY_BYTES = 32 };

static bool decode(const char *key, uint8_t *bytes) {
    return mn_is_key(key) && zmq_z85_decode(bytes, key);
}

static struct mn_dashboard_token derive(const char *holder_key, const char *public_key,
                                        const char *secret_key) {
    static const uint8_t purpose[] = "monsoon dashboard token";
    struct mn_dashboard_token token = {""};
    uint8_t bytes[KEY_BYTES], theirs[KEY_BYTES], ours[KEY_BYTES], shared[crypto_box_BEFORENMBYTES];
    if (sodium_init() < 0 || !decode(holder_key, bytes) || !decode(public_key, theirs) ||
        !decode(secret_key, ours) || crypto_box_beforenm(shared, theirs, ours) != 0)
        return token;
    crypto_generichash(bytes + NAME_BYTES, TOKEN_BYTES - NAME_BYTES, purpose, sizeof purpose - 1,
                       shared, sizeof shared);
    sodium_bin2hex(token.text, sizeof token.text, bytes, TOKEN_BYTES);
    return token;
}

struct mn_dashboard_token mn_dashboard_token(const struct mn_cluster *cluster) {
    return derive(cluster->own.public_key, cluster->scheduler.public_key, cluster->own.secret_key);
}

bool mn_dashboard_token_fits(const char *text, const char *public_key,
                             const struct mn_cluster *cluster) {
    uint8_t key[KEY_BYTES];
    char name[MN_TOKEN_NAME_DIGITS + 1];
    if (strlen(text) != MN_TOKEN_DIGITS || !decode(public_key, key)) return false;
    sodium_bin2hex(name, sizeof name, key, NAME_BYTES);
    if (memcmp(text, name, MN_TOKEN_NAME_DIGITS) != 0) return false;
    struct mn_dashboard_token token = derive(public_key, public_key, cluster->scheduler.secret_key);
    return sodium_memcmp(text, token.text, MN_TOKEN_DIGITS) == 0;
}
