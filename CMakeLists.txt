cmake_minimum_required(VERSION 4.4)
project(gallop VERSION 0.1.0 LANGUAGES C)

# gallop_check_compiler(LANGUAGE VARIABLE): VARIABLE is the compiler's environment variable.
function(gallop_check_compiler language variable)
  set(min_version_GNU 16)
  set(min_version_Clang 22)
  set(id ${CMAKE_${language}_COMPILER_ID})
  set(version ${CMAKE_${language}_COMPILER_VERSION})
  if(NOT DEFINED min_version_${id} OR version VERSION_LESS "${min_version_${id}}")
    message(FATAL_ERROR "gallop needs GCC ${min_version_GNU} or Clang ${min_version_Clang}, or later, but "
                        "${CMAKE_${language}_COMPILER} is ${id} ${version}. Set another in "
                        "${variable}, and run: cmake --fresh -B ${PROJECT_BINARY_DIR}")
  endif()
endfunction()
gallop_check_compiler(C CC)

option(GALLOP_WERROR "Treat compiler warnings as errors" OFF)
option(GALLOP_TESTS "Build the tests" OFF)
option(GALLOP_FUZZ "With the tests, build the fuzzers; needs Clang and GALLOP_SANITIZE" OFF)
set(GALLOP_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")
option(GALLOP_SANITIZE_SIMD "Sanitize kernels/cpu/simd too, which makes a model much slower" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE "-O2 -g1") # Assertions stay on.
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(_GNU_SOURCE GALLOP_VERSION="${PROJECT_VERSION}")

# Without FMA contraction, an expression gives bit-identical results in every loop.
set(host_flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off
               -fno-math-errno)
if(GALLOP_WERROR)
  list(APPEND host_flags -Werror)
endif()
if(GALLOP_SANITIZE)
  list(APPEND host_flags -fsanitize=${GALLOP_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${GALLOP_SANITIZE})
endif()
if(GALLOP_FUZZ)
  list(APPEND host_flags -fsanitize=fuzzer-no-link)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${host_flags}>")

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
foreach(library libcjson libutf8proc libpcre2-8 libcurl libcrypto libmicrohttpd libedit)
  pkg_check_modules(${library} REQUIRED IMPORTED_TARGET ${library})
endforeach()

# gallop_layer(NAME PATTERNS ... USES ...): a static library of the C files that match.
function(gallop_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "PATTERNS;USES")
  file(GLOB sources CONFIGURE_DEPENDS ${layer_PATTERNS})
  add_library(gallop_${name} STATIC ${sources})
  target_link_libraries(gallop_${name} PUBLIC ${layer_USES})
endfunction()

gallop_layer(base PATTERNS base/*.c
             USES PkgConfig::libcjson PkgConfig::libutf8proc PkgConfig::libcurl
                  PkgConfig::libcrypto Threads::Threads m)
gallop_layer(kernels PATTERNS kernels/batch/*.c kernels/quantization/*.c kernels/reference/*.c
                              kernels/check/*.c
             USES gallop_base)
add_subdirectory(kernels/cpu)  # gallop_cpu
add_subdirectory(kernels/cuda) # gallop_cuda; tests link the simulator's build in its place
gallop_layer(checkpoint PATTERNS checkpoint/*.c checkpoint/*/*.c USES gallop_kernels)
gallop_layer(text PATTERNS text/*.c text/*/*.c USES gallop_checkpoint PkgConfig::libpcre2-8)
gallop_layer(models PATTERNS models/*.c models/*/*.c USES gallop_text)
add_subdirectory(engine)
add_subdirectory(server)
add_subdirectory(bench)
add_subdirectory(cli)
include(cmake/packaging.cmake)

if(GALLOP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
