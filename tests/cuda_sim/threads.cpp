/* threads.cpp: runs a kernel's threads as fibers on one host thread.
 *
 * Each fiber runs as far as it can before the next starts: a lane to the next warp-collective
 * operation, a warp to the next block barrier. A missing barrier therefore causes a wrong result in
 * forward or in reversed order. Blocks run sequentially; a block that spin-waits is suspended until
 * the other blocks of its grid row have run. */
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstring>
#include <vector>

#include "tests/cuda_sim/machine.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace sim {
namespace {

using boost::context::fiber;

constexpr int MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

struct pending_copy {
    void *to;
    int byte_count, group;
    uint8_t bytes[16];
};

struct thread {
    fiber context;
    bool has_exited, has_waited, has_exited_early, may_read_before_pdl_wait;
    int group_count;
    std::vector<pending_copy> copies;
};

constexpr int HOST = MAX_THREADS, MAX_POLLING_BLOCKS = 8;

struct block_state {
    thread threads[MAX_THREADS + 1]; /* The last entry is the host context. */
    uint3 index;
    int alive_count, current = HOST, previous, resume_thread;
    bool is_polling;
    uint8_t *shared;
};

/* Never destroyed, because destruction would unwind the fibers. */
block_state *const blocks = new (std::nothrow) block_state[MAX_POLLING_BLOCKS];
block_state *block;

struct {
    const grid *g;
    int thread_count, direction;
    warp_operation *operation;
    int arrived_lane_count;
    void *lane_arguments[32];
} kernel;

thread &this_thread() {
    return block->threads[block->current];
}

void switch_to(int next) {
    if (next == block->current) return;
    block->previous = block->current;
    block->current = next;
    threadIdx.x = next;
    fiber from = std::move(this_thread().context).resume();
    block->threads[block->previous].context = std::move(from);
}

void yield_to_next_thread() {
    int next = block->current, last_lane = kernel.direction > 0 ? 31 : 0;
    bool yields_to_host = false;
    do {
        if (next % 32 == last_lane && kernel.arrived_lane_count) {
            if (kernel.arrived_lane_count < 32)
                fail("only some of a warp's lanes reached a warp operation");
            kernel.operation(kernel.lane_arguments);
            kernel.arrived_lane_count = 0;
            next -= 32 * kernel.direction;
        }
        next += kernel.direction;
        if (next < 0 || next >= kernel.thread_count) {
            next -= kernel.direction * kernel.thread_count;
            yields_to_host = block->is_polling;
        }
    } while (block->alive_count && block->threads[next].has_exited);
    block->resume_thread = next;
    switch_to(block->alive_count && !yields_to_host ? next : HOST);
}

fiber run_threads(fiber &&from) {
    block->threads[block->previous].context = std::move(from);
    for (thread &self = this_thread();;) {
        kernel.g->thread();
        if (!self.copies.empty()) fail("a thread exited with cp.async copies in flight");
        if (kernel.g->use_pdl && !self.has_waited && !self.has_exited_early) {
            fail("a thread exited without pdl_wait");
        }
        self.has_exited = true;
        block->alive_count--;
        yield_to_next_thread();
    }
}

/* Returns false if the block is spin-waiting instead of finished. */
bool resume_block(block_state *state) {
    block = state;
    block->is_polling = false;
    blockIdx = block->index;
    switch_to(block->resume_thread);
    if (!block->alive_count) free(block->shared);
    return !block->alive_count;
}

bool start_block(block_state *state, uint3 index) {
    size_t byte_count = kernel.g->shared_bytes;
    if (posix_memalign((void **)&state->shared, 1024, byte_count)) fail("out of memory");
    memset(state->shared, 0xff, byte_count); /* NaN in every format */
    for (int i = 0; i < kernel.thread_count; i++) {
        thread &t = state->threads[i];
        t.has_exited = t.has_waited = t.has_exited_early = t.may_read_before_pdl_wait = false;
        if (t.context) continue;
        /* Varying the stack size spreads the stacks over cache sets. */
        boost::context::fixedsize_stack stack(STACK_BYTES + 768 * (size_t)(i % 32));
        t.context = fiber(std::allocator_arg, stack, run_threads);
    }
    state->index = index;
    state->alive_count = kernel.thread_count;
    state->resume_thread = kernel.direction > 0 ? 0 : kernel.thread_count - 1;
    return resume_block(state);
}

void run_grid_row(uint32_t y, uint32_t z) {
    int polling_count = 0;
    for (uint32_t i = 0; i < gridDim.x; i++) {
        if (polling_count == MAX_POLLING_BLOCKS)
            fail("more than MAX_POLLING_BLOCKS blocks spin-wait concurrently");
        uint32_t x = kernel.g->is_reversed ? gridDim.x - 1 - i : i;
        polling_count += !start_block(&blocks[polling_count], {x, y, z});
    }
    for (int i = 0; i < polling_count; i++) {
        if (!resume_block(&blocks[i]))
            fail("a block spin-waits for data that no block in its grid row writes");
    }
}

} // namespace

