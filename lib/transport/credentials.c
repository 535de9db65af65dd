#include "lib/transport/credentials.h"

#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

uint64_t mn_host_id(void) {
    struct {
        char boot[40];
        uint64_t network;
    } host = {0};
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, host.boot, sizeof host.boot) < 0) host.boot[0] = '\0';
    if (fd >= 0) close(fd);
    struct stat network;
    if (stat("/proc/self/ns/net", &network) == 0) host.network = network.st_ino;
    uint64_t digest[2];
    crypto_generichash((uint8_t *)digest, sizeof digest, (uint8_t *)&host, sizeof host, NULL, 0);
    return digest[0] | 1;
}

struct mn_credentials mn_credentials_for(const struct mn_cluster *caller, uint64_t server,
                                         uint64_t host) {
    const uint64_t callee[] = {server, host};
    uint8_t digest[64];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)callee, sizeof callee,
                       (const uint8_t *)caller->own.secret_key, sizeof caller->own.secret_key - 1);
    struct mn_credentials credentials = {.job = caller->job};
    zmq_z85_encode(credentials.password, digest, 32);
    zmq_z85_encode(credentials.proof, digest + 32, 32);
    return credentials;
}

bool mn_credentials_check(const struct mn_cluster *cluster, uint64_t server, uint64_t host,
                          struct mn_credentials *credentials) {
    struct mn_cluster caller =
        credentials->job ? mn_cluster_for_job(cluster, credentials->job) : *cluster;
    struct mn_credentials right = mn_credentials_for(&caller, server, host);
    memcpy(credentials->proof, right.proof, sizeof credentials->proof);
    return sodium_memcmp(credentials->password, right.password, sizeof right.password) == 0 ||
           (!host && *caller.tensor_token &&
            sodium_memcmp(credentials->password, caller.tensor_token, sizeof caller.tensor_token) ==
                0);
}

struct claim {
    uint64_t job;
    uint8_t nonce[32];
};

_Static_assert(sizeof((struct mn_preshared_key *)0)->identity ==
                   sizeof(struct claim) + crypto_box_SEALBYTES,
               "an identity is a sealed claim");

static void derive_key(const struct mn_cluster *caller, uint64_t server, const struct claim *claim,
                       struct mn_preshared_key *out) {
    const struct {
        char purpose[16];
        uint64_t server;
        struct claim claim;
    } input = {"monsoon TLS 1", server, *claim};
    out->job = claim->job;
    crypto_generichash(out->key, sizeof out->key, (const uint8_t *)&input, sizeof input,
                       (const uint8_t *)caller->own.secret_key, sizeof caller->own.secret_key - 1);
}

bool mn_preshared_key_draw(const struct mn_cluster *caller, uint64_t server,
                           struct mn_preshared_key *out) {
    struct claim claim = {.job = caller->job};
    uint8_t public[crypto_box_PUBLICKEYBYTES];
    if (sodium_init() < 0 || !mn_is_key(caller->member.public_key)) return false;
    zmq_z85_decode(public, caller->member.public_key);
    randombytes_buf(claim.nonce, sizeof claim.nonce);
    derive_key(caller, server, &claim, out);
    return crypto_box_seal(out->identity, (const uint8_t *)&claim, sizeof claim, public) == 0;
}

bool mn_preshared_key_find(const struct mn_cluster *cluster, uint64_t server,
                           struct mn_preshared_key *key) {
    struct claim claim;
    uint8_t public[crypto_box_PUBLICKEYBYTES], secret[crypto_box_SECRETKEYBYTES];
    if (sodium_init() < 0 || !zmq_z85_decode(public, cluster->member.public_key) ||
        !zmq_z85_decode(secret, cluster->member.secret_key) ||
        crypto_box_seal_open((uint8_t *)&claim, key->identity, sizeof key->identity, public,
                             secret) != 0)
        return false;
    struct mn_cluster caller = claim.job ? mn_cluster_for_job(cluster, claim.job) : *cluster;
    derive_key(&caller, server, &claim, key);
    return true;
}
