/* kv.h: the CPU backend's KV cache layout.
 *
 * Keys and values are integers with one scale per token and head. Integer addition is associative,
 * which gives batch invariance: a tree row gets the same bits as a committed row although its
 * ancestors are in other slots. 16-bit products also have twice the throughput of float32.
 *
 * The layout is [extent of EXTENT_SLOTS slots][layer][head][K, V][subtile] for every page size, so
 * only extents in use are touched, and consecutive pages are read sequentially. A subtile holds 16
 * slots: K as [dimension pair][slot][2] or V as [16 dimensions][slot pair][dimension][2], followed
 * by the slots' scales. */
#pragma once
#include <stddef.h>
#include <stdint.h>

constexpr int SUBTILE_SLOTS = 16;
constexpr int EXTENT_SLOTS = 128;
constexpr int MAX_HEAD_DIM = 256;
/* Softmax is computed per tile of this many positions, and the tiles are merged in order. */
constexpr int TILE_KEYS = 128;
/* A tile that contains tree rows extends to the tree's last row, up to 64 more slots. */
constexpr int MAX_SUBTILES = (TILE_KEYS + 64) / SUBTILE_SLOTS;
/* Quantized queries and keys have an L2 norm of at most KV_MAX_NORM, and quantized values a
 * magnitude of at most KV_MAX_VALUE, so that no dot product overflows int32. */
constexpr int KV_MAX_NORM = 46000;
constexpr int KV_MAX_VALUE = 2896;

typedef struct {
    int32_t layer_count, head_count, head_dim;
    bool is_8bit; /* int8 elements if true, otherwise int16 */
    uint8_t *data;
} cpu_kv;

static inline size_t cpu_kv_get_element_bytes(const cpu_kv *kv) {
    return kv->is_8bit ? 1 : 2;
}

static inline size_t cpu_kv_get_subtile_bytes(const cpu_kv *kv) {
    return SUBTILE_SLOTS * ((size_t)kv->head_dim * cpu_kv_get_element_bytes(kv) + sizeof(float));
}

/* Byte offset from a subtile of keys to the subtile of their values. */
static inline size_t cpu_kv_get_values_offset(const cpu_kv *kv) {
    return EXTENT_SLOTS / SUBTILE_SLOTS * cpu_kv_get_subtile_bytes(kv);
}

static inline uint8_t *cpu_kv_get_keys(const cpu_kv *kv, int32_t layer, int32_t head,
                                       uint32_t slot) {
    size_t index =
        ((size_t)(slot / EXTENT_SLOTS) * kv->layer_count + layer) * kv->head_count + head;
    return kv->data + index * 2 * cpu_kv_get_values_offset(kv) +
           slot % EXTENT_SLOTS / SUBTILE_SLOTS * cpu_kv_get_subtile_bytes(kv);
}

/* Index of dimension i of `slot` among a subtile's elements. */
static inline uint32_t cpu_kv_get_element_index(bool is_key, uint32_t slot, uint32_t i) {
    if (is_key) return (i / 2 * SUBTILE_SLOTS + slot % SUBTILE_SLOTS) * 2 + i % 2;
    return ((i / 16 * (SUBTILE_SLOTS / 2) + slot % SUBTILE_SLOTS / 2) * 16 + i % 16) * 2 + slot % 2;
}

static inline float *cpu_kv_get_scales(const cpu_kv *kv, const uint8_t *subtile) {
    return (float *)(subtile + cpu_kv_get_subtile_bytes(kv)) - SUBTILE_SLOTS;
}
