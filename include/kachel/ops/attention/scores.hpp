// Turns one warp's products of queries and keys into scores: the scale, the soft cap, the bias, ALiBi and the masks.
#pragma once

#include "kachel/ops/attention/job.hpp"
#include "kachel/ops/attention/warp_product.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/gathered_rows.hpp"

namespace kachel::detail {

/// The 16 rows of a job that one warp computes.
struct WarpRows {
  const AttentionArguments& a;
  const AttentionJob& job;
  int first;

  /// This is the row whose addresses the lane supplies to a GatheredRows.
  KACHEL_DEVICE TileRow own() const { return {a, job, first + lane_index() % kWarpRows}; }

  /// Returns function(TileRow) for each row that the lane has of a tile in D.
  template <Distribution D, class Function>
  KACHEL_DEVICE auto for_each(const Function& function) const {
    constexpr Distribution kPerRow = D.one_per_row();
    Tile<Type::fp32, kPerRow> values;
    const auto of_row = [&](Coord at) KACHEL_INLINE_LAMBDA { return function(TileRow(a, job, at.row)); };
    map_tile(values, of_row, positions<kPerRow>({first, 0}, lane_index()));
    return values;
  }

  KACHEL_DEVICE float of_head(const StridedArray& numbers, int head, float otherwise) const {
    return numbers.cols > 0 ? load_element(GlobalView<Type::fp32>(numbers), {job.sequence, head}).get(0) : otherwise;
  }
};

/// What the softmax must still multiply a score by, to have it in natural units.
template <AttentionConfig C>
KACHEL_DEVICE float remaining_scale(const AttentionArguments& a) {
  return C.scales_first() ? 1 : a.scale;
}

/// The scores of one step in distribution D, whose first key is `low`.
template <AttentionConfig C, Distribution D>
class ScoreModifiers {
 public:
  static constexpr bool kInEveryStep = C.scales_first() || C.has_bias;
  static constexpr int kKeys = D.shape().col;
  using Scores = Tile<Type::fp32, D>;

  KACHEL_DEVICE ScoreModifiers(const WarpRows& rows, int low) : rows_(rows), low_(low) {}

  /// `scales` has the whole factor of each row's products.
  template <class Scales>
  KACHEL_DEVICE void apply(Scores& scores, const Scales& scales) const {
    scale_and_cap(scores, scales);
    add_terms(scores);
  }

  /// These two are the halves of apply(). The cap's gradient needs what lies between them.
  template <class Scales>
  KACHEL_DEVICE void scale_and_cap(Scores& scores, const Scales& scales) const {
    if constexpr (C.scales_first()) map_tile(scores, Times{}, scores, scales);
    if constexpr (C.has_soft_cap) cap(scores);
  }

  KACHEL_DEVICE void add_terms(Scores& scores) const {
    if constexpr (C.has_bias) add_bias(scores);
    if constexpr (C.has_alibi) add_alibi(scores);
  }

  KACHEL_DEVICE bool needs_mask(int top) const {
    return low_ + kKeys > lesser(rows_.job.open_end, top) || low_ < rows_.job.open_first;
  }

  /// Hides the keys from `top` on, and those outside each row's window. A word of bits for each row costs half as many
  /// instructions as a comparison for each score.
  KACHEL_DEVICE void mask(Scores& scores, int top) const {
    const AttentionJob& job = rows_.job;
    const Coord own = place<D.thread>(lane_index());
    KACHEL_UNROLL
    for (int row = 0; row < Tile<Type::fp32, kPerRow>::kElements; ++row) {
      const Coord start = place<kPerRow.element>(row);
      const int query = TileRow(rows_.a, job, rows_.first + own.row + start.row).query;
      const u32 visible = bits_before(lesser(job.upper + query, lesser(job.end, top)) - low_ - own.col) &
                          ~bits_before(greater(job.lower + query, job.first) - low_ - own.col);
      KACHEL_UNROLL
      for (int key = 0; key < Tile<Type::fp32, kInRow>::kElements; ++key) {
        const int element = index_at<D.element>(start + place<kInRow.element>(key));
        scores.set(element, (visible >> key & 1) != 0 ? scores.get(element) : -kInfinity);
      }
    }
  }

