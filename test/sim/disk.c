/* A server's disk, which can be full, and can lose or damage what it was given. */
#include <stdlib.h>

#include "lib/base/memory.h"
#include "sim/world.h"

static void drop_plane(struct machine *machine, size_t index) {
    free(machine->planes[index].data);
    machine->planes[index] = machine->planes[--machine->plane_count];
    machine->planes[machine->plane_count].data = NULL;
}

struct mn_part_name *reboot_disk(struct machine *machine, size_t *count) {
    struct mn_part_name *names = NULL;
    *count = 0;
    for (size_t i = machine->plane_count; i-- > 0;) {
        struct stored_plane *plane = &machine->planes[i];
        bool is_listed = false;
        for (size_t j = 0; j < *count; j++) is_listed |= mn_part_name_equal(names[j], plane->name);
        if (!plane->is_committed)
            drop_plane(machine, i);
        else if (!is_listed)
            MN_APPEND(names, *count, plane->name);
    }
    return names;
}

void perform_disk_request(struct world *world, struct machine *machine,
                          struct mn_disk_request *request) {
    bool writes = request->verb == MN_DISK_APPEND || request->verb == MN_DISK_COMMIT;
    if (writes && machine->disk_full_until_ms > world->now_ms) {
        mn_error_set(&request->error, MN_EIO, "the disk is full");
        return;
    }
    if (request->verb == MN_DISK_APPEND)
        MN_APPEND(machine->planes, machine->plane_count,
                  (struct stored_plane){request->name, request->chunk, request->plane,
                                        mn_copy_bytes(request->data, request->bytes),
                                        .bytes = request->bytes});
    for (size_t i = machine->plane_count; i-- > 0;) {
        struct stored_plane *plane = &machine->planes[i];
        if (!mn_part_name_equal(plane->name, request->name)) continue;
        plane->is_committed |= request->verb == MN_DISK_COMMIT;
        if (request->verb == MN_DISK_REMOVE) drop_plane(machine, i);
        if (request->verb != MN_DISK_READ || plane->chunk != request->chunk ||
            plane->plane != request->plane || !plane->is_committed || plane->is_damaged)
            continue;
        request->data = mn_copy_bytes(plane->data, plane->bytes);
        request->bytes = plane->bytes;
        return;
    }
    if (request->verb == MN_DISK_READ)
        mn_error_set(&request->error, MN_EIO, "the part is damaged or gone");
}
