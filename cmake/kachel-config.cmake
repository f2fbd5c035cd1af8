# What find_package(kachel) reads. It defines the target kachel::kachel and the function kachel_add_kernels.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_package(fmt CONFIG QUIET) # only a library that was built with KACHEL_LINK_FMT needs it
include("${CMAKE_CURRENT_LIST_DIR}/kachel-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/kernels.cmake")
