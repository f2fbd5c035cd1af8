// How a kernel's arguments describe queries, keys, values and their caches.
#pragma once

#include "kachel/core/base.hpp"

namespace kachel::detail {

/// A thread holds so many neighbouring values of a head at a time, which are called a run.
inline constexpr int kHeadRun = 8;

/// An array [outer, inner, heads, cols]. Its first two dimensions are a batch and a sequence, or pages and their
/// places.
struct HeadArray {
  void* data = nullptr;
  i64 outer_stride = 0;
  i64 inner_stride = 0;
  i64 head_stride = 0;
  i64 col_stride = 1;
};

}  // namespace kachel::detail
