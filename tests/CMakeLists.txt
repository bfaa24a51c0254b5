# Every tests/LAYER/test_NAME.c (cmocka) or .py (pytest) is the ctest test LAYER.NAME, and every
# tests/tools/NAME.c is a program that Python tests drive.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(GALLOP_PYTHON python3 CACHE FILEPATH "A Python with tests/requirements.txt installed")
add_compile_definitions(GALLOP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

gallop_layer(test_support PATTERNS support/*.c USES gallop_server gallop_bench PkgConfig::cmocka)

function(gallop_test_name path out)
  string(REGEX REPLACE "^.*/([^/]+)/test_([^/]+)\\.[a-z]+$" "\\1.\\2" ${out} ${path})
  return(PROPAGATE ${out})
endfunction()

file(GLOB c_tests CONFIGURE_DEPENDS */test_*.c)
foreach(path ${c_tests})
  gallop_test_name(${path} name)
  add_executable(${name} ${path})
  target_link_libraries(${name} gallop_test_support gallop_cuda)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

get_property(cpu_isas GLOBAL PROPERTY GALLOP_CPU_ISAS)
foreach(isa ${cpu_isas})
  add_test(NAME kernels.backend.${isa} COMMAND kernels.backend)
  set_tests_properties(kernels.backend.${isa} PROPERTIES ENVIRONMENT GALLOP_CPU=${isa}
                                                         SKIP_RETURN_CODE 77)
endforeach()

# Emulated builds of the instruction sets above AVX2, for processors that lack them. Each is linked
# first, so it overrides the avx2 kernels.
find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h)
if(SIMDE_INCLUDE_DIR AND avx2 IN_LIST cpu_isas AND NOT GALLOP_SANITIZE)
  file(GLOB simd_sources CONFIGURE_DEPENDS ../kernels/cpu/simd/*.c)
  foreach(isa avx_vnni avx512_vnni avx512)
    add_library(emulated_${isa} OBJECT ${simd_sources})
    target_compile_definitions(emulated_${isa} PRIVATE CPU_ISA=avx2 CPU_ROLLED EMULATE_${isa})
    target_compile_options(emulated_${isa} PRIVATE -O1 -g0 -mavx2 -mfma -mf16c -Wno-psabi
                           -include ${CMAKE_CURRENT_SOURCE_DIR}/kernels/x86/emulated.h)
    set_target_properties(emulated_${isa} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    foreach(test backend cpu_extremes)
      set(name kernels.${test}.emulated_${isa})
      add_executable(${name} kernels/test_${test}.c)
      target_link_libraries(${name} emulated_${isa} gallop_test_support gallop_cuda)
      add_test(NAME ${name} COMMAND ${name})
      set_tests_properties(${name} PROPERTIES ENVIRONMENT GALLOP_CPU=avx2 SKIP_RETURN_CODE 77)
    endforeach()
  endforeach()
endif()

file(GLOB tools CONFIGURE_DEPENDS tools/*.c)
foreach(path ${tools})
  cmake_path(GET path STEM name)
  add_executable(${name} ${path})
  target_link_libraries(${name} gallop_test_support gallop_cuda)
endforeach()

add_executable(gallop-post-norm ../cli/main.c models/post_norm_family.c)
target_link_libraries(gallop-post-norm gallop_cli gallop_cuda)

add_library(failing_allocator MODULE faults/failing_allocator.c)

file(GLOB python_tests CONFIGURE_DEPENDS */test_*.py)
foreach(path ${python_tests})
  gallop_test_name(${path} name)
  add_test(NAME ${name}.py COMMAND ${GALLOP_PYTHON} -m pytest ${path}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # pytest exits with 5 when a whole file skips itself.
  set_tests_properties(${name}.py PROPERTIES ENVIRONMENT GALLOP_BUILD=${PROJECT_BINARY_DIR}
                                             SKIP_RETURN_CODE 5)
endforeach()

if(GALLOP_FUZZ)
  add_subdirectory(fuzz)
endif()

option(GALLOP_CUDA_SIM "Test the CUDA back end in the simulator" ON)
if(GALLOP_CUDA_SIM)
  add_subdirectory(cuda_sim)
endif()
