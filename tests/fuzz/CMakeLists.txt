# Every fuzz_NAME.c is a libFuzzer program. The test fuzz.NAME runs it briefly, from the inputs that
# seeds.py puts in the build's tests/fuzz/corpus/NAME; run it manually for longer fuzzing.
add_test(NAME fuzz.seeds COMMAND ${GALLOP_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/seeds.py corpus)
set_tests_properties(fuzz.seeds PROPERTIES FIXTURES_SETUP fuzz_seeds
                                           ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/support)

file(GLOB fuzzers CONFIGURE_DEPENDS fuzz_*.c)
foreach(path ${fuzzers})
  cmake_path(GET path STEM program)
  string(REPLACE fuzz_ "" name ${program})
  add_executable(${program} ${path})
  if(name MATCHES "^(gguf|safetensors)$")
    target_sources(${program} PRIVATE checkpoint_fuzzing.c)
    target_link_libraries(${program} gallop_models)
    target_link_options(${program} PRIVATE LINKER:--wrap=mmap,--wrap=munmap,--wrap=madvise)
  else()
    target_link_libraries(${program} gallop_server)
  endif()
  target_link_options(${program} PRIVATE -fsanitize=fuzzer)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/corpus/${name})
  add_test(NAME fuzz.${name} COMMAND ${program} -seed=1 -max_total_time=20 -timeout=10 corpus/${name})
  set_tests_properties(fuzz.${name} PROPERTIES FIXTURES_REQUIRED fuzz_seeds)
endforeach()
