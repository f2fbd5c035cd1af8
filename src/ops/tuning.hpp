// Every tuning choice of the operators. Any of the values that a comment allows gives right results.
#pragma once

#include "kachel/ops/row_arguments.hpp"
#include "kachel/ops/transpose_arguments.hpp"

namespace kachel::detail {

struct RowTuning {
  /// The 16-byte vectors of x that a thread holds: a power of two. It has 64 registers for them and for its weights.
  int vectors = 4;
  /// A row that needs more warps than this is spread over a cluster, where there are clusters. From 1 to 32.
  int warps = 16;
  /// Added to `vectors` for a row that is too long for a full cluster of such blocks. Larger blocks would each have an
  /// SM to themselves, which then idles between its loads and its stores.
  int extra_vectors = 0;
};

constexpr RowTuning row_tuning(RowOp op, Type x) {
  const bool wide = x == Type::fp32;
  switch (op) {
    case RowOp::quantize: return {.vectors = wide ? 8 : 4, .warps = 16};
    case RowOp::softmax: return {.vectors = wide ? 8 : 4, .warps = 16, .extra_vectors = wide ? 0 : 2};
    case RowOp::topk_softmax: return {.vectors = wide ? 4 : 2, .warps = 16};
    case RowOp::layer_norm: return {.vectors = 4, .warps = 16};
    case RowOp::rms_norm: return {.vectors = 4, .warps = 16};
    case RowOp::add_norm_quantize: return {.vectors = 4, .warps = 16};
    default: return {.vectors = wide ? 8 : 4, .warps = 16};
  }
}

/// RowTuning::warps for quantize when its rows would leave most SMs idle. The others keep their split at every M, since
/// it decides the order of their sums.
inline constexpr int kQuantizeWarpsForFewRows = 8;

/// The warps of a block in which each warp has rows of its own. From 1 to 16.
inline constexpr int kWarpsOfShortRows = 4;

/// The elements that a thread holds of rows that it must read one by one: 8 or 16.
inline constexpr int kStridedElements = 8;

/// Powers of two, with at least one square of run x run for each thread.
constexpr TransposeConfig transpose_tuning(int element_bytes, bool aligned) {
  const Type type = element_bytes == 1 ? Type::uint8 : element_bytes == 2 ? Type::bf16 : Type::fp32;
  if (!aligned) return {.type = type, .run = 1, .side = 64, .threads = 256};
  if (element_bytes == 4) return {.type = type, .run = 4, .side = 64, .threads = 256};
  return {.type = type, .run = 8, .side = 128, .threads = 256};
}

}  // namespace kachel::detail
