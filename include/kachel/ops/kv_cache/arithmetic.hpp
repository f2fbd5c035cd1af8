// The arithmetic of append_kv and merge_attention on tiles, for their own kernels and for any that fuses them.
#pragma once

#include "kachel/tile/arithmetic.hpp"

namespace kachel::detail {

/// Returns values as a cache holds them. Only fp8 has scales, one for each row. It multiplies by their inverses, and
/// saturates.
template <Type Cache, Type T, Distribution D, Distribution PerRow>
KACHEL_DEVICE auto as_cached(const Tile<T, D>& values, [[maybe_unused]] Tile<Type::fp32, PerRow> scales) {
  Tile<Cache, D> stored;
  if constexpr (Cache == Type::fp8) {
    map_tile(scales, [](float scale) KACHEL_INLINE_LAMBDA { return fast_reciprocal(scale); }, scales);
    map_tile(stored, Times{}, values, scales);
  } else {
    convert_tile(stored, values);
  }
  return stored;
}

/// Sums results of attention over parts of the keys, as an online softmax of their natural log-sum-exps. The tile is
/// some of one row.
template <Distribution D>
class MergedParts {
 public:
  /// A part with no visible key changes no bit, whatever its values are.
  template <Type T>
  KACHEL_DEVICE void add(const Tile<T, D>& values, float lse) {
    if (lse == -kInfinity) return;
    const float top = Maximum{}(top_, lse);
    const float kept = fast_exp2((top_ - top) * kLog2OfE);
    const float weight = fast_exp2((lse - top) * kLog2OfE);
    map_tile(
        sums_, [=](float sum, float value) KACHEL_INLINE_LAMBDA { return sum * kept + value * weight; }, sums_, values);
    total_ = total_ * kept + weight;
    top_ = top;
  }

  KACHEL_DEVICE auto result() const {
    const float factor = total_ == 0 ? 0 : fast_reciprocal(total_);
    Tile<Type::fp32, D> values;
    map_tile(values, [factor](float sum) KACHEL_INLINE_LAMBDA { return sum * factor; }, sums_);
    return values;
  }

  KACHEL_DEVICE float lse() const { return total_ == 0 ? -kInfinity : top_ + fast_log2(total_) * kLogOf2; }

 private:
  Tile<Type::fp32, D> sums_;
  float top_ = -kInfinity;
  float total_ = 0;
};

}  // namespace kachel::detail
