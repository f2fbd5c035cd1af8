# The library, and the parts of the command.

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

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/base/*.cpp src/gpu/*.cpp src/runtime/*.cpp src/sim/*.cpp
     src/op/*.cpp src/ops/*.cpp)
kachel_unite(library_sources kachel)
add_library(kachel STATIC ${library_sources} "${embedded_headers}")
add_library(kachel::kachel ALIAS kachel)
target_compile_features(kachel PUBLIC cxx_std_20)
# In position-independent code, g++ would otherwise inline no function that another library could replace.
target_compile_options(kachel PRIVATE -fno-semantic-interposition)
target_include_directories(kachel PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                         "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(kachel PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE $<BUILD_INTERFACE:kachel_private>)
if(KACHEL_LINK_FMT)
  target_link_libraries(kachel PRIVATE fmt::fmt)
endif()

# All of the command but main(), which the tests link too.
if(KACHEL_CLI OR KACHEL_TESTS)
  file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.cpp)
  list(FILTER cli_sources EXCLUDE REGEX "/main\\.cpp$")
  kachel_unite(cli_sources kachel_cli_parts)
  add_library(kachel_cli_parts STATIC ${cli_sources})
  # The command's time goes into the library, and its option parser takes long to optimise.
  target_compile_options(kachel_cli_parts PRIVATE $<$<CONFIG:Release>:-Og>)
  target_link_libraries(kachel_cli_parts PUBLIC kachel kachel_private PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
  # Before glibc 2.34, timer_create is in librt.
  target_link_libraries(kachel_cli_parts PRIVATE rt)
endif()
