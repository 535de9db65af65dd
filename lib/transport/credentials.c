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
