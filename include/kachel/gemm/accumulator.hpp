// The accumulator holds a thread's fragment of the transposed tile of C, and applies the scales that vary along K.
#pragma once

#include "kachel/core/scaling.hpp"
#include "kachel/gemm/feed.hpp"

namespace kachel::detail {

/// Returns how much too small the operands' conversions make the sums.
KACHEL_CONSTEXPR float shortfall_of(const Config& c) {
  if (dequantizes(c)) return dequantize_shortfall(c.a);
  if (folds_exponents(c)) return 1 / kFoldedExcess;
  if (c.b == Type::int4 && multiplied_type(c, Side::b) == Type::fp8) return kInt4InFp8Shortfall;
  return halves_fp8(c) ? 4 : 1;
}

template <Config C>
class Accumulator {
  static constexpr int kPartialK = partial_k(C);

 public:
  static constexpr Type kType = kPartialK > 0 ? Type::fp32 : kMma<C>.instruction.sum_type();
  static constexpr Distribution kDistribution = kMma<C>.c();
  /// The epilogue must multiply the sums by this to get the product.
  static constexpr float kFactor = shortfall_of(C);

  using Sums = Tile<kType, kDistribution>;

  KACHEL_DEVICE explicit Accumulator(const Role<C>& role) : role_(role) {
    if constexpr (kPartialK == 0) clear_for_mma<kMma<C>>(sums_);
    if constexpr (kDefers) {
      clear_for_mma<kMma<C>>(partial_);
      save_scales({}, Unscaled{}, Unscaled{});
    }
  }

  /// Accumulates one slice of a step. With wgmma it may still be running afterwards. Where a partial sum is deferred,
  /// last_step_done() is called as soon as wgmma has finished with the step before.
  template <class B, class A, class ScalesOfB, class ScalesOfA, class Done>
  KACHEL_DEVICE void add(int slice, const B& b, const A& a, const ScalesOfB& b_scales, const ScalesOfA& a_scales,
                         const Done& last_step_done) {
    if constexpr (kPartialK == 0) {
      mma<kMma<C>>(sums_, as_multiplied(b), as_multiplied(a));
    } else {
      static_for<kCount>([&](auto index) KACHEL_INLINE_LAMBDA {
        constexpr int kIndex = decltype(index)::kValue;
        constexpr Repeats kRepeats = piece(kIndex);
        const int k = slice * kSlice + kRepeats.first.k * kInstruction.k;
        constexpr Coord kCorner = corner_of(kIndex);
        const auto rows = b_scales.template along<kDistribution.one_per_row().transposed()>(0, k);
        const auto cols = a_scales.template along<kCols>(kCorner.col, k);
        if constexpr (kDefers) {
          wait_mma<kMma<C>, 0>();
          if (kIndex == 0 && slice == 0) last_step_done();
          add_partial<(kIndex + kCount - 1) % kCount>();
          role_.ping_pong().wait();
        }
        mma<kMma<C>, kRepeats>(partial_, as_multiplied(b), as_multiplied(a), k % kPartialK != 0);
        if constexpr (kDefers) role_.ping_pong().pass_on();
        save_scales(kCorner, rows, cols);
        if (!kDefers && (k + kRepeats.count.k * kInstruction.k) % kPartialK == 0) add_partial<kIndex>();
      });
    }
  }

  KACHEL_DEVICE void finish() {
    if constexpr (kPartialK == 0) finish_mma<kMma<C>>(sums_);
    if constexpr (kDefers) add_partial<kCount - 1>();
  }

  KACHEL_DEVICE Sums& sums() { return sums_; }

 private:
  static constexpr int kSlice = slice_k(C);
  static constexpr Shape kInstruction = kMma<C>.instruction.shape;
  static constexpr Shape kAllRepeats = kMma<C>.repeats;
  static constexpr Shape kPieceRepeats = partial_repeats(C);
  static constexpr Shape kPieces{kAllRepeats.m / kPieceRepeats.m, kAllRepeats.n / kPieceRepeats.n,
                                 kAllRepeats.k / kPieceRepeats.k};
  static constexpr int kCount = kPieces.m * kPieces.n * kPieces.k;
  static constexpr bool kDefers = defers_partial_sum(C);
  static constexpr Distribution kPartial = kPartialK > 0 ? only(kMma<C>, {{}, kPieceRepeats}).c() : Distribution{};
  static constexpr Distribution kRows = kPartial.one_per(Axis::row);
  static constexpr Distribution kCols = kPartial.one_per(Axis::col);

  template <class Operand>
  static KACHEL_DEVICE decltype(auto) as_multiplied(const Operand& operand) {
    if constexpr (!halves_fp8(C)) {
      return operand;
    } else if constexpr (requires { operand.metadata; }) {
      auto values = halved_into_fnuz(operand.values);
      return SparseOperand<decltype(values), decltype(operand.metadata)>{values, operand.metadata};
    } else {
      return halved_into_fnuz(operand);
    }
  }

  static KACHEL_CONSTEXPR Repeats piece(int index) {
    const int place = index / kPieces.k;
    return {
        {place / kPieces.n * kPieceRepeats.m, place % kPieces.n * kPieceRepeats.n, index % kPieces.k * kPieceRepeats.k},
        kPieceRepeats};
  }

  static KACHEL_CONSTEXPR Coord corner_of(int index) {
    return {piece(index).first.m * kInstruction.m, piece(index).first.n * kInstruction.n};
  }

  template <class Rows, class Cols>
  KACHEL_DEVICE void save_scales(Coord corner, const Rows& rows, const Cols& cols) {
    KACHEL_UNROLL
    for (int e = 0; e < decltype(row_scales_)::kElements; ++e) {
      row_scales_.words[e] = rows.at(corner.row + place<kRows.element>(e).row);
    }
    KACHEL_UNROLL
    for (int e = 0; e < decltype(col_scales_)::kElements; ++e)
      col_scales_.words[e] = cols.at(place<kCols.element>(e).col);
  }

  template <int Piece>
  KACHEL_DEVICE void add_partial() {
    constexpr Coord kCorner = corner_of(Piece);
    finish_mma<kMma<C>>(partial_);
    KACHEL_UNROLL
    for (int e = 0; e < decltype(partial_)::kElements; ++e) {
      const Coord where = place<kPartial.element>(e);
      const float scale = value_at(row_scales_, where) * value_at(col_scales_, where);
      sums_.words[index_at<kDistribution.element>(kCorner + where)] += partial_.get(e) * scale;
    }
    // AMD's compiler would delay the additions of several steps to the last, and keep all their partial sums live.
    if constexpr (is_amd(C.arch)) pin(sums_);
  }

  const Role<C>& role_;
  Sums sums_;
  Tile<kMma<C>.instruction.sum_type(), kPartial> partial_;
  Tile<Type::fp32, kRows> row_scales_;
  Tile<Type::fp32, kCols> col_scales_;  ///< These are often all equal, and then the compiler keeps only one.
};

}  // namespace kachel::detail
