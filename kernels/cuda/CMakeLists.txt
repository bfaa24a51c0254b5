set(GALLOP_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if nvcc is found")
set_property(CACHE GALLOP_CUDA PROPERTY STRINGS AUTO ON OFF)

# The engine needs this symbol, and comes later on the link line.
set(GALLOP_CUDA_LINK_OPTION LINKER:--undefined=backend_cuda CACHE INTERNAL "")

if(GALLOP_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND AND NOT GALLOP_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "GALLOP_CUDA is ON, but nvcc of CUDA 12 or later was not found. "
                        "Put it on PATH, or set CUDAToolkit_ROOT.")
  endif()
endif()
if(NOT GALLOP_CUDA OR NOT CUDAToolkit_FOUND)
  message(STATUS "CUDA backend: off")
  gallop_layer(cuda PATTERNS runtime/absent.c layout.c USES gallop_kernels)
  target_link_options(gallop_cuda INTERFACE ${GALLOP_CUDA_LINK_OPTION})
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "(^|\n)([89]|[1-9][0-9])\\.[0-9]" capabilities "${capabilities}")
  string(REGEX REPLACE "[.\n]" "" capabilities "${capabilities}")
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE supported)
  set(selected)
  foreach(capability ${capabilities})
    if(supported MATCHES "sm_${capability}(\n|$)")
      list(APPEND selected ${capability}-real)
    else()
      list(APPEND selected 90-virtual) # Newer than the toolkit: the driver JIT-compiles this PTX.
    endif()
  endforeach()
  if(NOT selected)
    set(selected 90-real)
  endif()
  list(REMOVE_DUPLICATES selected)
  set(CMAKE_CUDA_ARCHITECTURES ${selected} CACHE STRING "GPUs to build for, such as 80;90" FORCE)
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT CMAKE_CUDA_HOST_COMPILER OR NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/cmake/find-cuda-host-compiler
                          ${CUDAToolkit_NVCC_EXECUTABLE}
                  OUTPUT_VARIABLE host_compiler OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(host_compiler)
    set(CMAKE_CUDA_HOST_COMPILER ${host_compiler})
  endif()
endif()

# nvcc rejects GCC versions newer than it supports, which CMake would report as a very long log.
block()
  set(host ${CMAKE_CUDA_HOST_COMPILER})
  list(TRANSFORM host PREPEND --compiler-bindir=)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} ${host} -E -x cu /dev/null
                  OUTPUT_QUIET ERROR_VARIABLE nvcc_errors)
  if(nvcc_errors MATCHES "gcc versions later than ([0-9]+) are not supported")
    # The leading space stops CMake from wrapping the line.
    message(FATAL_ERROR " nvcc ${CUDAToolkit_VERSION} accepts GCC only up to ${CMAKE_MATCH_1}: put "
                        "such a g++ on PATH, set CUDAHOSTCXX to one, or install a newer CUDA "
                        "toolkit.")
  endif()
endblock()
enable_language(CUDA)
message(STATUS "CUDA backend: on, for architectures ${CMAKE_CUDA_ARCHITECTURES}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c *.cu)
list(FILTER sources EXCLUDE REGEX "/absent\\.c$")
add_library(gallop_cuda STATIC ${sources})
# wgmma exists only in sm_90a, whose PTX is not forward compatible with later GPUs.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(architectures STREQUAL native)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()
list(TRANSFORM architectures REPLACE "^90$" "90a-real;90-virtual")
list(TRANSFORM architectures REPLACE "^90-real$" 90a-real)
set_target_properties(gallop_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None
                                             CUDA_ARCHITECTURES "${architectures}")
target_compile_definitions(gallop_cuda
                           PRIVATE GALLOP_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# Without FMA contraction, an expression gives bit-identical results in every kernel.
set(device_flags --fmad=false -Xcompiler=-Wall,-Wextra,-fno-exceptions)
if(GALLOP_WERROR)
  list(APPEND device_flags --Werror=all-warnings -Xptxas=--warn-on-spills)
endif()
target_compile_options(gallop_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${device_flags}>")
# The static runtime loads the driver on first use, so the program starts without one.
target_link_libraries(gallop_cuda PUBLIC gallop_kernels PRIVATE CUDA::cudart_static stdc++)
target_link_options(gallop_cuda INTERFACE ${GALLOP_CUDA_LINK_OPTION})
