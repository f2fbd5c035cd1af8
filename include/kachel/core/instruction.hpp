// Describes matrix instructions as data: their shapes, types and fragments, and the memory orders that follow. Every
// instruction computes C[m, n] += A[m, k] * B[n, k], so K runs along the columns of both operands.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/core/number.hpp"
#include "kachel/core/swizzle.hpp"

namespace kachel {

struct Shape {
  int m = 0;
  int n = 0;
  int k = 0;

  KACHEL_CONSTEXPR bool operator==(const Shape& other) const { return m == other.m && n == other.n && k == other.k; }
};

namespace detail {

/// NVIDIA's tensor cores hold a core matrix of 8 rows by 16 bytes in one register a lane, with four lanes a row.
KACHEL_CONSTEXPR Distribution core_matrix(Type type = Type::bf16) {
  return Distribution{}.repeat(Axis::col, 32 / bits_of(type)).spread(Axis::col, 4).spread(Axis::row, 8);
}

}  // namespace detail

struct Instruction {
  enum class Kind : detail::u8 {
    warp,       ///< mma.sync takes both operands from registers.
    warpgroup,  ///< wgmma is asynchronous. It takes B from shared memory, and A from there or from registers.
    scalar,     ///< Plain multiply-adds work in true fp32. Each lane holds all that its sums need.
    /// MFMA and WMMA take both operands from registers. A lane holds 16 bytes of one row of A, which one load brings.
    /// Where the hardware takes less, mma issues several instructions, which permutes K alike in A and B.
    mfma,
    wmma,
  };

  Kind kind = Kind::warp;
  Type type = Type::bf16;  ///< This is A's type. On NVIDIA's tensor cores fp32 stands for tf32.
  Type b_type = type;      ///< It may differ from A's only between fp8 and bf8.
  bool sparse = false;     ///< A holds two of each four values along K, so it has half as many columns.
  Shape shape = {};

  KACHEL_CONSTEXPR bool is_amd() const { return kind == Kind::mfma || kind == Kind::wmma; }
  KACHEL_CONSTEXPR int warps() const { return kind == Kind::warpgroup ? 4 : 1; }
  KACHEL_CONSTEXPR Type sum_type() const { return type == Type::int8 ? Type::int32 : Type::fp32; }

  KACHEL_CONSTEXPR Distribution c() const {
    if (!is_amd()) return sixteen_rows(detail::core_matrix(), shape.n);
    const Distribution wave = along_rows(kind == Kind::mfma ? 4 : 8).transposed();
    return wave.repeat(Axis::row, shape.m / wave.shape().row);
  }

  KACHEL_CONSTEXPR int a_cols() const { return sparse ? shape.k / 2 : shape.k; }

  KACHEL_CONSTEXPR Distribution a() const {
    if (is_amd()) return along_rows(128 / bits_of(type));
    return kind == Kind::scalar ? whole_k(c().one_per_row()) : sixteen_rows(detail::core_matrix(type), a_cols());
  }

  /// Kind::warpgroup has no B fragment.
  KACHEL_CONSTEXPR Distribution b() const {
    if (is_amd()) return along_rows((sparse ? 256 : 128) / bits_of(type));
    if (kind == Kind::scalar) return whole_k(c().transposed().one_per_row());
    return detail::core_matrix(type).repeat(Axis::col, sparse ? 4 : 2);
  }

  /// Returns the distribution of a sparse A's metadata, as a matrix of bytes. A nibble is for four values along K, and
  /// holds the places of the two that are kept, the lower in its low bits.
  KACHEL_CONSTEXPR Distribution metadata() const {
    if (is_amd()) return along_rows(32 / bits_of(type));
    if (detail::is_half(type)) {
      const Distribution rows = Distribution{}.repeat(Axis::col, 2).spread(Axis::col, 4).spread(Axis::row, 8);
      return rows.repeat(Axis::row, 2).spread(Axis::row, warps());
    }
    const Distribution warp{detail::Digits{}.then(4, {0, 1}),
                            detail::Digits{}.then(2, {8, 0}).then(2, {0, 4}).then(8, {1, 0})};
    return warp.spread(Axis::row, warps());
  }

  /// Returns how much of K the metadata covers: one instruction, or for mma.sp and a 16-bit wgmma two.
  KACHEL_CONSTEXPR int metadata_k() const { return 8 * metadata().shape().col; }

 private:
  /// Gives each row a lane, which holds a run of it. The wave's further lanes have the runs that follow.
  KACHEL_CONSTEXPR Distribution along_rows(int run) const {
    const int lanes = kind == Kind::mfma ? 64 : 32;
    return Distribution{}.repeat(Axis::col, run).spread(Axis::row, shape.m).spread(Axis::col, lanes / shape.m);
  }

