# Installs the build into a fresh prefix, and then builds and runs the project in this folder against it.

set(folder "${PROJECT_BINARY_DIR}/package-test")
add_test(NAME package.clean COMMAND "${CMAKE_COMMAND}" -E rm -rf "${folder}")
add_test(NAME package.install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${folder}/prefix")
add_test(NAME package.use
         COMMAND "${CMAKE_CTEST_COMMAND}" --build-and-test "${CMAKE_CURRENT_LIST_DIR}" "${folder}/build"
                 --build-generator "${CMAKE_GENERATOR}"
                 --build-options "-DCMAKE_PREFIX_PATH=${folder}/prefix" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
                                 "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
                                 "-DCMAKE_CXX_STANDARD_LIBRARIES=${CMAKE_CXX_STANDARD_LIBRARIES}"
                 --test-command "${CMAKE_CTEST_COMMAND}" --output-on-failure)
set_tests_properties(package.clean PROPERTIES FIXTURES_SETUP no_package)
set_tests_properties(package.install PROPERTIES FIXTURES_REQUIRED no_package FIXTURES_SETUP package)
set_tests_properties(package.use PROPERTIES FIXTURES_REQUIRED package
                                            ENVIRONMENT "KACHEL_CACHE_DIR=${kachel_test_cache}")

# Never built: it puts the files into compile_commands.json, for editors and clang-tidy.
add_library(package_user OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/main.cpp"
                                                 "${CMAKE_CURRENT_LIST_DIR}/own_kernels.cpp")
target_link_libraries(package_user PRIVATE kachel)
