#include "scheduler/jobs/readers.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "scheduler/training/manifest.h"

enum { SILENCE_MS = 60000 };

struct mn_reader {
    struct mn_reading reading;
    Mn__Checkpoint *checkpoint;
    int64_t heard_ms;
};

void mn_readers_release(struct mn_readers *readers) {
    for (size_t i = 0; i < readers->count; i++) mn_message_free(readers->items[i].checkpoint);
    free(readers->items);
}

void mn_readers_add(struct mn_readers *readers, struct mn_reading reading,
                    const Mn__Checkpoint *checkpoint, int64_t now_ms) {
    if (!mn_readers_renew(readers, reading, checkpoint->id, now_ms))
        MN_APPEND(readers->items, readers->count,
                  (struct mn_reader){reading, mn_message_copy(checkpoint), now_ms});
}

bool mn_readers_renew(struct mn_readers *readers, struct mn_reading reading, uint64_t checkpoint,
                      int64_t now_ms) {
    bool is_held = false;
    for (size_t i = 0; i < readers->count; i++) {
        struct mn_reader *reader = &readers->items[i];
        if (reader->reading.peer != reading.peer || reader->reading.job != reading.job) continue;
        reader->heard_ms = now_ms;
        is_held |= mn_manifest_needs(reader->checkpoint, checkpoint);
    }
    return is_held;
}

void mn_readers_drop(struct mn_readers *readers, uint64_t peer, int64_t now_ms) {
    for (size_t i = readers->count; i-- > 0;) {
        struct mn_reader *reader = &readers->items[i];
        if (reader->reading.peer != peer && reader->heard_ms > now_ms - SILENCE_MS) continue;
        mn_message_free(reader->checkpoint);
        *reader = readers->items[--readers->count];
    }
}

bool mn_readers_need(const struct mn_readers *readers, uint64_t checkpoint) {
    for (size_t i = 0; i < readers->count; i++)
        if (mn_manifest_needs(readers->items[i].checkpoint, checkpoint)) return true;
    return false;
}
