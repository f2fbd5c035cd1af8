# A project of its own that knows Kachel only as an installed package.
cmake_minimum_required(VERSION 3.22)
project(kachel_user LANGUAGES CXX)

find_package(kachel 0.1 REQUIRED)
add_executable(kachel_user main.cpp)
target_link_libraries(kachel_user PRIVATE kachel::kachel)

enable_testing()
add_test(NAME linear COMMAND kachel_user)

add_executable(on_simulator)
kachel_add_kernels(on_simulator FOR sim:sm90 SOURCES own_kernels.cpp)
add_test(NAME on_simulator COMMAND on_simulator)

# Nothing but the call above has asked for the checker, or for the lines.
add_test(NAME planted_race COMMAND "${CMAKE_COMMAND}" -E env --unset=KACHEL_CHECK $<TARGET_FILE:on_simulator> race)
file(READ own_kernels.cpp text)
string(REGEX REPLACE "// the racing read.*" "" text "${text}")
string(REGEX REPLACE "[^\n]" "" newlines "${text}")
string(LENGTH "${newlines}1" line)
set_tests_properties(planted_race PROPERTIES PASS_REGULAR_EXPRESSION "own_kernels.cpp:${line}[^0-9]")

# The manual's example, as it stands there.
file(READ ../../docs/own-kernels.md page)
string(REGEX REPLACE ".*```cpp\n([^`]*)```.*" "\\1" example "${page}")
file(WRITE "${PROJECT_BINARY_DIR}/scale.cu" "${example}")
add_executable(scale)
kachel_add_kernels(scale FOR sim:sm80 SOURCES "${PROJECT_BINARY_DIR}/scale.cu")
add_test(NAME manual COMMAND scale)
add_executable(scale_on_amd)
kachel_add_kernels(scale_on_amd FOR sim:gfx942 SOURCES "${PROJECT_BINARY_DIR}/scale.cu")
add_test(NAME manual_on_amd COMMAND scale_on_amd)

if(KACHEL_HIP_COMPILER)
  kachel_add_code_objects(scale_amd FOR gfx1201 SOURCES "${PROJECT_BINARY_DIR}/scale.cu" OPTIONS -Wall -Werror)
  # The descriptor by which a loader finds the kernel.
  add_test(NAME code_object COMMAND grep -q "enterI5Scale.*\\.kd" scale_amd_code/scale.gfx1201.hsaco)
  add_executable(scale_for_gfx942) # It needs such a GPU to run.
  kachel_add_kernels(scale_for_gfx942 FOR gfx942 SOURCES "${PROJECT_BINARY_DIR}/scale.cu")
endif()

if(KACHEL_NVCC)
  add_executable(on_gpu)
  kachel_add_kernels(on_gpu FOR sm_90a SOURCES own_kernels.cpp OPTIONS -Werror all-warnings)
  add_test(NAME on_gpu COMMAND on_gpu)
  set_tests_properties(on_gpu PROPERTIES SKIP_RETURN_CODE 77)
endif()
