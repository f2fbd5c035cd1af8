// The tuning choices of the row operators. Any of the values that a comment allows gives right results.
#pragma once

#include "kachel/ops/row_arguments.hpp"

namespace kachel::detail {

/// The 16-byte vectors of x that a thread holds. It has 64 registers for them and for its weights.
struct RowTuning {
  int vectors = 4;
  int ragged_vectors = vectors;
  /// For a row that a cluster could otherwise hold only in blocks that each have an SM to themselves.
  int long_vectors = vectors;
};

constexpr RowTuning row_tuning(RowOp op, Type x) {
  if (x == Type::fp32 && (op == RowOp::add_norm_quantize || op == RowOp::topk_softmax)) return {.ragged_vectors = 2};
  if (x == Type::fp32) return {.vectors = op < RowOp::topk_softmax ? 8 : 4};
  switch (op) {
    case RowOp::quantize: return {.long_vectors = 5};
    case RowOp::softmax: return {.ragged_vectors = 6, .long_vectors = 6};
    case RowOp::topk_softmax: return {.vectors = 2, .ragged_vectors = 1};
    case RowOp::layer_norm:
    case RowOp::rms_norm: return {.ragged_vectors = 5, .long_vectors = 5};
    case RowOp::add_norm_quantize: return {.ragged_vectors = 3};
    default: return {};
  }
}

/// A row that needs more warps than this is spread over a cluster, where there are clusters. From 1 to 32.
inline constexpr int kWarpsOfOneBlock = 16;
/// Of each of its blocks then, as far as there can be enough. Small blocks leave less of an SM unused.
inline constexpr int kWarpsInACluster = 8;

/// How far ahead of its own row a cluster has the L2 fetch one. Much more is pushed out before its turn.
inline constexpr double kPrefetchedSeconds = 0.8e-6;

/// The warps of a block in which each warp has rows of its own. From 1 to 16.
inline constexpr int kWarpsOfShortRows = 4;

/// The elements that a thread holds of rows that it must read one by one: 8 or 16.
inline constexpr int kStridedElements = 8;

}  // namespace kachel::detail
