#include "kernels/cuda/runtime/blas.h"

#include <cublas_v2.h>
#include <dlfcn.h>

#include "base/mem.h"

#define STRINGIFY(x) #x
#define EXPAND_AND_STRINGIFY(x) STRINGIFY(x)

/* cublas_v2.h defines some of these as macros for _v2 symbols, so names are expanded before
 * dlsym. */
#define BLAS_FUNCTIONS(X)                                                                          \
    X(cublasCreate)                                                                                \
    X(cublasDestroy)                                                                               \
    X(cublasSetStream)                                                                             \
    X(cublasSetWorkspace)                                                                          \
    X(cublasSetMathMode)                                                                           \
    X(cublasGemmEx)                                                                                \
    X(cublasGetStatusString)

struct cuda_blas {
    cuda_stream *stream;
    cublasHandle_t handle;
#define MEMBER(name) typeof(name) *name;
    BLAS_FUNCTIONS(MEMBER)
#undef MEMBER
};

void *cuda_open_library(const char *file, error_msg *err) {
    void *library = dlopen(file, RTLD_NOW);
    if (library) return library;
    error_format(err, "%s", dlerror());
    char *path = mem_format("%s/%s", GALLOP_CUDA_LIBRARY_DIR, file);
    library = dlopen(path, RTLD_NOW);
    free(path);
    return library;
}

static bool check_status(cuda_blas *blas, cublasStatus_t status, const char *operation) {
    cuda_stream *stream = blas->stream;
    if (status != CUBLAS_STATUS_SUCCESS && !stream->has_failed) {
        error_format(&stream->failure, "cuBLAS: %s: %s", operation,
                     blas->cublasGetStatusString(status));
        stream->has_failed = true;
    }
    return !stream->has_failed;
}

static bool load_symbols(cuda_blas *blas, error_msg *err) {
    void *library = cuda_open_library("libcublas.so." EXPAND_AND_STRINGIFY(CUBLAS_VER_MAJOR), err);
    if (!library) return false;
#define LOAD_SYMBOL(name)                                                                          \
    blas->name = (typeof(name) *)dlsym(library, EXPAND_AND_STRINGIFY(name));                       \
    if (!blas->name) return error_set(err, "cuBLAS has no symbol %s", EXPAND_AND_STRINGIFY(name));
    BLAS_FUNCTIONS(LOAD_SYMBOL)
#undef LOAD_SYMBOL
    return true;
}

cuda_blas *cuda_blas_create(cuda_stream *stream, void *workspace, size_t byte_count,
                            error_msg *load_error) {
    cuda_blas *blas = mem_alloc(1, sizeof *blas);
    blas->stream = stream;
    cublasMath_t math_mode = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    /* Setting the stream resets the workspace, so it comes first. */
    if (load_symbols(blas, load_error) &&
        check_status(blas, blas->cublasCreate(&blas->handle), "cublasCreate") &&
        check_status(blas, blas->cublasSetStream(blas->handle, stream->handle),
                     "cublasSetStream") &&
        check_status(blas, blas->cublasSetWorkspace(blas->handle, workspace, byte_count),
                     "cublasSetWorkspace") &&
        check_status(blas, blas->cublasSetMathMode(blas->handle, math_mode), "cublasSetMathMode")) {
        return blas;
    }
    cuda_blas_destroy(blas);
    return nullptr;
}

void cuda_blas_destroy(cuda_blas *blas) {
    if (blas && blas->handle) blas->cublasDestroy(blas->handle);
    free(blas);
}

void cuda_blas_gemm(cuda_blas *blas, const uint16_t *w, const uint16_t *x, uint16_t *out,
                    int32_t size) {
    if (blas->stream->has_failed) return;
    float alpha = 1, beta = 0;
    /* cuBLAS is column-major, so it sees each of our matrices transposed: out' = (w')' * x'. */
    cublasStatus_t status = blas->cublasGemmEx(
        blas->handle, CUBLAS_OP_T, CUBLAS_OP_N, size, size, size, &alpha, w, CUDA_R_16BF, size, x,
        CUDA_R_16BF, size, &beta, out, CUDA_R_16BF, size, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    check_status(blas, status, "cublasGemmEx");
    blas->stream->last_was_kernel = false;
}
