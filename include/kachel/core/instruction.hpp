// Matrix instructions as data: their shapes, types and operand distributions, and the memory orders that follow.
// Every instruction computes C[m, n] += A[m, k] * B[n, k], so K runs along the columns of both operands.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/core/layout.hpp"
#include "kachel/core/number.hpp"

namespace kachel {

struct Shape {
  int m = 0;
  int n = 0;
  int k = 0;

  KACHEL_CONSTEXPR bool operator==(const Shape& other) const { return m == other.m && n == other.n && k == other.k; }
};

/// How NVIDIA's tensor cores hold 8 rows of 16 bytes: one register a lane, four lanes a row.
KACHEL_CONSTEXPR Distribution core_matrix(Type type = Type::bf16) {
  return Distribution{}.repeat(Axis::col, 32 / bits_of(type)).spread(Axis::col, 4).spread(Axis::row, 8);
}

struct Instruction {
  enum class Kind : u8 {
    warp,       ///< mma.sync: both operands in registers
    warpgroup,  ///< wgmma: B in shared memory, A there or in registers; finishes asynchronously
    scalar,     ///< multiply-adds in true fp32, outside the tensor cores. Each lane holds all that its sums need
  };

  Kind kind = Kind::warp;
  Type type = Type::bf16;  ///< of A. On the tensor cores fp32 stands for tf32
  Shape shape = {};
  Type b_type = type;   ///< differs only between fp8 and bf8
  bool sparse = false;  ///< A holds two of each four values along K, so it has half as many columns

  /// Of K, how much one register of metadata covers.
  static constexpr int kMetadataK = 64;

  KACHEL_CONSTEXPR int warps() const { return kind == Kind::warpgroup ? 4 : 1; }
  KACHEL_CONSTEXPR Type sum_type() const { return type == Type::int8 ? Type::int32 : Type::fp32; }

  KACHEL_CONSTEXPR Distribution c() const { return sixteen_rows(core_matrix(), shape.n); }

  KACHEL_CONSTEXPR int a_cols() const { return sparse ? shape.k / 2 : shape.k; }

  KACHEL_CONSTEXPR Distribution a() const {
    return kind == Kind::scalar ? whole_k(c().one_per_row()) : sixteen_rows(core_matrix(type), a_cols());
  }

  /// Not for Kind::warpgroup.
  KACHEL_CONSTEXPR Distribution b() const {
    if (kind == Kind::scalar) return whole_k(c().transposed().one_per_row());
    return core_matrix(type).repeat(Axis::col, sparse ? 4 : 2);
  }

  /// Where a sparse A's values belong, as a matrix of bytes. A nibble is for four values along K, and holds the places
  /// of the two that are kept, the lower in its low bits.
  KACHEL_CONSTEXPR Distribution metadata() const {
    if (is_half(type)) {
      const Distribution rows = Distribution{}.repeat(Axis::col, 2).spread(Axis::col, 4).spread(Axis::row, 8);
      return rows.repeat(Axis::row, 2).spread(Axis::row, warps());
    }
    const Distribution warp{Digits{}.then(4, {0, 1}), Digits{}.then(2, {8, 0}).then(2, {0, 4}).then(8, {1, 0})};
    return warp.spread(Axis::row, warps());
  }

 private:
  KACHEL_CONSTEXPR Distribution sixteen_rows(const Distribution& core, int cols) const {
    return core.repeat(Axis::row, 2).repeat(Axis::col, cols / core.shape().col).spread(Axis::row, warps());
  }

