# One GoogleTest program, test_<name>, for each folder tests/<name>. A folder that needs more (a flag, a library to
# load, a test that is no GoogleTest) adds a tests.cmake, which is read after its program is defined.

include(GoogleTest)
kachel_require(GTest 1.12 "libgtest-dev libgmock-dev")
if(NOT TARGET GTest::gmock)
  message(FATAL_ERROR "Kachel's tests need GoogleMock. On Debian or Ubuntu:\n  sudo apt-get install libgmock-dev")
endif()

export(TARGETS kachel kachel_private kachel_cli_parts FILE built-libraries.cmake)

set(kachel_test_cache "${PROJECT_BINARY_DIR}/kernel-cache")

file(GLOB support_sources CONFIGURE_DEPENDS tests/support/*.cpp)
kachel_unite(support_sources kachel_test_support)
add_library(kachel_test_support STATIC ${support_sources})
target_include_directories(kachel_test_support PUBLIC tests)
target_link_libraries(kachel_test_support PUBLIC kachel kachel_private GTest::gtest GTest::gmock)
target_compile_definitions(kachel_test_support PUBLIC KACHEL_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                                      KACHEL_BINARY_DIR="${PROJECT_BINARY_DIR}"
                                               PRIVATE KACHEL_TEST_CACHE_DIR="${kachel_test_cache}")

# The time of a test goes into the library and its kernels, so optimising the test itself only slows the build. Half of
# the rest is GoogleTest's headers. Sharing them precompiled takes the same flags, and so -fPIC in the programs too.
set(kachel_test_options -Og -fPIC)
file(CONFIGURE OUTPUT generated/empty.cpp CONTENT "")
add_library(kachel_test_headers OBJECT "${PROJECT_BINARY_DIR}/generated/empty.cpp")
target_link_libraries(kachel_test_headers PRIVATE kachel_test_support)
target_compile_options(kachel_test_headers PRIVATE ${kachel_test_options})
target_precompile_headers(kachel_test_headers PRIVATE <fmt/format.h> <gmock/gmock.h> <algorithm> <filesystem> <random>)

# For a check that this machine cannot make, so that it shows in ctest's summary.
function(kachel_add_skipped_test name reason)
  add_test(NAME ${name} COMMAND "${CMAKE_COMMAND}" -E echo "Skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "Skipped")
endfunction()

function(kachel_add_test_program folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/tests/${folder}/*.cpp")
  if(NOT sources)
    return()
  endif()
  # The checker's tests read the line table of an own_kernel.cpp, which gets flags of its own for that.
  set(apart ${sources})
  list(FILTER apart INCLUDE REGEX "/own_kernel\\.cpp$")
  list(FILTER sources EXCLUDE REGEX "/own_kernel\\.cpp$")
  kachel_unite(sources test_${name})
  add_executable(test_${name} ${sources} ${apart})
  target_link_libraries(test_${name} PRIVATE kachel_test_support)
  target_compile_options(test_${name} PRIVATE ${kachel_test_options})
  target_precompile_headers(test_${name} REUSE_FROM kachel_test_headers)
  # Each case is a test of its own, so that ctest spreads them over the cores and reports each skip.
  gtest_discover_tests(test_${name} TEST_PREFIX "${name}." NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 120 PROPERTIES LABELS ${name})
endfunction()

file(GLOB test_folders CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/tests" tests/*)
foreach(name IN LISTS test_folders)
  if(NOT name MATCHES "^(support|package)$")
    kachel_add_test_program(${name})
  endif()
endforeach()

file(GLOB test_scripts CONFIGURE_DEPENDS tests/*/tests.cmake)
foreach(script IN LISTS test_scripts)
  include("${script}")
endforeach()