 private:
  static constexpr Distribution kPerRow = D.one_per_row();
  static constexpr Distribution kInRow = D.one_per(Axis::col);
  static_assert(kInRow.elements() <= 32, "a lane's keys of one row must fit the bits of a word");

  /// Sets a bit for each of the lane's keys that lies less than `distance` above its first.
  static KACHEL_DEVICE u32 bits_before(int distance) {
    constexpr u32 kRun = D.run(Axis::col);
    constexpr u32 kPeriod = kRun * kLanes * kPerRow.elements() / kWarpRows;
    const auto keys = static_cast<u32>(clamped(distance, 0, kKeys));
    return static_cast<u32>((u64{1} << (keys / kPeriod * kRun + lesser(keys % kPeriod, u32{kRun}))) - 1);
  }

  /// tanh(x) is 1 - 2 / (1 + e^2x). Near 0 that cancels, and two terms of the series are better.
  KACHEL_DEVICE void cap(Scores& scores) const {
    const float cap = rows_.a.soft_cap;
    const float inverse = fast_reciprocal(cap);
    const auto capped = [=](float score) KACHEL_INLINE_LAMBDA {
      const float square = score * inverse * (score * inverse);
      const float far = cap - 2 * cap * fast_reciprocal(1 + fast_exp2(score * (2 * kLog2OfE * inverse)));
      return square < 0x1p-8F ? score - score * (square * (1.0F / 3)) : far;
    };
    map_tile(scores, capped, scores);
  }

  /// It goes piece by piece, as there are no registers for a whole tile of biases.
  KACHEL_DEVICE void add_bias(Scores& scores) const {
    constexpr Distribution kPiece = kWarpSums<16>;
    const AttentionArguments& a = rows_.a;
    TileRow row = rows_.own();
    row.exists &= rows_.job.query + row.query < a.bias_rows;
    char* const address = row.in<C.bias_type>(a.bias, rows_.job, -rows_.job.query_row * a.bias.inner_stride);
    const auto window = make_window<kPiece>(GatheredRows<C.bias_type>(address, a.bias_cols, a.bias.col_stride),
                                            {0, low_}, lane_index());
    const auto biased = [](float score, float bias) KACHEL_INLINE_LAMBDA {
      return C.bias_type != Type::uint8 ? score + bias : bias != 0 ? score : -kInfinity;
    };
    KACHEL_UNROLL
    for (int key = 0; key < kKeys; key += 16) {
      auto piece = part_of<kPiece>(scores, {0, key});
      map_tile(piece, biased, piece, loaded<kPiece>(window.moved({0, key})));
      set_part(scores, {0, key}, piece);
    }
  }

  KACHEL_DEVICE void add_alibi(Scores& scores) const {
    const AttentionJob& job = rows_.job;
    const auto slopes = rows_.for_each<D>(
        [&](const TileRow& row) KACHEL_INLINE_LAMBDA { return rows_.of_head(rows_.a.slopes, row.head, 0); });
    const int aligned = job.query + job.offset - low_ - place<D.thread>(lane_index()).col;
    const auto diagonal = rows_.for_each<D>(
        [&](const TileRow& row) KACHEL_INLINE_LAMBDA { return static_cast<float>(aligned + row.query); });
    const auto sloped = [](float score, Coord at, float slope, float own)
                            KACHEL_INLINE_LAMBDA { return score - slope * absolute(own - static_cast<float>(at.col)); };
    map_tile(scores, sloped, scores, positions<D>({}, 0), slopes, diagonal);
  }

  const WarpRows& rows_;
  int low_;
};

/// Returns the factor of each row's products, for ScoreModifiers::apply.
template <AttentionConfig C, Distribution D>
KACHEL_DEVICE auto scales_of(const WarpRows& rows) {
  Tile<Type::fp32, D.one_per_row()> scales;
  fill_tile(scales, rows.a.scale * (C.cache_type == C.type ? 1 : rows.of_head(rows.a.k_scales, rows.job.kv_head, 1)));
  return scales;
}

}  // namespace kachel::detail
