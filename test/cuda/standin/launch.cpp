/* Runs our own kernels, compiled from the same source for the host. The module registers each by
 * name, as it does with the real runtime. A block's threads are fibres if they meet at barriers. */
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "standin.hpp"

static uint3 threadIdx, blockIdx;
static dim3 gridDim;
static void __syncthreads();

#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __grid_constant__

#include "kernels/cuda/kernels.cu"

using namespace standin;

namespace {

struct kernel {
    const char *name;
    std::function<void()> (*bind)(const void *args); /* copies them, as a launch does */
};

#define STANDIN_KERNEL(name, arguments)                                                            \
    {"mn_" #name "_kernel", [](const void *args) -> std::function<void()> {                        \
         return [copy = *(const arguments *)args] { mn_##name##_kernel(copy); };                   \
     }},
const kernel kernels[] = {MN_KERNELS(STANDIN_KERNEL)};

std::map<const void *, const kernel *> registered;

/* Switching uses the compiler's own jumps: swapcontext makes a system call each time. `noipa` keeps
 * callers from assuming that any register survives. */
using jump = void *[5];

struct fibre {
    jump resume;
    bool is_started, is_at_barrier;
    ucontext_t start;
    char stack[32 << 10];
} fibres[MN_THREADS], *running;

jump scheduler;
const std::function<void()> *body;

[[gnu::noipa, noreturn]] void go_to(jump target) {
    __builtin_longjmp(target, 1);
}

[[gnu::noipa]] void yield(bool is_at_barrier) {
    running->is_at_barrier = is_at_barrier;
    if (!__builtin_setjmp(running->resume)) go_to(scheduler);
}

void fibre_main() {
    for (;; yield(false)) (*body)();
}

/* Runs a thread to its next barrier or its end, and returns whether it was a barrier. */
[[gnu::noipa]] bool advance(unsigned thread) {
    threadIdx.x = thread;
    running = &fibres[thread];
    if (!__builtin_setjmp(scheduler)) {
        if (running->is_started) go_to(running->resume);
        running->is_started = true;
        getcontext(&running->start);
        running->start.uc_stack = {running->stack, 0, sizeof running->stack};
        makecontext(&running->start, fibre_main, 0);
        setcontext(&running->start);
    }
    bool is_at_barrier = running->is_at_barrier;
    running = nullptr;
    return is_at_barrier;
}

void run_block(bool backwards) {
    auto thread = [&](unsigned turn) { return backwards ? MN_THREADS - 1 - turn : turn; };
    bool is_at_barrier = advance(thread(0));
    if (!is_at_barrier) {
        for (unsigned turn = 1; turn < MN_THREADS; turn++) threadIdx.x = thread(turn), (*body)();
        return;
    }
    for (;; is_at_barrier = advance(thread(0))) {
        for (unsigned turn = 1; turn < MN_THREADS; turn++)
            if (advance(thread(turn)) != is_at_barrier) die("only some threads reach a barrier");
        if (!is_at_barrier) return;
    }
}

void run_grid(dim3 grid, const std::function<void()> &thread) {
    gridDim = grid;
    body = &thread;
    bool backwards = is_eager();
    for (size_t turn = 0, count = (size_t)grid.x * grid.y; turn < count; turn++) {
        size_t block = backwards ? count - 1 - turn : turn;
        blockIdx = {(unsigned)(block % grid.x), (unsigned)(block / grid.x), 0};
        run_block(backwards);
    }
}

/* Here, unlike on a GPU, a kernel can reach any host memory. This is the one that tries. */
void check_transfer(const mn_transfer_args &args) {
    for (const mn_transfer_piece *piece = args.pieces; piece < args.pieces + args.piece_count;
         piece++)
        for (const char *end : {piece->from, (const char *)piece->to})
            if (!is_device_memory(end, 4 * piece->words) &&
                !is_pinned_memory(end, 4 * piece->words))
                die("a transfer touches host memory that is not pinned");
}

} // namespace

static void __syncthreads() {
    if (!running) die("only some threads reach a barrier");
    yield(true);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **args, size_t,
                             cudaStream_t stream) {
    if (!registered.count(function)) return cudaErrorInvalidDeviceFunction;
    const kernel &chosen = *registered[function];
    trace(std::string("cudaLaunchKernel ") + chosen.name);
    if (grid.x < 1 || grid.x > INT32_MAX || grid.y < 1 || grid.y > 65535 || grid.z != 1 ||
        block.x != MN_THREADS || block.y != 1 || block.z != 1)
        return cudaErrorInvalidConfiguration;
    if (strcmp(chosen.name, "mn_transfer_kernel") == 0)
        queue(
            stream, [copy = *(const mn_transfer_args *)args[0]] { check_transfer(copy); }, 0);
    return queue(stream, [grid, thread = chosen.bind(args[0])] { run_grid(grid, thread); });
}

/* What the code that nvcc generates refers to. */
extern "C" {

void __cudaRegisterFunction(void **, const char *function, char *, const char *name, int, uint3 *,
                            uint3 *, dim3 *, dim3 *, int *) {
    for (const kernel &known : kernels)
        if (strcmp(known.name, name) == 0) registered[function] = &known;
}

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}

#define STANDIN_UNUSED(name)                                                                       \
    void name() {                                                                                  \
        die(#name " is not modelled");                                                             \
    }
STANDIN_UNUSED(__cudaInitModule)
STANDIN_UNUSED(__cudaGetKernel)
STANDIN_UNUSED(__cudaLaunchKernel)
STANDIN_UNUSED(__cudaPopCallConfiguration)
}
