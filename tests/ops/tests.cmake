# For PoisonedMatrix.
target_sources(test_ops PRIVATE "${PROJECT_SOURCE_DIR}/tests/gemm/harness.cpp")
