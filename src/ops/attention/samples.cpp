// Draws calls of attention's two passes.
#include "ops/attention/entry.hpp"
#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {
namespace {

void draw_scores(AttentionInputs& call, Sampler& draw) {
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
  if (draw.one_in(5)) {
    call.dropout = 0.25F;
    call.seed = draw.between(-1000, 1000);
    if (draw.one_in(2)) call.device_seed = Sampler::array(Type::int32, {draw.between(1, 2)});
  }
}

}  // namespace

std::optional<double> AttentionInputs::sample_index(const Array& input, std::int64_t index, double uniform) const {
  const auto share_of = [&](std::int64_t rows) {
    const double place = index == 0 || index == sequences() ? 0 : uniform - 0.5;
    return std::floor((static_cast<double>(index) + place) /
                      static_cast<double>(std::max<std::int64_t>(sequences(), 1)) * static_cast<double>(rows));
  };
  if (&input == &cu_seqlens_q) return share_of(query_rows());
  if (&input == &cu_seqlens_k) return share_of(key_rows());
  if (&input == &seqlens_k) return std::ceil((1 - uniform * uniform) * static_cast<double>(key_rows()));
  if (&input == &block_table) return std::floor(uniform * static_cast<double>(k.shape[0]));
  if (&input == &device_seed) return std::floor((uniform - 0.5) * 0x1p24);
  if (&input == &bias && bias.type == Type::uint8) return uniform < 0.7 ? 1 : 0;
  return std::nullopt;
}

AttentionInputs AttentionInputs::sample_inputs(Sampler& draw, bool is_for_inference) {
  const Type type = draw.pick({Type::bf16, Type::bf16, Type::fp16});
  const bool decodes = is_for_inference && draw.one_in(3);
  const std::int64_t sequences = draw.extent({3, 1, decodes ? 64 : 4});
  const std::int64_t queries = decodes ? 1 : draw.extent({40, 256, 4096});
  const std::int64_t keys = draw.is_large() && !decodes ? queries : draw.extent({140, 512, 8192});
  const std::int64_t kv_heads = draw.extent({2, 4, 8});
  const std::int64_t heads = kv_heads * draw.pick({1, 1, 2, 3, 4});
  const std::int64_t size = draw.is_large() ? draw.pick({64, 128, 128}) : draw.pick({8, 16, 16, 32, 21});
  const std::int64_t value_size = draw.is_large() || draw.one_in(2) ? size : 16;
  const Type cache_type = !draw.is_large() && draw.one_in(5) ? Type::fp8 : type;

  AttentionInputs call{.q = Sampler::array(type, {sequences, queries, heads, size}), .k = {}, .v = {}};
  Extents cache{sequences, keys};
  if (!draw.is_large() && draw.one_in(3)) {
    call.q = Sampler::array(type, {sequences * queries, heads, size});
    call.cu_seqlens_q = Sampler::array(Type::int32, {sequences + 1});
  }
  if (const std::int64_t layout = draw.is_large() ? 0 : draw.between(0, 3); layout == 1) {
    cache = {sequences * keys};
    call.cu_seqlens_k = Sampler::array(Type::int32, {sequences + 1});
  } else if (layout == 2 && is_for_inference) {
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

Attention Attention::sample(Sampler& draw) {
  Attention call{sample_inputs(draw, true), !draw.is_large()};
  if (!draw.is_large() && draw.one_in(4)) call.prefetch = Sampler::array(Type::uint8, {draw.between(1, 100000)});
  return call;
}

/// The log-sum-exps are inputs like any other. These keep the weights about as large as true ones are.
std::optional<double> AttentionBackward::sample_value(const Array& input, std::int64_t index, double uniform) const {
  if (&input == &lse) return std::log(static_cast<double>(mean_keys() + 1)) + uniform;
  if (&input == &alibi_slopes) return uniform;
  return sample_index(input, index, uniform);
}

AttentionBackward AttentionBackward::sample(Sampler& draw) {
  AttentionBackward call{sample_inputs(draw, false)};
  Extents shape = call.q.shape;
  shape.back() = call.v.shape.back();
  call.dy = call.y = Sampler::array(call.q.type, shape);
  call.lse = Sampler::array(Type::fp32, as_in_lse(shape));
  if (!draw.is_large() && draw.one_in(3)) call.dlse = call.lse;
  call.bias_gradient =
      call.bias && call.bias.type != Type::uint8 && call.sequences() * call.query_rows() * call.key_rows() < 1 << 19;
  call.sink_gradient = static_cast<bool>(call.sinks);
  return call;
}

}  // namespace kachel::detail::op
