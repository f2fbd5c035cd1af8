# Compiles files that define and launch kernels of one's own, and adds them to a program or a library:
#
#   kachel_add_kernels(<target> FOR <sim:sm90 | sim:sm80 | sm_XY...> SOURCES <file>... [OPTIONS <flag>...])
#
# The names after FOR choose the compiler, and each compiler has one function below. This file is installed.

find_program(KACHEL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)

function(kachel_add_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOR;SOURCES;OPTIONS")
  if(NOT TARGET ${target} OR NOT arg_FOR OR NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    string(REPLACE ";" " " given "${ARGV}")
    message(FATAL_ERROR "kachel_add_kernels(${given}): give a target that exists, FOR <what to compile for> and "
                        "SOURCES <files>.")
  endif()
  # The linker would merge two compilations of one kernel class, or of the tile layer for two simulators.
  get_property(earlier TARGET ${target} PROPERTY KACHEL_KERNELS_FOR)
  if(earlier)
    message(FATAL_ERROR "kachel_add_kernels: ${target} has kernels for ${earlier} already. Give all its files in one "
                        "call, and make another target to compile for something else.")
  endif()
  set_target_properties(${target} PROPERTIES KACHEL_KERNELS_FOR "${arg_FOR}" LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE kachel::kachel)

  set(gpu "sm_([89][0-9]|[1-9][0-9][0-9])[af]?")
  if(arg_FOR MATCHES "^sim:(sm80|sm90)$")
    _kachel_compile_for_simulator(${target} ${CMAKE_MATCH_1} "${arg_SOURCES}" "${arg_OPTIONS}")
  elseif(arg_FOR MATCHES "^${gpu}(;${gpu})*$")
    _kachel_compile_with_nvcc(${target} "${arg_FOR}" "${arg_SOURCES}" "${arg_OPTIONS}")
  else()
    message(FATAL_ERROR "kachel_add_kernels: FOR is '${arg_FOR}'. Give sim:sm90, or sim:sm80, or one or more GPUs from "
                        "sm_80 on, such as sm_80 sm_90a.")
  endif()
endfunction()

# A library of objects, so that the flags reach neither the target's other files nor these files in another target.
function(_kachel_compile_for_simulator target arch sources options)
  set(objects ${target}_kernels)
  add_library(${objects} OBJECT ${sources})
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(${objects} PRIVATE kachel::kachel)
  target_include_directories(${objects} PRIVATE "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  target_compile_definitions(${objects} PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>" KACHEL_ARCH=${arch})
  # The checker finds a source line by the frame pointers and the line tables. Above -O1, lines share instructions.
  target_compile_options(
    ${objects} PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_OPTIONS>" -fno-strict-aliasing -fno-fast-math
                       -ffp-contract=off -fno-omit-frame-pointer -fno-optimize-sibling-calls -gdwarf-4
                       "$<$<NOT:$<CONFIG:Debug>>:-O1;-g1>" ${options})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

# Commands of its own, because CMake's CUDA language knows neither C++20 nor sm_90a before 3.25.2.
function(_kachel_compile_with_nvcc target gpus sources options)
  if(NOT KACHEL_NVCC)
    message(FATAL_ERROR "kachel_add_kernels: ${target} needs nvcc. Install the CUDA toolkit, or set KACHEL_NVCC to its "
                        "nvcc. To build the target only where there is one, put it inside if(KACHEL_NVCC).")
  endif()
  _kachel_link_cuda_runtime(${target})
  set(flags -x cu -std=c++20 -ccbin "${CMAKE_CXX_COMPILER}" -Xcompiler=-fPIC "$<IF:$<CONFIG:Debug>,-g,-O2>" -lineinfo)
  list(APPEND flags -diag-suppress=554) # about a conversion from ConstMatrix to itself, which a constraint rules out
  foreach(gpu IN LISTS gpus)
    string(REPLACE "sm_" "compute_" ptx ${gpu})
    list(APPEND flags -gencode=arch=${ptx},code=${gpu})
    if(gpu MATCHES "[0-9]$") # PTX, from which the driver compiles for later GPUs
      list(APPEND flags -gencode=arch=${ptx},code=${ptx})
    endif()
  endforeach()
  set(folders "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  set(macros "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")

  set(output_folder "${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels")
  file(MAKE_DIRECTORY "${output_folder}")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source FILENAME name)
    string(SHA256 hash "${source}")
    string(SUBSTRING ${hash} 0 8 hash)
    set(object "${output_folder}/${name}.${hash}.$<CONFIG>.o")
    add_custom_command(
      OUTPUT "${object}"
      COMMAND "${KACHEL_NVCC}" ${flags} "-I$<JOIN:${folders},;-I>"
              "$<$<NOT:$<STREQUAL:${macros},>>:-D$<JOIN:${macros},;-D>>" ${options} -MD -MF "${object}.d"
              -c "${source}" -o "${object}"
      DEPENDS "${source}"
      DEPFILE "${object}.d"
      COMMENT "Compiling ${name} with nvcc"
      COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(${target} PRIVATE "${object}")
  endforeach()
endfunction()

function(_kachel_link_cuda_runtime target)
  file(REAL_PATH "${KACHEL_NVCC}" nvcc)
  cmake_path(GET nvcc PARENT_PATH bin)
  find_library(KACHEL_CUDA_RUNTIME NAMES cudart_static cudart HINTS "${bin}/../lib64" "${bin}/../lib" REQUIRED)
  target_link_libraries(${target} PRIVATE "${KACHEL_CUDA_RUNTIME}" ${CMAKE_DL_LIBS} rt)
endfunction()
