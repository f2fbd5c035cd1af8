// Each row-wise operator is a few folds and a write.
#pragma once

#include "kachel/ops/reduction.hpp"
#include "kachel/ops/top_ranks.hpp"

namespace kachel::detail {

struct Itself {
  KACHEL_DEVICE float operator()(Element e) const { return e.x; }
};

template <RowConfig C>
KACHEL_DEVICE void reduce_row(const RowArguments& arguments, Row<C>& row, int segment) {
  using Op = Reducing<C.op>;
  const float total = row.fold(Op::kNeutral, [](Element e) KACHEL_INLINE_LAMBDA { return Op::term(e.x); }, Op{});
  if (row.team().member() != 0) return;
  store_value<C.out>(arguments.out, {row.span().row, segment}, Op::result(total, arguments.x.cols));
}

/// Maps an element to its softmax. A NaN, +inf or a row of -inf makes the sum NaN, and with it every result.
struct Softmax {
  template <RowConfig C>
  KACHEL_DEVICE explicit Softmax(Row<C>& row) : top(row.fold(-kInfinity, Itself{}, Reducing<RowOp::max>{})) {
    factor = arch::reciprocal(row.fold(0.0F, [&](Element e) KACHEL_INLINE_LAMBDA { return power(e); }, Plus{}));
  }

  /// The subtraction comes first: it is exact near the top, however large that is.
  KACHEL_DEVICE float power(Element e) const { return arch::exp2_flushed((e.x - top) * 1.442695041F); }
  KACHEL_DEVICE float operator()(Element e) const { return power(e) * factor; }

  float top;
  float factor = 0;
};

template <RowConfig C>
KACHEL_DEVICE void topk_row(const RowArguments& arguments, Row<C>& row) {
  for_each_of_the_top(arguments, row, arguments.out.cols, [&](int place, Element winner) KACHEL_INLINE_LAMBDA {
    store_winner<C.x>(arguments.x, arguments.out, arguments.notes, {row.span().row, place}, winner);
  });
}

template <RowConfig C>
KACHEL_DEVICE void topk_softmax_row(const RowArguments& arguments, Row<C>& row) {
  const Softmax softmax(row);
  const int k = arguments.out.cols;
  auto& team = row.team();
  float sum = 0;
  row.keep_narrow();
  for_each_of_the_top(arguments, row, k, [&](int place, Element winner) KACHEL_INLINE_LAMBDA {
    sum += softmax(winner);
    store_column(arguments.notes, {row.span().row, place}, winner);
    store_value<Type::fp32>(arguments.out, {row.span().row, place}, softmax(winner));
  });
  if (!arguments.renormalize) return;
  sum = team.reduce(sum, 0.0F, Plus{});
  // Each thread reads back only what it wrote.
  const int members = members_with_places(row);
  if (team.member() >= members) return;
  for (i64 place = team.member(); place < k; place += members) {
    const Coord where{row.span().row, static_cast<int>(place)};
    Tile<Type::fp32, Distribution{}> value;
    load_tile(value, window_at<Type::fp32>(arguments.out, where));
    store_value<Type::fp32>(arguments.out, where, value.get(0) / sum);
  }
}

/// Holds the means of the distances from some centre, and of their squares.
struct Moments {
  float first;
  float second;

  KACHEL_DEVICE float variance() const { return is_finite(second) ? greater(second - first * first, 0.0F) : second; }
  /// Whether the variance has lost a bit at most, to a centre that is off the mean.
  KACHEL_DEVICE bool is_centred() const { return is_finite(second) && 2 * first * first <= second; }
};

/// Most rows have a mean near 0, and need one fold. The others get a second around their mean. That also finds the
/// mean's rounding error, which is all that there is in a row of equal values.
template <RowConfig C>
KACHEL_DEVICE void layer_norm_row(const RowArguments& arguments, Row<C>& row) {
  const auto count = static_cast<float>(arguments.x.cols);
  const float share = 1 / count;
  const auto add = [](Moments a, Moments b)
                       KACHEL_INLINE_LAMBDA { return Moments{a.first + b.first, a.second + b.second}; };
  Moments moments =
      row.fold(Moments{}, [&](Element e) KACHEL_INLINE_LAMBDA { return Moments{e.x * share, e.x * e.x}; }, add);
  moments.second *= share;
  row.keep_narrow();
  float centre = 0;
  // Teams that share a warp must all fold, or none.
  if (C.lanes < kLanes || !moments.is_centred()) {
    centre = moments.first;
    const auto around = [&](Element e)
                            KACHEL_INLINE_LAMBDA { return Moments{e.x - centre, (e.x - centre) * (e.x - centre)}; };
    moments = row.fold(Moments{}, around, add);
    moments = {moments.first / count, moments.second * share};
    row.keep_narrow();
  }
  const float factor = arch::reciprocal_root(moments.variance() + arguments.epsilon);
  row.write([&](Element e)
                KACHEL_INLINE_LAMBDA { return (e.x - centre - moments.first) * factor * e.weight + e.bias; });
}

/// Maps an element to its RMS norm.
struct RmsNorm {
  template <RowConfig C>
  KACHEL_DEVICE RmsNorm(const RowArguments& arguments, Row<C>& row) {
    const float squares = row.fold(0.0F, [](Element e) KACHEL_INLINE_LAMBDA { return e.x * e.x; }, Plus{});
    row.keep_narrow();
    factor = arch::reciprocal_root(squares / static_cast<float>(arguments.x.cols) + arguments.epsilon);
  }

