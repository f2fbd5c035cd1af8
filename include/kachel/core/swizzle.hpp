// The layouts of a matrix instruction's operands in shared memory.
#pragma once

#include "kachel/core/distribution.hpp"
#include "kachel/core/hardware.hpp"
#include "kachel/core/layout.hpp"

namespace kachel {
namespace detail {

inline constexpr int kSwizzleBytes = 128;

}  // namespace detail

/// Elements in one swizzled row of swizzled_layout.
KACHEL_CONSTEXPR int swizzle_width(Type type) { return detail::kSwizzleBytes * 8 / bits_of(type); }

namespace detail {

/// The number of the lowest bit of an element's index that tells a row's 16-byte pieces apart.
KACHEL_CONSTEXPR int piece_bit(Type type) {
  int bit = 0;
  while (8 << bit < swizzle_width(type)) ++bit;
  return bit;
}

/// A line of elements as panels of [rows][128 bytes].
KACHEL_CONSTEXPR Layout in_panels(const Layout& line, Type type, int rows) {
  return line.unmerge(0, swizzle_width(type)).unmerge(0, rows).swap(0, 1).merge(1);
}

}  // namespace detail

/// The shared-memory layout that TMA writes, wgmma reads, and ldmatrix reads without bank conflicts: panels of
/// [rows][128 bytes], each row's 16-byte pieces XORed with its number. It must start at a multiple of 1024 bytes, and
/// have a multiple of 8 rows.
KACHEL_CONSTEXPR Layout swizzled_layout(Type type, Coord shape) {
  if (shape.row % 8 != 0) detail::refuse("swizzled_layout needs a multiple of 8 rows");
  if (shape.col % swizzle_width(type) != 0) {
    detail::refuse("swizzled_layout needs columns that are a multiple of swizzle_width");
  }
  const Layout line = Layout::linear(shape.row * shape.col).swizzle(0, 3, detail::piece_bit(type), 3);
  return detail::in_panels(line, type, shape.row);
}

/// The same for a matrix that is contiguous along the given axis.
KACHEL_CONSTEXPR Layout swizzled_layout(Type type, Coord shape, Axis contiguous) {
  return contiguous == Axis::col ? swizzled_layout(type, shape)
                                 : swizzled_layout(type, {shape.col, shape.row}).swap(0, 1);
}

/// The layout from which this target reads an operand, rows by K, without bank conflicts. It is swizzled_layout except
/// on gfx950, whose 64 banks span two lines: there the pieces are XORed with higher bits of the line's number, and
/// the lines must be a multiple of 16, or of 32 for 8 bits that are not K-major.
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

/// A distribution for copying into such a layout, lines by their length, in which neighbouring threads fill one line
/// of a panel and then the next. AMD's loads to shared memory need that order.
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
