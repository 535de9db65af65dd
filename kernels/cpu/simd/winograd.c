/* When to use Winograd's method, the layout of its workspace, and the loops over blocks. */
#include "kernels/cpu/simd/winograd.h"

#include <stdlib.h>

enum {
    LEAST_CHANNELS = 16, /* with fewer, the transforms cost more than they save */
    LEAST_TILES = 16,    /* likewise for the transform of the weights */
    BLOCK_BYTES = 192 << 10,
    MOST_BLOCK_TILES = 96,
    MOST_WEIGHT_BYTES = 256 << 20, /* over all copies */
};

/* The workspace holds W's planes and then each thread's parts; offsets are in floats. For the
 * weight gradient, those parts belong to shares, and each has its own copy of W's planes instead.
 */
struct plan {
    struct mn_winograd geometry;
    const struct mn_winograd_transforms *transforms;
    int planes, shares;
    bool is_large; /* W's planes do not fit the second-level cache */
    int64_t samples, tiles, block_tiles, taps;
    int64_t shared_floats, part_floats;
    int64_t own_weights, x_planes, y_planes, lines, line_floats, sums;
    /* For products whose left matrix is X's or Y's planes: counting by 1, and by its tile stride.
     */
    int32_t *by_channel, *by_tile;
};

/* One share's view of one group. */
struct task {
    const struct mn_call *call;
    const struct plan *plan;
    struct mn_winograd w;
    float *weights, *x_planes, *y_planes, *sums;
    int64_t x_first, y_first, w_first; /* of the group, in each operand */
};

/* Where the image's rows of tiles begin that follow the tile's own. */
static int64_t offset_after(const struct mn_winograd *w, const struct mn_winograd_side *side,
                            int64_t tile) {
    int64_t row = tile / w->across + 1;
    return (row / w->down * side->height + row % w->down * MN_TILE_SIDE) * side->width *
           side->pixel_stride;
}

/* A part of an image that a transform will soon want. The products between the transforms leave
 * the memory idle, so it is fetched meanwhile, a little with each plane. */
struct upcoming {
    const float *start;
    int64_t floats_per_plane;
};

static struct upcoming upcoming(const struct task *task, const struct mn_winograd_side *side,
                                const float *image, int64_t first_tile) {
    int64_t last = task->plan->tiles - 1;
    int64_t start = offset_after(&task->w, side, MN_MIN(first_tile - 1, last));
    int64_t end =
        offset_after(&task->w, side, MN_MIN(first_tile + task->plan->block_tiles - 1, last));
    if (task->plan->is_large) return (struct upcoming){image, 0};
    return (struct upcoming){image + start, (end - start) / task->plan->planes};
}

static void multiply_planes(const struct task *task, struct mn_tile_range tiles,
                            struct mn_block block, int64_t a_stride, int64_t b_stride,
                            int64_t c_stride) {
    const struct mn_call *call = task->call;
    int64_t next = tiles.first + tiles.count;
    /* An input is wanted for the next block, and an output for this one. */
    struct upcoming parts[] = {
        call->in[MN_X] ? upcoming(task, &task->w.x, call->in[MN_X], next)
                       : upcoming(task, &task->w.x, call->out[MN_X], tiles.first),
        call->in[MN_DY] ? upcoming(task, &task->w.y, call->in[MN_DY], next)
                        : upcoming(task, &task->w.y, call->out[MN_Y], tiles.first),
    };
    block.is_large = task->plan->is_large;
    for (int plane = 0; plane < task->plan->planes; plane++) {
        for (size_t i = 0; i < MN_COUNT(parts); i++)
            for (int64_t at = 0; at < parts[i].floats_per_plane; at += MN_LINE_FLOATS)
                mn_prefetch(parts[i].start, plane * parts[i].floats_per_plane + at);
        mn_multiply_block(&block);
        block.a += a_stride, block.b += b_stride, block.c += c_stride;
    }
}

/* Multiplies the planes of one side by W's, into those of the other. */
static void apply_weights(const struct task *task, struct mn_tile_range tiles,
                          const struct mn_winograd_side *from, const float *in,
                          const struct mn_winograd_side *to, float *out) {
    struct mn_block block = {.m = tiles.count,
                             .n = mn_whole_vectors(to->channels),
                             .k = from->channels,
                             .a = in,
                             .rows = task->plan->by_tile,
                             .steps = task->plan->by_channel,
                             .b = task->weights,
                             .c = out,
                             .c_stride = to->tile_stride};
    multiply_planes(task, tiles, block, from->plane_stride, task->w.weight_plane_stride,
                    to->plane_stride);
}

