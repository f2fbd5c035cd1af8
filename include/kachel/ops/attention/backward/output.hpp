// Ends a job of the backward pass: scales one warp's gradients, and writes them.
#pragma once

#include "kachel/ops/attention/backward/rows.hpp"
#include "kachel/ops/attention/output.hpp"

namespace kachel::detail {

/// The whole warp makes each call. A store may be given a view to stage its rows in.
template <AttentionConfig C>
class GradientRows {
 public:
  KACHEL_DEVICE GradientRows(const WarpRows& rows, const GradientArrays& arrays) : rows_(rows), arrays_(arrays) {}

  /// Stores dq or dk. `factors` has a value for each row.
  template <Distribution D, class Factors, class... Staging>
  KACHEL_DEVICE void store_of_first(Tile<Type::fp32, D>& sums, const Factors& factors,
                                    const Staging&... staging) const {
    auto scales = reinterpreted<D.one_per_row(), Type::fp32>(factors);
    map_tile(scales, [&](float factor) KACHEL_INLINE_LAMBDA { return factor * rows_.a.scale; }, scales);
    store(arrays_.of_first, rows_.a.head_size, sums, scales, staging...);
  }

  template <Distribution D, class... Staging>
  KACHEL_DEVICE void store_dv(Tile<Type::fp32, D>& sums, const Staging&... staging) const {
    Tile<Type::fp32, D.one_per_row()> scales;
    fill_tile(scales, rows_.a.dropout.factor);
    store(arrays_.dv, rows_.a.value_size, sums, scales, staging...);
  }

 private:
  template <Distribution D, class Scales, class... Staging>
  KACHEL_DEVICE void store(const HeadArray& array, int cols, Tile<Type::fp32, D>& sums, const Scales& scales,
                           const Staging&... staging) const {
    const auto counts = rows_.for_each<D>([&](const TileRow& row)
                                              KACHEL_INLINE_LAMBDA { return has_scores<C>(rows_, row) ? 1.0F : 0.0F; });
    const auto scaled = [](float sum, float scale, float count)
                            KACHEL_INLINE_LAMBDA { return count != 0 ? sum * scale : 0; };
    map_tile(sums, scaled, sums, scales, counts);
    if (C.is_transposed() && arrays_.in_parts) {
      store_tile(make_window<D>(view<Type::fp32>(array, cols), {}, lane_index()), sums);
    } else if constexpr (sizeof...(staging) > 0) {
      store_in_lines(view<C.type>(array, cols), sums, staging...);
    } else {
      convert_and_store_tile(make_window<D>(view<C.type>(array, cols), {}, lane_index()), sums);
    }
  }

  template <Type T>
  KACHEL_DEVICE auto view(const HeadArray& array, int cols) const {
    const AttentionArguments& a = rows_.a;
    const AttentionJob& job = rows_.job;
    TileRow row = rows_.own();
    if constexpr (C.is_transposed())
      row.head = job.kv_head * a.chunks_in_group.value + (job.head - job.kv_head * a.group) / a.chunk_heads;
    return GatheredRows<T, Access{.vector_bytes = C.aligned ? 16 : 0}>(row.in<T>(array, job), cols, array.col_stride);
  }

  const WarpRows& rows_;
  const GradientArrays& arrays_;
};

}  // namespace kachel::detail
