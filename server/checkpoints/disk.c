#include "server/checkpoints/disk.h"

#include <stdlib.h>

void mn_disk_queue_push(struct mn_disk_queue *queue, struct mn_disk_request *request) {
    request->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = request;
    queue->last = request;
}

struct mn_disk_request *mn_disk_queue_pop(struct mn_disk_queue *queue) {
    struct mn_disk_request *request = queue->first;
    if (request) queue->first = request->next;
    return request;
}

void mn_disk_queue_release(struct mn_disk_queue *queue) {
    while (queue->first) mn_disk_request_free(mn_disk_queue_pop(queue));
}

void mn_disk_request_free(struct mn_disk_request *request) {
    if (!request) return;
    free(request->data);
    mn_message_free(request->fetch);
    free(request);
}