/* Moves to the next block of the share; start with a count of 0. */
static bool next_block(const struct plan *plan, struct mn_tile_range *block, int64_t end) {
    block->first += block->count;
    block->count = MN_MIN(plan->block_tiles, end - block->first);
    return block->count > 0;
}

static struct mn_kernel_matrix inputs_by_outputs(const struct task *task) {
    int64_t inputs = task->w.x.channels, taps = task->plan->taps;
    return (struct mn_kernel_matrix){inputs, task->w.y.channels, taps, inputs * taps};
}

struct group {
    const struct mn_call *call;
    int index;
};

static struct task task_of(const struct group *group, int part) {
    const struct mn_call *call = group->call;
    const struct plan *plan = call->state;
    float *own = (float *)call->workspace + plan->shared_floats + part * plan->part_floats;
    struct task task = {call,
                        plan,
                        plan->geometry,
                        .weights = plan->shared_floats ? call->workspace : own + plan->own_weights,
                        .x_planes = own + plan->x_planes,
                        .y_planes = own + plan->y_planes,
                        .sums = own + plan->sums,
                        .x_first = group->index * plan->geometry.x.channels,
                        .y_first = group->index * plan->geometry.y.channels};
    task.w_first = task.y_first * task.w.x.channels * plan->taps;
    task.w.zeros = own + plan->lines;
    task.w.discard = task.w.zeros + plan->line_floats;
    return task;
}

/* For a share that reads or writes images. */
static struct task begin_task(const struct group *group, int part) {
    struct task task = task_of(group, part);
    memset(task.w.zeros, 0, 2 * task.plan->line_floats * sizeof(float));
    return task;
}

static void transform_weights(const void *group, struct mn_share rows) {
    struct task task = task_of(group, 0);
    struct mn_kernel_matrix m = inputs_by_outputs(&task);
    if (task.call->op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT)
        m = (struct mn_kernel_matrix){m.n, m.k, m.n_stride, m.k_stride};
    task.plan->transforms->read_w(&task.w, m, rows, task.call->in[MN_W] + task.w_first,
                                  task.weights);
}

static void forward(const void *group, struct mn_share share) {
    const struct task own = begin_task(group, share.thread), *task = &own;
    const struct mn_call *call = task->call;
    const struct mn_winograd_transforms *transforms = task->plan->transforms;
    const struct mn_winograd *w = &task->w;
    const float *bias = call->in[MN_BIAS] ? call->in[MN_BIAS] + task->y_first : NULL;
    for (struct mn_tile_range block = {share.first, 0};
         next_block(task->plan, &block, share.end);) {
        transforms->read_x(w, block, call->in[MN_X] + task->x_first, task->x_planes);
        apply_weights(task, block, &w->x, task->x_planes, &w->y, task->y_planes);
        transforms->write_y(w, block, task->y_planes, bias, call->out[MN_Y] + task->y_first);
        mn_winograd_settle_blanks(w, transforms->size, block, call->in[MN_X] + task->x_first, bias,
                                  call->out[MN_Y] + task->y_first);
    }
}

/* Patches overlap, so a share is whole samples. Each is cleared just before it is first added to.
 */
static void data_gradient(const void *group, struct mn_share share) {
    const struct task own = begin_task(group, share.thread), *task = &own;
    const struct mn_call *call = task->call;
    const struct mn_winograd_transforms *transforms = task->plan->transforms;
    const struct mn_winograd *w = &task->w;
    int64_t tiles = (int64_t)w->down * w->across,
            size = w->x.pixel_stride * w->x.height * w->x.width;
    int64_t cleared = call->op->accumulate || task->x_first ? share.end : share.first;
    for (struct mn_tile_range block = {share.first * tiles, 0};
         next_block(task->plan, &block, share.end * tiles);) {
        transforms->read_y(w, block, call->in[MN_DY] + task->y_first, task->y_planes, NULL);
        apply_weights(task, block, &w->y, task->y_planes, &w->x, task->x_planes);
        for (; cleared * tiles < block.first + block.count; cleared++)
            memset(call->out[MN_X] + cleared * size, 0, size * sizeof(float));
        transforms->add_to_x(w, block, task->x_planes, call->out[MN_X] + task->x_first);
    }
}

