pkg_check_modules(zlib REQUIRED IMPORTED_TARGET zlib)
gallop_layer(bench PATTERNS *.c datasets/*.c kernels/*.c report/*.c serving/*.c
             USES gallop_engine PkgConfig::zlib ${CMAKE_DL_LIBS})
add_subdirectory(scripts)
