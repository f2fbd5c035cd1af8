# Installs the library and its headers so that another project can call find_package(kachel).

include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/kachel")
install(TARGETS kachel EXPORT kachel-targets)
install(DIRECTORY include/kachel TYPE INCLUDE FILES_MATCHING PATTERN "*.hpp")
install(EXPORT kachel-targets NAMESPACE kachel:: DESTINATION "${package_folder}")
write_basic_package_version_file("${PROJECT_BINARY_DIR}/kachel-config-version.cmake" COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kachel-config.cmake cmake/kernels.cmake cmake/embed_code_object.cmake
              "${PROJECT_BINARY_DIR}/kachel-config-version.cmake"
        DESTINATION "${package_folder}")
