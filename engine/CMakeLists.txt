gallop_layer(engine PATTERNS *.c */*.c USES gallop_models gallop_cpu ${CMAKE_DL_LIBS})

# Only Open MPI's header is needed here; its library is opened when mpirun starts gallop.
pkg_check_modules(open_mpi QUIET ompi-c)
if(open_mpi_FOUND)
  target_compile_definitions(gallop_engine PRIVATE GALLOP_MPI)
  target_include_directories(gallop_engine SYSTEM PRIVATE ${open_mpi_INCLUDE_DIRS})
endif()
