#include "bench/datasets/shuffle.h"

#include "base/mem.h"

/* The Mersenne Twister, MT19937, advanced one word at a time. */
constexpr int WORD_COUNT = 624;
constexpr int MIDDLE_OFFSET = 397;

typedef struct {
    uint32_t words[WORD_COUNT];
    size_t index;
} mt19937;

static uint32_t xor_shift(uint32_t word) {
    return word ^ (word >> 30);
}

/* init_by_array, as Python calls it, with a one-word key. */
static void mt19937_seed(mt19937 *t, uint32_t seed) {
    uint32_t *w = t->words;
    w[0] = 19650218;
    for (uint32_t i = 1; i < WORD_COUNT; i++) w[i] = 1812433253u * xor_shift(w[i - 1]) + i;
    for (uint32_t step = 0; step < 2 * WORD_COUNT - 1; step++) {
        uint32_t i = 1 + step % (WORD_COUNT - 1);
        w[i] = step < WORD_COUNT ? (w[i] ^ xor_shift(w[i - 1]) * 1664525u) + seed
                                 : (w[i] ^ xor_shift(w[i - 1]) * 1566083941u) - i;
        if (i == WORD_COUNT - 1) w[0] = w[i];
    }
    w[0] = 0x80000000u;
    t->index = 0;
}

static uint32_t mt19937_next(mt19937 *t) {
    uint32_t *w = t->words;
    size_t i = t->index;
    t->index = (i + 1) % WORD_COUNT;
    uint32_t joined = (w[i] & 0x80000000u) | (w[t->index] & 0x7FFFFFFFu);
    uint32_t y = w[i] =
        w[(i + MIDDLE_OFFSET) % WORD_COUNT] ^ (joined >> 1) ^ (joined & 1 ? 0x9908B0DFu : 0);
    y ^= y >> 11;
    y ^= (y << 7) & 0x9D2C5680u;
    y ^= (y << 15) & 0xEFC60000u;
    return y ^ (y >> 18);
}

uint32_t *shuffle_like_python(uint32_t seed, uint32_t n) {
    mt19937 t;
    mt19937_seed(&t, seed);
    uint32_t *order = mem_alloc(n, sizeof *order);
    for (uint32_t i = 0; i < n; i++) order[i] = i;
    for (uint32_t remaining_count = n; remaining_count > 1; remaining_count--) {
        uint32_t swap_index;
        do swap_index = mt19937_next(&t) >> __builtin_clz(remaining_count);
        while (swap_index >= remaining_count);
        uint32_t swapped = order[swap_index];
        order[swap_index] = order[remaining_count - 1];
        order[remaining_count - 1] = swapped;
    }
    return order;
}
