/* The wire. A scheduler, two servers and a task run a small job, and the input is one more message
 * that arrives in the midst of it: a `struct intrusion`, a header frame, and a payload frame.
 *
 * With MONSOON_FUZZ_SEEDS naming a folder, the job's own messages are first written there. */
#include <stdlib.h>
#include <string.h>

#include "client/task/task.h"
#include "fuzz.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/control.h"
#include "scheduler/core.h"
#include "server/core.h"

enum { SCHEDULER = MN_SCHEDULER, FIRST_SERVER, SECOND_SERVER, TASK, WORKER, PEOPLE, PEER_COUNT };
enum { SYNC = 1, REPLICATED = 2, ENCODED = 4, VARIANTS = 8 };
enum { TICKS = 8, TICK_MS = 100, AFTERMATH_DELIVERIES = 40, TENSORS = 3 };

struct intrusion {
    uint8_t variant, after_deliveries, from, to;
    uint16_t header_bytes;
};

struct world {
    uint8_t variant;
    int64_t now_ms;
    int deliveries, last_delivery;
    struct mn_scheduler *scheduler;
    struct mn_server *servers[2];
    struct mn_task *task;
    struct mn_outbox outboxes[PEER_COUNT];
    uint8_t *record; /* of the job */
    size_t record_bytes;
    const char *seed_folder;
    const uint8_t *input; /* until it is delivered */
    size_t input_bytes;
};

static void step_server(struct mn_server *server, const struct mn_event *event,
                        struct mn_outbox *outbox) {
    mn_server_step(server, event, outbox);
    for (struct mn_disk_request *request; (request = mn_server_next_disk_request(server));) {
        if (request->verb == MN_DISK_READ) mn_error_set(&request->error, MN_EIO, "no disk");
        mn_server_disk_request_done(server, request, outbox);
    }
}

static void step_task(struct mn_task *task, const struct mn_event *event,
                      struct mn_outbox *outbox) {
    struct monsoon_work work;
    struct mn_error err;
    struct monsoon_step step = {.rate = 1, .momentum = 0.5f, .clip_norm = 1, .gradient_scale = 1};
    mn_task_step(task, event, outbox);
    if (mn_task_next(task, &work, &err) == MN_OK && work.kind != MONSOON_END) {
        for (size_t i = 0; work.kind == MONSOON_TICKET && i < TENSORS; i++)
            mn_task_push(task, i, false, &step, &err);
        mn_task_finish(task, NULL, &err);
    }
    mn_task_step(task, &(struct mn_event){.now_ms = event->now_ms}, outbox);
}

/* A worker's part is to hand the task its number. */
static void step_worker(struct world *world, const Mn__Envelope *message) {
    if (world->task || !message || message->body_case != MN__ENVELOPE__BODY_WORKER_ORDERS ||
        !message->worker_orders->n_tasks)
        return;
    Mn__Tensor tensors[TENSORS] = {
        {MN_MESSAGE(tensor), .name = "learned", .count = 70, .rule = MONSOON_LEARNED,
         .rate_scale = 1, .decay_scale = 1, .keep = 0},
        {MN_MESSAGE(tensor), .name = "frozen", .count = 3, .rule = MONSOON_FROZEN, .rate_scale = 0,
         .decay_scale = 0, .keep = 0},
        {MN_MESSAGE(tensor), .name = "running", .count = 5, .rule = MONSOON_RUNNING,
         .rate_scale = 0, .decay_scale = 0, .keep = 1}};
    Mn__Model model = {MN_MESSAGE(model), .n_tensors = TENSORS,
                       .tensors = (Mn__Tensor *[]){&tensors[0], &tensors[1], &tensors[2]},
                       .end_iteration = 100,
                       .codec = world->variant & ENCODED ? MONSOON_INT8 : MONSOON_F32};
    struct mn_error err;
    world->task = mn_task_new(
        &(struct mn_task_config){.job = 1, .task = message->worker_orders->tasks[0]->task});
    if (mn_task_start(world->task, &model, &err) != MN_OK) abort();
}

static void step(struct world *world, uint64_t peer, const struct mn_event *event) {
    if (peer == SCHEDULER) {
        uint64_t job;
        size_t bytes;
        mn_scheduler_step(world->scheduler, event, &world->outboxes[peer]);
        for (uint8_t *record;
             (record = mn_scheduler_next_record(world->scheduler, &job, &bytes));) {
            free(job == 1 ? world->record : record);
            if (job == 1) world->record = record, world->record_bytes = bytes;
        }
    } else if (peer == FIRST_SERVER || peer == SECOND_SERVER) {
        step_server(world->servers[peer - FIRST_SERVER], event, &world->outboxes[peer]);
    } else if (peer == TASK && world->task) {
        step_task(world->task, event, &world->outboxes[peer]);
    } else if (peer == WORKER) {
        step_worker(world, event->message);
    }
}

static void deliver(struct world *world, uint64_t from, const struct mn_packet *packet) {
    static struct mn_decoder *decoder;
    if (!decoder) decoder = mn_decoder_new();
    struct mn_event event = {world->now_ms, .from = from, .payload = packet->payload,
                             .payload_bytes = packet->payload_bytes};
    struct mn_error err;
    if (mn_decode(decoder, packet->header, packet->header_bytes, &event.message, &err) == MN_OK)
        step(world, packet->to, &event);
}

