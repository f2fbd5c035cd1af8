// What the kernels that pack and unpack a weight learn at run time, and what they report.
#pragma once

#include "kachel/gemm/packing.hpp"

namespace kachel::detail {

/// Each field is the row-major index of the first element with that finding, or kNone.
struct PackFindings {
  static constexpr u64 kNone = ~0ULL;

  u64 bad_value = kNone;   ///< not finite, too large for the format, or a 4-bit code over 15
  u64 wild_code = kNone;   ///< a given code that stands for NaN or infinity
  u64 too_dense = kNone;   ///< the first of four values of which more than two are not zero
  u64 bad_scale = kNone;   ///< a given scale that is not finite
  u64 bad_global = kNone;  ///< likewise
  u64 bad_zero = kNone;
  u64 scale_unfit_for_bf16 = kNone;  ///< fails can_dequantize_with
  u64 scale_unfit_for_fp16 = kNone;
  u64 tiny_scale = kNone;  ///< fails can_dequantize_finely_with
};

/// Where the plain weight's rows, columns and groups are in the packed one.
struct WeightShape {
  /// Groups start at multiples of this.
  static constexpr int kChunk = 16;

  int experts = 1;
  int n = 0;  ///< of one expert, as are the other counts of rows
  int k = 0;
  int packed_rows = 0;
  i64 packed_k = 0;
  bool gated = false;
  int group_size = 1;
  int group_rows = 1;
  int scale_rows = 0;  ///< the plain scales' shape
  int scale_cols = 0;
  // Rows of int32, which are empty where the order is the plain one.
  StridedArray column_of = {};    ///< each packed column's plain one, or -1
  StridedArray group_of = {};     ///< each packed chunk's group
  StridedArray first_chunk = {};  ///< each group's, or -1
};

/// The plain arrays are read by the kernel that packs, and written by the one that unpacks. Any may be null.
struct PackArguments {
  enum class Phase : u8 {
    survey_values,  ///< writes the findings and the reaches
    survey_scales,  ///< reads the reaches, and writes the findings
    write,
    nothing,
  };

  Phase phase = Phase::nothing;
  WeightShape shape = {};
  StridedArray values = {};  ///< for packing also the codes
  StridedArray codes = {};
  StridedArray scales = {};
  StridedArray zeros = {};
  StridedArray global_scales = {};  ///< [experts, 1]
  PackedArray packed[kPartCount] = {};
  StridedArray row_scales = {};  ///< [experts * N, 1], in the plain order
  /// While quantising: the largest magnitude that each scale must cover, and each expert's. An element is 8 bytes, and
  /// holds the inverted bits of an fp32, so that atomic_min raises it.
  StridedArray reach = {};
  StridedArray expert_reach = {};
  PackFindings* findings = nullptr;
};

inline constexpr int kPackThreads = 128;

}  // namespace kachel::detail
