/* machine.h: the simulator's internal interface, used by its source files and by the host
 * implementation of ptx.cuh. */
#pragma once
#include <cuda_runtime_api.h>
#include <functional>

#include "tests/cuda_sim/warp.h"

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace sim {

/* Aborts on a fault that would cause a hang or wrong results on a real device. */
[[noreturn]] void fail(const char *message);

/* runtime.cpp */
cudaError_t launch(const cudaLaunchConfig_t &config, const void *kernel, size_t argument_bytes,
                   std::function<void()> thread);
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
/* Whether these bytes lie within one allocation on the current device. */
bool is_on_device(const void *first, size_t byte_count);
/* Fault injection: true if GALLOP_SIM_FAIL is CALL:N and this is the N-th call of CALL in this
 * process. */
bool should_fail(const char *call);
void record_read(const void *from, int byte_count, bool is_before_pdl_wait);

/* threads.cpp: runs one block at a time, with one fiber per thread. */
struct grid {
    dim3 blocks, threads;
    size_t shared_bytes;
    int architecture;
    bool use_pdl, is_reversed;
    std::function<void()> thread;
};
void run(const grid &g);

uint8_t *get_shared_memory();
void sync_block();
/* Waits for all lanes of the warp, then runs `operation` once on all their arguments. */
void run_warp_operation(warp_operation *operation, void *lane_argument);
void poll();
int get_architecture();
void allow_reads_before_pdl_wait();
void pdl_exit_early();
void pdl_wait();
void cp_async(void *to, const void *from, const void *bytes, int byte_count);
void cp_async_commit_group();
void cp_async_wait_group(int pending_count);

/* The simulator's implementation of an NCCL function, or nullptr. */
void *find_nccl_symbol(const char *name);

} // namespace sim
