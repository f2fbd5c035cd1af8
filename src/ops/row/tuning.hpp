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

constexpr bool selects(RowOp op) { return op == RowOp::topk_softmax || op == RowOp::topk; }

constexpr RowTuning row_tuning(RowOp op, Type x, bool top_in_batches) {
  if (top_in_batches) return {};
  if (x == Type::fp32 && op == RowOp::topk) return {.vectors = 2};
  if (x == Type::fp32 && (op == RowOp::add_norm_quantize || selects(op))) return {.ragged_vectors = 2};
  if (x == Type::fp32) return {.vectors = op < RowOp::topk_softmax ? 8 : 4};
  switch (op) {
    case RowOp::quantize: return {.long_vectors = 5};
    case RowOp::softmax: return {.ragged_vectors = 6, .long_vectors = 6};
    case RowOp::topk:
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

/// Rows of up to this many columns that are no whole vectors share a warp, and are read one by one. Up to 256.
inline constexpr int kLongestOddRowInLanes = 128;

/// From this k on, a block finds the top k by a threshold, and not by a reduction for each.
inline constexpr int kLeastTopInBatches = 5;

/// A thread of topk then holds so many vectors of a long row, if its blocks would otherwise take several waves.
inline constexpr int kLongSelectionVectors = 8;

/// For a larger k, topk sorts. A short row is one that a block sorts at once.
inline constexpr int kMostSelected = 1024;
inline constexpr int kMostSelectedOfShortRows = 64;

/// A reduction cuts a longer row than this into segments, which a second launch combines.
inline constexpr int kLongestWholeRow = 1 << 18;
inline constexpr int kReducedSegment = 1 << 14;

/// A block that reduces columns reads this much of each row: much where it has a segment of them, and else little.
inline constexpr int kWideColumnBytes = 512;
inline constexpr int kNarrowColumnBytes = 64;
/// Segments are chosen to give each SM this many blocks, as far as each then makes a number of loops in this range.
inline constexpr int kColumnBlocksPerSm = 4;
inline constexpr int kFewestColumnLoops = 2;
inline constexpr int kMostColumnLoops = 32;

}  // namespace kachel::detail