void fail(const char *message) {
    fprintf(stderr, "CUDA simulator: %s (block %u,%u,%u, thread %u)\n", message, blockIdx.x,
            blockIdx.y, blockIdx.z, threadIdx.x);
    abort();
}

void run(const grid &g) {
    if (g.threads.y != 1 || g.threads.z != 1 || g.threads.x % 32) {
        fail("only blocks of whole warps in one dimension are simulated");
    }
    kernel.g = &g;
    kernel.thread_count = (int)g.threads.x;
    if (kernel.thread_count < 1 || kernel.thread_count > MAX_THREADS)
        fail("the block's thread count is outside [1, 1024]");
    kernel.direction = g.is_reversed ? -1 : 1;
    gridDim = g.blocks;
    blockDim = g.threads;
    uint32_t row_count = gridDim.y * gridDim.z;
    for (uint32_t i = 0; i < row_count; i++) {
        uint32_t row = g.is_reversed ? row_count - 1 - i : i;
        run_grid_row(row % gridDim.y, row / gridDim.y);
    }
}

uint8_t *get_shared_memory() {
    return block->shared;
}

void check_shared_address(const void *address, int byte_count) {
    size_t offset = (uintptr_t)address - (uintptr_t)block->shared;
    if (offset >= kernel.g->shared_bytes || offset + byte_count > kernel.g->shared_bytes) {
        fail("an address is outside shared memory");
    }
    if (offset & (byte_count - 1)) fail("an address in shared memory is misaligned");
}

void sync_block() {
    yield_to_next_thread();
}

void run_warp_operation(warp_operation *operation, void *lane_argument) {
    if (kernel.arrived_lane_count++ && operation != kernel.operation) {
        fail("a warp's lanes reached different warp operations");
    }
    kernel.operation = operation;
    kernel.lane_arguments[block->current % 32] = lane_argument;
    yield_to_next_thread();
}

void poll() {
    block->is_polling = true;
    yield_to_next_thread();
}

int get_architecture() {
    return kernel.g->architecture;
}

void allow_reads_before_pdl_wait() {
    this_thread().may_read_before_pdl_wait = true;
}

void pdl_exit_early() {
    this_thread().has_exited_early = true;
}

void pdl_wait() {
    this_thread().has_waited = true;
}

/* Poisons the destination with 0xff until the matching wait, so an early read sees neither the old
 * nor the new data. */
void cp_async(void *to, const void *from, const void *bytes, int byte_count) {
    thread &self = this_thread();
    check_shared_address(to, byte_count);
    if (from)
        record_read(from, byte_count,
                    kernel.g->use_pdl && !self.has_waited && !self.may_read_before_pdl_wait);
    pending_copy c = {to, byte_count, self.group_count, {}};
    for (int i = 0; i < byte_count; i += 4) { /* A variable size would call ASan's memcpy. */
        __builtin_memcpy(c.bytes + i, (const uint8_t *)bytes + i, 4);
        __builtin_memset((uint8_t *)to + i, 0xff, 4);
    }
    self.copies.push_back(c);
}

void cp_async_commit_group() {
    this_thread().group_count++;
}

void cp_async_wait_group(int pending_count) {
    thread &self = this_thread();
    auto c = self.copies.begin();
    for (; c != self.copies.end() && c->group < self.group_count - pending_count; c++) {
        __builtin_memcpy(c->to, c->bytes, 4);
        if (c->byte_count == 16) __builtin_memcpy(c->to, c->bytes, 16);
    }
    self.copies.erase(self.copies.begin(), c);
    if (self.copies.empty()) self.group_count = 0;
}

} // namespace sim
