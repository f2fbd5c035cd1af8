// Attention in fp64, and its sample calls.
#include "ops/attention/entry.hpp"
#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {
namespace {

constexpr double kNoScore = -std::numeric_limits<double>::infinity();

std::int64_t index_in(const Array& indices, const Extents& where) {
  return static_cast<std::int64_t>(element_at(indices, where));
}

double of_head(const Array& numbers, std::int64_t sequence, std::int64_t head, double otherwise) {
  return numbers ? element_at(numbers, broadcast_index(numbers.shape, {sequence, head})) : otherwise;
}

double scale_of_head(const Array& scales, std::int64_t head) {
  return !scales ? 1
                 : element_at(scales, count_elements(scales.shape) == 1 ? index_at(scales.shape, 0) : Extents{head});
}

/// One query of one head, and the keys of its sequence.
class Query {
 public:
  /// `index` is that of a row of q.
  Query(const Attention& call, const Extents& index)
      : call_(call), values_(row_at(call.q, index)), head_(index.back()), kv_head_(head_ / call.group()) {
    std::int64_t queries = call.query_rows();
    if (call.cu_seqlens_q) {
      queries = find_packed(index[0]);
    } else {
      sequence_ = index[0];
      query_ = index[1];
    }
    if (sequence_ < 0) return;
    const std::int64_t keys = find_keys();
    aligned_ = query_ + (call.align == Alignment::bottom_right ? keys - queries : 0);
    first_ = std::max<std::int64_t>(aligned_ - call.left(), 0);
    end_ = std::min(aligned_ + call.right() + 1, keys);
  }

  /// The slack allows for weights in 16 bits, and for the fp32 errors of the scores.
  std::pair<ExpectedRow, Expected> result_and_lse() const {
    std::vector<Expected> scores;
    const double sink = of_head(call_.sinks, 0, head_, kNoScore);
    double top = sink;
    double error = 0x1p-20;
    for (std::int64_t key = first_; key < end_; ++key) {
      const Expected& score = scores.emplace_back(score_of(key));
      top = std::isnan(score.value) ? score.value : std::max(top, score.value);
      error = std::max(error, score.slack);
    }
    ExpectedRow row(call_.v.shape.back());
    if (top == kNoScore) return {row, {kNoScore}};
    double total = std::exp(sink - top);
    for (const Expected& score : scores) total += std::exp(score.value - top);
    const double unit = call_.q.type == Type::bf16 ? 0x1p-8 : 0x1p-11;
    for (std::int64_t key = first_; key < end_; ++key) {
      const double weight = std::exp(scores[key - first_].value - top) / total;
      const std::vector<double> values = cached(call_.v, call_.v_scale, key);
      for (std::size_t col = 0; col < row.size(); ++col) {
        row[col].value += weight * values[col];
        row[col].slack += std::abs(values[col]) * (weight * (1.25 * unit + 2 * error) + 0x1p-24 / total);
      }
    }
    const double lse = top + std::log(total);
    return {row, {lse, 2 * error + 0x1p-20 * (std::abs(lse) + std::sqrt(static_cast<double>(scores.size())))}};
  }

 private:
  /// Returns the length of the row's sequence. An offset below the one before it counts as that one.
  std::int64_t find_packed(std::int64_t row) {
    std::int64_t begin = 0;
    for (std::int64_t i = 0; i <= call_.sequences(); ++i) {
      const std::int64_t end = std::clamp(index_in(call_.cu_seqlens_q, {i}), begin, call_.query_rows());
      if (row < end) {
        sequence_ = i - 1;
        query_ = row - begin;
        return end - begin;
      }
      begin = end;
    }
    return 0;
  }