static void weight_gradient(const void *group, struct mn_share share) {
    const struct task own = begin_task(group, share.index), *task = &own;
    const struct mn_call *call = task->call;
    const struct plan *plan = task->plan;
    const struct mn_winograd *w = &task->w;
    struct mn_block product = {.m = w->x.channels,
                               .n = mn_whole_vectors(w->y.channels),
                               .a = task->x_planes,
                               .rows = plan->by_channel,
                               .steps = plan->by_tile,
                               .b = task->y_planes,
                               .b_stride = w->y.tile_stride,
                               .c = task->weights,
                               .c_stride = w->y.tile_stride};
    float *sums = call->out[MN_BIAS] ? memset(task->sums, 0, w->y.channels * sizeof *sums) : NULL;
    /* The padding of Y's planes is multiplied too, and leftovers there might be slow denormals. */
    if (w->y.channels % MN_LANES)
        memset(task->y_planes, 0, plan->planes * w->y.plane_stride * sizeof(float));
    for (struct mn_tile_range block = {share.first, 0}; next_block(plan, &block, share.end);) {
        plan->transforms->read_x(w, block, call->in[MN_X] + task->x_first, task->x_planes);
        plan->transforms->read_y(w, block, call->in[MN_DY] + task->y_first, task->y_planes, sums);
        product.k = block.count;
        multiply_planes(task, block, product, w->x.plane_stride, w->y.plane_stride,
                        w->weight_plane_stride);
        product.accumulate = true;
    }
}

static void gather_gradients(const void *group, struct mn_share rows) {
    struct task first = task_of(group, 0);
    const struct plan *plan = first.plan;
    float *bias = rows.index == 0 ? first.call->out[MN_BIAS] : NULL;
    plan->transforms->write_w(&first.w, inputs_by_outputs(&first), rows, first.weights,
                              plan->shares, plan->part_floats,
                              first.call->out[MN_W] + first.w_first);
    for (int64_t c = 0; bias && c < first.w.y.channels; c++)
        bias[first.y_first + c] =
            mn_total_of_shares(first.sums + c, plan->part_floats, plan->shares);
}

static void run(const struct mn_call *call) {
    const struct plan *plan = call->state;
    const struct mn_winograd *w = &plan->geometry;
    int weight_shares = mn_shares_for(call->threads, plan->planes * w->weight_plane_stride);
    for (struct group group = {call, 0}; group.index < call->op->stencil.groups; group.index++) {
        if (call->op->kind == MN_OP_CONVOLUTION) {
            mn_thread_pool_divide(call->thread_pool, w->x.channels, weight_shares,
                                  transform_weights, &group);
            mn_thread_pool_divide(call->thread_pool, plan->tiles, plan->shares, forward, &group);
        } else if (call->op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT) {
            mn_thread_pool_divide(call->thread_pool, w->y.channels, weight_shares,
                                  transform_weights, &group);
            mn_thread_pool_divide(call->thread_pool, plan->samples, plan->shares, data_gradient,
                                  &group);
        } else {
            mn_thread_pool_divide(call->thread_pool, plan->tiles, plan->shares, weight_gradient,
                                  &group);
            mn_thread_pool_divide(call->thread_pool, w->x.channels, weight_shares, gather_gradients,
                                  &group);
        }
    }
}

static void release(void *state) {
    struct plan *plan = state;
    free(plan->by_channel);
    free(plan->by_tile);
    free(plan);
}

static struct mn_winograd_side side_of(const struct mn_shape *shape, int groups) {
    int64_t channels = shape->dims[1] / groups, padded = mn_whole_vectors(channels);
    return (struct mn_winograd_side){.height = (int)shape->dims[2],
                                     .width = (int)shape->dims[3],
                                     .channels = channels,
                                     .pixel_stride = shape->dims[1],
                                     .tile_stride =
                                         padded > 64 ? mn_spread_stride(padded) : padded};
}

/* Fills in the geometry, and returns whether the method suits it. */
static bool measure(const struct mn_op *op, struct plan *plan) {
    const struct mn_stencil *stencil = &op->stencil;
    struct mn_convolution_shapes shapes = mn_convolution_shapes(op);
    int side = stencil->kernel[0];
    if (shapes.x->rank != 4 || (side != 3 && side != 5) || stencil->kernel[1] != side) return false;
    for (int i = 0; i < 2; i++)
        if (stencil->stride[i] != 1 || stencil->dilation[i] != 1) return false;
    struct mn_winograd *w = &plan->geometry;
    *w = (struct mn_winograd){side_of(shapes.x, stencil->groups),
                              side_of(shapes.y, stencil->groups), .relu = op->relu};
    w->x.top = stencil->pad[0], w->x.left = stencil->pad[1];
    w->down = (w->y.height + MN_TILE_SIDE - 1) / MN_TILE_SIDE;
    w->across = (w->y.width + MN_TILE_SIDE - 1) / MN_TILE_SIDE;
    w->weight_plane_stride = mn_spread_stride(op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT
                                                  ? w->y.channels * w->x.tile_stride
                                                  : w->x.channels * w->y.tile_stride);
    plan->transforms = side == 3 ? &mn_winograd_six : &mn_winograd_eight;
    plan->planes = plan->transforms->size * plan->transforms->size;
    plan->taps = (int64_t)side * side;
    plan->samples = shapes.x->dims[0];
    plan->tiles = plan->samples * w->down * w->across;
    int64_t direct_products = plan->samples * w->y.height * w->y.width * plan->taps;
    return MN_MIN(w->x.channels, w->y.channels) >= LEAST_CHANNELS && plan->tiles >= LEAST_TILES &&
           3 * plan->tiles * plan->planes <= 2 * direct_products &&
           plan->planes * w->weight_plane_stride <= MOST_WEIGHT_BYTES / (int64_t)sizeof(float);
}