  KACHEL_DEVICE float operator()(Element e) const { return e.x * factor * e.weight; }

  float factor = 0;
};

template <RowConfig C>
KACHEL_DEVICE void add_norm_quantize_row(const RowArguments& arguments, Row<C>& row) {
  constexpr bool kReadsOnce = !C.streamed && C.fit != RowFit::shifted;
  const auto store_sum = [&](const auto& piece) KACHEL_INLINE_LAMBDA { piece.store_x(arguments.new_residual); };
  if constexpr (kReadsOnce) row.sweep(store_sum);
  const RmsNorm norm(arguments, row);
  row.for_writing([&](auto& source) KACHEL_INLINE_LAMBDA {
    quantize_row(arguments, source, 0, norm);
    if constexpr (!kReadsOnce) {
      // The sum may replace the residual, which every sweep reads.
      row.team().sync();
      source.sweep(store_sum);
    }
  });
}

/// Quantises a row of x times its expert's factors. A team has only one row, so it can point x and the weight at that.
template <RowConfig C>
KACHEL_DEVICE void quantize_for_expert(RowArguments arguments, Team<C.lanes>& team, Span span, int segment) {
  const auto id = static_cast<int>(load_element(GlobalView<Type::int32>(arguments.ids), {span.row, 0}).code(0));
  const bool has_expert = below(id, arguments.weight.rows);
  arguments.x.data = GlobalView<C.x>(arguments.x).locate({span.row / arguments.sharers, 0});
  arguments.weight.data = GlobalView<C.weight>(arguments.weight).locate({has_expert ? id : 0, 0});
  arguments.x.row_stride = arguments.weight.row_stride = 0;
  arguments.rows_ahead = 0;
  Row<C> row(arguments, team, span);
  quantize_row(arguments, row, segment,
               [=](Element e) KACHEL_INLINE_LAMBDA { return has_expert ? e.x * e.weight : 0; });
}

template <RowConfig C>
struct RowKernel {
  using Arguments = RowArguments;
  static constexpr int kThreads = kRowMaxThreads;  // A launch may have fewer.
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    Team<C.lanes> team(arguments);
    const u32 segments = C.op <= RowOp::min ? arguments.segments : 1;
    const auto segment = static_cast<int>(team.index() % segments);
    Span span{static_cast<int>(team.index() / segments), segment * arguments.segment_cols};
    // A team past the last row stays, for its warp's shuffles, with nothing to read or write.
    if (below(span.row, arguments.x.rows)) span.length = lesser(arguments.segment_cols, arguments.x.cols - span.first);

    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (C.by_ids) {
      quantize_for_expert<C>(arguments, team, span, segment);
    } else {
      Row<C> row(arguments, team, span);
      work_on(arguments, row, segment);
    }
    team.finish();
  }

 private:
  static KACHEL_DEVICE void work_on(const Arguments& arguments, Row<C>& row, int segment) {
    if constexpr (C.op == RowOp::quantize) {
      quantize_row(arguments, row, segment,
                   [](Element e) KACHEL_INLINE_LAMBDA { return C.weighted ? e.x * e.weight : e.x; });
    } else if constexpr (C.op == RowOp::topk) {
      topk_row(arguments, row);
    } else if constexpr (C.op == RowOp::softmax) {
      row.write(Softmax(row));
    } else if constexpr (C.op == RowOp::topk_softmax) {
      topk_softmax_row(arguments, row);
    } else if constexpr (C.op == RowOp::layer_norm) {
      layer_norm_row(arguments, row);
    } else if constexpr (C.op == RowOp::rms_norm) {
      row.write(RmsNorm(arguments, row));
    } else if constexpr (C.op == RowOp::add_norm_quantize) {
      add_norm_quantize_row(arguments, row);
    } else {
      reduce_row(arguments, row, segment);
    }
  }
};

}  // namespace kachel::detail
