/* bandwidth.cu: a read-only kernel that measures device memory bandwidth. */
#include "kernels/cuda/common.cuh"
#include "kernels/cuda/runtime/bandwidth.h"

constexpr int READ_THREADS = 512;

struct read_args {
    uint4 *words;
    size_t word_count;
};

KERNEL __launch_bounds__(READ_THREADS) bandwidth_read_kernel(ARGS(read_args) args) {
    pdl_launch_dependents_and_wait();
    uint32_t checksum = 0;
    size_t stride = (size_t)gridDim.x * READ_THREADS;
#pragma unroll 8
    for (size_t i = blockIdx.x * READ_THREADS + threadIdx.x; i < args.word_count; i += stride) {
        uint4 word = __ldcg(args.words + i);
        checksum ^= word.x ^ word.y ^ word.z ^ word.w;
    }
    if (checksum == 0x5eed5eed)
        args.words->x = checksum; /* Prevents dead-code elimination of the loads. */
}

void cuda_launch_bandwidth_read(cuda_stream *stream, void *bytes, size_t byte_count) {
    launch(stream, "bandwidth_read", bandwidth_read_kernel,
           {dim3(2 * stream->sm_count), READ_THREADS, 0},
           read_args{(uint4 *)bytes, byte_count / 16});
}
