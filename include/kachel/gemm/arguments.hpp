// What a GEMM kernel learns at run time.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/gemm/config.hpp"
#include "kachel/gemm/packing.hpp"
#include "kachel/pipeline/tile_order.hpp"

namespace kachel::detail {

/// How the tiles of C and the steps along K are dealt out. One cluster works on a *job*: a tile of M by as many
/// neighbouring tiles of N as the multicast has blocks.
struct Schedule {
  int jobs_along = 0;  ///< M, or with along_n N
  int jobs_across = 0;
  bool along_n = false;  ///< only in the specialised loop
  int batches = 1;
  int band = 1;         ///< jobs are numbered along bands of this length, so that those which run together share data
  int first_block = 0;  ///< of the launch, where it is shared with other products
  int split = 1;
  int steps_each = 0;        ///< steps of each part of K
  int longer_parts = 0;      ///< how many of the parts have one more
  int prefetched_steps = 0;  ///< of a packed weight, which a block asks the L2 for before all else
};

/// A persistent cluster takes at most so many expert tiles. Each lane finds one, so it is 32.
inline constexpr int kMostExpertJobs = 32;

struct StridedBatch {
  StridedArray array = {};
  i64 batch_stride = 0;
};

struct MatrixArguments : StridedBatch {
  TensorMap map = {};  ///< of three dimensions, where TMA moves the matrix
};

struct InputArguments : MatrixArguments {
  TensorMap edge_map = {};  ///< where has_edge_map: its box has only the rows that there are in the last tile
};

/// For the oriented() Config. Only what its switches call for is filled in. An expert counts as one of a batch.
struct GemmArguments {
  InputArguments a = {};   ///< [M, K]
  InputArguments b = {};   ///< [N, K]
  MatrixArguments c = {};  ///< [N, M]
  TensorMap packed_maps[kPartCount] = {};
  PackedArray packed[kPartCount] = {};
  int n = 0;  ///< of one expert
  int a_group_size = 0;
  bool weight_is_read_once = false;
  int packed_rows = 0;           ///< likewise
  StridedArray row_scales = {};  ///< [N, 1], of the first expert
  StridedArray col_scales = {};  ///< [1, M]
  StridedArray a_scales = {};    ///< [groups, tokens]
  StridedArray offsets = {};     ///< [1, experts]
  bool clears_rest = false;      ///< C gets zeros in the rows of A that lie past the last offset.
  StridedBatch bias = {};        ///< [N, 1] or [1, M], or null
  Type bias_type = Type::fp32;
  float alpha = 1;
  float beta = 0;
  Schedule schedule = {};
  StreamSchedule stream = {};

  KACHEL_CONSTEXPR const InputArguments& input(Side side) const { return side == Side::a ? a : b; }
};

/// For a kernel with a caller's elementwise functions. Each input is oriented like the matrix that it goes with.
struct FusedArguments : GemmArguments {
  static constexpr int kMost = 4;

  StridedBatch of_a[kMost] = {};
  StridedBatch of_b[kMost] = {};
  StridedBatch of_c[kMost] = {};
};

/// For a kernel that reaches an operand through a descriptor. The operand's StridedArray then gives only its shape.
struct DescribedArguments : FusedArguments {
  Descriptor a_descriptor = {};
  Descriptor b_descriptor = {};
  Descriptor c_descriptor = {};
};

/// They travel as the kernel's parameter, so a grouped launch needs no scratch and no upload.
struct GroupedArguments {
  static constexpr int kMost = 20;  // a kernel's parameters may take 32 KB

  GemmArguments groups[kMost] = {};  ///< by rising first_block
  int count = 0;
};

static_assert(sizeof(GroupedArguments) <= 32764);

}  // namespace kachel::detail
