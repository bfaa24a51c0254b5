#include "kernels/cpu/memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

void *cpu_map_memory(size_t byte_count, error_msg *err) {
    void *memory = mmap(nullptr, byte_count, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        error_format(err, "cannot reserve %zu MiB of memory: %s", byte_count >> 20,
                     strerror(errno));
        return nullptr;
    }
    madvise(memory, byte_count, MADV_HUGEPAGE);
    return memory;
}

void cpu_unmap_memory(void *memory, size_t byte_count) {
    if (memory) munmap(memory, byte_count);
}
