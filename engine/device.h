/* device.h: selects the backend that runs the model. */
#pragma once
#include "engine/config.h"
#include "kernels/backend.h"

/* DEVICE_AUTO selects CUDA if there is a GPU, and otherwise the CPU. A GPU that is present but
 * fails to initialize is an error. */
const backend_platform *device_select_platform(device_choice choice, error_msg *err);
/* The platform with this name, which must be one that device_select_platform can return. */
const backend_platform *device_find_platform(const char *name);
