# The GPU report's kernel timeline. The bundle includes it if the toolkit has CUPTI.
find_package(CUDAToolkit 12 QUIET)
if(TARGET CUDA::cupti)
  add_library(kernel_trace MODULE kernel_trace.c)
  set_target_properties(kernel_trace PROPERTIES PREFIX "")
  target_link_libraries(kernel_trace PRIVATE CUDA::cupti Threads::Threads)
endif()
