/* BLAKE2b-256, which both checks a file and names it: nobody can make another with the same. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MN_DIGEST_BYTES = 32 };

struct mn_digest {
    uint8_t bytes[MN_DIGEST_BYTES];
};

/* libsodium's state, which wants an alignment that malloc does not give. It may be copied. */
struct mn_digester {
    uint8_t state[384];
};

void mn_digester_start(struct mn_digester *digester);
void mn_digester_add(struct mn_digester *digester, const void *data, size_t bytes);
struct mn_digest mn_digester_result(const struct mn_digester *digester);

struct mn_digest mn_digest_of(const void *data, size_t bytes);
bool mn_digest_is(const struct mn_digest *digest, ProtobufCBinaryData field);

struct mn_digest_text {
    char text[2 * MN_DIGEST_BYTES + 1];
};
struct mn_digest_text mn_digest_text(const uint8_t bytes[MN_DIGEST_BYTES]);

/* Reads all of a file. Returns false, with errno set, if it cannot. */
bool mn_digest_of_file(int fd, struct mn_digest *digest, uint64_t *bytes);
