/* bandwidth.h: the memory bandwidth kernel. */
#pragma once
#include "kernels/cuda/launch.h"

C_LINKAGE_BEGIN

/* Reads byte_count bytes (a multiple of 16) with minimal arithmetic, to measure memory
 * bandwidth. */
void cuda_launch_bandwidth_read(cuda_stream *stream, void *bytes, size_t byte_count);

C_LINKAGE_END
