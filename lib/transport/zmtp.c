#include "lib/transport/zmtp.h"

#include <assert.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"

enum { MORE = 1, LONG = 2, COMMAND = 4 };
enum { SIGNATURE_END = 9, MAJOR = 10, MECHANISM = 12, MECHANISM_BYTES = 20, AS_SERVER = 32 };

/* A name's size takes one byte, and a property's value's four. */
enum { SHORT_FIELD = 1, LONG_FIELD = 4 };

static const char mechanism[MECHANISM_BYTES] = "PLAIN";

static void write_number(uint64_t number, size_t size, uint8_t *out) {
    for (size_t i = size; i-- > 0; number >>= 8) out[i] = (uint8_t)number;
}

static uint64_t read_number(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    for (size_t i = 0; i < size; i++) number = number << 8 | bytes[i];
    return number;
}

size_t mn_zmtp_write_head(struct mn_zmtp_head head, uint8_t *out) {
    bool is_long = head.frame_bytes > UINT8_MAX;
    out[0] = (uint8_t)(MORE * head.has_more | LONG * is_long | COMMAND * head.is_command);
    write_number(head.frame_bytes, is_long ? 8 : 1, out + 1);
    return is_long ? 9 : 2;
}

size_t mn_zmtp_read_head(const uint8_t *bytes, size_t size, struct mn_zmtp_head *head) {
    size_t head_bytes = size > 0 && bytes[0] & LONG ? 9 : 2;
    if (size < head_bytes) return 0;
    *head = (struct mn_zmtp_head){read_number(bytes + 1, head_bytes - 1), bytes[0] & COMMAND,
                                  bytes[0] & MORE};
    return head_bytes;
}

static void append(struct mn_zmtp_handshake *handshake, size_t size_bytes, const void *bytes,
                   size_t size) {
    assert(size_bytes + size <= sizeof handshake->bytes - handshake->size);
    write_number(size, size_bytes, handshake->bytes + handshake->size);
    memcpy(handshake->bytes + handshake->size + size_bytes, bytes, size);
    handshake->size += size_bytes + size;
}

static void append_text(struct mn_zmtp_handshake *handshake, size_t size_bytes, const char *text) {
    append(handshake, size_bytes, text, strlen(text));
}

static struct mn_zmtp_handshake command_named(const char *name, const char *socket_type) {
    struct mn_zmtp_handshake command = {0};
    append_text(&command, SHORT_FIELD, name);
    if (!socket_type) return command;
    append_text(&command, SHORT_FIELD, "Socket-Type");
    append_text(&command, LONG_FIELD, socket_type);
    return command;
}

static struct mn_zmtp_handshake followed_by(struct mn_zmtp_handshake handshake,
                                            struct mn_zmtp_handshake command) {
    handshake.size += mn_zmtp_write_head((struct mn_zmtp_head){command.size, .is_command = true},
                                         handshake.bytes + handshake.size);
    append(&handshake, 0, command.bytes, command.size);
    return handshake;
}

static struct mn_zmtp_handshake greeting(bool is_listener) {
    struct mn_zmtp_handshake handshake = {
        {0xff, [SIGNATURE_END] = 0x7f, [MAJOR] = 3, [AS_SERVER] = is_listener},
        MN_ZMTP_GREETING_BYTES};
    memcpy(handshake.bytes + MECHANISM, mechanism, sizeof mechanism);
    return handshake;
}

struct mn_zmtp_handshake mn_zmtp_call(const struct mn_credentials *credentials,
                                      struct mn_caller caller) {
    char user[32] = "member";
    if (credentials->job) snprintf(user, sizeof user, "job-%" PRIu64, credentials->job);
    struct mn_zmtp_handshake hello = command_named("HELLO", NULL);
    append_text(&hello, SHORT_FIELD, user);
    append_text(&hello, SHORT_FIELD, credentials->password);
    struct mn_zmtp_handshake initiate = command_named("INITIATE", "DEALER");
    append_text(&initiate, SHORT_FIELD, "Identity");
    append(&initiate, LONG_FIELD, &caller.routing_id, sizeof caller.routing_id);
    append_text(&initiate, SHORT_FIELD, "X-Stream");
    append(&initiate, LONG_FIELD, &caller.stream, sizeof caller.stream);
    return followed_by(followed_by(greeting(false), hello), initiate);
}

