#include "ops/attention/exact_query.hpp"

#include <utility>

#include "kachel/ops/attention/dropout_bits.hpp"

namespace kachel::detail::op {
namespace {

std::int64_t index_in(const Array& indices, const Extents& where) {
  return static_cast<std::int64_t>(element_at(indices, where));
}

/// A row's reference walks through all the sequences before it, for which element_at would be far too slow.
std::int64_t end_at(const Array& ends, std::int64_t number) {
  return static_cast<const std::int32_t*>(ends.data)[number * ends.strides[0]];
}

double scale_of_head(const Array& scales, std::int64_t head) {
  return !scales ? 1
                 : element_at(scales, count_elements(scales.shape) == 1 ? index_at(scales.shape, 0) : Extents{head});
}

ExactSequence::Span span_in(const Array& ends, std::int64_t rows, std::int64_t number, bool is_tiled) {
  if (!ends) return {0, rows};
  std::int64_t first = 0;
  for (std::int64_t i = is_tiled ? 0 : number; i <= number; ++i) first = std::max(end_at(ends, i), first);
  first = std::min(first, rows);
  return {first, std::clamp(end_at(ends, number + 1), first, rows) - first};
}

}  // namespace

ExactSequence ExactSequence::numbered(const AttentionInputs& call, std::int64_t number, TiledSide side) {
  ExactSequence sequence{number, span_in(call.cu_seqlens_q, call.query_rows(), number, side == TiledSide::queries),
                         span_in(call.cu_seqlens_k, call.key_rows(), number, side == TiledSide::keys)};
  if (call.seqlens_k)
    sequence.keys.count = std::clamp<std::int64_t>(index_in(call.seqlens_k, {number}), 0, sequence.keys.count);
  return sequence;
}

std::optional<std::pair<ExactSequence, std::int64_t>> ExactSequence::of_row(const AttentionInputs& call,
                                                                            const Extents& index, TiledSide side) {
  const Array& ends = side == TiledSide::queries ? call.cu_seqlens_q : call.cu_seqlens_k;
  std::int64_t number = index[0];
  if (ends) {
    number = -1;
    const std::int64_t sequences = call.sequences();
    while (number < sequences && end_at(ends, number + 1) <= index[0]) ++number;
    if (number < 0 || number == sequences) return std::nullopt;
  }
  const ExactSequence sequence = numbered(call, number, side);
  const Span& span = side == TiledSide::queries ? sequence.queries : sequence.keys;
  const std::int64_t place = ends ? index[0] - span.first : index[1];
  return place < span.count ? std::optional(std::pair(sequence, place)) : std::nullopt;
}

ExactQuery::ExactQuery(const AttentionInputs& call, const ExactSequence& sequence, std::int64_t query,
                       std::int64_t head)
    : call_(call),
      sequence_(sequence),
      query_(query),
      head_(head),
      aligned_(query + (call.align == Alignment::bottom_right ? sequence.keys.count - sequence.queries.count : 0)),
      index_(call.cu_seqlens_q ? Extents{sequence.queries.first + query, head} : Extents{sequence.number, query, head}),
      values_(row_at(call.q, index_)) {}

ExactQuery::Score ExactQuery::score_of(std::int64_t key) const {
  const std::vector<double> other = key_at(key);
  double score = 0;
  double size = 0;
  for (std::size_t col = 0; col < values_.size(); ++col) {
    score += call_.whole_scale() * values_[col] * other[col];
    size += std::abs(call_.whole_scale() * values_[col] * other[col]);
  }
  const double tanh = call_.softcap ? std::tanh(score / *call_.softcap) : 0;
  if (call_.softcap) score = *call_.softcap * tanh;
  const Array& slopes = call_.alibi_slopes;
  const double slope = slopes ? element_at(slopes, broadcast_index(slopes.shape, {sequence_.number, head_})) : 0;
  const double alibi = slope * static_cast<double>(std::abs(aligned_ - key));
  const double bias = bias_of(key);
  if (call_.bias && call_.bias.type == Type::uint8 && bias == 0) return {{kNoScore}, 1 - tanh * tanh};
  const double added = call_.bias && call_.bias.type != Type::uint8 ? bias : 0;
  return {{score + added - alibi, 0x1p-20 * (size + std::abs(alibi) + std::abs(added) + call_.softcap.value_or(0))},
          1 - tanh * tanh};
}

double ExactQuery::kept(std::int64_t key) const {
  if (call_.dropout == 0) return 1;
  auto seed = static_cast<u64>(call_.seed.value_or(0));
  int shift = 0;
  for (const double word : call_.device_seed ? elements_of(call_.device_seed) : std::vector<double>())
    seed += u64{static_cast<u32>(static_cast<int>(word))} << std::exchange(shift, 32);
  const DropoutBits bits(seed, static_cast<int>(sequence_.number));
  const u32 word = bits.word(bits.of_head(static_cast<int>(head_)), static_cast<int>(query_), static_cast<int>(key));
  return word < call_.dropout_threshold() ? 0 : call_.dropout_factor();
}

/// A page out of range holds zeros.
std::vector<double> ExactQuery::cached(const Array& cache, const Array& scales, std::int64_t key) const {
  const std::int64_t head = head_ / call_.group();
  Extents index = call_.cu_seqlens_k ? Extents{sequence_.keys.first + key, head} : Extents{sequence_.number, key, head};
  if (call_.block_table)
    index = {index_in(call_.block_table, {sequence_.number, key / cache.shape[1]}), key % cache.shape[1], head};
  if (index[0] < 0 || index[0] >= cache.shape[0]) return std::vector<double>(cache.shape.back());
  std::vector<double> values = row_at(cache, index);
  for (double& each : values) each *= scale_of_head(scales, head);
  return values;
}

double ExactQuery::bias_of(std::int64_t key) const {
  if (!call_.bias) return 0;
  const Extents index = broadcast_index(call_.bias.shape, {sequence_.number, head_, query_, key});
  return std::ranges::equal(index, call_.bias.shape, std::less()) ? element_at(call_.bias, index) : 0;
}

}  // namespace kachel::detail::op
