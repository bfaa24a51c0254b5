# What `cmake --install` copies, and the .deb and tarball that `cpack` makes of it.
include(GNUInstallDirs)

# The program looks for the demo pair in ../share/gallop/demo, so these two destinations are fixed.
install(TARGETS gallop DESTINATION bin)
install(DIRECTORY models/demo/target models/demo/dflash DESTINATION share/gallop/demo)
install(FILES cli/completion.bash RENAME gallop
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
file(GLOB top_level_documents *.md)
install(FILES ${top_level_documents} TYPE DOC)
install(DIRECTORY docs TYPE DOC)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The gallop project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "LLM inference server with exact speculative decoding")
set(CPACK_PACKAGE_DESCRIPTION "Serves language models over HTTP, from a CPU or from NVIDIA GPUs.")
set(CPACK_PACKAGE_FILE_NAME gallop-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# CUDA's libraries are opened at run time, so they are not package dependencies.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
include(CPack)
