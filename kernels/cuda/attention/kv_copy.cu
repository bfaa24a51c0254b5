/* kv_copy.cu: copies KV cache entries between slots. */
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/common.cuh"

constexpr int COPY_THREADS = 128, COPIES_PER_ITERATION = 8;

/* Each thread owns one word of every slot of a plane, so the copies stay ordered without
 * synchronization. It loads COPIES_PER_ITERATION values before storing any, and forwards a value in
 * registers when one copy's destination is a later copy's source. */
template <class Word> KERNEL kv_copy_kernel(ARGS(cuda_kv_copy_args) args) {
    pdl_launch_dependents_and_wait();
    int word_count = args.slot_bytes / (int)sizeof(Word),
        kv_copy_count = args.device_batch->kv_copy_count;
    int index = (int)blockIdx.x * COPY_THREADS + thread_index();
    if (index >= args.plane_count * word_count) return;
    Word *words = (Word *)args.values +
                  (size_t)(index / word_count) * args.slot_count * word_count + index % word_count;
    for (int first = 0; first < kv_copy_count; first += COPIES_PER_ITERATION) {
        kv_copy copies[COPIES_PER_ITERATION];
        Word values[COPIES_PER_ITERATION];
#pragma unroll
        for (int i = 0; i < COPIES_PER_ITERATION; i++) {
            copies[i] = batch_get_kv_copies(args.device_batch)[min(first + i, kv_copy_count - 1)];
            values[i] = words[(size_t)copies[i].source_slot * word_count];
        }
#pragma unroll
        for (int i = 0; i < COPIES_PER_ITERATION; i++) {
#pragma unroll
            for (int earlier = 0; earlier < i; earlier++) {
                if (copies[earlier].destination_slot == copies[i].source_slot)
                    values[i] = values[earlier];
            }
            if (first + i < kv_copy_count)
                words[(size_t)copies[i].destination_slot * word_count] = values[i];
        }
    }
}

void cuda_launch_kv_copy(cuda_stream *stream, const cuda_kv_copy_args *args) {
    bool is_vectorized = args->slot_bytes % 16 == 0;
    int word_count = args->plane_count * (args->slot_bytes / (is_vectorized ? 16 : 4));
    launch(stream, "kv_copy", is_vectorized ? kv_copy_kernel<uint4> : kv_copy_kernel<uint32_t>,
           {dim3(ceil_div(word_count, COPY_THREADS)), COPY_THREADS, 0}, *args);
}
