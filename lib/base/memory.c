#include "lib/base/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static _Thread_local jmp_buf *memory_trap;

jmp_buf *mn_set_memory_trap(jmp_buf *trap) {
    jmp_buf *before = memory_trap;
    memory_trap = trap;
    return before;
}

void mn_out_of_memory(void) {
    if (memory_trap) longjmp(*memory_trap, 1);
    abort();
}

void *mn_alloc(size_t count, size_t item_bytes) {
    void *items = calloc(count ? count : 1, item_bytes);
    if (!items) mn_out_of_memory();
    return items;
}

void *mn_resize(void *items, size_t count, size_t item_bytes) {
    items = reallocarray(items, count ? count : 1, item_bytes);
    if (!items) mn_out_of_memory();
    return items;
}

void *mn_copy_bytes(const void *bytes, size_t count) {
    void *copy = mn_resize(NULL, count, 1);
    return count ? memcpy(copy, bytes, count) : copy;
}

void *mn_pages_new(size_t bytes, const char *purpose, struct mn_error *err) {
    void *pages =
        mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
        mn_error_set(err, MN_ENOMEM, "out of memory: %.1f MB for %s", (double)bytes / 1e6, purpose);
        return NULL;
    }
    madvise(pages, bytes, MADV_HUGEPAGE);
    return pages;
}

void mn_pages_free(void *pages, size_t bytes) {
    if (pages) munmap(pages, bytes ? bytes : 1);
}
