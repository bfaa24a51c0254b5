/* portable.h: macros for functions that are compiled from one source for both the host and CUDA
 * devices. Such functions use only the common subset of C23 and C++20. */
#pragma once

#ifdef __CUDACC__
#define HOST_DEVICE static inline __host__ __device__
#else
#define HOST_DEVICE static inline
#endif

#ifdef __cplusplus
#define C_LINKAGE_BEGIN extern "C" {
#define C_LINKAGE_END }
#else
#define C_LINKAGE_BEGIN
#define C_LINKAGE_END
#endif
