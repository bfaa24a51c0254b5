/* sweep.h: measures every engine at every concurrency.
 *
 * Only one child server runs at a time, so each has the whole machine. Each repeat restarts the
 * engines, in the reverse order of the previous repeat, to cancel drift in the machine's speed. */
#pragma once
#include "bench/serving/benchmark_case.h"

typedef struct {
    VEC(engine_under_test) engines;
    VEC(benchmark_case) cases; /* [engine][concurrency] */
    shared_settings shared;
    string_list notes; /* caveats printed with the results */
    bool interrupted;
} sweep;

/* Returns false only if nothing could be measured; failed cases and an interrupt are recorded in
 * *out. The caller frees *out, also on failure. */
bool sweep_run(const sweep_settings *settings, sweep *out, error_msg *err);
void sweep_free(sweep *s);

/* Adds a note, unless it is a duplicate. */
[[gnu::format(printf, 2, 3)]] void sweep_add_note(sweep *s, const char *format, ...);
/* Returns the same engine's target-only case if `c` is speculative, otherwise nullptr. */
const benchmark_case *sweep_find_baseline(const sweep *s, const benchmark_case *c);
/* Fills `out` with the gallop cases to compare with another engine's case `c`, and returns their
 * count. That is the case in the same mode, or every measured mode if that case is missing or the
 * engine's mode is unknown. */
size_t sweep_find_comparisons(const sweep *s, const benchmark_case *c,
                              const benchmark_case *out[2]);
