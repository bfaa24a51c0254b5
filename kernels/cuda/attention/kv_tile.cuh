/* kv_tile.cuh: loads K and V of BLOCK_KV keys of one head from the paged KV cache into shared
 * memory. */
#pragma once
#include "kernels/cuda/dequantize.cuh"

/* A tile holds the K rows and then the V rows, in BF16 and swizzled. Int8 KV is first copied to a
 * staging buffer of half that size followed by the scales, and is dequantized from there into a
 * tile. */
template <int HEAD_DIM, int BLOCK_KV> struct kv_tile {
    static constexpr int ROW_BYTES = 2 * HEAD_DIM, V_OFFSET = BLOCK_KV * ROW_BYTES,
                         BYTES = 2 * V_OFFSET;
    static constexpr int SCALES_OFFSET = BYTES / 2, INT8_BYTES = SCALES_OFFSET + 2 * BLOCK_KV * 4;

    /* The byte offset of a lane's `key` and `chunk`, relative to the compile-time constants
     * first_key and first_chunk. Written so that most of it folds into the instruction's immediate
     * offset; a separate swizzle per address would use one register each. */
    DEVICE int get_offset(int key, int chunk, int first_key, int first_chunk) {
        return get_swizzled_offset(key, first_chunk % 8 + chunk, ROW_BYTES) +
               first_key * ROW_BYTES + first_chunk / 8 * 128;
    }

    /* All threads of the block must call it. get_slot(i) returns key i's slot, or -1 to zero-fill:
     * an unwritten slot may hold NaN, which a softmax probability of 0 would not cancel. */
    template <class GetSlot>
    DEVICE void copy_async(const cuda_kv_layer &kv, int head, uint8_t *destination,
                           GetSlot get_slot) {
        if (kv.scales) return copy_rows_async<true>(kv, head, destination, get_slot);
        copy_rows_async<false>(kv, head, destination, get_slot);
    }

    /* All threads of the block must call it, with a barrier before and after. */
    DEVICE void dequantize(const uint8_t *int8_buffer, uint8_t *tile) {
        for (int i = thread_index(); i < 2 * BLOCK_KV * HEAD_DIM / 8; i += (int)blockDim.x) {
            int row = i / (HEAD_DIM / 8);
            uint2 bytes = ((const uint2 *)int8_buffer)[i];
            float scale = ((const float *)(int8_buffer + SCALES_OFFSET))[row];
            uint32_t pairs[4];
            UNROLL_4(c) {
                uint32_t byte_pair = __byte_perm(bytes.x, bytes.y, 0x0100 + 0x0202 * c);
                float2 quantized = unpack_bf16(bytes_to_bf16(byte_pair, 0));
                pairs[c] = pack_bf16(quantized.x * scale, quantized.y * scale);
            }
            *(uint4 *)(tile + get_swizzled_offset(row, i % (HEAD_DIM / 8), ROW_BYTES)) =
                uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
        }
    }

  private:
    template <bool IS_INT8, class GetSlot>
    DEVICE void copy_rows_async(const cuda_kv_layer &kv, int head, uint8_t *destination,
                                GetSlot get_slot) {
        constexpr int SLOT_BYTES = IS_INT8 ? HEAD_DIM : ROW_BYTES, CHUNKS = SLOT_BYTES / 16;
        int chunk = thread_index() % CHUNKS;
        size_t k_index = (size_t)head * kv.slot_count,
               kv_stride = (size_t)kv.head_count * kv.slot_count;
#pragma unroll(HEAD_DIM > 128 ? 1 : 4)
        for (int key = thread_index() / CHUNKS; key < BLOCK_KV; key += (int)blockDim.x / CHUNKS) {
            int slot = get_slot(key);
#pragma unroll
            for (int is_v = 0; is_v < 2; is_v++) {
                size_t index = k_index + is_v * kv_stride + max(slot, 0);
                int row = is_v * BLOCK_KV + key;
                int offset = IS_INT8 ? row * HEAD_DIM + chunk * 16
                                     : get_swizzled_offset(row, chunk, ROW_BYTES);
                cp_async_16(destination + offset, kv.values + index * SLOT_BYTES + chunk * 16,
                            slot >= 0);
                if (!IS_INT8 || chunk != 0) continue;
                cp_async_4(destination + SCALES_OFFSET + 4 * row, kv.scales + index, slot >= 0);
            }
        }
    }
};
