#include "proto/message.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are sent as they lie");

enum {
    PREFIX_BYTES = 4,
    REFUSAL_TAG = 1 << 3 | 2,
    /* Unpacking can take a hundred times a message's size. Untouched pages cost nothing. */
    ARENA_BYTES = 64 << 20,
    ARENA_GROWTH = 8, /* beyond that, times the message's size: enough for any model */
};

void mn_outbox_add(struct mn_outbox *outbox, const struct mn_packet *packet) {
    if (outbox->packet_count == outbox->packet_capacity) {
        outbox->packet_capacity = 2 * outbox->packet_capacity + 8;
        outbox->packets =
            mn_resize(outbox->packets, outbox->packet_capacity, sizeof *outbox->packets);
    }
    outbox->packets[outbox->packet_count++] = *packet;
}

void mn_packet_release(struct mn_packet *packet) {
    free(packet->address);
    free(packet->header);
    free(packet->spans);
    if (!packet->is_lent) free(packet->payload);
}

void mn_outbox_gather(struct mn_outbox *outbox, const struct iovec *spans, size_t count) {
    struct mn_packet *packet = &outbox->packets[outbox->packet_count - 1];
    for (size_t i = 0; i < count; i++) packet->payload_bytes += spans[i].iov_len;
    if (packet->payload_bytes == 0) return;
    packet->spans = mn_copy_bytes(spans, count * sizeof *spans);
    packet->span_count = count;
    if (!outbox->takes_loans) mn_packet_settle(packet, 0);
}

void mn_packet_settle(struct mn_packet *packet, size_t sent_bytes) {
    if (!packet->spans) return;
    char *payload = packet->payload = mn_resize(NULL, packet->payload_bytes, 1);
    for (size_t i = 0, at = 0; i < packet->span_count; at += packet->spans[i++].iov_len) {
        struct iovec span = packet->spans[i];
        size_t sent = MN_MIN(sent_bytes - MN_MIN(sent_bytes, at), span.iov_len);
        if (sent < span.iov_len)
            memcpy(payload + at + sent, (char *)span.iov_base + sent, span.iov_len - sent);
    }
    free(packet->spans);
    packet->spans = NULL;
    packet->span_count = 0;
}

struct mn_packet *mn_outbox_send(struct mn_outbox *outbox, uint64_t to,
                                 const Mn__Envelope *envelope) {
    /* Servers need not check: every process has been through the scheduler first. */
    Mn__Envelope signed_envelope;
    if (to == MN_SCHEDULER || envelope->body_case == MN__ENVELOPE__BODY_REFUSAL) {
        signed_envelope = *envelope;
        signed_envelope.release = MN_VERSION;
        envelope = &signed_envelope;
    }
    size_t bytes = PREFIX_BYTES + mn__envelope__get_packed_size(envelope);
    uint8_t *header = mn_resize(NULL, bytes, 1);
    memcpy(header, (uint8_t[]){'M', 'N', MN_WIRE_VERSION & 255, MN_WIRE_VERSION >> 8},
           PREFIX_BYTES);
    mn__envelope__pack(envelope, header + PREFIX_BYTES);
    Mn__Envelope__BodyCase body = envelope->body_case;
    bool may_overtake =
        body == MN__ENVELOPE__BODY_TRANSFER || body == MN__ENVELOPE__BODY_TRANSFER_REPLY ||
        body == MN__ENVELOPE__BODY_ROW_TRANSFER || body == MN__ENVELOPE__BODY_ROW_REPLY;
    mn_outbox_add(outbox, &(struct mn_packet){.to = to,
                                              .header = header,
                                              .header_bytes = bytes,
                                              .may_overtake = may_overtake});
    return &outbox->packets[outbox->packet_count - 1];
}

struct mn_packet *mn_outbox_send_to_server(struct mn_outbox *outbox,
                                           const Mn__ServerAddress *server,
                                           const Mn__Envelope *envelope, void *payload,
                                           size_t payload_bytes) {
    struct mn_packet *packet = mn_outbox_send(outbox, server->node, envelope);
    packet->address = mn_copy_text(server->address);
    packet->payload = payload;
    packet->payload_bytes = payload_bytes;
    return packet;
}

void mn_outbox_refuse(struct mn_outbox *outbox, uint64_t to, const char *reason) {
    Mn__Refusal refusal = {MN_MESSAGE(refusal), .reason = (char *)reason};
    mn_outbox_send(outbox, to, MN_ENVELOPE(REFUSAL, refusal, &refusal));
}

void mn_outbox_log(struct mn_outbox *outbox, const char *format, ...) {
    char *line;
    va_list args;
    va_start(args, format);
    if (vasprintf(&line, format, args) < 0) mn_out_of_memory();
    va_end(args);
    MN_APPEND(outbox->log_lines, outbox->log_line_count, line);
}

void mn_outbox_empty(struct mn_outbox *outbox) {
    for (size_t i = 0; i < outbox->packet_count; i++) mn_packet_release(&outbox->packets[i]);
    for (size_t i = 0; i < outbox->log_line_count; i++) free(outbox->log_lines[i]);
    outbox->packet_count = outbox->log_line_count = 0;
}

