# The tutorial. Each step is built for both simulators and, where there is nvcc, for GPUs.

function(add_step step suffix)
  set(program ${step}_${suffix})
  add_executable(${program})
  target_compile_options(${program} PRIVATE -Wall -Wextra)
  kachel_add_kernels(${program} FOR ${ARGN} SOURCES ${step}.cpp)
  add_test(NAME examples.${program} COMMAND ${program})
  set_tests_properties(examples.${program} PROPERTIES LABELS examples SKIP_RETURN_CODE 77)
endfunction()

foreach(step IN ITEMS 1_copy 2_transpose 3_gemm 4_stages 5_preshuffle)
  add_step(${step} sim90 sim:sm90)
  add_step(${step} sim80 sim:sm80)
  set_target_properties(${step}_sim80_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # or clang-tidy reads it twice
  if(KACHEL_NVCC)
    add_step(${step} gpu sm_80 sm_90a)
  endif()
endforeach()
