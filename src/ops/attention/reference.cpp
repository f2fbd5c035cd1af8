// Attention and its gradients in fp64.
#include "ops/attention/entry.hpp"
#include "ops/attention/exact_query.hpp"
#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {
namespace {

/// `index` is that of a row of q. The slack allows for weights in 16 bits, and for the fp32 errors of the scores.
std::pair<ExpectedRow, Expected> result_and_lse(const Attention& call, const Extents& index) {
  ExpectedRow row(call.v.shape.back());
  const double sink = sink_of(call, index.back());
  const auto place = ExactSequence::of_row(call, index, TiledSide::queries);
  if (!place) return {row, {sink, sink == kNoScore ? 0 : 0x1p-20 * (2 + std::abs(sink))}};
  const ExactQuery query(call, place->first, place->second, index.back());
  std::vector<double> scores;
  double top = sink;
  double error = 0x1p-20;
  for (std::int64_t key = query.first(); key < query.end(); ++key) {
    const Expected score = query.score_of(key).score;
    scores.push_back(score.value);
    top = std::isnan(score.value) ? score.value : std::max(top, score.value);
    error = std::max(error, score.slack);
  }
  if (top == kNoScore) return {row, {kNoScore}};
  double total = std::exp(sink - top);
  for (const double score : scores) total += std::exp(score - top);
  for (std::int64_t key = query.first(); key < query.end(); ++key) {
    const double weight = std::exp(scores[key - query.first()] - top) / total;
    const double kept = query.kept(key);
    const std::vector<double> values = query.value_at(key);
    for (std::size_t col = 0; col < row.size(); ++col) {
      row[col].value += weight * kept * values[col];
      row[col].slack +=
          kept * std::abs(values[col]) * (weight * (1.25 * rounding_of(call) + 2 * error) + 0x1p-24 / total);
    }
  }
  const double lse = top + std::log(total);
  return {row, {lse, 2 * error + 0x1p-20 * (std::abs(lse) + std::sqrt(static_cast<double>(scores.size())))}};
}

Expected exact_product(const std::vector<double>& a, const std::vector<double>& b) {
  Expected sum;
  for (std::size_t col = 0; col < a.size(); ++col) {
    sum.value += a[col] * b[col];
    sum.slack += 0x1p-20 * std::abs(a[col] * b[col]);
  }
  return sum;
}

/// What the backward pass knows of a row of q. It takes the forward pass's results as they are given.
struct RowOfResult {
  std::vector<double> dy;
  double lse;
  Expected delta;

  RowOfResult(const AttentionBackward& call, Extents index) : dy(row_at(call.dy, index)) {
    delta = exact_product(row_at(call.y, index), dy);
    index.push_back(0);
    lse = element_at(call.lse, as_in_lse(index));
    const double dlse = call.dlse ? element_at(call.dlse, as_in_lse(index)) : 0;
    delta = lse == kNoScore ? Expected{} : Expected{delta.value - dlse, delta.slack + 0x1p-20 * std::abs(dlse)};
  }

  Expected weight_of(const Expected& score) const {
    if (lse == kNoScore || score.value == kNoScore) return {};
    const double weight = std::exp(score.value - lse);
    return {weight, weight * (2 * score.slack + 0x1p-20 * (2 + std::abs(lse)))};
  }
};

Expected exact_times(const Expected& a, const Expected& b) {
  return {a.value * b.value, a.slack * std::abs(b.value) + std::abs(a.value) * b.slack + a.slack * b.slack};
}

class ExactGradients {
 public:
  explicit ExactGradients(const AttentionBackward& call) : call_(call) {}

  ExpectedRow of_query(const Extents& index) const {
    ExpectedRow row(call_.q.shape.back());
    const auto place = ExactSequence::of_row(call_, index, TiledSide::queries);
    if (!place) return row;
    const ExactQuery query(call_, place->first, place->second, index.back());
    const RowOfResult result(call_, index);
    for (std::int64_t key = query.first(); key < query.end(); ++key)
      add(row, terms_of(query, result, key).of_product, call_.whole_scale(), query.key_at(key));
    return row;
  }

  ExpectedRow of_key(const Extents& index, bool is_value) const {
    ExpectedRow row((is_value ? call_.v : call_.k).shape.back());
    const auto place = ExactSequence::of_row(call_, index, TiledSide::keys);
    if (!place) return row;
    const auto& [sequence, key] = *place;
    for (std::int64_t each = 0; each < sequence.queries.count * call_.group(); ++each) {
      const ExactQuery query(call_, sequence, each / call_.group(),
                             index.back() * call_.group() + each % call_.group());
      if (key < query.first() || key >= query.end()) continue;
      const RowOfResult result(call_, query.index());
      const Terms terms = terms_of(query, result, key);
      is_value ? add(row, query.kept(key) == 0 ? Expected{} : terms.weight, query.kept(key), result.dy)
               : add(row, terms.of_product, call_.whole_scale(), query.values());
    }
    return row;
  }

