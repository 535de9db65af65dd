#include "lib/model/held_weights.h"

#include <assert.h>
#include <stdatomic.h>
#include <string.h>

#include "lib/base/memory.h"

/* Each write raises the sequence by two. While it is odd, the values are in the slot. */
struct label {
    _Atomic uint64_t sequence;
    struct entry {
        uint64_t slot;
        struct mn_chunk_version version;
    } entries[2];
};

static size_t chunked_values(const struct mn_layout *layout) {
    return layout->dense_chunk_count * layout->chunk_values;
}

static size_t label_bytes(const struct mn_layout *layout) {
    return layout->dense_chunk_count * sizeof(struct label);
}

size_t mn_region_values(const struct mn_layout *layout) {
    if (!layout->model->has_own_data) return layout->count;
    return chunked_values(layout) +
           MN_MAX(chunked_values(layout), label_bytes(layout) / sizeof(float));
}

/* The labels follow the weights, and the slots the gradients. */
static struct label *label_of(const struct mn_region *region, const struct mn_layout *layout,
                              uint32_t chunk) {
    assert(layout->model->has_own_data && region->count == mn_region_values(layout));
    return (struct label *)(void *)(region->weights + chunked_values(layout)) + chunk;
}

/* The slot's number is in shared memory, and so is not trusted. */
static float *slot_at(const struct mn_region *region, const struct mn_layout *layout,
                      uint64_t slot) {
    return region->gradients + chunked_values(layout) +
           slot % layout->dense_chunk_count * layout->chunk_values;
}

static struct entry *entry_at(struct label *label, uint64_t sequence) {
    return &label->entries[(sequence + 1) / 2 % 2];
}

static size_t chunk_bytes(const struct mn_layout *layout, uint32_t chunk) {
    return mn_layout_chunk_values(layout, chunk) * sizeof(float);
}

void mn_held_weights_watch(struct mn_region *region, const struct mn_layout *layout) {
    region->watched = label_of(region, layout, 0);
    region->watched_bytes = label_bytes(layout);
    region->own_count = chunked_values(layout);
}

/* Returns the sequence at which the entry counts as staged. */
static uint64_t prepare_entry(struct label *label, const struct mn_chunk_version *version,
                              uint32_t slot) {
    uint64_t staged = atomic_load_explicit(&label->sequence, memory_order_relaxed) | 1;
    struct entry *entry = entry_at(label, staged);
    entry->slot = slot;
    memcpy(&entry->version, version,
           offsetof(struct mn_chunk_version, taken) + version->word_count * sizeof(uint64_t));
    return staged;
}

void mn_held_weights_write(struct mn_region *region, const struct mn_layout *layout, uint32_t chunk,
                           const float *values, const struct mn_chunk_version *version,
                           uint32_t slot) {
    struct label *label = label_of(region, layout, chunk);
    memcpy(slot_at(region, layout, slot), values, chunk_bytes(layout, chunk));
    uint64_t staged = prepare_entry(label, version, slot);
    atomic_store(&label->sequence, staged);
    memcpy(region->weights + mn_layout_chunk_offset(layout, chunk), values,
           chunk_bytes(layout, chunk));
    atomic_store(&label->sequence, staged + 1);
}

void mn_held_weights_label(struct mn_region *region, const struct mn_layout *layout, uint32_t chunk,
                           const struct mn_chunk_version *version) {
    struct label *label = label_of(region, layout, chunk);
    atomic_store(&label->sequence, prepare_entry(label, version, 0) + 1);
}

/* A server writes only in answer to a request, and the task has stopped sending them. So the
 * sequence soon stands still. */
void mn_held_weights_read(const struct mn_region *region, const struct mn_layout *layout,
                          uint32_t chunk, float *values, struct mn_chunk_version *version) {
    struct label *label = label_of(region, layout, chunk);
    uint64_t sequence;
    do {
        sequence = atomic_load(&label->sequence);
        const struct entry *entry = entry_at(label, sequence);
        *version = entry->version;
        memcpy(values,
               sequence % 2 ? slot_at(region, layout, entry->slot)
                            : region->weights + mn_layout_chunk_offset(layout, chunk),
               chunk_bytes(layout, chunk));
    } while (atomic_fetch_add(&label->sequence, 0) != sequence);
}

void mn_held_weights_repair(struct mn_region *region, const struct mn_layout *layout) {
    for (uint32_t chunk = 0; chunk < layout->dense_chunk_count; chunk++) {
        struct label *label = label_of(region, layout, chunk);
        uint64_t sequence = atomic_load(&label->sequence);
        if (sequence % 2 == 0) continue;
        memcpy(region->weights + mn_layout_chunk_offset(layout, chunk),
               slot_at(region, layout, entry_at(label, sequence)->slot),
               chunk_bytes(layout, chunk));
        atomic_store(&label->sequence, sequence + 1);
    }
}
