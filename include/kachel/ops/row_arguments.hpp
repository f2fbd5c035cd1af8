// What a row-wise kernel is compiled for, and what it learns at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

enum class RowOp : u8 { quantize, sum, mean, max, min, softmax, topk_softmax, layer_norm, rms_norm, add_norm_quantize };

/// How the rows of a call's arrays lie in memory.
enum class RowFit : u8 {
  aligned,  ///< each is whole vectors
  ragged,   ///< each is whole vectors between two ends, which are equally long in all but the weights
  strided,  ///< any way
};

inline constexpr int kRowVectorBytes = 16;
inline constexpr int kRowMaxThreads = 1024;
inline constexpr int kRowSharedBytes = 528;

/// RowConfig::group for a row whose groups are taken one after another.
inline constexpr int kGroupsInTurn = -1;

struct RowConfig {
  RowOp op = RowOp::quantize;
  Type x = Type::bf16;
  Type out = Type::bf16;
  Type weight = Type::bf16;
  Type bias = Type::bf16;
  bool weighted = false;
  bool biased = false;
  RowFit fit = RowFit::aligned;
  int lanes = 0;          ///< of a warp that share a row
  int run = 0;            ///< neighbouring elements in a thread
  int elements = 0;       ///< that a thread holds
  bool streamed = false;  ///< the row is too long for the registers, and each sweep reads it anew
  /// The columns that share a scale: 0 for all, a power of two that lies across a warp's lanes, or kGroupsInTurn.
  int group = 0;

  /// Whether a norm loads its weights for one vector at a time, as it writes. That saves registers, and takes longer.
  KACHEL_CONSTEXPR bool writes_by_vector() const {
    return (op == RowOp::layer_norm || op == RowOp::rms_norm) && (fit == RowFit::ragged || elements > 4 * run) &&
           fit != RowFit::strided;
  }

  bool operator==(const RowConfig&) const = default;
};

/// A *segment* is what is reduced together: a row, or for quantize a part of one. A *team* of threads works on it.
struct RowArguments {
  StridedArray x = {};
  StridedArray residual = {};
  StridedArray weight = {};  ///< one row, with a row stride of 0
  StridedArray bias = {};
  StridedArray out = {};
  StridedArray new_residual = {};
  StridedArray notes = {};  ///< the scales, or the indices of the top k
  int segment_cols = 0;
  int segments = 1;    ///< in a row
  int threads = 0;     ///< in a block
  int warps = 1;       ///< of a team in one block. With more than one, the block is all one team
  int blocks = 1;      ///< of a team, which are a cluster
  int rows_ahead = 0;  ///< if not 0, a team has the L2 fetch the row so much further on
  int group_size = 0;
  float epsilon = 0;
  bool renormalize = false;
};

}  // namespace kachel::detail
