// Dropout's mask is a function of the seed and of a weight's place, so the backward pass makes it again.
#pragma once

#include "kachel/ops/attention/dropout_bits.hpp"
#include "kachel/ops/attention/scores.hpp"

namespace kachel::detail {

KACHEL_DEVICE u64 whole_seed(const DropoutArguments& dropout) {
  const auto word = [&](int index)
                        KACHEL_INLINE_LAMBDA { return static_cast<u32>(index_in(dropout.seed_words, {0, index})); };
  return dropout.seed + (u64{word(1)} << 32 | word(0));
}

/// Sets the dropped elements of each tile to 0. The tiles lie in distribution D, and their first key is `low`.
template <AttentionConfig C, Distribution D, class... Tiles>
KACHEL_DEVICE void drop_out(const WarpRows& rows, int low, Tiles&... tiles) {
  constexpr Distribution kPerRow = D.one_per_row();
  constexpr Distribution kInRow = D.one_per(Axis::col);
  const DropoutBits bits(whole_seed(rows.a.dropout), rows.job.sequence);
  const Coord own = place<D.thread>(lane_index());
  KACHEL_UNROLL
  for (int row = 0; row < Tile<Type::fp32, kPerRow>::kElements; ++row) {
    const Coord start = place<kPerRow.element>(row);
    const TileRow at(rows.a, rows.job, rows.first + own.row + start.row);
    const u32 of_head = bits.of_head(at.head);
    KACHEL_UNROLL
    for (int key = 0; key < Tile<Type::fp32, kInRow>::kElements; ++key) {
      const Coord where = start + place<kInRow.element>(key);
      const int down = rows.job.query + at.query;
      const int across = low + own.col + where.col;
      const u32 word = C.is_transposed() ? bits.word(of_head, across, down) : bits.word(of_head, down, across);
      const int element = index_at<D.element>(where);
      (tiles.set_code(element, word < rows.a.dropout.threshold ? 0 : tiles.code(element)), ...);
    }
  }
}

}  // namespace kachel::detail
