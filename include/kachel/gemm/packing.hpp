// The order of a packed weight follows from the matrix instructions' first operand. One order serves all of a target's
// instructions, with 16-bit and with 8-bit activations.
#pragma once

#include "kachel/core/array.hpp"
#include "kachel/core/instruction.hpp"

namespace kachel::detail {

/// Weights are padded to a multiple of these.
inline constexpr int kSliceK = 64;
inline constexpr int kSlabRows = 16;

/// A packed weight has up to three parts, each of which is a PackedArray.
enum class Part : u8 {
  codes,   ///< These are the weight's codes. Each word of fp4 is stored as spread_fp4 gives it.
  scales,  ///< These are the groups' scales.
  annex,   ///< These are the groups' zero points, or a sparse weight's metadata.
};

inline constexpr int kPartCount = 3;

/// Each byte of metadata is stored XORed with this, so that the zeros which are read beyond an edge are valid.
inline constexpr u32 kMetadataMask = 0x44;

/// Returns the plain row of a matrix of `n` rows that lies in a packed row, or -1 for padding. In a gated weight, each
/// slab is eight rows of the gate and the eight that they gate.
KACHEL_CONSTEXPR int plain_row_of(int packed_row, int n, bool gated) {
  if (!gated) return packed_row < n ? packed_row : -1;
  const int in_half = packed_row / kSlabRows * 8 + packed_row % 8;
  return in_half < n / 2 ? packed_row / 8 % 2 * (n / 2) + in_half : -1;
}

/// Says how one part is stored.
struct PackedForm {
  bool exists = false;
  Type type = Type::uint8;
  Distribution unit = {};
  Coord block = {1, 1};  ///< One element of the part belongs to a block of the weight with this shape.

  /// Returns how much of the weight one unit covers.
  KACHEL_CONSTEXPR Coord cover() const { return {unit.shape().row * block.row, unit.shape().col * block.col}; }
  KACHEL_CONSTEXPR int bytes() const { return unit_bytes(type, unit); }
  KACHEL_CONSTEXPR int slabs(int rows) const { return exists ? rows / cover().row : 0; }
  KACHEL_CONSTEXPR int units(i64 k) const { return static_cast<int>(ceil_div(k, i64{cover().col})); }
};

/// The members mean what they do in ProblemTraits and Config, except that `scale_rows` is at most a slab.
struct Packing {
  Type codes = Type::bf16;
  Type scale = Type::bf16;
  bool zeros = false;
  bool sparse = false;
  Arch arch = Arch::sm90;
  int scale_group = 0;
  int scale_rows = 1;

  KACHEL_CONSTEXPR bool has_groups() const { return !is_half(codes) && scale_group > 0; }
  /// Whether the groups' scales are integers whose products with the codes fit int8, and each row has a factor.
  KACHEL_CONSTEXPR bool is_two_level() const { return scale == Type::uint8; }

  KACHEL_CONSTEXPR PackedForm form(Part part) const {
    if (part == Part::codes) return {true, codes, code_unit(), {1, sparse ? 2 : 1}};
    if (part == Part::annex && sparse) return {true, Type::uint8, metadata_unit(), {1, 8}};
    if (!has_groups() || (part == Part::annex && !zeros)) return {};
    const Distribution rows = wide().a().one_per_row().one_per(Coord{scale_rows, 1});
    return {true,
            part == Part::annex ? Type::uint8 : scale,
            rows.repeat(Axis::col, ceil_div(kSliceK, scale_group)),
            {scale_rows, scale_group}};
  }

 private:
  /// bf16 stands for both 16-bit types, whose fragments are alike.
  KACHEL_CONSTEXPR Instruction wide() const { return warp_instruction(arch, Type::bf16); }

  KACHEL_CONSTEXPR Distribution metadata_unit() const {
    const Instruction instruction = kachel::sparse(wide());
    return instruction.metadata().repeat(Axis::col, kSliceK / instruction.metadata_k());
  }

  /// An 8-bit unit is the fragment of the 8-bit instructions, from which a lane can also take eight codes to widen.
  KACHEL_CONSTEXPR Distribution narrow_unit_on_amd() const {
    if (bits_of(codes) == 4) return interleaved(wide().a().repeat(Axis::col, kSliceK / wide().shape.k));
    const Distribution piece = Distribution{}.repeat(Axis::col, 16).spread(Axis::row, kSlabRows);
    return piece.spread(Axis::col, sparse || !is_gfx9(arch) ? 2 : 4);
  }

  KACHEL_CONSTEXPR Distribution code_unit() const {
    if (is_half(codes) && (sparse || is_amd(arch))) return wide().a();
    if (is_amd(arch)) return narrow_unit_on_amd();
    // wgmma reads these where they lie, as either operand. For mma.sync, or to widen them, a lane picks out its pairs.
    if (bits_of(codes) >= 8) return core_matrix_unit(codes, sparse ? kSliceK / 2 : kSliceK);
    // The two core matrices along K go last, so that a word holds only what one lane wants of an 8-bit instruction too.
    Distribution slice = core_matrix().repeat(Axis::row, 2);
    const int width = slice.shape().col;
    slice.element = slice.element.then(kSliceK / (2 * width), {0, 2 * width}).then(2, {0, width});
    return interleaved(slice);
  }
};

}  // namespace kachel::detail
