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

static int compare_places(const void *first, const void *second) {
    uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

static void find_nth(const struct machine *machine, struct mn_disk_request *request) {
    uint64_t *places = mn_alloc(machine->plane_count, sizeof *places);
    for (size_t i = 0; i < machine->plane_count; i++) {
        const struct stored_plane *plane = &machine->planes[i];
        if (mn_part_name_equal(plane->name, request->name))
            places[request->plane_count++] = (uint64_t)plane->chunk << 32 | plane->plane;
    }
    qsort(places, request->plane_count, sizeof *places, compare_places);
    uint64_t place = request->plane < request->plane_count ? places[request->plane] : UINT64_MAX;
    request->chunk = (uint32_t)(place >> 32);
    request->plane = (uint32_t)place;
    free(places);
}

static size_t count_planes(const struct machine *machine, const struct stored_plane *like) {
    size_t count = 0;
    for (const struct stored_plane *plane = machine->planes;
         plane < machine->planes + machine->plane_count; plane++)
        count += mn_part_name_equal(plane->name, like->name) && plane->chunk == like->chunk &&
                 plane->plane == like->plane;
    return count;
}

/* Whether it was written or copied, a part has each chunk that any other copy of it has, once. */
static void check_commit(struct world *world, const struct machine *machine,
                         struct mn_part_name name) {
    for (size_t i = 0; i < world->machine_count; i++)
        for (size_t j = 0; j < world->machines[i].plane_count; j++) {
            const struct stored_plane *plane = &world->machines[i].planes[j];
            if (plane->is_committed && plane->plane == 0 && mn_part_name_equal(plane->name, name) &&
                count_planes(machine, plane) != 1)
                world_fail(world, "%s commits a part without chunk %u", machine->name,
                           plane->chunk);
        }
}

void perform_disk_request(struct world *world, struct machine *machine,
                          struct mn_disk_request *request) {
    bool writes = request->verb == MN_DISK_APPEND || request->verb == MN_DISK_COMMIT;
    if (writes && machine->disk_full_until_ms > world->now_ms) {
        mn_error_set(&request->error, MN_EIO, "the disk is full");
        return;
    }
    if (request->verb == MN_DISK_COMMIT) check_commit(world, machine, request->name);
    bool reads = request->verb == MN_DISK_READ || request->verb == MN_DISK_READ_NTH;
    if (request->verb == MN_DISK_READ_NTH) find_nth(machine, request);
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
        if (!reads || plane->chunk != request->chunk || plane->plane != request->plane ||
            !plane->is_committed || plane->is_damaged)
            continue;
        request->data = mn_copy_bytes(plane->data, plane->bytes);
        request->bytes = plane->bytes;
        return;
    }
    if (reads) mn_error_set(&request->error, MN_EIO, "the part is damaged or gone");
}