static void intrude_if_due(struct world *world) {
    struct intrusion intrusion;
    if (!world->input) return;
    memcpy(&intrusion, world->input, sizeof intrusion);
    if (world->deliveries < intrusion.after_deliveries) return;
    const uint8_t *frames = world->input + sizeof intrusion;
    size_t bytes = world->input_bytes - sizeof intrusion;
    size_t header_bytes = MN_MIN(intrusion.header_bytes, bytes);
    struct mn_packet packet = {.to = intrusion.to % PEER_COUNT,
                               .header = mn_copy_bytes(frames, header_bytes),
                               .header_bytes = header_bytes,
                               .payload_bytes = bytes - header_bytes};
    if (packet.payload_bytes)
        packet.payload = mn_copy_bytes(frames + header_bytes, packet.payload_bytes);
    world->input = NULL;
    world->last_delivery = world->deliveries + AFTERMATH_DELIVERIES;
    deliver(world, intrusion.from, &packet);
    mn_packet_release(&packet);
}

static void write_seed(const struct world *world, uint8_t from, const struct mn_packet *packet) {
    struct intrusion intrusion = {world->variant, (uint8_t)world->deliveries, from,
                                  (uint8_t)packet->to, (uint16_t)packet->header_bytes};
    char *path = mn_format("%s/%d-%d", world->seed_folder, world->variant, world->deliveries);
    FILE *file = fopen(path, "wbe");
    if (!file) abort();
    fwrite(&intrusion, sizeof intrusion, 1, file);
    fwrite(packet->header, 1, packet->header_bytes, file);
    if (packet->payload) fwrite(packet->payload, 1, packet->payload_bytes, file);
    fclose(file);
    free(path);
}

static void deliver_outbox(struct world *world, uint8_t from) {
    struct mn_outbox outbox = world->outboxes[from];
    world->outboxes[from] = (struct mn_outbox){0};
    for (size_t i = 0; i < outbox.packet_count && world->deliveries < world->last_delivery; i++) {
        if (world->seed_folder) write_seed(world, from, &outbox.packets[i]);
        intrude_if_due(world);
        deliver(world, from, &outbox.packets[i]);
        world->deliveries++;
    }
    mn_outbox_release(&outbox);
}

static void submit(struct world *world) {
    Mn__Node node = {MN_MESSAGE(node), .host = "host", .sequence = 1};
    Mn__WorkerReport report = {MN_MESSAGE(worker_report), .node = &node, .slots = 1};
    mn_outbox_send(&world->outboxes[WORKER], SCHEDULER,
                   MN_ENVELOPE(WORKER_REPORT, worker_report, &report));
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .name = "job",
                        .n_command = 1,
                        .command = (char *[]){"task"},
                        .folder = "",
                        .workers = 1,
                        .servers = 2,
                        .is_sync = world->variant & SYNC,
                        .min_workers = 1,
                        .min_servers = 2,
                        .replicas = world->variant & REPLICATED ? 2 : 1,
                        .checkpoint_period_ms = 1,
                        .user = ""};
    mn_outbox_send(&world->outboxes[PEOPLE], SCHEDULER,
                   MN_ENVELOPE(REQUEST, request, MN_REQUEST(SUBMIT, submit, &spec)));
}

static const uint8_t *read_record(void *context, uint64_t job, size_t *bytes) {
    const struct world *world = context;
    *bytes = world->record_bytes;
    return job == 1 ? world->record : NULL;
}

static void run(struct world *world) {
    world->scheduler = mn_scheduler_new(&(struct mn_scheduler_config){.host = "host",
                                                                      .address = "host:1",
                                                                      .timeout_ms = 10000,
                                                                      .read_record = read_record,
                                                                      .reader_context = world});
    for (size_t i = 0; i < MN_COUNT(world->servers); i++)
        world->servers[i] = mn_server_new(&(struct mn_server_config){
            .membership = {.host = "host", .scheduler_address = "host:1"},
            .node = FIRST_SERVER + i,
            .address = "host:2",
            .memory_bytes = 1 << 20,
            .has_disk = true});
    world->last_delivery = UINT8_MAX + 1;
    submit(world);
    for (int round = 0; round < 4 * TICKS && world->deliveries < world->last_delivery; round++) {
        if (round % 4 == 0) world->now_ms += TICK_MS;
        for (unsigned peer = SCHEDULER; peer < PEER_COUNT; peer++) {
            step(world, peer, &(struct mn_event){.now_ms = world->now_ms});
            deliver_outbox(world, peer);
        }
    }
    mn_scheduler_free(world->scheduler);
    free(world->record);
    mn_task_free(world->task);
    for (size_t i = 0; i < MN_COUNT(world->servers); i++) mn_server_free(world->servers[i]);
    for (size_t i = 0; i < PEER_COUNT; i++) mn_outbox_release(&world->outboxes[i]);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    const char *folder = getenv("MONSOON_FUZZ_SEEDS");
    for (uint8_t variant = 0; folder && variant < VARIANTS; variant++)
        run(&(struct world){variant, .seed_folder = folder});
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size >= sizeof(struct intrusion))
        run(&(struct world){data[0], .input = data, .input_bytes = size});
    return 0;
}
