#include "worker/runner/task_setup.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

int64_t mn_task_grace_ms(const Mn__JobSpec *spec) {
    enum { DEFAULT_MS = 30000 };    /* as under torchrun, Slurm and Kubernetes */
    if (spec->is_builtin) return 0; /* the servers have all that is worth keeping */
    return spec->has_grace_ms ? (int64_t)MN_MIN(spec->grace_ms, 1000 * (uint64_t)MN_MAX_GRACE_S)
                              : DEFAULT_MS;
}

bool mn_runner_send(int socket, const void *message) {
    uint8_t *packed = mn_alloc(protobuf_c_message_get_packed_size(message), 1);
    size_t bytes = protobuf_c_message_pack(message, packed);
    bool is_sent = send(socket, packed, bytes, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
    free(packed);
    return is_sent;
}

void *mn_runner_receive(int socket, const ProtobufCMessageDescriptor *type, bool *is_over) {
    ssize_t bytes = recv(socket, NULL, 0, MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC);
    /* A peer that left with packets unread causes this once; what it sent is still there. */
    if (bytes < 0 && errno == ECONNRESET)
        bytes = recv(socket, NULL, 0, MSG_DONTWAIT | MSG_PEEK | MSG_TRUNC);
    *is_over = bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR);
    if (bytes <= 0) return NULL;
    uint8_t *packed = mn_alloc((size_t)bytes, 1);
    void *message = recv(socket, packed, (size_t)bytes, MSG_DONTWAIT) == bytes
                        ? protobuf_c_message_unpack(type, NULL, (size_t)bytes, packed)
                        : NULL;
    free(packed);
    return message;
}

struct variables {
    char **items;
    size_t count;
};

/* Takes over `variable`. */
static void set(struct variables *all, char *variable) {
    size_t name_bytes = strcspn(variable, "=") + 1;
    for (size_t i = 0; i < all->count; i++) {
        if (strncmp(all->items[i], variable, name_bytes) != 0) continue;
        free(all->items[i]);
        all->items[i] = variable;
        return;
    }
    MN_APPEND(all->items, all->count, variable);
}

char **mn_task_variables(const Mn__TaskOrder *order, const struct mn_task_setup *setup,
                         const char *cluster_path) {
    static const char *const thread_counts[] = {"MONSOON_CORES", "OMP_NUM_THREADS",
                                                "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"};
    const Mn__JobSpec *spec = order->spec;
    struct variables all = {0};
    if (setup->threads) set(&all, mn_format("OMP_NUM_THREADS=%" PRIu32, setup->threads));
    for (size_t i = 0; order->needs && order->needs->cores && i < MN_COUNT(thread_counts); i++)
        set(&all, mn_format("%s=%" PRIu32, thread_counts[i], order->needs->cores));
    if (order->needs && order->needs->memory_bytes)
        set(&all, mn_format("MONSOON_MEMORY=%" PRIu64, order->needs->memory_bytes));
    set(&all, mn_format("PYTHONUNBUFFERED=1"));
    for (size_t i = 0; i < spec->n_variables; i++)
        if (strchr(spec->variables[i], '=')) set(&all, mn_copy_text(spec->variables[i]));

    if (setup->limits_gpus) set(&all, mn_format("CUDA_VISIBLE_DEVICES=%s", setup->gpus));
    set(&all, mn_format("MONSOON_CLUSTER=%s", cluster_path));
    set(&all, mn_format("MONSOON_JOB=%" PRIu64, order->job));
    set(&all, mn_format("MONSOON_CONSISTENCY=%s", spec->is_sync ? "sync" : "async"));
    set(&all, mn_format("MONSOON_TASK=%" PRIu64, order->task));
    set(&all, mn_format("MONSOON_ATTEMPT=%" PRIu32, MN_MAX(order->attempt, 1)));
    set(&all, mn_format("MONSOON_RANK=%" PRIu32, order->rank));
    set(&all, mn_format("MONSOON_MEMBER=0")); /* `monsoon group` gives these two other values */
    set(&all, mn_format("MONSOON_MEMBERS=1"));
    set(&all, mn_format("MONSOON_LOCAL_RANK=%" PRIu32, setup->limits_gpus ? 0 : setup->slot));
    set(&all,
        mn_format("MONSOON_WORKERS=%" PRIu32, order->has_workers ? order->workers : spec->workers));
    if (spec->n_steps) set(&all, mn_format("MONSOON_STEPS=%zu", spec->n_steps));
    MN_APPEND(all.items, all.count, NULL);
    return all.items;
}

void mn_words_free(char **words) {
    for (char **word = words; word && *word; word++) free(*word);
    free(words);
}
