# Compiles files that define and launch kernels of one's own, and adds them to a program or a library:
#
#   kachel_add_kernels(<target> FOR <sim:ARCH | sm_XY... | gfxN> SOURCES <file>... [OPTIONS <flag>...])
#
# The names after FOR choose the compiler, and each compiler has one function below. For a loader of your own, the same
# files become AMD's code objects, <name>_code/<file's stem>.<gfx...>.hsaco in the current binary folder:
#
#   kachel_add_code_objects(<name> FOR <gfx942 | gfx950 | gfx1201>... SOURCES <file>... [OPTIONS <flag>...])
#
# This file is installed.

find_program(KACHEL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)

# The flags of Kachel's own run-time compilation, which need none of ROCm's headers and libraries.
function(_kachel_amd_command result gpu)
  set(${result} "${KACHEL_HIP_COMPILER}" -x hip -std=c++20 -O3 -fno-slp-vectorize --offload-arch=${gpu}
                --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -mcode-object-version=5
                -fuse-cuid=none PARENT_SCOPE)
endfunction()

# A clang that is too old, or lacks its linker, counts as none. Otherwise it would break builds that only looked for it.
function(_kachel_find_hip_compiler)
  find_program(KACHEL_HIP_COMPILER NAMES clang++-22 amdclang++ PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
  if(NOT KACHEL_HIP_COMPILER)
    return()
  endif()
  set(probe "${CMAKE_BINARY_DIR}/CMakeFiles/kachel_hip_probe")
  file(WRITE "${probe}.hip" "")
  _kachel_amd_command(command gfx950)
  execute_process(COMMAND ${command} "${probe}.hip" -o "${probe}.hsaco" RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    message(STATUS "${KACHEL_HIP_COMPILER} cannot make code objects for AMD's GPUs: ${errors}")
    set_property(CACHE KACHEL_HIP_COMPILER PROPERTY VALUE KACHEL_HIP_COMPILER-NOTFOUND)
  endif()
endfunction()

if(NOT KACHEL_HIP_COMPILER)
  _kachel_find_hip_compiler()
endif()

function(_kachel_require_hip_compiler caller target)
  if(NOT KACHEL_HIP_COMPILER)
    message(FATAL_ERROR "${caller}: ${target} needs clang. Install clang-22 and lld-22, or ROCm, or set "
                        "KACHEL_HIP_COMPILER. To build it only where there is one, put it inside "
                        "if(KACHEL_HIP_COMPILER).")
  endif()
endfunction()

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
  if(arg_FOR MATCHES "^sim:(sm80|sm90|gfx942|gfx950|gfx1201)$")
    _kachel_compile_for_simulator(${target} ${CMAKE_MATCH_1} "${arg_SOURCES}" "${arg_OPTIONS}")
  elseif(arg_FOR MATCHES "^${gpu}(;${gpu})*$")
    _kachel_compile_with_nvcc(${target} "${arg_FOR}" "${arg_SOURCES}" "${arg_OPTIONS}")
  elseif(arg_FOR MATCHES "^gfx(942|950|1201)$")
    _kachel_compile_with_code_objects(${target} ${arg_FOR} "${arg_SOURCES}" "${arg_OPTIONS}")
  else()
    message(FATAL_ERROR "kachel_add_kernels: FOR is '${arg_FOR}'. Give one of sim:sm90, sim:sm80, sim:gfx942, sim:gfx950 "
                        "and sim:gfx1201, one of gfx942, gfx950 and gfx1201, or one or more GPUs from sm_80 on, such "
                        "as sm_80 sm_90a.")
  endif()
endfunction()

function(kachel_add_code_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOR;SOURCES;OPTIONS")
  set(gpu "gfx(942|950|1201)")
  if(NOT arg_FOR MATCHES "^${gpu}(;${gpu})*$" OR NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    string(REPLACE ";" " " given "${ARGV}")
    message(FATAL_ERROR "kachel_add_code_objects(${given}): give a name for the new target, FOR one or more of gfx942, "
                        "gfx950 and gfx1201, and SOURCES <files>.")
  endif()
  _kachel_require_hip_compiler(kachel_add_code_objects ${name})
  # Not named after the target alone, which Ninja takes for a rule of its own.
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}_code")
  set(objects "")
  foreach(source IN LISTS arg_SOURCES)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source STEM LAST_ONLY stem)
    foreach(gpu IN LISTS arg_FOR)
      set(object "${folder}/${stem}.${gpu}.hsaco")
      if(object IN_LIST objects)
        message(FATAL_ERROR "kachel_add_code_objects: ${name} would write ${stem}.${gpu}.hsaco twice. Name each GPU "
                            "once, and give the files different stems.")
      endif()
      _kachel_compile_for_amd("${object}" "${source}" ${gpu} "${arg_OPTIONS}")
      list(APPEND objects "${object}")
    endforeach()
  endforeach()
  add_custom_target(${name} ALL DEPENDS ${objects})
endfunction()

# For device code alone, clang ignores -MD and -MF.
function(_kachel_compile_for_amd object source gpu options)
  cmake_path(GET object PARENT_PATH folder)
  cmake_path(GET object FILENAME name)
  string(REPLACE " " "\\ " rule "${object}")
  _kachel_amd_command(command ${gpu})
  set(folders "$<TARGET_PROPERTY:kachel::kachel,INTERFACE_INCLUDE_DIRECTORIES>")
  add_custom_command(
    OUTPUT "${object}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND ${command} "-I$<JOIN:${folders},;-I>" ${options} -Xclang -dependency-file -Xclang "${object}.d" -Xclang -MT
            -Xclang "${rule}" "${source}" -o "${object}"
    DEPENDS "${source}"
    DEPFILE "${object}.d"
    COMMENT "Compiling ${name}"
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

# Each file becomes a code object. The project's compiler then takes the host code, with those bytes and the same kArch.
function(_kachel_compile_with_code_objects target gpu sources options)
  _kachel_require_hip_compiler(kachel_add_kernels ${target})
  _kachel_flags_of(flags ${target})
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embed_code_object.cmake")
  set(wrappers "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    _kachel_output_for(output ${target} "${source}")
    _kachel_compile_for_amd("${output}.hsaco" "${source}" ${gpu} "${flags};${options}")
    add_custom_command(
      OUTPUT "${output}.cpp"
      COMMAND "${CMAKE_COMMAND}" "-DCODE_OBJECT=${output}.hsaco" "-DSOURCE=${source}" "-DOUTPUT=${output}.cpp" -P
              "${script}"
      DEPENDS "${output}.hsaco" "${script}"
      VERBATIM)
    list(APPEND wrappers "${output}.cpp")
  endforeach()
  # g++ takes an included source for a header, in which it would warn of a base class from an unnamed namespace.
  _kachel_compile_for_host(${target} ${gpu} "${wrappers}" "$<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>")
endfunction()

# The target's include folders and definitions, for a command of its own.
function(_kachel_flags_of result target)
  set(folders "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  set(macros "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>")
  set(${result} "-I$<JOIN:${folders},$<SEMICOLON>-I>"
                "$<$<NOT:$<STREQUAL:${macros},>>:-D$<JOIN:${macros},$<SEMICOLON>-D>>" PARENT_SCOPE)
endfunction()

# The start of the paths of what a source becomes. The hash keeps files of one name apart.
function(_kachel_output_for result target source)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${target}_kernels")
  file(MAKE_DIRECTORY "${folder}")
  cmake_path(GET source FILENAME name)
  string(SHA256 hash "${source}")
  string(SUBSTRING ${hash} 0 8 hash)
  set(${result} "${folder}/${name}.${hash}" PARENT_SCOPE)
endfunction()

function(_kachel_compile_for_simulator target arch sources options)
  # The checker finds a source line by the frame pointers and the line tables. Above -O1, lines share instructions.
  set(flags -fno-strict-aliasing -fno-fast-math -ffp-contract=off -fno-omit-frame-pointer -fno-optimize-sibling-calls
            -gdwarf-4 "$<$<NOT:$<CONFIG:Debug>>:-O1>" "$<$<NOT:$<CONFIG:Debug>>:-g1>" ${options})
  _kachel_compile_for_host(${target} ${arch} "${sources}" "${flags}")
endfunction()

# A library of objects, so that the flags reach neither the target's other files nor these files in another target.
function(_kachel_compile_for_host target arch sources options)
  set(objects ${target}_kernels)
  add_library(${objects} OBJECT ${sources})
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_link_libraries(${objects} PRIVATE kachel::kachel)
  target_include_directories(${objects} PRIVATE "$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>")
  target_compile_definitions(${objects} PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_DEFINITIONS>" KACHEL_ARCH=${arch})
  target_compile_options(${objects} PRIVATE "$<TARGET_PROPERTY:${target},COMPILE_OPTIONS>" ${options})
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
  foreach(gpu IN LISTS gpus)
    string(REPLACE "sm_" "compute_" ptx ${gpu})
    list(APPEND flags -gencode=arch=${ptx},code=${gpu})
    if(gpu MATCHES "[0-9]$") # PTX, from which the driver compiles for later GPUs
      list(APPEND flags -gencode=arch=${ptx},code=${ptx})
    endif()
  endforeach()
  _kachel_flags_of(target_flags ${target})
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source FILENAME name)
    _kachel_output_for(output ${target} "${source}")
    set(object "${output}.$<CONFIG>.o")
    add_custom_command(
      OUTPUT "${object}"
      COMMAND "${KACHEL_NVCC}" ${flags} ${target_flags} ${options} -MD -MF "${object}.d" -c "${source}" -o "${object}"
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
