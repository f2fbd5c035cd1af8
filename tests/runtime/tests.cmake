add_library(mock_old_nvrtc MODULE "${CMAKE_CURRENT_LIST_DIR}/mock_nvrtc/old.cpp")
add_dependencies(test_runtime mock_old_nvrtc)
target_compile_definitions(test_runtime PRIVATE KACHEL_MOCK_OLD_NVRTC="$<TARGET_FILE:mock_old_nvrtc>")

foreach(mock IN ITEMS mock_hip mock_rocm_5)
  add_library(${mock} MODULE "${CMAKE_CURRENT_LIST_DIR}/mock_hip/library/mock.cpp")
  target_compile_options(${mock} PRIVATE -Wall -Wextra)
endforeach()
target_link_options(mock_hip PRIVATE LINKER:-soname,libamdhip64.so.6)
target_compile_definitions(mock_rocm_5 PRIVATE KACHEL_MOCK_ROCM_5)

kachel_add_test_program(runtime/mock_hip)
add_dependencies(test_mock_hip mock_hip mock_rocm_5)
target_compile_definitions(test_mock_hip PRIVATE KACHEL_MOCK_HIP="$<TARGET_FILE:mock_hip>"
                                                 KACHEL_MOCK_ROCM_5="$<TARGET_FILE:mock_rocm_5>")

if(KACHEL_HIP_COMPILER)
  add_executable(launch_on_amd)
  kachel_add_kernels(launch_on_amd FOR gfx1201 SOURCES "${CMAKE_CURRENT_LIST_DIR}/mock_hip/program/launch.cpp")
  set_target_properties(launch_on_amd_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # Its one file is generated.
  add_dependencies(launch_on_amd mock_hip)
  add_test(NAME mock_hip.launch_on_amd COMMAND launch_on_amd $<TARGET_FILE:mock_hip>)
  set_tests_properties(mock_hip.launch_on_amd PROPERTIES LABELS mock_hip)

  # Never built: it puts the file into compile_commands.json, for editors and clang-tidy.
  add_library(launch_on_amd_source OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/mock_hip/program/launch.cpp")
  target_link_libraries(launch_on_amd_source PRIVATE kachel)
else()
  kachel_add_skipped_test(mock_hip.launch_on_amd "there is no clang for AMD's GPUs")
endif()

# The mock of the driver, and the check of Kachel's own declarations, are written against the toolkit's headers.

set(toolkits ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda)
find_path(KACHEL_CUDA_HEADERS nvrtc.h HINTS ${toolkits} PATH_SUFFIXES include)
find_file(KACHEL_STUB_DRIVER libcuda.so HINTS ${toolkits} PATH_SUFFIXES lib64/stubs lib/stubs NO_DEFAULT_PATH)
find_file(KACHEL_NVRTC_13 libnvrtc.so.13 HINTS ${toolkits} PATH_SUFFIXES lib64 lib NO_DEFAULT_PATH)
if(NOT EXISTS "${KACHEL_CUDA_HEADERS}/cuda.h")
  kachel_add_skipped_test(mock_driver "there is no CUDA toolkit")
  return()
endif()

add_library(mock_driver MODULE "${CMAKE_CURRENT_LIST_DIR}/mock_driver/library/mock.cpp")
target_include_directories(mock_driver SYSTEM PRIVATE "${KACHEL_CUDA_HEADERS}")
target_link_libraries(mock_driver PRIVATE kachel_private)
target_link_options(mock_driver PRIVATE LINKER:-soname,libcuda.so.1)

kachel_add_test_program(runtime/mock_driver)
add_dependencies(test_mock_driver mock_driver)
target_include_directories(test_mock_driver SYSTEM PRIVATE "${KACHEL_CUDA_HEADERS}")
target_compile_definitions(test_mock_driver PRIVATE KACHEL_MOCK_DRIVER="$<TARGET_FILE:mock_driver>"
                                                    KACHEL_STUB_DRIVER="${KACHEL_STUB_DRIVER}"
                                                    KACHEL_NVRTC_13="${KACHEL_NVRTC_13}")
