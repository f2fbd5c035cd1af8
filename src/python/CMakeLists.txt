# Under pip, from Python 3.12 on, the last component turns on the stable ABI. nanobind has none for 3.11.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3.1 CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python extension needs nanobind 3.1 or later: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

nanobind_add_module(kachel_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS arguments.cpp call.cpp framework.cpp
                    module.cpp own_kernel.cpp table.cpp torch.cpp view.cpp weight.cpp weight_forms.cpp)
set_target_properties(kachel_native PROPERTIES OUTPUT_NAME _native)
target_link_libraries(kachel_native PRIVATE kachel kachel_private)
# Exported, the library's copy of fmt could be mixed up with the one in a framework.
target_link_options(kachel_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS kachel_native LIBRARY DESTINATION kachel)
  return()
endif()

# With links to the sources beside the extension, PYTHONPATH=<build>/python imports the package without an install.
set(package "${PROJECT_BINARY_DIR}/python/kachel")
set_target_properties(kachel_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
file(MAKE_DIRECTORY "${package}")
file(GLOB package_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/python/kachel/*")
list(FILTER package_sources EXCLUDE REGEX "(__pycache__|\\.so)$")
foreach(source IN LISTS package_sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

# The stub is kept among the sources, so that mypy needs no build. A test fails when it is out of date.
add_custom_target(
  kachel_stub
  COMMAND "${Python_EXECUTABLE}" -m nanobind.stubgen --quiet --import "${PROJECT_BINARY_DIR}/python" --module kachel._native
          --output-file "${PROJECT_SOURCE_DIR}/python/kachel/_native.pyi"
  DEPENDS kachel_native
  VERBATIM)
