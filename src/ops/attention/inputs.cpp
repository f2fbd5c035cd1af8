#include "ops/attention/inputs.hpp"

#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Alignment, "bottom_right", "top_left")

namespace {

constexpr std::int64_t kLargestHead = 256;

/// `because` says what the rank follows from.
void check_sequences(const Array& array, bool is_packed, std::string_view because) {
  if (array.rank() != (is_packed ? 3 : 4)) {
    throw BadCall(fmt::format("{} has shape {}, but {} it must be {}", array.name.text(), shape_text(array.shape),
                              because, is_packed ? "[T, H, D]" : "[B, S, H, D]"));
  }
  if (array.shape.back() > kLargestHead) {
    throw BadCall(fmt::format("{} has heads of {}, but they must have at most {} values", array.name.text(),
                              array.shape.back(), kLargestHead));
  }
}

void check_queries_and_keys(const AttentionInputs& call) {
  const auto& [q, k, v] = std::tie(call.q, call.k, call.v);
  check_type(q.name, q.type, {Type::bf16, Type::fp16});
  check_type(k.name, k.type, {q.type, Type::fp8});
  check_type(v.name, v.type, {k.type});
  if (call.block_table && call.cu_seqlens_k) {
    throw BadCall("cu_seqlens_k is given beside block_table. Give the lengths of a paged cache as seqlens_k");
  }
  check_sequences(q, static_cast<bool>(call.cu_seqlens_q),
                  call.cu_seqlens_q ? "with cu_seqlens_q" : "without cu_seqlens_q");
  for (const Array* each : {&k, &v}) {
    check_sequences(*each, static_cast<bool>(call.cu_seqlens_k),
                    call.cu_seqlens_k ? "with cu_seqlens_k" : "without cu_seqlens_k");
  }
  check_heads(q.name, q);
  Extents shape = k.shape;
  shape.back() = q.shape.back();
  check_shape(k.name, k, shape, "with the head size of q");
  shape.back() = v.shape.back();
  check_shape(v.name, v, shape, "like k but for the head size");
  if (call.kv_heads() == 0 ? call.heads() != 0 : call.heads() % call.kv_heads() != 0) {
    throw BadCall(
        fmt::format("q has {} heads and k has {}, but the first must be a multiple of the second. The heads "
                    "come after the sequence: transpose arrays that are [B, H, S, D]",
                    call.heads(), call.kv_heads()));
  }
}

void check_indices(const Array& array, const Extents& shape, std::string_view because) {
  if (!array) return;
  check_type(array.name, array.type, {Type::int32});
  check_shape(array.name, array, shape, because);
}

void check_lengths(const AttentionInputs& call) {
  if (const Array& ends = call.cu_seqlens_q) {
    check_rank(ends.name, ends, 1);
    check_indices(ends, {std::max<std::int64_t>(ends.shape[0], 1)}, "one more than the sequences");
  }
  const std::int64_t sequences = call.sequences();
  check_indices(call.cu_seqlens_k, {sequences + 1}, "one more than the sequences");
  check_indices(call.seqlens_k, {sequences}, "one for each sequence");
  if (const Array& table = call.block_table) {
    check_rank(table.name, table, 2);
    check_indices(table, {sequences, table.shape[1]}, "with a row for each sequence");
  } else if (!call.cu_seqlens_k) {
    Extents shape = call.k.shape;
    shape[0] = sequences;
    check_shape(call.k.name, call.k, shape, "with as many sequences as q, or else pages with a block_table");
  }
  for (const auto& [name, rows] :
       {std::pair("q", call.query_rows()), {call.block_table ? "block_table" : "k", call.key_rows()}}) {
    if (rows > kLongestSequence)
      throw BadCall(fmt::format("{} has room for {} tokens, but must have at most {}", name, rows, kLongestSequence));
  }
}

void check_numbers(const AttentionInputs& call) {
  for (const std::optional<std::int64_t>& side : {call.window_left, call.window_right}) {
    if (side.value_or(0) < 0)
      throw BadCall(fmt::format("window has a side of {}. Use 0 or more, or None for no bound", *side));
  }
  if (call.softcap && !(*call.softcap >= 0x1p-100F && *call.softcap <= 0x1p100F)) {
    throw BadCall(fmt::format("softcap is {}. Use a positive number, or None for no cap", *call.softcap));
  }
}

void check_per_head(const AttentionInputs& call) {
  for (const Array* each : {&call.alibi_slopes, &call.sinks, &call.k_scale, &call.v_scale}) {
    if (*each) check_type(each->name, each->type, {Type::fp32});
  }
  if (const Array& slopes = call.alibi_slopes) {
    check_shape(slopes.name, slopes,
                slopes.rank() == 2 ? Extents{call.sequences(), call.heads()} : Extents{call.heads()},
                "as [H] or [B, H]");
  }
  if (call.sinks) check_shape(call.sinks.name, call.sinks, {call.heads()}, "one for each head");
  for (const Array* scales : {&call.k_scale, &call.v_scale}) {
    if (!*scales) continue;
    if (call.k.type != Type::fp8) {
      throw BadCall(fmt::format("{} is given, but k is {}. Leave it out, as only a cache in fp8 has scales",
                                scales->name.text(), name_of(call.k.type)));
    }
    if (count_elements(scales->shape) != 1)
      check_shape(scales->name, *scales, {call.kv_heads()}, "one for each head of k, or one in all");
  }
}

/// Only the device knows the lengths of packed sequences and of caches, so there any extent may be right.
void check_bias(const AttentionInputs& call) {
  const Array& bias = call.bias;
  if (!bias) return;
  check_type(bias.name, bias.type, {Type::bf16, Type::fp16, Type::fp32, Type::uint8});
  const Extents full{call.sequences(), call.heads(), call.query_rows(), call.key_rows()};
  const std::array is_free{false, false, static_cast<bool>(call.cu_seqlens_q), call.cu_seqlens_k || call.seqlens_k};
  bool fits = bias.rank() <= 4;
  for (std::size_t dim = 0; fits && dim < bias.rank(); ++dim) {
    const std::size_t place = dim + 4 - bias.rank();
    fits = bias.shape[dim] == 1 || bias.shape[dim] == full[place] || is_free.at(place);
  }
  if (!fits) {
    throw BadCall(fmt::format("bias has shape {}, but it must broadcast to [B, H, Sq, Sk], which is {}",
                              shape_text(bias.shape), shape_text(full)));
  }
}

void check_dropout(const AttentionInputs& call) {
  if (call.dropout < 0 || call.dropout > 1)
    throw BadCall(fmt::format("dropout is {}. Use a probability from 0 to 1", call.dropout));
  if (call.dropout > 0 && !call.seed && !call.device_seed)
    throw BadCall("dropout needs a seed. Give another one in each step of training, and the same to both passes");
  if (const Array& words = call.device_seed) {
    check_type(words.name, words.type, {Type::int32});
    if (count_elements(words.shape) != 1) check_shape(words.name, words, {2}, "the low and the high word of one seed");
  }
}

}  // namespace

