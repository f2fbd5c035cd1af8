// These are the run-time arguments of a GEMM kernel.
#pragma once

#include "kachel/gemm/config.hpp"
#include "kachel/gemm/packing.hpp"
#include "kachel/pipeline/tile_order.hpp"

namespace kachel::detail {

/// Says how the tiles of C and the steps along K are assigned to blocks. One cluster works on a *job*: a tile of M by
/// as many neighbouring tiles of N as the multicast has blocks.
struct Schedule {
  int jobs_along = 0;  ///< This counts jobs along M, or with along_n along N.
  int jobs_across = 0;
  bool along_n = false;  ///< Only the specialised loop can rasterise along N.
  int batches = 1;
  int band = 1;         ///< Jobs are rasterised in bands of this length, so that those which run together share data.
  int first_block = 0;  ///< In a grouped launch, this product's blocks start at this index.
  int split = 1;
  int steps_each = 0;        ///< Each split of K has at least this many steps.
  int longer_parts = 0;      ///< The first this many splits have one step more.
  int missing_steps = 0;     ///< Where the splits are segments, the last one has this many steps less.
  int segment_steps = 0;     ///< A block with serial segments ends one after this many steps.
  int prefetched_steps = 0;  ///< A block first prefetches this many steps of a packed weight into the L2.
};

/// A persistent cluster takes at most this many expert tiles. Each lane finds one, so it is 32.
inline constexpr int kMostExpertJobs = 32;

struct StridedBatch {
  StridedArray array = {};
  i64 batch_stride = 0;
};

struct MatrixArguments : StridedBatch {
  TensorMap map = {};  ///< Where TMA moves the matrix, this is its map of rank 3.
};

struct InputArguments : MatrixArguments {
  TensorMap edge_map = {};  ///< With has_edge_map, this map's box has only the rows that the last tile has.
};

/// The arguments belong to the oriented() Config, and only those that its switches need are filled in. An expert counts
/// as one matrix of a batch.
struct GemmArguments {
  InputArguments a = {};   ///< A is [M, K].
  InputArguments b = {};   ///< B is [N, K].
  MatrixArguments c = {};  ///< C is transposed, so it is [N, M].
  TensorMap packed_maps[kPartCount] = {};
  PackedArray packed[kPartCount] = {};
  int n = 0;  ///< With experts, this is the N of one.
  int a_group_size = 0;
  bool weight_is_read_once = false;
  int packed_rows = 0;           ///< One expert has this many packed rows, padding included.
  StridedArray row_scales = {};  ///< B's row scales are [N, 1]. Those of further experts follow.
  StridedArray col_scales = {};  ///< A's row scales are [1, M].
  StridedArray a_scales = {};    ///< The activations' group scales are [groups, tokens].
  StridedArray offsets = {};     ///< The experts' end offsets are [1, experts].
  bool clears_rest = false;      ///< C gets zeros in the rows of A that lie past the last offset.
  StridedBatch bias = {};        ///< The bias is [N, 1] or [1, M], or null.
  Type bias_type = Type::fp32;
  float alpha = 1;
  float beta = 0;
  Schedule schedule = {};
  StreamSchedule stream = {};

  KACHEL_CONSTEXPR const InputArguments& input(Side side) const { return side == Side::a ? a : b; }
};

/// These add the inputs of a caller's elementwise functions. Each is oriented like the matrix that it goes with.
struct FusedArguments : GemmArguments {
  static constexpr int kMost = 4;

  StridedBatch of_a[kMost] = {};
  StridedBatch of_b[kMost] = {};
  StridedBatch of_c[kMost] = {};
};

/// All the products travel in the kernel's parameter, so a grouped launch needs no scratch and no upload.
struct GroupedArguments {
  static constexpr int kMost = 20;  // A kernel's parameters may take 32 KB.

  GemmArguments groups[kMost] = {};  ///< They are sorted by first_block.
  int count = 0;
};

static_assert(sizeof(GroupedArguments) <= 32764);

}  // namespace kachel::detail
