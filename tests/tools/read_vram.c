/* read_vram: prints the MiB on each GPU that the benchmark would report for this process. */
#include <stdio.h>
#include <unistd.h>

#include "bench/serving/memory.h"

int main(void) {
    memory_monitor watch = {.pid = getpid(), .on_gpu = true};
    memory_record_baseline(&watch);
    setenv("SERVER_STARTED", "1", 1);
    real_vec mib = {};
    memory_read(&watch, &mib);
    for (size_t i = 0; i < mib.n; i++) printf("%g\n", mib.items[i]);
    vec_free(&mib);
    vec_free(&watch.baseline_mib);
    return 0;
}