struct mn_zmtp_handshake mn_zmtp_greeting(void) {
    return greeting(true);
}

struct mn_zmtp_handshake mn_zmtp_welcome(void) {
    return followed_by((struct mn_zmtp_handshake){0}, command_named("WELCOME", NULL));
}

struct mn_zmtp_handshake mn_zmtp_ready(const char *proof) {
    struct mn_zmtp_handshake ready = command_named("READY", "ROUTER");
    append_text(&ready, SHORT_FIELD, "X-Proof");
    append_text(&ready, LONG_FIELD, proof);
    return followed_by((struct mn_zmtp_handshake){0}, ready);
}

bool mn_zmtp_is_greeting(const uint8_t bytes[MN_ZMTP_GREETING_BYTES]) {
    return bytes[0] == 0xff && bytes[SIGNATURE_END] == 0x7f && bytes[MAJOR] >= 3 &&
           memcmp(bytes + MECHANISM, mechanism, sizeof mechanism) == 0;
}

struct span {
    const uint8_t *bytes;
    size_t size;
};

static bool take_field(struct span *rest, size_t size_bytes, struct span *field) {
    if (rest->size < size_bytes) return false;
    *field = (struct span){rest->bytes + size_bytes, read_number(rest->bytes, size_bytes)};
    if (field->size > rest->size - size_bytes) return false;
    *rest = (struct span){field->bytes + field->size, rest->size - size_bytes - field->size};
    return true;
}

static bool says(struct span field, const char *text) {
    return field.size == strlen(text) && sodium_memcmp(field.bytes, text, field.size) == 0;
}

static bool take_name(struct span *rest, const char *name) {
    struct span field;
    return take_field(rest, SHORT_FIELD, &field) && says(field, name);
}

/* Fills the rest of `text` with zeros. */
static bool take_text(struct span *rest, char *text, size_t size) {
    struct span field;
    if (!take_field(rest, SHORT_FIELD, &field) || field.size >= size) return false;
    memset(text, 0, size);
    memcpy(text, field.bytes, field.size);
    return strlen(text) == field.size;
}

static bool find_property(struct span rest, const char *command, const char *property,
                          struct span *value) {
    if (!take_name(&rest, command)) return false;
    for (struct span name;
         take_field(&rest, SHORT_FIELD, &name) && take_field(&rest, LONG_FIELD, value);)
        if (says(name, property)) return true;
    return false;
}

bool mn_zmtp_is_hello(const uint8_t *command, size_t size, struct mn_credentials *credentials) {
    struct span rest = {command, size};
    char user[256];
    int64_t job = 0;
    if (!take_name(&rest, "HELLO") || !take_text(&rest, user, sizeof user) ||
        (strncmp(user, "job-", 4) == 0 && (!mn_parse_integer(user + 4, &job) || job < 1)))
        return false;
    credentials->job = (uint64_t)job;
    return take_text(&rest, credentials->password, sizeof credentials->password);
}

bool mn_zmtp_is_initiate(const uint8_t *command, size_t size, struct mn_caller *caller) {
    struct span all = {command, size}, value;
    if (!find_property(all, "INITIATE", "Identity", &value) ||
        value.size != sizeof caller->routing_id)
        return false;
    memcpy(&caller->routing_id, value.bytes, value.size);
    bool has_stream = find_property(all, "INITIATE", "X-Stream", &value) && value.size == 1;
    caller->stream = has_stream ? value.bytes[0] : 0;
    return true;
}

bool mn_zmtp_is_welcome(const uint8_t *command, size_t size) {
    return take_name(&(struct span){command, size}, "WELCOME");
}

bool mn_zmtp_is_ready(const uint8_t *command, size_t size, const char *proof) {
    struct span value;
    return find_property((struct span){command, size}, "READY", "X-Proof", &value) &&
           says(value, proof);
}