/* More shares even out the threads' work, but each ends in a partial block, and for the weight
 * gradient has a copy of W's planes. */
static int share_count(const struct mn_op *op, int threads, const struct plan *plan) {
    int64_t weight_bytes =
        plan->planes * plan->geometry.weight_plane_stride * (int64_t)sizeof(float);
    int64_t shares = threads;
    if (op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT)
        shares = MN_MIN(shares, MOST_WEIGHT_BYTES / weight_bytes);
    else if (threads > 1)
        shares *= MN_MIN(1 + plan->tiles / (3 * plan->block_tiles * threads), MN_SHARES_PER_THREAD);
    return (int)MN_MIN(shares, plan->tiles);
}

/* A block fits the second-level cache, unless W's planes do not: every block reads all of those, so
 * it then grows with them. Blocks are multiples of the rows of the product's tiles. */
static void lay_out(const struct mn_op *op, int threads, struct plan *plan) {
    struct mn_winograd *w = &plan->geometry;
    bool writes_weights = op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT;
    int64_t weight_floats = plan->planes * w->weight_plane_stride;
    plan->is_large = weight_floats > 2 * BLOCK_BYTES / (int64_t)sizeof(float);
    int64_t tile_floats = plan->planes * (w->x.tile_stride + w->y.tile_stride);
    int64_t block_floats =
        MN_MAX(BLOCK_BYTES / (int64_t)sizeof(float), weight_floats * (writes_weights ? 2 : 1));
    plan->block_tiles = MN_MIN((block_floats / tile_floats + 11) / 12 * 12, MOST_BLOCK_TILES);
    plan->shares = share_count(op, threads, plan);
    plan->block_tiles =
        MN_MIN(MN_MAX(plan->block_tiles, 12), (plan->tiles + plan->shares - 1) / plan->shares);
    w->x.plane_stride = mn_spread_stride(plan->block_tiles * w->x.tile_stride);
    w->y.plane_stride = mn_spread_stride(plan->block_tiles * w->y.tile_stride);
    plan->line_floats = MN_MAX(w->x.width * w->x.pixel_stride, w->y.width * w->y.pixel_stride);
    plan->own_weights =
        mn_reserve(writes_weights ? &plan->part_floats : &plan->shared_floats, weight_floats);
    plan->x_planes = mn_reserve(&plan->part_floats, plan->planes * w->x.plane_stride);
    plan->y_planes = mn_reserve(&plan->part_floats, plan->planes * w->y.plane_stride);
    plan->lines = mn_reserve(&plan->part_floats, 2 * plan->line_floats);
    plan->sums = mn_reserve(&plan->part_floats, w->y.channels);
}

static int32_t *multiples(int64_t count, int64_t stride) {
    int32_t *table = mn_alloc(count, sizeof *table);
    for (int64_t i = 0; i < count; i++) table[i] = (int32_t)(i * stride);
    return table;
}

bool MN_FOR_ISA(mn_choose_winograd)(const struct mn_op *op, int threads, struct mn_kernel *kernel) {
    struct plan plan = {0};
    if (!measure(op, &plan)) return false;
    lay_out(op, threads, &plan);
    const struct mn_winograd_side *left =
        op->kind == MN_OP_CONVOLUTION_DATA_GRADIENT ? &plan.geometry.y : &plan.geometry.x;
    plan.by_channel = multiples(left->channels, 1);
    plan.by_tile = multiples(plan.block_tiles, left->tile_stride);
    int parts = op->kind == MN_OP_CONVOLUTION_WEIGHT_GRADIENT ? plan.shares : threads;
    size_t floats = plan.shared_floats + parts * plan.part_floats;
    *kernel = (struct mn_kernel){run, mn_copy_bytes(&plan, sizeof plan), release,
                                 .workspace_bytes = floats * sizeof(float)};
    return true;
}
