# These tests run the real command. They also link its parts, to give them results and times that no kernel would.

kachel_require(nlohmann_json 3 nlohmann-json3-dev)
target_link_libraries(test_cli PRIVATE kachel_cli_parts nlohmann_json::nlohmann_json)

function(kachel_tell_cli_tests definition target)
  if(TARGET ${target})
    add_dependencies(test_cli ${target})
    target_compile_definitions(test_cli PRIVATE ${definition}="$<TARGET_FILE:${target}>")
  else()
    target_compile_definitions(test_cli PRIVATE ${definition}="")
  endif()
endfunction()

function(kachel_add_cli_mock_driver)
  if(TARGET mock_driver)
    add_library(cli_mock_driver MODULE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/driver/any_kernel.cpp")
    target_include_directories(cli_mock_driver PRIVATE "${PROJECT_SOURCE_DIR}/tests")
    target_include_directories(cli_mock_driver SYSTEM PRIVATE "${KACHEL_CUDA_HEADERS}")
  endif()
  kachel_tell_cli_tests(KACHEL_MOCK_DRIVER cli_mock_driver)
endfunction()

kachel_tell_cli_tests(KACHEL_COMMAND kachel_cli)
# The runtime's tests define their mocks, and look for the CUDA toolkit, after this file has been read.
cmake_language(DEFER CALL kachel_tell_cli_tests KACHEL_MOCK_HIP mock_hip)
cmake_language(DEFER CALL kachel_add_cli_mock_driver)
