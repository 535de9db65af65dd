/* Walks the ops in order, giving each scratch buffer the tightest gap among the live ones. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "worker/net/passes.h"

struct block {
    size_t start, end, last_op;
};

struct arena {
    struct block *live; /* in the order of their addresses */
    size_t live_count;
};

static size_t place(struct arena *arena, size_t bytes, size_t op, size_t last_op) {
    size_t kept = 0, end = 0, best = SIZE_MAX, best_gap = SIZE_MAX;
    for (size_t i = 0; i < arena->live_count; i++) {
        struct block block = arena->live[i];
        if (block.last_op < op) continue;
        size_t gap = block.start - end;
        if (gap >= bytes && gap < best_gap) best = kept, best_gap = gap;
        arena->live[kept++] = block;
        end = block.end;
    }
    if (best == SIZE_MAX) best = kept;
    size_t start = best ? arena->live[best - 1].end : 0;
    memmove(&arena->live[best + 1], &arena->live[best], (kept - best) * sizeof *arena->live);
    arena->live[best] = (struct block){start, start + bytes, last_op};
    arena->live_count = kept + 1;
    return start;
}

void mn_place_buffers(struct mn_graph *graph) {
    struct mn_program *program = &graph->program;
    struct life {
        bool is_used;
        size_t first_op, last_op;
    } *lives = mn_alloc(program->buffer_count, sizeof *lives);
    for (size_t i = 0; i < program->op_count; i++)
        for (int slot = 0; slot < 2 * MN_ROLE_COUNT; slot++) {
            struct life *life = &lives[mn_operand(&program->ops[i], slot)->buffer];
            *life = (struct life){true, life->is_used ? life->first_op : i, i};
        }
    struct arena arena = {.live = mn_alloc(program->buffer_count + 1, sizeof *arena.live)};
    for (size_t i = 0; i < program->op_count; i++)
        for (int role = 0; role < MN_ROLE_COUNT; role++) {
            uint32_t id = program->ops[i].out[role].buffer;
            struct mn_buffer *buffer = &program->buffers[id];
            if (!id || buffer->kind != MN_BUFFER_SCRATCH || lives[id].first_op != i) continue;
            size_t bytes = mn_round_up(buffer->bytes, MN_ARENA_ALIGNMENT);
            buffer->arena_offset = place(&arena, bytes, i, lives[id].last_op);
            program->arena_bytes = MN_MAX(program->arena_bytes, buffer->arena_offset + bytes);
        }
    for (size_t i = 1; i < program->buffer_count; i++)
        if (!lives[i].is_used) program->buffers[i].bytes = 0;
    free(arena.live);
    free(lives);
}