void mn_outbox_release(struct mn_outbox *outbox) {
    mn_outbox_empty(outbox);
    free(outbox->packets);
    free(outbox->log_lines);
    *outbox = (struct mn_outbox){0};
}

struct mn_decoder {
    bool keeps;
    char *arena;
    size_t arena_bytes, used_bytes;
    char mismatch[200];
};

struct mn_decoder *mn_decoder_new(void) {
    struct mn_decoder *decoder = mn_alloc(1, sizeof *decoder);
    decoder->arena = mn_resize(NULL, decoder->arena_bytes = ARENA_BYTES, 1);
    return decoder;
}

void mn_decoder_free(struct mn_decoder *decoder) {
    if (decoder) free(decoder->arena);
    free(decoder);
}

bool mn_decoder_keep(struct mn_decoder *decoder, bool keeps) {
    return decoder->keeps = keeps && decoder->used_bytes < ARENA_BYTES / 64;
}

static void *arena_take(void *context, size_t bytes) {
    struct mn_decoder *decoder = context;
    if (bytes > decoder->arena_bytes - decoder->used_bytes) return NULL;
    void *block = decoder->arena + decoder->used_bytes;
    decoder->used_bytes += mn_round_up(bytes, alignof(max_align_t));
    return block;
}

static void arena_keep(void *context, void *block) {
    (void)context, (void)block;
}

/* Releases differ in more than messages: in a task's flags, and in the last bits of arithmetic. */
static int check_release(struct mn_decoder *decoder, Mn__Envelope *envelope, int version,
                         struct mn_error *err) {
    const char *release = envelope->release;
    if (version == MN_WIRE_VERSION && (!release || strcmp(release, MN_VERSION) == 0)) return MN_OK;
    snprintf(decoder->mismatch, sizeof decoder->mismatch,
             "the cluster runs monsoon %.32s (protocol %d), but this is monsoon %s (protocol %d); "
             "install the same version everywhere",
             release ? release : "of another version", version, MN_VERSION, MN_WIRE_VERSION);
    if (envelope->body_case != MN__ENVELOPE__BODY_REFUSAL)
        return mn_fail(err, MN_EINVAL, "monsoon %.32s met monsoon %s", release ? release : "?",
                       MN_VERSION);
    envelope->refusal->reason = decoder->mismatch;
    envelope->refusal->is_mismatch = true;
    return MN_OK;
}

int mn_decode(struct mn_decoder *decoder, const uint8_t *header, size_t header_bytes,
              const Mn__Envelope **out, struct mn_error *err) {
    if (header_bytes < PREFIX_BYTES || memcmp(header, "MN", 2) != 0)
        return mn_fail(err, MN_EINVAL, "not a monsoon message");
    int version = header[2] | header[3] << 8;
    if (version != MN_WIRE_VERSION && !mn_header_is_refusal(header, header_bytes))
        return mn_fail(err, MN_EINVAL, "a message of protocol version %d met version %d", version,
                       MN_WIRE_VERSION);
    if (!decoder->keeps && header_bytes > decoder->arena_bytes / ARENA_GROWTH) {
        free(decoder->arena);
        decoder->arena = NULL;
        decoder->arena_bytes = mn_round_up(ARENA_GROWTH * header_bytes, ARENA_BYTES);
        decoder->arena = mn_resize(NULL, decoder->arena_bytes, 1);
    }
    if (!decoder->keeps) decoder->used_bytes = 0;
    ProtobufCAllocator allocator = {arena_take, arena_keep, decoder};
    Mn__Envelope *envelope =
        mn__envelope__unpack(&allocator, header_bytes - PREFIX_BYTES, header + PREFIX_BYTES);
    *out = envelope;
    if (!envelope || envelope->body_case == MN__ENVELOPE__BODY__NOT_SET)
        return mn_fail(err, MN_EINVAL, "a malformed message of %zu bytes", header_bytes);
    return check_release(decoder, envelope, version, err);
}

bool mn_header_is_refusal(const uint8_t *header, size_t header_bytes) {
    return header_bytes > PREFIX_BYTES && memcmp(header, "MN", 2) == 0 &&
           header[PREFIX_BYTES] == REFUSAL_TAG;
}

uint8_t *mn_message_pack(const void *message, size_t *bytes) {
    uint8_t *packed = mn_resize(NULL, protobuf_c_message_get_packed_size(message), 1);
    *bytes = protobuf_c_message_pack(message, packed);
    return packed;
}

void *mn_message_copy(const void *message) {
    const ProtobufCMessage *original = message;
    size_t bytes;
    uint8_t *packed = mn_message_pack(original, &bytes);
    void *copy = protobuf_c_message_unpack(original->descriptor, NULL, bytes, packed);
    if (!copy) mn_out_of_memory();
    free(packed);
    return copy;
}

void mn_message_free(void *message) {
    if (message) protobuf_c_message_free_unpacked(message, NULL);
}

bool mn_message_equal(const void *a, const void *b) {
    size_t a_bytes, b_bytes;
    uint8_t *a_packed = mn_message_pack(a, &a_bytes), *b_packed = mn_message_pack(b, &b_bytes);
    bool equal = a_bytes == b_bytes && memcmp(a_packed, b_packed, a_bytes) == 0;
    free(a_packed);
    free(b_packed);
    return equal;
}