  std::int64_t find_keys() {
    std::int64_t keys = call_.key_rows();
    if (call_.cu_seqlens_k) {
      key_row_ = std::clamp<std::int64_t>(index_in(call_.cu_seqlens_k, {sequence_}), 0, keys);
      keys = std::clamp(index_in(call_.cu_seqlens_k, {sequence_ + 1}), key_row_, keys) - key_row_;
    }
    return call_.seqlens_k ? std::clamp<std::int64_t>(index_in(call_.seqlens_k, {sequence_}), 0, keys) : keys;
  }

  /// A page out of range holds zeros.
  std::vector<double> cached(const Array& cache, const Array& scales, std::int64_t key) const {
    Extents index = call_.cu_seqlens_k ? Extents{key_row_ + key, kv_head_} : Extents{sequence_, key, kv_head_};
    if (call_.block_table)
      index = {index_in(call_.block_table, {sequence_, key / cache.shape[1]}), key % cache.shape[1], kv_head_};
    if (index[0] < 0 || index[0] >= cache.shape[0]) return std::vector<double>(cache.shape.back());
    std::vector<double> values = row_at(cache, index);
    for (double& each : values) each *= scale_of_head(scales, kv_head_);
    return values;
  }

  Expected score_of(std::int64_t key) const {
    const std::vector<double> other = cached(call_.k, call_.k_scale, key);
    double score = 0;
    double size = 0;
    for (std::size_t col = 0; col < values_.size(); ++col) {
      score += call_.whole_scale() * values_[col] * other[col];
      size += std::abs(call_.whole_scale() * values_[col] * other[col]);
    }
    if (call_.softcap) score = *call_.softcap * std::tanh(score / *call_.softcap);
    const double alibi =
        of_head(call_.alibi_slopes, sequence_, head_, 0) * static_cast<double>(std::abs(aligned_ - key));
    const double bias = bias_of(key);
    if (call_.bias && call_.bias.type == Type::uint8 && bias == 0) return {kNoScore};
    const double added = call_.bias && call_.bias.type != Type::uint8 ? bias : 0;
    return {score + added - alibi, 0x1p-20 * (size + std::abs(alibi) + std::abs(added) + call_.softcap.value_or(0))};
  }

  double bias_of(std::int64_t key) const {
    if (!call_.bias) return 0;
    const Extents index = broadcast_index(call_.bias.shape, {sequence_, head_, query_, key});
    return std::ranges::equal(index, call_.bias.shape, std::less()) ? element_at(call_.bias, index) : 0;
  }

  const Attention& call_;
  std::vector<double> values_;
  std::int64_t head_;
  std::int64_t kv_head_;
  std::int64_t sequence_ = -1;
  std::int64_t query_ = 0;
  std::int64_t key_row_ = 0;
  std::int64_t aligned_ = 0;
  std::int64_t first_ = 0;
  std::int64_t end_ = 0;
};

void draw_scores(Attention& call, Sampler& draw) {
  call.causal = draw.one_in(2);
  if (draw.one_in(4)) call.window_left = draw.between(0, draw.is_large() ? 2048 : 40);
  if (draw.is_large()) return;
  if (draw.one_in(4)) call.window_right = draw.between(0, 40);
  if (draw.one_in(3)) call.align = Alignment::top_left;
  if (draw.one_in(5)) call.softcap = 2.0F;
  if (draw.one_in(5)) call.alibi_slopes = Sampler::array(Type::fp32, {call.heads()});
  if (draw.one_in(3)) call.sinks = Sampler::array(Type::fp32, {call.heads()});
  if (draw.one_in(5))
    call.bias = Sampler::array(draw.pick({call.q.type, Type::fp32, Type::uint8}), {call.heads(), 1, call.key_rows()});
  call.return_lse = true;
}

}  // namespace

ExpectedRow Attention::reference(const Array& result, const Extents& index) const {
  if (&result == &out) return Query(*this, index).result_and_lse().first;
  ExpectedRow row;
  for (std::int64_t query = 0; return_lse && query < query_rows(); ++query) {
    const Extents place = cu_seqlens_q ? Extents{query, index[0]} : Extents{index[0], query, index[1]};
    row.push_back(Query(*this, place).result_and_lse().second);
  }
  return row;
}

