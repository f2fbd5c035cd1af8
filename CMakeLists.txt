cmake_minimum_required(VERSION 3.22)
project(kachel VERSION 0.1.0 DESCRIPTION "GPU kernels in tiles" LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Debug, Release, RelWithDebInfo or MinSizeRel" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(KACHEL_CLI "Build the kachel command" ${PROJECT_IS_TOP_LEVEL})
option(KACHEL_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(KACHEL_EXAMPLES "Build the C++ examples" ${PROJECT_IS_TOP_LEVEL})
option(KACHEL_BENCH "Build the C++ benchmarks" OFF)
option(KACHEL_PYTHON "Build the Python extension" OFF)
option(KACHEL_LINK_FMT "Link fmt's library, which builds three times as fast, instead of carrying a copy" OFF)

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
find_package(Threads REQUIRED)
kachel_require(fmt 9 libfmt-dev)

# What Kachel's own code needs and its users do not. The command, the tests and the bindings link it beside `kachel`.
add_library(kachel_private INTERFACE)
target_include_directories(kachel_private INTERFACE src)
target_link_libraries(kachel_private INTERFACE $<IF:$<BOOL:${KACHEL_LINK_FMT}>,fmt::fmt,fmt::fmt-header-only>)
target_compile_options(kachel_private INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
target_compile_definitions(kachel_private INTERFACE KACHEL_VERSION="${PROJECT_VERSION}")

# Kernels compile at run time, against a copy of the device headers that travels inside the library.
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS include/kachel/*.hpp)
list(FILTER device_headers EXCLUDE REGEX "/include/kachel/(kachel\\.hpp|host/[^/]*)$")
set(embedded_headers "${PROJECT_BINARY_DIR}/generated/embedded_headers.cpp")
add_custom_command(
  OUTPUT "${embedded_headers}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}/include" "-DHEADERS=${device_headers}"
          "-DOUTPUT=${embedded_headers}" -P "${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake"
  DEPENDS ${device_headers} cmake/embed_headers.cmake
  COMMENT "Embedding the device headers"
  VERBATIM)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/base/*.cpp src/gpu/*.cpp src/runtime/*.cpp src/sim/*.cpp src/op/*.cpp
                                                    src/ops/*.cpp)
add_library(kachel STATIC ${library_sources} "${embedded_headers}")
add_library(kachel::kachel ALIAS kachel)
target_compile_features(kachel PUBLIC cxx_std_20)
target_include_directories(kachel PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(kachel PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE $<BUILD_INTERFACE:kachel_private>)
if(KACHEL_LINK_FMT)
  target_link_libraries(kachel PRIVATE fmt::fmt)
endif()

# All of the command but main(), which the tests link too.
if(KACHEL_CLI OR KACHEL_TESTS)
  kachel_require(CLI11 2.1 libcli11-dev)
  kachel_require(nlohmann_json 3 nlohmann-json3-dev)
  file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
  list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(kachel_cli_parts STATIC ${cli_sources})
  target_link_libraries(kachel_cli_parts PUBLIC kachel kachel_private PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
endif()

if(KACHEL_CLI)
  add_executable(kachel_cli src/cli/main.cpp)
  set_target_properties(kachel_cli PROPERTIES OUTPUT_NAME kachel)
  target_link_libraries(kachel_cli PRIVATE kachel_cli_parts)
  if(SKBUILD)
    install(TARGETS kachel_cli RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
  else()
    install(TARGETS kachel_cli)
  endif()
endif()

function(kachel_add_folder folder)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endfunction()

if(SKBUILD OR KACHEL_PYTHON)
  kachel_add_folder(src/python)
endif()

# A wheel holds the extension and the command, and nothing below.
if(SKBUILD)
  return()
endif()

include(cmake/package.cmake)
include(cmake/kernels.cmake)
if(KACHEL_TESTS)
  enable_testing()
  include(cmake/tests.cmake)
endif()
if(KACHEL_EXAMPLES)
  kachel_add_folder(examples)
endif()
if(KACHEL_BENCH)
  kachel_add_folder(bench)
endif()
