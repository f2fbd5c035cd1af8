// What the entries of rope, append_kv and merge_attention share: arrays of heads, and the grid over their tokens.
#pragma once

#include "kachel/host/kv_cache.hpp"
#include "kachel/ops/kv_cache/arguments.hpp"
#include "op/entry.hpp"

namespace kachel::detail::op {

/// A block looks at all later slots of its launch, so their number must be bounded. Between launches the stream's order
/// lets the last row win.
inline constexpr std::int64_t kMostRowsWithSlots = 8192;

/// Checks that an array is [B, S, H, D] or [T, H, D], and that a kernel can count its tokens and a token's values.
inline void check_heads(ArgumentName name, const ConstTensor& tensor) {
  constexpr std::int64_t kMostInToken = std::int64_t{1} << 30;
  if (tensor.rank() != 3 && tensor.rank() != 4) {
    throw BadCall(fmt::format("{} has shape {}, but it must be [B, S, H, D] or [T, H, D]", name.text(),
                              shape_text(tensor.shape)));
  }
  const std::int64_t heads = std::max<std::int64_t>(tensor.shape[tensor.rank() - 2], 1);
  const std::int64_t in_token = heads * std::max<std::int64_t>(tensor.shape.back(), 1);
  if (in_token <= kMostInToken && count_elements(tensor.shape.first(tensor.rank() - 2)) <= kLargestDimension) return;
  throw BadCall(fmt::format("{} has shape {}, which is 2^31 tokens or more, or over 2^30 values in one. Split it",
                            name.text(), shape_text(tensor.shape)));
}

/// Packed tokens [T, H, D] are a batch of one.
inline Extents with_batch(const Extents& values, std::int64_t of_batch) {
  return values.size() == 3 ? Extents{of_batch, values[0], values[1], values[2]} : values;
}

inline HeadArray head_array(const ConstTensor& tensor) {
  const Extents strides = with_batch(tensor.strides, 0);
  return {const_cast<void*>(tensor.data), strides[0], strides[1], strides[2], strides[3]};
}

/// Reorders what a result [B, Sq, H, D] or [T, H, D] has for each dimension as its log-sum-exp has it.
template <class Values>
Values as_in_lse(const Values& of_result) {
  return of_result.size() == 3 ? Values{of_result[1], of_result[0]} : Values{of_result[0], of_result[2], of_result[1]};
}

/// Shows log-sum-exps [B, H, Sq] or [H, T] as heads of one column.
inline HeadArray lse_array(const ConstTensor& lse) {
  const std::size_t heads = lse.rank() - 2;
  return {const_cast<void*>(lse.data), heads > 0 ? lse.strides[0] : 0, lse.strides[heads + 1], lse.strides[heads]};
}

/// How many of its elements, up to a run, one access may move.
inline u8 vector_of(const ConstTensor& tensor) {
  const int bytes = widest_access(tensor);
  return static_cast<u8>(std::min(bytes / bytes_of(tensor.type), kHeadRun));
}

/// Launches a thread for each run of each group of heads of each token. `shape` is as check_heads() wants it.
template <class Family, class Arguments>
void launch_over_tokens(Launcher& launcher, const Plan<Family>& plan, Arguments& arguments, const Extents& shape,
                        int groups, int runs) {
  const Extents extents = with_batch(shape, 1);
  const int threads = plan.config().threads;
  const std::int64_t tokens = extents[0] * extents[1];
  const std::int64_t each = std::int64_t{groups} * runs;
  const std::int64_t most = (kLargestDimension - threads) / each;
  for (std::int64_t first = 0; first < tokens; first += most) {
    const std::int64_t count = std::min(most, tokens - first);
    arguments.grid = {static_cast<int>(first), static_cast<int>(count), Divisor::of(static_cast<int>(extents[1])),
                      Divisor::of(groups), Divisor::of(runs)};
    launcher.launch(plan,
                    {.blocks = ceil_div<std::int64_t>(count * each, threads), .threads = threads, .overlap = true},
                    arguments);
  }
}

template <>
FieldList describe_fields<MergeConfig>();

inline KernelSource merge_source(const MergeConfig& config) {
  return kernel_source({"merge_attention", "ops/kv_cache/merge_attention.hpp", "MergeAttentionKernel<chosen()>"},
                       config);
}

/// `shape` is the result's. Heads without values still have a log-sum-exp.
template <class Family, int Arrays>
void launch_merge(Launcher& launcher, const Plan<Family>& plan, MergeArguments<Arrays>& arguments,
                  const Extents& shape) {
  launch_over_tokens(launcher, plan, arguments, shape, static_cast<int>(shape[shape.size() - 2]),
                     std::max(ceil_div(arguments.cols, kHeadRun), 1));
}

/// Draws [B, S, H, D] or [T, H, D] without its last dimension.
inline Extents draw_tokens_and_heads(Sampler& draw) {
  Extents shape;
  if (draw.one_in(2)) shape.push_back(draw.extent({3, 1, 4}));
  shape.push_back(draw.extent({20, 1024, 4096}));
  shape.push_back(draw.extent({7, 16, 64}));
  return shape;
}

}  // namespace kachel::detail::op
