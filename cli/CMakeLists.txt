gallop_layer(cli PATTERNS *.c USES gallop_server gallop_bench PkgConfig::libedit)

add_executable(gallop main.c)
target_link_libraries(gallop gallop_cli gallop_cuda)
set_target_properties(gallop PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models/demo ${PROJECT_BINARY_DIR}/demo SYMBOLIC)
