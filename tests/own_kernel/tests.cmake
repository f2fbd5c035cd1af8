target_compile_options(test_own_kernel PRIVATE -fno-strict-aliasing)
target_compile_definitions(test_own_kernel PRIVATE KACHEL_NVCC="${KACHEL_NVCC}")
