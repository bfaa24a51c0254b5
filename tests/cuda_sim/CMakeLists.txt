# gallop_cuda_sim: kernels/cuda compiled by the host compiler, under AddressSanitizer, on the
# simulator. It replaces gallop_cuda, and takes only headers from the toolkit.
find_package(CUDAToolkit 12 QUIET)
find_path(BOOST_CONTEXT_INCLUDE boost/context/fiber.hpp)
find_library(BOOST_CONTEXT_LIBRARY boost_context)
if(NOT CUDAToolkit_FOUND OR NOT BOOST_CONTEXT_INCLUDE OR NOT BOOST_CONTEXT_LIBRARY
   OR GALLOP_SANITIZE MATCHES thread)
  message(STATUS "CUDA simulator: off (it needs the CUDA toolkit and Boost.Context)")
  return()
endif()
enable_language(CXX)
gallop_check_compiler(CXX CXX)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1")
include_directories(BEFORE include)
include_directories(SYSTEM ${CUDAToolkit_INCLUDE_DIRS} ${BOOST_CONTEXT_INCLUDE})
add_compile_options(-fno-strict-aliasing)

# The simulator core is built without sanitizers, for speed; it does its own address checks.
add_library(cuda_sim_core STATIC libraries.cpp nccl.cpp runtime.cpp threads.cpp warp.cpp)
target_compile_options(cuda_sim_core PRIVATE -O3 -fno-sanitize=all)
target_link_libraries(cuda_sim_core PUBLIC ${BOOST_CONTEXT_LIBRARY} Threads::Threads)

set(kernels ${PROJECT_SOURCE_DIR}/kernels/cuda)
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS ${kernels}/*.c)
file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS ${kernels}/*.cu)
list(FILTER host_sources EXCLUDE REGEX "/absent\\.c$")
set(sanitizers -fsanitize=address,alignment,bounds,shift-exponent -fno-sanitize-recover=all)
set_source_files_properties(${host_sources} PROPERTIES COMPILE_DEFINITIONS
  "dlopen=sim_dlopen;dlsym=sim_dlsym;dlerror=sim_dlerror;GALLOP_CUDA_LIBRARY_DIR=\"\"")
# AddressSanitizer cannot track fiber stacks; `bounds` checks the arrays on them.
set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-xc++;-Wno-unknown-pragmas;-Wno-maybe-uninitialized;--param=asan-stack=0")
add_library(gallop_cuda_sim STATIC ${host_sources} ${device_sources})
target_compile_options(gallop_cuda_sim PRIVATE ${sanitizers})
target_link_options(gallop_cuda_sim PUBLIC ${sanitizers} ${GALLOP_CUDA_LINK_OPTION})
target_link_libraries(gallop_cuda_sim PUBLIC gallop_kernels cuda_sim_core)

add_executable(gallop-sim ${PROJECT_SOURCE_DIR}/cli/main.c)
add_executable(gallop-post-norm-sim ${PROJECT_SOURCE_DIR}/cli/main.c ../models/post_norm_family.c)
foreach(program gallop-sim gallop-post-norm-sim)
  target_link_libraries(${program} gallop_cli gallop_cuda_sim)
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()

# sim_test(NAME SOURCE [VARIABLE=VALUE...]): the ctest test cuda_sim.NAME.
function(sim_test name source)
  cmake_path(GET source STEM program)
  string(REGEX REPLACE "^test_|_test$" "" program ${program})
  if(NOT TARGET cuda_sim.${program})
    add_executable(cuda_sim.${program} ${source})
    target_link_libraries(cuda_sim.${program} gallop_test_support gallop_cuda_sim)
  endif()
  add_test(NAME cuda_sim.${name} COMMAND cuda_sim.${program})
  set_tests_properties(cuda_sim.${name} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                       "GALLOP_TEST_BACKEND=cuda;GALLOP_TEST_SLOW=1;${ARGN}")
endfunction()

# Forward and reversed thread order run on the GPUs with the most and the least shared memory.
sim_test(backend ../kernels/test_backend.c)
sim_test(backend_reversed ../kernels/test_backend.c GALLOP_SIM_REVERSE=1 GALLOP_SIM_ARCH=120)
sim_test(golden ../engine/test_golden.c)
sim_test(exactness ../engine/test_exactness.c GALLOP_SIM_REVERSE=1)
sim_test(costs costs_test.c)
sim_test(device device_test.c)
sim_test(failures failures_test.c)
sim_test(faults faults_test.cpp)
target_compile_options(cuda_sim.faults PRIVATE ${sanitizers} -Wno-unknown-pragmas)
sim_test(memory_plan ../engine/test_memory_plan.c)
