#include "lib/transport/line_pass.h"

#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

uint64_t mn_line_host(void) {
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

struct mn_line_pass mn_line_pass_for(const struct mn_cluster *caller, uint64_t server,
                                     uint64_t host) {
    const uint64_t callee[] = {server, host};
    uint8_t digest[64];
    crypto_generichash(digest, sizeof digest, (const uint8_t *)callee, sizeof callee,
                       (const uint8_t *)caller->own.secret_key, sizeof caller->own.secret_key - 1);
    struct mn_line_pass pass = {.job = caller->job};
    zmq_z85_encode(pass.password, digest, 32);
    zmq_z85_encode(pass.proof, digest + 32, 32);
    return pass;
}

bool mn_line_pass_check(const struct mn_cluster *cluster, uint64_t server, uint64_t host,
                        struct mn_line_pass *pass) {
    struct mn_cluster caller = pass->job ? mn_cluster_for_job(cluster, pass->job) : *cluster;
    struct mn_line_pass right = mn_line_pass_for(&caller, server, host);
    memcpy(pass->proof, right.proof, sizeof pass->proof);
    return sodium_memcmp(pass->password, right.password, sizeof right.password) == 0 ||
           (!host && *caller.tensor_token &&
            sodium_memcmp(pass->password, caller.tensor_token, sizeof caller.tensor_token) == 0);
}