/// Where only the device knows the lengths, it takes them to be equal, and the caches to be full.
double Attention::operations() const {
  const auto count = static_cast<double>(std::max<std::int64_t>(sequences(), 1));
  const double queries = static_cast<double>(query_rows()) / (cu_seqlens_q ? count : 1);
  const double keys = static_cast<double>(key_rows()) / (cu_seqlens_k ? count : 1);
  const double triangle = causal ? std::min(queries, keys) / 2 : 0;
  const double seen = std::min(keys - triangle, static_cast<double>(left() + right() + 1));
  return 2 * count * queries * seen * static_cast<double>(heads() * (q.shape.back() + v.shape.back()));
}

std::optional<double> Attention::sample_value(const Array& input, std::int64_t index, double uniform) const {
  const auto share_of = [&](std::int64_t rows) {
    const double place = index == 0 || index == sequences() ? 0 : uniform - 0.5;
    return std::floor((static_cast<double>(index) + place) /
                      static_cast<double>(std::max<std::int64_t>(sequences(), 1)) * static_cast<double>(rows));
  };
  if (&input == &cu_seqlens_q) return share_of(query_rows());
  if (&input == &cu_seqlens_k) return share_of(key_rows());
  if (&input == &seqlens_k) return std::ceil((1 - uniform * uniform) * static_cast<double>(key_rows()));
  if (&input == &block_table) return std::floor(uniform * static_cast<double>(k.shape[0]));
  if (&input == &bias && bias.type == Type::uint8) return uniform < 0.7 ? 1 : 0;
  return std::nullopt;
}

Attention Attention::sample(Sampler& draw) {
  const Type type = draw.pick({Type::bf16, Type::bf16, Type::fp16});
  const bool decodes = draw.one_in(3);
  const std::int64_t sequences = draw.extent({3, 1, decodes ? 64 : 4});
  const std::int64_t queries = decodes ? 1 : draw.extent({40, 256, 4096});
  const std::int64_t keys = draw.is_large() && !decodes ? queries : draw.extent({140, 512, 8192});
  const std::int64_t kv_heads = draw.extent({2, 4, 8});
  const std::int64_t heads = kv_heads * draw.pick({1, 1, 2, 3, 4});
  const std::int64_t size = draw.is_large() ? draw.pick({64, 128, 128}) : draw.pick({8, 16, 16, 32, 21});
  const std::int64_t value_size = draw.is_large() || draw.one_in(2) ? size : 16;
  const Type cache_type = !draw.is_large() && draw.one_in(5) ? Type::fp8 : type;

  Attention call{.q = Sampler::array(type, {sequences, queries, heads, size}), .k = {}, .v = {}};
  Extents cache{sequences, keys};
  if (!draw.is_large() && draw.one_in(3)) {
    call.q = Sampler::array(type, {sequences * queries, heads, size});
    call.cu_seqlens_q = Sampler::array(Type::int32, {sequences + 1});
  }
  if (const std::int64_t layout = draw.is_large() ? 0 : draw.between(0, 3); layout == 1) {
    cache = {sequences * keys};
    call.cu_seqlens_k = Sampler::array(Type::int32, {sequences + 1});
  } else if (layout == 2) {
    const std::int64_t page_size = draw.pick({1, 5, 16});
    cache = {ceil_div(keys, page_size), page_size};
    call.block_table = Sampler::array(Type::int32, {sequences, cache[0]});
    call.seqlens_k = Sampler::array(Type::int32, {sequences});
  }
  call.k = Sampler::array(cache_type, cache, {kv_heads, size});
  call.v = Sampler::array(cache_type, cache, {kv_heads, value_size});
  if (cache_type == Type::fp8) call.k_scale = call.v_scale = Sampler::array(Type::fp32, {kv_heads});
  draw_scores(call, draw);
  return call;
}

}  // namespace kachel::detail::op
