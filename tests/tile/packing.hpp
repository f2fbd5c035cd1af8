// Packs matrices on the host by the tensor cores' fragment formulas, with no use of distributions.
#pragma once

#include "tile/harness.hpp"

namespace kachel::detail::test {

/// Where a lane's element lies in a row of 16 x 16 A operands.
inline Coord in_fragments(int lane, int element) {
  return {lane / 4 + 8 * (element / 2 % 2), 8 * (element / 4) + 2 * (lane % 4) + element % 2};
}

/// One row for each slab of 16 rows. `place` says where in a unit each of its stored elements belongs.
inline Matrix pack_units(const Matrix& matrix, int unit_cols, const std::function<Coord(int)>& place) {
  const int unit_elements = 16 * unit_cols;
  return make_matrix(matrix.type, {matrix.shape.row / 16, matrix.shape.col * 16}, [&](int slab, int index) {
    const Coord where = place(index % unit_elements);
    return matrix.code(16 * slab + where.row, index / unit_elements * unit_cols + where.col);
  });
}

/// In units of one A operand.
inline Matrix pack_fragments(const Matrix& halves) {
  return pack_units(halves, 16, [](int i) { return in_fragments(i / 8, i % 8); });
}

/// In units of four A operands, with the even ones of each eight elements first.
inline Matrix pack_interleaved(const Matrix& codes) {
  return pack_units(codes, 64, [](int i) { return in_fragments(i / 32, i % 32 / 8 * 8 + 2 * (i % 4) + i % 8 / 4); });
}

/// In slabs of 8 rows, each a run of blocks of 8 x 16 bytes.
inline Matrix pack_core_matrices(const Matrix& bytes) {
  return make_matrix(bytes.type, {bytes.shape.row / 8, bytes.shape.col * 8},
                     [&](int slab, int i) { return bytes.code(8 * slab + i / 16 % 8, i / 128 * 16 + i % 16); });
}

/// In units of one column, each row next to the one eight further down.
inline Matrix pack_columns(const Matrix& scales) {
  return pack_units(scales, 1, [](int i) { return Coord{i / 2 + 8 * (i % 2), 0}; });
}

}  // namespace kachel::detail::test
