/* blas.h: cuBLAS, for measuring peak GEMM throughput. It is loaded at run time, so the program
 * starts without it. */
#pragma once
#include "kernels/cuda/launch.h"

typedef struct cuda_blas cuda_blas;

/* Opens a CUDA toolkit library from the dynamic loader's search path, or else from the toolkit used
 * for the build. Returns nullptr and sets *err if neither has it. The library is never closed. */
void *cuda_open_library(const char *file, error_msg *err);

/* Creates a handle on `stream` that uses the device memory `workspace`. Returns nullptr if the
 * library cannot be loaded (setting *load_error) or if the stream has failed. */
cuda_blas *cuda_blas_create(cuda_stream *stream, void *workspace, size_t byte_count,
                            error_msg *load_error);
void cuda_blas_destroy(cuda_blas *blas); /* Accepts nullptr. */

/* out = x * transpose(w). All three are [size][size] BF16, on the device. */
void cuda_blas_gemm(cuda_blas *blas, const uint16_t *w, const uint16_t *x, uint16_t *out,
                    int32_t size);
