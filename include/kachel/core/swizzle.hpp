// Swizzled layouts keep a matrix instruction's operands in shared memory free of bank conflicts.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/core/layout.hpp"

namespace kachel {
namespace detail {

inline constexpr int kSwizzleBytes = 128;

}  // namespace detail

/// Returns how many elements one line of a swizzled_layout's panel has.
KACHEL_CONSTEXPR int swizzle_width(Type type, int swizzle_bytes = detail::kSwizzleBytes) {
  return swizzle_bytes * 8 / bits_of(type);
}

namespace detail {

/// Returns the lowest bit of an element's index that tells a row's 16-byte pieces apart.
KACHEL_CONSTEXPR int piece_bit(Type type) {
  int bit = 0;
  while (8 << bit < swizzle_width(type)) ++bit;
  return bit;
}

/// Cuts a line of elements into panels of [rows][swizzle_bytes].
KACHEL_CONSTEXPR Layout in_panels(const Layout& line, Type type, int rows, int swizzle_bytes = kSwizzleBytes) {
  return line.unmerge(0, swizzle_width(type, swizzle_bytes)).unmerge(0, rows).swap(0, 1).merge(1);
}

}  // namespace detail

/// Returns the shared-memory layout that TMA writes, wgmma reads, and ldmatrix reads without bank conflicts. It has
/// panels of lines that run along the contiguous axis, in which the 16-byte pieces are XORed with higher bits of their
/// address. A line has 128, 64 or 32 bytes, or 16, which leaves nothing to swizzle. The layout must start at a multiple
/// of 8 lines, and have a multiple of 8 of them.
KACHEL_CONSTEXPR Layout swizzled_layout(Type type, Coord shape, Axis contiguous = Axis::col,
                                        int swizzle_bytes = detail::kSwizzleBytes) {
  const int lines = shape.along(detail::other(contiguous));
  const int bits = swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
  if (bits > 3 || swizzle_bytes != 16 << bits)
    detail::refuse("swizzled_layout needs a swizzle of 16, 32, 64 or 128 bytes");
  if (lines % 8 != 0) detail::refuse("swizzled_layout needs a multiple of 8 rows");
  if (shape.along(contiguous) % swizzle_width(type, swizzle_bytes) != 0) {
    detail::refuse("swizzled_layout needs columns that are a multiple of swizzle_width");
  }
  const Layout plain = Layout::linear(shape.row * shape.col);
  const Layout line = bits == 0 ? plain : plain.swizzle(0, bits, detail::piece_bit(type), 3);
  const Layout panels = detail::in_panels(line, type, lines, swizzle_bytes);
  return contiguous == Axis::col ? panels : panels.swap(0, 1);
}

/// Returns the layout from which this target reads an operand, rows by K, without bank conflicts. It is swizzled_layout
/// except on gfx950, whose 64 banks span two lines: there the pieces are XORed with higher bits of the line's number,
/// and the lines must be a multiple of 16, or of 32 for 8 bits that are not K-major.
KACHEL_CONSTEXPR Layout operand_layout(Arch arch, Type type, Coord shape, Axis contiguous = Axis::col) {
  if (arch != Arch::gfx950) return swizzled_layout(type, shape, contiguous);
  const int piece = detail::piece_bit(type);
  Layout line = Layout::linear(shape.row * shape.col);
  if (contiguous == Axis::col) {
    // The second swizzle is for transposing_blocks, which writes lines that are 4 apart together.
    return detail::in_panels(line.swizzle(0, 3, piece, 4).swizzle(0, 1, piece + 2, 3), type, shape.row);
  }
  // Half a wave's transposing load spans 8 lines by 32 bytes or 4 by 64, and of 8 bits 16 by 16 or 8 by 32.
  line = line.swizzle(0, 1, piece + 2, 2).swizzle(0, 1, piece + 1, detail::is_half(type) ? 5 : 4);
  if (!detail::is_half(type)) line = line.swizzle(0, 1, piece, 7);
  return detail::in_panels(line, type, shape.col).swap(0, 1);
}

/// Returns a distribution for copying into an operand_layout, lines by their length, in which neighbouring threads fill
/// one line of a panel and then the next. AMD's loads to shared memory need that order.
KACHEL_CONSTEXPR Distribution line_after_line(Type type, Coord shape, int bytes, int threads) {
  const int across = detail::kSwizzleBytes / bytes;
  const int panels = shape.col / swizzle_width(type);
  const int down = detail::common_divisor(shape.row, detail::greater(threads / across, 1));
  const int side_by_side = detail::common_divisor(panels, detail::greater(threads / across / down, 1));
  const Distribution line = Distribution{}.repeat(Axis::col, bytes * 8 / bits_of(type)).spread(Axis::col, across);
  const Distribution all = line.spread(Axis::row, down).spread(Axis::col, side_by_side);
  return all.repeat(Axis::col, panels / side_by_side).repeat(Axis::row, shape.row / down);
}

}  // namespace kachel
