# The tutorial. The first five steps are built for the five simulators and, where there are compilers, for GPUs.

# The standard headers take half of a step's compile for a simulator, so they are precompiled once, with its flags.
function(share_standard_headers kernels)
  if(NOT TARGET standard_headers)
    file(CONFIGURE OUTPUT empty.cpp CONTENT "")
    add_library(standard_headers OBJECT "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
    target_compile_options(standard_headers PRIVATE "$<TARGET_PROPERTY:${kernels},COMPILE_OPTIONS>")
    target_precompile_headers(standard_headers PRIVATE <algorithm> <cmath> <functional> <memory> <random>)
  endif()
  target_precompile_headers(${kernels} REUSE_FROM standard_headers)
endfunction()

function(add_step step suffix)
  set(program ${step}_${suffix})
  add_executable(${program})
  target_compile_options(${program} PRIVATE -Wall -Wextra)
  kachel_add_kernels(${program} FOR ${ARGN} SOURCES ${step}.cpp)
  if(TARGET ${program}_kernels)
    share_standard_headers(${program}_kernels)
  endif()
  add_test(NAME examples.${program} COMMAND ${program})
  set_tests_properties(examples.${program} PROPERTIES LABELS examples SKIP_RETURN_CODE 77)
endfunction()

set(steps 1_copy 2_transpose 3_gemm 4_stages 5_preshuffle)
set(amd_gpus gfx942 gfx950 gfx1201)
foreach(step IN LISTS steps)
  add_step(${step} sim90 sim:sm90)
  foreach(arch IN ITEMS sm80 ${amd_gpus})
    string(REGEX REPLACE "^[a-z]+" sim suffix ${arch})
    add_step(${step} ${suffix} sim:${arch})
    set_target_properties(${step}_${suffix}_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # clang-tidy reads it once
  endforeach()
  if(KACHEL_NVCC)
    add_step(${step} gpu sm_80 sm_90a)
  endif()
endforeach()
foreach(step IN ITEMS 6_hopper_gemm 7_attention)
  add_step(${step} sim90 sim:sm90)
  if(KACHEL_NVCC)
    add_step(${step} gpu sm_90a)
  endif()
endforeach()
add_step(async_gemm sim950 sim:gfx950)

if(KACHEL_HIP_COMPILER)
  list(TRANSFORM steps APPEND .cpp OUTPUT_VARIABLE files)
  kachel_add_code_objects(tutorial FOR ${amd_gpus} SOURCES ${files} OPTIONS -Wall -Wextra)
  kachel_add_code_objects(async_gemm FOR gfx950 SOURCES async_gemm.cpp OPTIONS -Wall -Wextra)
endif()

# The machine code has the derived wait before a barrier, and no wait for all loads ahead of a product.
find_program(KACHEL_LLVM_OBJDUMP llvm-objdump-22)
if(KACHEL_HIP_COMPILER AND KACHEL_LLVM_OBJDUMP)
  add_test(NAME examples.async_gemm_machine_code
           COMMAND "${KACHEL_LLVM_OBJDUMP}" --disassemble-symbols=_ZN6kachel6detail5enterI9AsyncGemmEEvNT_9ArgumentsE
                   "${CMAKE_CURRENT_BINARY_DIR}/async_gemm_code/async_gemm.gfx950.hsaco")
  set_tests_properties(
    examples.async_gemm_machine_code
    PROPERTIES LABELS examples FAIL_REGULAR_EXPRESSION "vmcnt\\(0\\).*v_mfma;scratch_"
               PASS_REGULAR_EXPRESSION "vmcnt\\(10\\)[^\n]*\n([^\n]*s_waitcnt[^\n]*\n)?\ts_barrier.*offen lds.*v_mfma")
endif()
