// A row-wise kernel is compiled for a RowConfig, and takes RowArguments at run time.
#pragma once

#include "kachel/core/array.hpp"

namespace kachel::detail {

/// Those up to `min` can take a row in segments.
enum class RowOp : u8 {
  quantize,
  sum,
  mean,
  max,
  min,
  softmax,
  topk_softmax,
  topk,
  layer_norm,
  rms_norm,
  add_norm_quantize
};

/// Says how the rows of a call's arrays lie in memory.
enum class RowFit : u8 {
  aligned,  ///< Each row consists of whole vectors.
  ragged,   ///< Each row has whole vectors between two ends, which are equally long in all arrays but the weights.
  strided,  ///< Rows may have any strides.
  /// Rows may have any strides, and threads still hold the columns that they would of aligned ones. So the order of a
  /// sum does not depend on where the row lies. The results are written in a second pass, in RowConfig::writing().
  shifted,
};

inline constexpr int kRowVectorBytes = 16;
inline constexpr int kRowMaxThreads = 1024;
inline constexpr int kRowSharedBytes = 528;
/// TopBatch finds this many of a row's largest at once, and needs this much shared memory.
inline constexpr int kTopBatch = 64;
inline constexpr int kTopSharedBytes = 6 * 1024;
/// The elements that a thread holds of rows that it must read one by one: 8 or 16.
inline constexpr int kStridedElements = 8;

/// This value of RowConfig::group makes a team quantise a row's groups one after another.
inline constexpr int kGroupsInTurn = -1;

struct RowConfig {
  RowOp op = RowOp::quantize;
  Type x = Type::bf16;
  Type out = Type::bf16;
  Type weight = Type::bf16;
  Type bias = Type::bf16;
  bool weighted = false;
  bool biased = false;
  bool by_ids = false;  ///< Each row of the results has an id, which chooses its row of the weight.
  RowFit fit = RowFit::aligned;
  int lanes = 0;          ///< This many lanes of a warp share a row.
  int run = 0;            ///< A thread holds runs of this many neighbouring elements.
  int elements = 0;       ///< A thread holds this many elements in all.
  bool streamed = false;  ///< The row is too long for the registers, so each sweep reads it anew.
  bool top_in_batches = false;
  RowFit writing_fit = RowFit::aligned;  ///< Shifted rows are ragged or strided.
  /// This many columns share a scale: 0 for all, a power of two that lies across a warp's lanes, or kGroupsInTurn.
  int group = 0;

  /// Whether a norm loads its weights for one vector at a time, as it writes. That saves registers, and takes longer.
  KACHEL_CONSTEXPR bool writes_by_vector() const {
    return (op == RowOp::layer_norm || op == RowOp::rms_norm) && (fit == RowFit::ragged || elements > 4 * run) &&
           fit != RowFit::strided;
  }

  /// Returns this config with as few elements as a loop over the row needs, whose addresses take registers too.
  KACHEL_CONSTEXPR RowConfig streaming() const {
    RowConfig c = *this;
    c.streamed = true;
    if (weighted && (fit == RowFit::ragged || fit == RowFit::strided) && run > 1) {
      c.elements = lesser(elements, (op == RowOp::add_norm_quantize ? 1 : 2) * run);
    }
    return c;
  }

  /// Returns this config for rows that are read element by element.
  KACHEL_CONSTEXPR RowConfig strided() const {
    RowConfig c = *this;
    c.fit = RowFit::strided;
    c.run = group > 0 ? run : 1;
    c.elements = kStridedElements;
    return c;
  }

  /// Returns the config in which the same team reads shifted rows again, to write their results.
  KACHEL_CONSTEXPR RowConfig writing() const {
    RowConfig c = *this;
    c.fit = writing_fit;
    if (writing_fit == RowFit::strided) return strided().streaming();
    return streamed || op == RowOp::add_norm_quantize ? c.streaming() : c;
  }

  bool operator==(const RowConfig&) const = default;
};

/// A *segment* is what is reduced together: a row, or a range of one for quantize and the reductions. A *team* of
/// threads works on it.
struct RowArguments {
  StridedArray x = {};
  StridedArray residual = {};
  StridedArray weight = {};  ///< Without ids it is one row, with a row stride of 0.
  StridedArray bias = {};
  StridedArray out = {};
  StridedArray new_residual = {};
  StridedArray notes = {};  ///< This second output holds the scales, or the indices of the top k.
  StridedArray ids = {};    ///< It is one column.
  int sharers = 1;          ///< With ids, so many neighbouring rows of the results have the same row of x.
  int segment_cols = 0;
  int segments = 1;    ///< A row has this many segments.
  int threads = 0;     ///< A block has this many threads.
  int warps = 1;       ///< A team has this many warps in a block. With more than one, the whole block is one team.
  int blocks = 1;      ///< A team has this many blocks, which are a cluster.
  int rows_ahead = 0;  ///< If it is not 0, a team prefetches the row this far ahead into the L2.
  int group_size = 0;
  float epsilon = 0;
  bool renormalize = false;
};

}  // namespace kachel::detail
