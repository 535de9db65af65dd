#include "lib/transport/digest.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(struct mn_digester) == sizeof(crypto_generichash_blake2b_state), "its copy");

void mn_digester_start(struct mn_digester *digester) {
    if (sodium_init() < 0) abort(); /* it picks the code for this processor */
    crypto_generichash_blake2b_state state;
    crypto_generichash_blake2b_init(&state, NULL, 0, MN_DIGEST_BYTES);
    memcpy(digester->state, &state, sizeof state);
}

void mn_digester_add(struct mn_digester *digester, const void *data, size_t bytes) {
    if (bytes == 0) return;
    crypto_generichash_blake2b_state state;
    memcpy(&state, digester->state, sizeof state);
    crypto_generichash_blake2b_update(&state, data, bytes);
    memcpy(digester->state, &state, sizeof state);
}

struct mn_digest mn_digester_result(const struct mn_digester *digester) {
    crypto_generichash_blake2b_state state;
    memcpy(&state, digester->state, sizeof state);
    struct mn_digest digest;
    crypto_generichash_blake2b_final(&state, digest.bytes, sizeof digest.bytes);
    return digest;
}

struct mn_digest mn_digest_of(const void *data, size_t bytes) {
    struct mn_digester digester;
    mn_digester_start(&digester);
    mn_digester_add(&digester, data, bytes);
    return mn_digester_result(&digester);
}

bool mn_digest_is(const struct mn_digest *digest, ProtobufCBinaryData field) {
    return field.len == MN_DIGEST_BYTES && memcmp(digest->bytes, field.data, field.len) == 0;
}

struct mn_digest_text mn_digest_text(const uint8_t bytes[MN_DIGEST_BYTES]) {
    struct mn_digest_text hex;
    sodium_bin2hex(hex.text, sizeof hex.text, bytes, MN_DIGEST_BYTES);
    return hex;
}

bool mn_digest_of_file(int fd, struct mn_digest *digest, uint64_t *bytes) {
    struct mn_digester digester;
    mn_digester_start(&digester);
    uint8_t block[64 << 10];
    ssize_t got;
    for (*bytes = 0; (got = pread(fd, block, sizeof block, (off_t)*bytes)) > 0;
         *bytes += (size_t)got)
        mn_digester_add(&digester, block, (size_t)got);
    *digest = mn_digester_result(&digester);
    return got == 0;
}
