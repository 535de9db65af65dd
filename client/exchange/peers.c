#include "client/exchange/peers.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/clock.h"
#include "lib/base/memory.h"

void mn_peers_release(struct mn_peers *peers) {
    mn_message_free(peers->map);
    free(peers->list);
    free(peers->primaries);
    free(peers->woken);
}

void mn_peers_wake(struct mn_peers *peers, size_t index) {
    if (peers->list[index].is_woken) return;
    peers->list[index].is_woken = true;
    peers->woken[peers->woken_count++] = (uint32_t)index;
}

void mn_peers_wake_all(struct mn_peers *peers) {
    for (size_t i = 0; i < peers->count; i++) mn_peers_wake(peers, i);
}

static int compare_nodes(const void *first, const void *second) {
    uint64_t a = ((const struct mn_server_peer *)first)->node,
             b = ((const struct mn_server_peer *)second)->node;
    return (a > b) - (a < b);
}

static struct mn_server_peer *find_peer(const struct mn_peers *peers, uint64_t node) {
    struct mn_server_peer key = {.node = node};
    return peers->count ? bsearch(&key, peers->list, peers->count, sizeof key, compare_nodes)
                        : NULL;
}

void mn_peers_adopt(struct mn_peers *peers, const Mn__ShardMap *map,
                    const struct mn_region *region) {
    assert(!peers->map || map->generation > peers->map->generation);
    const struct mn_layout *layout = peers->config.layout;
    size_t first = peers->traffic->is_for_rows ? layout->dense_chunk_count : 0;
    size_t count =
        peers->traffic->is_for_rows ? layout->row_chunk_count : layout->dense_chunk_count;
    const uint32_t *holders = map->holders + first * MN_PLACES;
    mn_peers_release(peers);
    peers->map = mn_message_copy(map);
    peers->region = region;
    peers->config.sender.generation = map->generation;
    peers->list = mn_alloc(map->n_servers, sizeof *peers->list);
    peers->primaries = mn_alloc(count, sizeof *peers->primaries);
    peers->count = 0;
    uint32_t *led = mn_alloc(map->n_servers, 2 * sizeof *led), *indexes = led + map->n_servers;
    for (size_t chunk = 0; chunk < count; chunk++) led[holders[chunk * MN_PLACES] - 1]++;
    for (size_t i = 0; i < map->n_servers; i++) {
        if (led[i] == 0) continue;
        peers->list[peers->count++] = (struct mn_server_peer){
            .node = map->servers[i]->node,
            .address = peers->map->servers[i],
            .chunk_count = led[i],
            .state = map->allow_shared_memory ? MN_PEER_ATTACHING : MN_PEER_BY_SOCKET,
            .resend_at_ms = MN_NEVER,
            .resend_after_ms = MN_RESEND_MS};
    }
    qsort(peers->list, peers->count, sizeof *peers->list, compare_nodes);
    for (size_t i = 0; i < map->n_servers; i++)
        if (led[i]) indexes[i] = (uint32_t)(find_peer(peers, map->servers[i]->node) - peers->list);
    for (size_t chunk = 0; chunk < count; chunk++)
        peers->primaries[chunk] = indexes[holders[chunk * MN_PLACES] - 1];
    free(led);
    peers->attaching_count = map->allow_shared_memory ? peers->count : 0;
    peers->woken = mn_alloc(peers->count, sizeof *peers->woken);
    peers->woken_count = peers->backed_up_count = 0;
    peers->earliest_resend_ms = MN_NEVER;
    mn_peers_wake_all(peers);
}

static void offer_region(struct mn_peers *peers, const struct mn_server_peer *peer,
                         struct mn_outbox *outbox) {
    Mn__Attach attach = {MN_MESSAGE(attach),
                         .sender = &peers->config.sender,
                         .pid = peers->config.pid,
                         .descriptor = (uint32_t)peers->region->fd,
                         .token = {MN_REGION_TOKEN_BYTES, peers->region->token},
                         .has_is_for_rows = peers->traffic->is_for_rows,
                         .is_for_rows = peers->traffic->is_for_rows};
    mn_outbox_send_to_server(outbox, peer->address, MN_ENVELOPE(ATTACH, attach, &attach), NULL, 0);
}

static bool is_awaited(const struct mn_peers *peers, size_t index) {
    return peers->list[index].state == MN_PEER_ATTACHING ||
           peers->traffic->has_requests_out(peers->owner, index);
}

