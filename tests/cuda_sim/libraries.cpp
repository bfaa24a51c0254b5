/* libraries.cpp: mocks of dlopen, and of the cuBLAS functions that gallop loads through it. */
#include "kernels/quantization/half.h" /* First, as cuBLAS's header takes the name `half`. */

#include <cublas_v2.h>
#include <vector>

#include "tests/cuda_sim/machine.h"

struct cublasContext {
    cudaStream_t stream;
};

namespace {

cublasStatus_t create(cublasHandle_t *handle) {
    if (sim::should_fail("cublasCreate")) return CUBLAS_STATUS_ALLOC_FAILED;
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(cublasHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_stream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_workspace(cublasHandle_t, void *workspace, size_t byte_count) {
    bool is_valid = (uintptr_t)workspace % 256 == 0 && sim::is_on_device(workspace, byte_count);
    return is_valid ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t set_math_mode(cublasHandle_t, cublasMath_t) {
    return CUBLAS_STATUS_SUCCESS;
}

const char *get_status_string(cublasStatus_t) {
    return "simulated cuBLAS error";
}

/* A column-major matrix, optionally transposed. */
struct operand {
    const void *values;
    bool is_transposed;
    int stride;

    bool is_valid(int row_count, int column_count, size_t value_bytes) const {
        if (is_transposed) std::swap(row_count, column_count);
        size_t value_count = (size_t)(column_count - 1) * stride + row_count;
        return stride >= row_count && (uintptr_t)values % 16 == 0 &&
               sim::is_on_device(values, value_count * value_bytes);
    }

    float at(size_t row, size_t col) const {
        size_t index = is_transposed ? col + row * stride : row + col * stride;
        return bf16_to_float(((const uint16_t *)values)[index]);
    }
};

/* C [m, n] = alpha * op(A) [m, k] * op(B) [k, n] + beta * C. */
cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                    int n, int k, const void *alpha, const void *a_values, cudaDataType a_type,
                    int lda, const void *b_values, cudaDataType b_type, int ldb, const void *beta,
                    void *c, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                    cublasGemmAlgo_t) {
    if (sim::should_fail("cublasGemmEx")) return CUBLAS_STATUS_EXECUTION_FAILED;
    operand a = {a_values, a_op != CUBLAS_OP_N, lda}, b = {b_values, b_op != CUBLAS_OP_N, ldb};
    bool is_float = c_type == CUDA_R_32F;
    if (a_type != CUDA_R_16BF || b_type != CUDA_R_16BF || compute != CUBLAS_COMPUTE_32F ||
        (!is_float && c_type != CUDA_R_16BF)) {
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (!a.is_valid(m, k, 2) || !b.is_valid(k, n, 2) ||
        !operand{c, false, ldc}.is_valid(m, n, is_float ? 4 : 2)) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    float scale = *(const float *)alpha, c_scale = *(const float *)beta;
    cudaError_t status = sim::enqueue(handle->stream, [=] {
        std::vector<float> a_f32((size_t)m * k), sums(m);
        for (size_t i = 0; i < a_f32.size(); i++) a_f32[i] = a.at(i % m, i / m);
        for (size_t col = 0; col < (size_t)n; col++) {
            sums.assign(m, 0);
            for (size_t step = 0; step < (size_t)k; step++) {
                size_t i = (step + n) % k; /* As in cuBLAS, the order changes with the shape. */
                float factor = b.at(i, col);
                for (int row = 0; row < m; row++) sums[row] += a_f32[i * m + row] * factor;
            }
            for (size_t row = 0, at = col * ldc; row < (size_t)m; row++, at++) {
                float old = is_float ? ((float *)c)[at] : bf16_to_float(((uint16_t *)c)[at]);
                float value = scale * sums[row] + (c_scale != 0 ? c_scale * old : 0);
                if (is_float) ((float *)c)[at] = value;
                if (!is_float) ((uint16_t *)c)[at] = bf16_from_float(value);
            }
        }
    });
    return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

} // namespace

extern "C" void *sim_dlopen(const char *file, int) {
    static char library;
    if (strstr(file, "libnccl.so.")) return getenv("GALLOP_SIM_NO_NCCL") ? nullptr : &library;
    return strstr(file, "libcublas.so.") && !getenv("GALLOP_SIM_NO_CUBLAS") ? &library : nullptr;
}

extern "C" const char *sim_dlerror() {
    return "the simulator has no such library";
}

extern "C" void *sim_dlsym(void *, const char *name) {
#define PROVIDE(symbol, implementation)                                                            \
    if (strcmp(name, #symbol) == 0) return (void *)implementation;
    PROVIDE(cublasCreate_v2, create)
    PROVIDE(cublasDestroy_v2, destroy)
    PROVIDE(cublasSetStream_v2, set_stream)
    PROVIDE(cublasSetWorkspace_v2, set_workspace)
    PROVIDE(cublasSetMathMode, set_math_mode)
    PROVIDE(cublasGemmEx, gemm)
    PROVIDE(cublasGetStatusString, get_status_string)
    return sim::find_nccl_symbol(name);
}