  KACHEL_CONSTEXPR Distribution sixteen_rows(const Distribution& core, int cols) const {
    return core.repeat(Axis::row, 2).repeat(Axis::col, cols / core.shape().col).spread(Axis::row, warps());
  }

  /// Gives a thread all of K for each of two rows, with K the faster.
  KACHEL_CONSTEXPR Distribution whole_k(const Distribution& rows) const {
    return {detail::Digits{}.then(shape.k, {0, 1}).then(2, rows.element.place(1)), rows.thread};
  }
};

/// The tensor cores take 32 bytes of K at a time. fp8 and bf8 are widened to fp16 on their way to mma.sync.
KACHEL_CONSTEXPR Instruction mma_sync(Type a, Type b) {
  return {Instruction::Kind::warp, a, b, false, {16, 8, 256 / bits_of(a)}};
}
KACHEL_CONSTEXPR Instruction mma_sync(Type type) { return mma_sync(type, type); }

KACHEL_CONSTEXPR Instruction wgmma(Type a, Type b, int n) {
  return {Instruction::Kind::warpgroup, a, b, false, {64, n, 256 / bits_of(a)}};
}
KACHEL_CONSTEXPR Instruction wgmma(Type type, int n) { return wgmma(type, type, n); }

/// gfx942 and gfx950 have it, with a side of 16 or 32. fp32 is true fp32. gfx942's 8-bit floats are the FNUZ ones.
KACHEL_CONSTEXPR Instruction mfma(Type a, Type b, int side = 16) {
  return {Instruction::Kind::mfma, a, b, false, {side, side, 64 / side * 128 / bits_of(a)}};
}

/// gfx1201 has it, for every type but fp32.
KACHEL_CONSTEXPR Instruction wmma(Type a, Type b) {
  return {Instruction::Kind::wmma, a, b, false, {16, 16, 256 / bits_of(a)}};
}

/// Returns the instruction that a single warp of this target runs, with 16 rows of A, for portable kernels.
KACHEL_CONSTEXPR Instruction warp_instruction(Arch arch, Type a, Type b) {
  return detail::is_gfx9(arch) ? mfma(a, b) : detail::is_amd(arch) ? wmma(a, b) : mma_sync(a, b);
}
KACHEL_CONSTEXPR Instruction warp_instruction(Arch arch, Type type) { return warp_instruction(arch, type, type); }

/// Returns the 2:4 form. mma_sync has one for fp16 and bf16, wgmma also for fp8 and bf8, and AMD for all but fp32.
KACHEL_CONSTEXPR Instruction sparse(Instruction dense) {
  dense.shape.k *= 2;
  dense.sparse = true;
  return dense;
}

KACHEL_CONSTEXPR Instruction scalar_fma() {
  return {.kind = Instruction::Kind::scalar, .type = Type::fp32, .shape = {16, 8, 4}};
}

/// Builds a larger product from one instruction. Each group of threads (a warp or a warpgroup) repeats it along m, n
/// and k, and the groups lie side by side along m, then n.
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
    const int along_k = repeats.k * instruction.shape.k / instruction.metadata_k();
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

namespace detail {

/// Returns the hardware instruction that AMD issues, once or several times, for an Instruction.
KACHEL_CONSTEXPR WaveMmaForm hardware_form(Arch arch, const Instruction& whole) {
  const bool takes_all =
      arch == Arch::gfx950 ? !whole.sparse && !is_fp8(whole.type) : !is_gfx9(arch) && is_half(whole.type);
  const int issues = whole.type == Type::fp32 ? 4 : takes_all ? 1 : 2;
  return {whole.type, whole.b_type, whole.sparse, whole.shape.m, whole.shape.k / issues};
}

/// Whether the tensor cores multiply these two.
KACHEL_CONSTEXPR bool can_multiply(Type a, Type b) {
  return (is_fp8(a) && is_fp8(b)) || (is_fnuz(a) && is_fnuz(b)) ||
         (a == b && (is_half(a) || a == Type::fp32 || a == Type::int8));
}

/// Selects some of a TiledMma's repeats.
struct Repeats {
  Shape first = {};
  Shape count = {};
};

/// Returns the product that those repeats make by themselves.
KACHEL_CONSTEXPR TiledMma only(TiledMma whole, const Repeats& some) {
  whole.repeats = some.count;
  return whole;
}

/// Returns the order in which wgmma reads an unswizzled operand: core matrices that follow each other along K.
KACHEL_CONSTEXPR Distribution core_matrix_unit(Type type, int cols) {
  const int width = core_matrix(type).shape().col;
  return Distribution{}.repeat(Axis::col, width).spread(Axis::row, 8).spread(Axis::col, cols / width);
}

}  // namespace detail
}  // namespace kachel