AttentionInputs AttentionInputs::of(const ConstTensor& q, const ConstTensor& k, const ConstTensor& v,
                                    const AttentionOptions& o) {
  return {.q = q,
          .k = k,
          .v = v,
          .scale = o.scale,
          .causal = o.causal,
          .window_left = o.window_left,
          .window_right = o.window_right,
          .align = o.align,
          .softcap = o.softcap,
          .bias = o.bias,
          .alibi_slopes = o.alibi_slopes,
          .sinks = o.sinks,
          .cu_seqlens_q = o.cu_seqlens_q,
          .cu_seqlens_k = o.cu_seqlens_k,
          .seqlens_k = o.seqlens_k,
          .block_table = o.block_table,
          .k_scale = o.k_scale,
          .v_scale = o.v_scale,
          .dropout = o.dropout,
          .seed = o.seed,
          .device_seed = o.device_seed};
}

Parameters AttentionInputs::parameters_before(const Parameters& own) {
  using Self = AttentionInputs;
  Parameters all{input("q", &Self::q),
                 input("k", &Self::k),
                 input("v", &Self::v),
                 value("scale", &Self::scale),
                 value("causal", &Self::causal),
                 value("window_left", &Self::window_left),
                 value("window_right", &Self::window_right),
                 value("align", &Self::align),
                 value("softcap", &Self::softcap),
                 input("bias", &Self::bias).optional(),
                 input("alibi_slopes", &Self::alibi_slopes).optional(),
                 input("sinks", &Self::sinks).optional(),
                 input("cu_seqlens_q", &Self::cu_seqlens_q).optional(),
                 input("cu_seqlens_k", &Self::cu_seqlens_k).optional(),
                 input("seqlens_k", &Self::seqlens_k).optional(),
                 input("block_table", &Self::block_table).optional(),
                 input("k_scale", &Self::k_scale).optional(),
                 input("v_scale", &Self::v_scale).optional(),
                 value("dropout", &Self::dropout),
                 value("seed", &Self::seed),
                 input("device_seed", &Self::device_seed).optional()};
  all.insert(all.end(), own.begin(), own.end());
  return all;
}

Sizes AttentionInputs::check_inputs(const Results& results) const {
  check_queries_and_keys(*this);
  check_lengths(*this);
  check_numbers(*this);
  check_per_head(*this);
  check_bias(*this);
  check_dropout(*this);
  Sizes shape = results.shape_of(q);
  shape.back() = results.shape_of(v).back();
  return shape;
}

/// Where only the device knows the lengths, it takes them to be equal, and the caches to be full.
double AttentionInputs::forward_operations() const {
  const auto count = static_cast<double>(std::max<std::int64_t>(sequences(), 1));
  const double queries = static_cast<double>(query_rows()) / (cu_seqlens_q ? count : 1);
  const double keys = static_cast<double>(key_rows()) / (cu_seqlens_k ? count : 1);
  const double triangle = causal ? std::min(queries, keys) / 2 : 0;
  const double seen = std::min(keys - triangle, static_cast<double>(left() + right() + 1));
  return 2 * count * queries * seen * static_cast<double>(heads() * (q.shape.back() + v.shape.back()));
}

}  // namespace kachel::detail::op
