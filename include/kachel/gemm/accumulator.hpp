// A thread's sums: its share of the transposed tile of C.
#pragma once

#include "kachel/core/scaling.hpp"
#include "kachel/gemm/geometry.hpp"
#include "kachel/tile/mma.hpp"

namespace kachel::detail {

template <Config C>
class Accumulator {
  static constexpr int kPartialK = partial_k(C);

 public:
  static constexpr Type kType = kPartialK > 0 ? Type::fp32 : kMma<C>.instruction.sum_type();
  static constexpr Distribution kDistribution = kMma<C>.c();
  /// What the sums must be multiplied by to give the product.
  static constexpr float kFactor = dequantizes(C) ? dequantize_shortfall(C.a) : 1.0F;

  using Sums = Tile<kType, kDistribution>;

  KACHEL_DEVICE Accumulator() {
    if constexpr (kPartialK == 0) clear_for_mma<kMma<C>>(sums_);
  }

  /// Adds one slice of a step. With wgmma it may still be running afterwards.
  template <class B, class A, class ScalesOfB, class ScalesOfA>
  KACHEL_DEVICE void add(int slice, const B& b, const A& a, const ScalesOfB& of_b, const ScalesOfA& of_a) {
    if constexpr (kPartialK == 0) {
      mma<kMma<C>>(sums_, b, a);
    } else {
      static_for<kPieces.m * kPieces.n * kPieces.k>([&](auto index) KACHEL_INLINE_LAMBDA {
        constexpr Repeats kSome = piece(decltype(index)::kValue);
        const int k = slice * kSlice + kSome.first.k * kOne.k;
        constexpr Coord kCorner{kSome.first.m * kOne.m, kSome.first.n * kOne.n};
        const auto rows = of_b.template along<kDistribution.one_per_row().transposed()>(0, k);
        const auto cols = of_a.template along<kPartial.one_per(Axis::col)>(kCorner.col, k);
        mma<kMma<C>, kSome>(partial_, b, a, k % kPartialK != 0);
        if ((k + kSome.count.k * kOne.k) % kPartialK == 0) add_partial(kCorner, rows, cols);
      });
    }
  }

  KACHEL_DEVICE void finish() {
    if constexpr (kPartialK == 0) finish_mma<kMma<C>>(sums_);
  }

  KACHEL_DEVICE Sums& sums() { return sums_; }

 private:
  static constexpr int kSlice = slice_k(C);
  static constexpr Shape kOne = kMma<C>.instruction.shape;
  static constexpr Shape kAll = kMma<C>.repeats;
  static constexpr Shape kEach = partial_repeats(C);
  static constexpr Shape kPieces{kAll.m / kEach.m, kAll.n / kEach.n, kAll.k / kEach.k};
  static constexpr Distribution kPartial = kPartialK > 0 ? only(kMma<C>, {{}, kEach}).c() : Distribution{};

  static KACHEL_CONSTEXPR Repeats piece(int index) {
    const int place = index / kPieces.k;
    return {{place / kPieces.n * kEach.m, place % kPieces.n * kEach.n, index % kPieces.k * kEach.k}, kEach};
  }

  template <class Rows, class Cols>
  KACHEL_DEVICE void add_partial(Coord corner, const Rows& rows, const Cols& cols) {
    finish_mma<kMma<C>>(partial_);
    KACHEL_UNROLL
    for (int e = 0; e < decltype(partial_)::kElements; ++e) {
      const Coord where = place<kPartial.element>(e);
      const float scale = rows.at(corner.row + where.row) * cols.at(where.col);
      sums_.words[index_at<kDistribution.element>(corner + where)] += partial_.get(e) * scale;
    }
  }

  Sums sums_;
  Tile<kMma<C>.instruction.sum_type(), kPartial> partial_;
};

}  // namespace kachel::detail
