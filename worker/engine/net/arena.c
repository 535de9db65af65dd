/* Walks the ops in order, giving each scratch buffer the tightest gap among the live ones. */
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/net/passes.h"

struct gap {
    size_t start, end;
};

/* The gaps are far fewer than the live buffers, which in training are most of the forward pass. */
struct arena {
    struct gap *gaps; /* in the order of their addresses, and none touches another or `end` */
    size_t gap_count;
    size_t end; /* of the last live buffer */
};

static void remove_gap(struct arena *arena, size_t index) {
    memmove(&arena->gaps[index], &arena->gaps[index + 1],
            (--arena->gap_count - index) * sizeof *arena->gaps);
}

static size_t take(struct arena *arena, size_t bytes) {
    size_t best = 0, best_bytes = SIZE_MAX;
    for (size_t i = 0; i < arena->gap_count; i++) {
        size_t gap_bytes = arena->gaps[i].end - arena->gaps[i].start;
        if (gap_bytes >= bytes && gap_bytes < best_bytes) best = i, best_bytes = gap_bytes;
    }
    size_t *edge = best_bytes == SIZE_MAX ? &arena->end : &arena->gaps[best].start, start = *edge;
    *edge += bytes;
    if (best_bytes == bytes) remove_gap(arena, best);
    return start;
}

static void give_back(struct arena *arena, struct gap gap) {
    size_t at = arena->gap_count;
    while (at > 0 && arena->gaps[at - 1].start > gap.start) at--;
    if (at < arena->gap_count && arena->gaps[at].start == gap.end) {
        gap.end = arena->gaps[at].end;
        remove_gap(arena, at);
    }
    if (at > 0 && arena->gaps[at - 1].end == gap.start) {
        gap.start = arena->gaps[--at].start;
        remove_gap(arena, at);
    }
    if (gap.end == arena->end) {
        arena->end = gap.start;
        return;
    }
    memmove(&arena->gaps[at + 1], &arena->gaps[at],
            (arena->gap_count++ - at) * sizeof *arena->gaps);
    arena->gaps[at] = gap;
}

void mn_place_buffers(struct mn_graph *graph) {
    struct mn_program *program = &graph->program;
    struct life {
        bool is_used;
        size_t first_op, last_op;
        struct gap place; /* empty unless it is live */
    } *lives = mn_alloc(program->buffer_count, sizeof *lives);
    for (size_t i = 0; i < program->op_count; i++)
        for (int slot = 0; slot < 2 * MN_ROLE_COUNT; slot++) {
            struct life *life = &lives[mn_operand(&program->ops[i], slot)->buffer];
            *life = (struct life){true, life->is_used ? life->first_op : i, i, {0}};
        }
    struct arena arena = {.gaps = mn_alloc(program->buffer_count + 1, sizeof *arena.gaps)};
    for (size_t i = 0; i < program->op_count; i++) {
        for (int role = 0; role < MN_ROLE_COUNT; role++) {
            uint32_t id = program->ops[i].out[role].buffer;
            struct mn_buffer *buffer = &program->buffers[id];
            if (!id || buffer->kind != MN_BUFFER_SCRATCH || lives[id].first_op != i) continue;
            size_t bytes = mn_round_up(buffer->bytes, MN_ARENA_ALIGNMENT);
            buffer->arena_offset = take(&arena, bytes);
            lives[id].place = (struct gap){buffer->arena_offset, buffer->arena_offset + bytes};
            program->arena_bytes = MN_MAX(program->arena_bytes, arena.end);
        }
        for (int slot = 0; slot < 2 * MN_ROLE_COUNT; slot++) {
            struct life *life = &lives[mn_operand(&program->ops[i], slot)->buffer];
            if (life->last_op != i || life->place.start == life->place.end) continue;
            give_back(&arena, life->place);
            life->place = (struct gap){0};
        }
    }
    for (size_t i = 1; i < program->buffer_count; i++)
        if (!lives[i].is_used) program->buffers[i].bytes = 0;
    free(arena.gaps);
    free(lives);
}
