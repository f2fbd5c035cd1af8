// One warp's product of 16 rows, on any target's matrix instruction.
#pragma once

#include "kachel/ops/attention/config.hpp"
#include "kachel/tile/mma.hpp"

namespace kachel::detail {

/// Computes sums[16, N] += left[16, K] * right[N, K]^T. AMD's accumulator has a lane for each column, so there the
/// instruction computes the transpose. On every target a row of the sums then lies in few lanes.
template <Type T, int N, int K>
struct WarpProduct {
  static constexpr bool kTransposed = is_amd(kArch);
  static constexpr Instruction kOne = warp_instruction(kArch, T);
  static constexpr TiledMma kMma{kOne, {kTransposed ? N / 16 : 1, kTransposed ? 1 : N / 8, K / kOne.shape.k}};
  static constexpr Distribution kLeft = kTransposed ? kMma.b() : kMma.a();
  static constexpr Distribution kRight = kTransposed ? kMma.a() : kMma.b();
  static constexpr Distribution kSums = kTransposed ? kMma.c().transposed() : kMma.c();

  static KACHEL_DEVICE void add(Tile<Type::fp32, kSums>& sums, const Tile<T, kLeft>& left,
                                const Tile<T, kRight>& right) {
    if constexpr (kTransposed) {
      auto flipped = transposed(sums);
      mma<kMma>(flipped, right, left);
      sums = transposed(flipped);
    } else {
      mma<kMma>(sums, left, right);
    }
  }
};

/// This is one warp's accumulator of so many columns. A warp's share of wgmma's is the same.
template <int Cols>
inline constexpr Distribution kWarpSums = WarpProduct<Type::bf16, Cols, 32>::kSums;

}  // namespace kachel::detail
