// The tile layer names every target's instructions, so each target declares the others'. None is ever defined.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel::detail::arch {

struct NoResult {
  template <class T>
  KACHEL_HOST_DEVICE operator T() const {  // NOLINT(google-explicit-constructor)
    return {};
  }
};

}  // namespace kachel::detail::arch

#if defined(__clang__)
#define KACHEL_MISSING(name)       \
  template <auto..., class... Any> \
  __attribute__((device, error("this GPU has no instruction for arch::" #name))) NoResult name(const Any&...);
#else
#define KACHEL_MISSING(name)       \
  template <auto..., class... Any> \
  __attribute__((device)) NoResult name(const Any&...);
#endif

// clang-format off
#define KACHEL_ONLY_NVIDIA(X)                                                                                        \
  X(barrier_arrive) X(barrier_arrive_and_expect) X(barrier_init) X(barrier_wait) X(cluster_arrive)                   \
  X(cluster_arrive_relaxed) X(cluster_wait) X(commit_box_stores) X(commit_copies) X(copy_async) X(elect_lane)        \
  X(fence_async_proxy) X(fence_barrier_init) X(grow_registers) X(in_block) X(let_next_kernel_start) X(load_box)      \
  X(load_box_once) X(load_matrices) X(multicast_box) X(narrow_fp16_pair) X(pass_threads) X(prefetch_bytes)           \
  X(prefetch_map) X(arrive_after_async_loads) X(ballot) X(byte_distances) X(largest_in_warp)                         \
  X(round_to_fp8_pair) X(shrink_registers) X(store_box) X(store_matrices) X(wait_box_stores) X(wait_copies)          \
  X(wait_for_previous_kernel) X(warp_mma) X(warp_sparse_mma) X(warpgroup_commit) X(warpgroup_fence) X(warpgroup_mma) \
  X(warpgroup_wait) X(widen_fp8_pair) X(max_or_nan_pairs)

#define KACHEL_ONLY_AMD(X)                                                                                \
  X(load_to_shared) X(load_transposed) X(schedule_fence) X(schedule_next) X(wait_loads) \
  X(wave_mma)
// clang-format on