  /// All of K for each of two rows, K the faster.
  KACHEL_CONSTEXPR Distribution whole_k(const Distribution& rows) const {
    return {Digits{}.then(shape.k, {0, 1}).then(2, rows.element.place(1)), rows.thread};
  }
};

/// The tensor cores take 32 bytes of K at a time. fp8 and bf8 are widened to fp16 on their way to mma.sync.
KACHEL_CONSTEXPR Instruction mma_sync(Type a, Type b) {
  return {Instruction::Kind::warp, a, {16, 8, 256 / bits_of(a)}, b};
}
KACHEL_CONSTEXPR Instruction mma_sync(Type type) { return mma_sync(type, type); }

KACHEL_CONSTEXPR Instruction wgmma(Type a, Type b, int n) {
  return {Instruction::Kind::warpgroup, a, {64, n, 256 / bits_of(a)}, b};
}
KACHEL_CONSTEXPR Instruction wgmma(Type type, int n) { return wgmma(type, type, n); }

/// The 2:4 form: of mma_sync for fp16 and bf16, and of wgmma also for fp8 and bf8.
KACHEL_CONSTEXPR Instruction sparse(Instruction dense) {
  dense.shape.k *= 2;
  dense.sparse = true;
  return dense;
}

KACHEL_CONSTEXPR Instruction scalar_fma() { return {Instruction::Kind::scalar, Type::fp32, {16, 8, 4}}; }

/// Whether the tensor cores multiply these two.
KACHEL_CONSTEXPR bool can_multiply(Type a, Type b) {
  return (is_fp8(a) && is_fp8(b)) || (a == b && (is_half(a) || a == Type::fp32 || a == Type::int8));
}

/// The widths that arch/wgmma.hpp spells out.
KACHEL_CONSTEXPR bool is_wgmma_width(int n) {
  return (n >= 8 && n <= 256 && is_power_of_two(n)) || n == 48 || (n >= 96 && n <= 224 && n % 32 == 0);
}

/// A larger product made of one instruction. Each group of threads (a warp or a warpgroup) repeats it along m, n and k,
/// and the groups lie side by side along m, then n.
struct TiledMma {
  Instruction instruction = {};
  Shape repeats = {1, 1, 1};
  int groups_m = 1;
  int groups_n = 1;

  KACHEL_CONSTEXPR Distribution a() const {
    const Distribution group = instruction.a().repeat(Axis::col, repeats.k).repeat(Axis::row, repeats.m);
    return group.spread(Axis::row, groups_m).replicate(groups_n);
  }

  KACHEL_CONSTEXPR Distribution metadata() const {
    const int along_k = repeats.k * instruction.shape.k / Instruction::kMetadataK;
    const Distribution group = instruction.metadata().repeat(Axis::col, along_k).repeat(Axis::row, repeats.m);
    return group.spread(Axis::row, groups_m).replicate(groups_n);
  }

  KACHEL_CONSTEXPR Distribution b() const {
    const Distribution group = instruction.b().repeat(Axis::col, repeats.k).repeat(Axis::row, repeats.n);
    return group.replicate(groups_m).spread(Axis::row, groups_n);
  }

  KACHEL_CONSTEXPR Distribution c() const {
    const Distribution group = instruction.c().repeat(Axis::col, repeats.n).repeat(Axis::row, repeats.m);
    return group.spread(Axis::row, groups_m).spread(Axis::col, groups_n);
  }
};

/// Some of a TiledMma's repeats.
struct Repeats {
  Shape first = {};
  Shape count = {};
};

/// The product that they make by themselves.
KACHEL_CONSTEXPR TiledMma only(TiledMma whole, const Repeats& some) {
  whole.repeats = some.count;
  return whole;
}

/// The order in which wgmma reads an operand that is not swizzled: core matrices that follow each other along K.
KACHEL_CONSTEXPR Distribution core_matrix_unit(Type type, int cols) {
  const int width = core_matrix(type).shape().col;
  return Distribution{}.repeat(Axis::col, width).spread(Axis::row, 8).spread(Axis::col, cols / width);
}

inline constexpr int kSwizzleBytes = 128;

/// Elements in one swizzled row of swizzled_layout.
KACHEL_CONSTEXPR int swizzle_width(Type type) { return kSwizzleBytes * 8 / bits_of(type); }

/// The shared-memory layout that TMA writes, wgmma reads, and ldmatrix reads without bank conflicts: panels of
/// [rows][128 bytes], each row's 16-byte pieces XORed with its number. It must start at a multiple of 1024 bytes, and
/// have a multiple of 8 rows.
KACHEL_CONSTEXPR Layout swizzled_layout(Type type, Coord shape) {
  const int width = swizzle_width(type);
  if (shape.row % 8 != 0) detail::refuse("swizzled_layout needs a multiple of 8 rows");
  if (shape.col % width != 0) detail::refuse("swizzled_layout needs columns that are a multiple of swizzle_width");
  int piece_bits = 0;
  while (8 << piece_bits < width) ++piece_bits;
  const Layout rows = Layout::linear(shape.row * shape.col).swizzle(0, 3, piece_bits, 3).unmerge(0, width);
  return rows.unmerge(0, shape.row).swap(0, 1).merge(1);
}

/// The same for a matrix that is contiguous along the given axis.
KACHEL_CONSTEXPR Layout swizzled_layout(Type type, Coord shape, Axis contiguous) {
  return contiguous == Axis::col ? swizzled_layout(type, shape)
                                 : swizzled_layout(type, {shape.col, shape.row}).swap(0, 1);
}

}  // namespace kachel
