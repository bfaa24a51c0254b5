#include "engine/device.h"

#include <string.h>

const backend_platform *device_select_platform(device_choice choice, error_msg *err) {
    int32_t gpu_count = choice == DEVICE_CPU ? 0 : backend_cuda.get_device_count(err);
    if (gpu_count < 0) {
        error_format(err, "%s (--device cpu runs without the GPU)", err->text);
        return nullptr;
    }
    if (gpu_count == 0 && choice == DEVICE_CUDA) {
        error_format(err,
                     "--device cuda: there is no GPU with a driver, or this build has no CUDA");
        return nullptr;
    }
    return gpu_count ? &backend_cuda : &backend_cpu;
}

const backend_platform *device_find_platform(const char *name) {
    return strcmp(name, backend_cuda.name) == 0 ? &backend_cuda : &backend_cpu;
}
