/* absent.c: backend_cuda for a build without CUDA. It reports no devices, but still computes sizes
 * for memory planning. */
#include "kernels/cuda/layout.h"

static const char NO_CUDA_MESSAGE[] =
    "this build has no CUDA support; install the CUDA toolkit (nvcc) "
    "and build again";

static int32_t get_device_count(error_msg *err) {
    error_format(err, "%s", NO_CUDA_MESSAGE);
    return 0;
}

static bool describe(int32_t, backend_device *, error_msg *err) {
    return error_set(err, "%s", NO_CUDA_MESSAGE);
}

static compute_backend *create(const backend_config *, error_msg *err) {
    error_format(err, "%s", NO_CUDA_MESSAGE);
    return nullptr;
}

const backend_platform backend_cuda = {
    .get_device_count = get_device_count,
    .describe = describe,
    .create = create,
    CUDA_DRIVER_PROPERTIES,
};
