#include "worker/engine/inference/relay.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/shape.h"
#include "proto/message.h"

struct stream_buffer {
    ProtobufCBuffer base;
    FILE *stream;
};

static void append(ProtobufCBuffer *buffer, size_t bytes, const uint8_t *data) {
    fwrite(data, 1, bytes, ((struct stream_buffer *)buffer)->stream);
}

int mn_relay_write(FILE *stream, const Mn__BatchResult *result, struct mn_error *err) {
    uint64_t bytes = mn__batch_result__get_packed_size(result);
    if (bytes > INT32_MAX)
        return mn_fail(err, MN_EINVAL,
                       "a batch's blobs take over 2 GB, too much to pass between workers; use a "
                       "smaller batch_size, or one worker");
    fwrite(&(uint64_t){htole64(bytes)}, sizeof bytes, 1, stream);
    mn__batch_result__pack_to_buffer(result, &(&(struct stream_buffer){{append}, stream})->base);
    if (fflush(stream) == 0 && !ferror(stream)) return MN_OK;
    return mn_fail_errno(err, "cannot pass on batch %" PRIu64, result->batch);
}

static bool is_sound(const Mn__BatchResult *result) {
    for (size_t i = 0; i < result->n_blobs; i++) {
        const Mn__BlobValues *blob = result->blobs[i];
        size_t bytes = sizeof(float);
        for (size_t axis = 0; axis < blob->n_dims; axis++)
            if (blob->dims[axis] < 1 || __builtin_mul_overflow(bytes, blob->dims[axis], &bytes))
                return false;
        if (blob->n_dims > MN_MAX_RANK || bytes != blob->values.len) return false;
    }
    return result->shares > 0 && result->batch < result->batch_count;
}

int mn_relay_read(FILE *stream, uint64_t batch, Mn__BatchResult **out, struct mn_error *err) {
    uint64_t bytes = 0;
    bool has_length = fread(&bytes, sizeof bytes, 1, stream) == 1;
    bytes = le64toh(bytes);
    uint8_t *packed = has_length && bytes && bytes <= INT32_MAX ? malloc(bytes) : NULL;
    bool is_whole = packed && fread(packed, 1, bytes, stream) == bytes;
    Mn__BatchResult *result = is_whole ? mn__batch_result__unpack(NULL, bytes, packed) : NULL;
    free(packed);
    int code = MN_OK;
    if (result && result->failure)
        code = mn_fail(err, MN_EINVAL, "%s", result->failure);
    else if (!result || result->batch != batch || !is_sound(result))
        code = mn_fail(err, MN_EIO, "batch %" PRIu64 " did not arrive whole", batch);
    *out = code == MN_OK ? result : NULL;
    if (code != MN_OK) mn_message_free(result);
    return code;
}