  /// `index` is that of an element of the bias.
  Expected of_bias(const Extents& index) const {
    Expected sum;
    for_each_place(index, 0, call_.sequences(), [&](std::int64_t number) {
      const ExactSequence sequence = ExactSequence::numbered(call_, number, TiledSide::keys);
      for_each_place(index, 1, call_.heads(), [&](std::int64_t head) {
        for_each_place(index, 2, sequence.queries.count,
                       [&](std::int64_t row) { add_of_bias(sum, index, ExactQuery(call_, sequence, row, head)); });
      });
    });
    return sum;
  }

  Expected of_sink(std::int64_t head) const {
    const Extents tokens = call_.q.shape.first(call_.q.rank() - 2);
    Expected sum;
    for (std::int64_t token = 0; token < count_elements(tokens); ++token) {
      Extents index = index_at(tokens, token);
      index.push_back(head);
      const RowOfResult result(call_, index);
      const double sink = sink_of(call_, head);
      const Expected term = exact_times(result.weight_of({sink, 0x1p-20 * std::abs(sink)}), result.delta);
      sum = {sum.value - term.value, sum.slack + term.slack};
    }
    return sum;
  }

 private:
  struct Terms {
    Expected weight;
    Expected of_score;
    Expected of_product;  ///< This is the gradient of the score before its cap.
  };

  Terms terms_of(const ExactQuery& query, const RowOfResult& result, std::int64_t key) const {
    const auto [score, slope] = query.score_of(key);
    const Expected weight = result.weight_of(score);
    const Expected of_weight = exact_times(exact_product(result.dy, query.value_at(key)), {query.kept(key)});
    const Expected of_score =
        exact_times(weight, {of_weight.value - result.delta.value, of_weight.slack + result.delta.slack});
    const double slack_of_slope =
        call_.softcap && score.value != kNoScore ? 0x1p-20 + 2 * score.slack / *call_.softcap : 0;
    return {weight, of_score, exact_times(of_score, {slope, std::min(slack_of_slope, 1.0)})};
  }

  /// The kernels round `term` to 16 bits, in which it may be subnormal.
  void add(ExpectedRow& row, const Expected& term, double factor, const std::vector<double>& values) const {
    const double slack = term.slack + 1.25 * rounding_of(call_) * std::abs(term.value) + 0x1p-24;
    for (std::size_t col = 0; col < row.size(); ++col) {
      row[col].value += term.value * factor * values[col];
      row[col].slack += slack * std::abs(factor * values[col]);
    }
  }

  void add_of_bias(Expected& sum, const Extents& index, const ExactQuery& query) const {
    const RowOfResult result(call_, query.index());
    for_each_place(index, 3, query.end(), [&](std::int64_t key) {
      if (key < query.first()) return;
      const Expected term = terms_of(query, result, key).of_score;
      sum = {sum.value + term.value, sum.slack + term.slack};
    });
  }

  /// Calls body(i) for each i below `count` in one dimension of [B, H, Sq, Sk] that reads this element of the bias.
  void for_each_place(const Extents& index, std::size_t place, std::int64_t count,
                      const std::function<void(std::int64_t)>& body) const {
    const std::size_t dim = place + index.size() - 4;
    const bool is_broadcast = place + index.size() < 4 || call_.bias.shape[dim] == 1;
    const std::int64_t end = is_broadcast ? count : std::min(count, index[dim] + 1);
    for (std::int64_t i = is_broadcast ? 0 : index[dim]; i < end; ++i) body(i);
  }

  const AttentionBackward& call_;
};

}  // namespace

ExpectedRow Attention::reference(const Array& result, const Extents& index) const {
  if (&result == &out) return result_and_lse(*this, index).first;
  ExpectedRow row;
  for (std::int64_t query = 0; return_lse && query < query_rows(); ++query) {
    const Extents place = cu_seqlens_q ? Extents{query, index[0]} : Extents{index[0], query, index[1]};
    row.push_back(result_and_lse(*this, place).second);
  }
  return row;
}

ExpectedRow AttentionBackward::reference(const Array& result, const Extents& index) const {
  const ExactGradients exact(*this);
  if (&result == &dq) return exact.of_query(index);
  if (&result == &dk || &result == &dv) return exact.of_key(index, &result == &dv);
  return row_by_element(result, index, [&](const Extents& place) {
    return &result == &dbias ? exact.of_bias(place) : exact.of_sink(place[0]);
  });
}

}  // namespace kachel::detail::op
