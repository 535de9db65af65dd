/* Device memory starts as NaN, ends at a guard page, and faults unless queued work is running. */
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "standin.hpp"

namespace standin {

struct allocation {
    size_t bytes;
    char *pages = nullptr; /* a mapping of ours, if it has one */
    size_t page_bytes = 0;
    char *for_kernels = nullptr; /* the address of pinned memory */
};

using allocations = std::map<const char *, allocation>;
static allocations device_memory, pinned_memory;
static size_t used_bytes;
static const char poison = (char)0xff;

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

static size_t guard_bytes() {
    return (size_t)sysconf(_SC_PAGESIZE);
}

static size_t total_bytes() {
    std::string limit = setting("MEMORY_MB");
    return limit.empty() ? current_gpu().memory_mb << 20 : std::stoul(limit) * 1000000;
}

static bool contains(const allocations &all, const void *start, size_t bytes) {
    auto after = all.upper_bound((const char *)start);
    if (after == all.begin()) return false;
    --after;
    return (const char *)start + bytes <= after->first + after->second.bytes;
}

bool is_device_memory(const void *start, size_t bytes) {
    return contains(device_memory, start, bytes);
}

bool is_pinned_memory(const void *start, size_t bytes) {
    return std::any_of(pinned_memory.begin(), pinned_memory.end(), [=](const auto &entry) {
        const allocation &block = entry.second;
        return start >= block.for_kernels &&
               (const char *)start + bytes <= block.for_kernels + block.bytes;
    });
}

/* CUDA pins pages, not addresses: what is mapped over them later, the GPU does not see. Only shared
 * memory can be given a second address to show that. */
static allocation pin(char *start, size_t bytes) {
    size_t offset = (uintptr_t)start % guard_bytes(), page_bytes = offset + bytes;
    char *pages = (char *)mremap(start - offset, 0, page_bytes, MREMAP_MAYMOVE);
    if (pages == MAP_FAILED) return {bytes, nullptr, 0, start};
    return {bytes, pages, page_bytes, pages + offset};
}

void require_device_memory(const void *start, size_t bytes, const std::string &what) {
    if (!is_device_memory(start, bytes)) die(what + " does not lie in one device allocation");
}

void open_device_memory(bool is_open) {
    if (is_dry()) return;
    for (const auto &[start, block] : device_memory)
        mprotect(block.pages, block.page_bytes, is_open ? PROT_READ | PROT_WRITE : PROT_NONE);
}

} // namespace standin

using namespace standin;

cudaError_t cudaMalloc(void **out, size_t bytes) {
    STANDIN_CALL();
    if (cudaError_t status = forbid_in_capture()) return status;
    if (used_bytes + bytes > total_bytes()) return cudaErrorMemoryAllocation;
    size_t page_bytes = round_up(bytes, guard_bytes());
    char *pages = (char *)mmap(nullptr, page_bytes + guard_bytes(), PROT_NONE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
    if (!is_dry()) {
        /* Only the ends of a large block: it is a workspace, of which little is ever touched. */
        size_t end_bytes = std::min<size_t>(page_bytes, 1 << 20);
        mprotect(pages, page_bytes, PROT_READ | PROT_WRITE);
        memset(pages, poison, end_bytes);
        memset(pages + page_bytes - end_bytes, poison, end_bytes);
        mprotect(pages, page_bytes, PROT_NONE);
    }
    *out = pages + page_bytes - round_up(bytes, 256);
    device_memory[(char *)*out] = {bytes, pages, page_bytes};
    used_bytes += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    STANDIN_CALL();
    if (cudaError_t status = forbid_in_capture()) return status;
    if (!start) return cudaSuccess;
    cudaError_t status = finish_everything();
    if (!device_memory.count((char *)start)) die("cudaFree of what was not allocated");
    allocation block = device_memory[(char *)start];
    mprotect(block.pages, block.page_bytes, PROT_READ);
    if (!is_dry() && !std::all_of((char *)start + block.bytes, block.pages + block.page_bytes,
                                  [](char byte) { return byte == poison; }))
        die("something wrote past the end of a device allocation");
    munmap(block.pages, block.page_bytes + guard_bytes());
    device_memory.erase((char *)start);
    used_bytes -= block.bytes;
    return status;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *all_bytes) {
    *all_bytes = total_bytes();
    *free_bytes = total_bytes() - used_bytes;
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned) {
    STANDIN_CALL();
    if (cudaError_t status = forbid_in_capture()) return status;
    *out = memset(aligned_alloc(256, round_up(bytes, 256)), poison, bytes);
    pinned_memory[(char *)*out] = {bytes, nullptr, 0, (char *)*out};
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned) {
    STANDIN_CALL();
    if (cudaError_t status = forbid_in_capture()) return status;
    if (refuses("pinning")) return cudaErrorNotSupported;
    for (const auto &[other, block] : pinned_memory)
        if (other < (char *)start + bytes && start < other + block.bytes)
            return cudaErrorHostMemoryAlreadyRegistered;
    pinned_memory[(char *)start] = pin((char *)start, bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    STANDIN_CALL();
    cudaError_t status = finish_everything();
    auto pinned = pinned_memory.extract((char *)start);
    if (!pinned) die("unpinning what is not pinned");
    if (pinned.mapped().pages) munmap(pinned.mapped().pages, pinned.mapped().page_bytes);
    return status;
}

cudaError_t cudaFreeHost(void *start) {
    cudaError_t status = cudaHostUnregister(start);
    free(start);
    return status;
}

cudaError_t cudaHostGetDevicePointer(void **out, void *start, unsigned) {
    if (!contains(pinned_memory, start, 1)) return cudaErrorInvalidValue;
    const auto &[first, block] = *--pinned_memory.upper_bound((char *)start);
    *out = block.for_kernels + ((char *)start - first);
    return cudaSuccess;
}

/* Pageable memory is read at once, and pinned memory when the copy runs. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    STANDIN_CALL();
    if (kind != cudaMemcpyHostToDevice) die("only copies to the device are modelled");
    if (!is_device_memory(to, bytes) || is_device_memory(from, 1)) return cudaErrorInvalidValue;
    if (contains(pinned_memory, from, bytes))
        return queue(stream, [=] { memcpy(to, from, bytes); });
    if (contains(pinned_memory, from, 1)) return cudaErrorInvalidValue;
    if (cudaError_t status = forbid_in_capture()) return status;
    return queue(stream, [to, copy = std::string((const char *)from, bytes)] {
        memcpy(to, copy.data(), copy.size());
    });
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    STANDIN_CALL();
    if (!is_device_memory(to, bytes)) return cudaErrorInvalidValue;
    return queue(stream, [=] { memset(to, value, bytes); });
}
