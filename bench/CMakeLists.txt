add_executable(kachel_sweep sweep.cpp)
target_link_libraries(kachel_sweep PRIVATE kachel kachel_private)

add_library(kachel_estimates MODULE estimates.cpp)
target_link_libraries(kachel_estimates PRIVATE kachel kachel_private)

if(KACHEL_NVCC)
  add_library(kachel_read_once MODULE)
  kachel_add_kernels(kachel_read_once FOR sm_80 sm_90a SOURCES read_once.cpp)
endif()