/* It never gives up. Only the scheduler takes a server for dead, and it then sends a new map. */
static void flush_peer(struct mn_peers *peers, size_t index, int64_t now_ms,
                       struct mn_outbox *outbox) {
    struct mn_server_peer *peer = &peers->list[index];
    if (!is_awaited(peers, index)) peer->resend_at_ms = MN_NEVER;
    if (now_ms >= peer->resend_at_ms) {
        peers->traffic->requeue(peers->owner, index);
        peer->resend_after_ms = MN_MIN(2 * peer->resend_after_ms, MN_MAX_RESEND_MS);
        peer->resend_at_ms = MN_NEVER;
    }
    if (peer->state != MN_PEER_ATTACHING)
        peers->traffic->send(peers->owner, index, outbox);
    else if (peer->resend_at_ms == MN_NEVER)
        offer_region(peers, peer, outbox);
    if (peer->resend_at_ms == MN_NEVER && is_awaited(peers, index))
        peer->resend_at_ms = now_ms + peer->resend_after_ms;
    peers->earliest_resend_ms = MN_MIN(peers->earliest_resend_ms, peer->resend_at_ms);
    peers->backed_up_count -= peer->is_backed_up;
    peer->is_backed_up = peers->traffic->is_backed_up(peers->owner, index);
    peers->backed_up_count += peer->is_backed_up;
    peer->is_woken = false;
}

void mn_peers_spare_slow_links(struct mn_peers *peers, struct mn_link_probe probe, int64_t now_ms) {
    if (!probe.is_crawling || now_ms < mn_peers_deadline_ms(peers)) return;
    for (size_t i = 0; i < peers->count; i++) {
        struct mn_server_peer *peer = &peers->list[i];
        if (now_ms >= peer->resend_at_ms && probe.is_crawling(probe.context, peer->node))
            peer->resend_at_ms = now_ms + MN_RESEND_MS;
    }
}

void mn_peers_flush(struct mn_peers *peers, int64_t now_ms, struct mn_outbox *outbox) {
    if (!peers || !peers->map) return;
    if (now_ms >= peers->earliest_resend_ms) {
        mn_peers_wake_all(peers);
        peers->earliest_resend_ms = MN_NEVER;
    }
    for (size_t i = 0; i < peers->woken_count; i++)
        flush_peer(peers, peers->woken[i], now_ms, outbox);
    peers->woken_count = 0;
}

int64_t mn_peers_deadline_ms(const struct mn_peers *peers) {
    return peers && peers->map ? peers->earliest_resend_ms : MN_NEVER;
}

bool mn_peers_are_backed_up(const struct mn_peers *peers) {
    bool is_backed_up = peers->backed_up_count > 0;
    for (size_t i = 0; i < peers->woken_count && !is_backed_up; i++)
        is_backed_up = peers->traffic->is_backed_up(peers->owner, peers->woken[i]);
    return is_backed_up;
}

/* A late answer may be about memory that has been renewed since, so it must be of this generation.
 * Only the first counts, so that the way that values travel never changes under a request. */
static void take_attached(struct mn_peers *peers, struct mn_server_peer *peer,
                          const Mn__Attached *attached) {
    if (peer->state != MN_PEER_ATTACHING || attached->generation != peers->map->generation ||
        (attached->is_for_rows != 0) != peers->traffic->is_for_rows)
        return;
    peer->state = attached->is_shared ? MN_PEER_BY_MEMORY : MN_PEER_BY_SOCKET;
    peers->attaching_count--;
}

/* A server that has left the map is not heard: what it did may have been lost with it. */
int mn_peers_receive(struct mn_peers *peers, const struct mn_event *event, struct mn_error *err) {
    if (!peers) return MN_OK;
    const Mn__Envelope *message = event->message;
    const struct mn_server_peer *peer = find_peer(peers, event->from);
    if (!peer) return MN_OK;
    size_t index = (size_t)(peer - peers->list);
    mn_peers_wake(peers, index);
    if (message->body_case == MN__ENVELOPE__BODY_REFUSAL)
        return mn_fail(err, MN_ECLUSTER, "the server at %s refused a transfer: %s",
                       peers->list[index].address->address, message->refusal->reason);
    if (message->body_case == MN__ENVELOPE__BODY_ATTACHED)
        take_attached(peers, &peers->list[index], message->attached);
    bool is_reply =
        message->body_case == (peers->traffic->is_for_rows     ? MN__ENVELOPE__BODY_ROW_REPLY
                               : peers->traffic->is_for_rounds ? MN__ENVELOPE__BODY_ROUND_REPLY
                                                               : MN__ENVELOPE__BODY_TRANSFER_REPLY);
    return is_reply ? peers->traffic->take_reply(peers->owner, index, event, err) : MN_OK;
}

void mn_peer_note_answer(struct mn_server_peer *peer) {
    peer->resend_after_ms = MN_RESEND_MS;
    peer->resend_at_ms = MN_NEVER;
}

int mn_peer_fail_malformed(const struct mn_server_peer *peer, struct mn_error *err) {
    return mn_fail(err, MN_ECLUSTER, "a malformed reply from %s", peer->address->address);
}

int mn_peers_fail_diverged(const struct mn_peers *peers, uint64_t ticket, const char *name,
                           struct mn_error *err) {
    const Mn__Policy *policy = peers->map->policy;
    return mn_fail(err, MN_ECLUSTER,
                   "training diverged at iteration %" PRIu64
                   ": the gradient of %s is NaN or infinite; try a lower learning rate",
                   ticket / (policy->is_sync ? policy->workers : 1), name);
}
