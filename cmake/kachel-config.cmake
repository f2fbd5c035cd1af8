# What find_package(kachel) reads. It defines the target kachel::kachel and the function kachel_add_kernels.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/kachel-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/kernels.cmake")
