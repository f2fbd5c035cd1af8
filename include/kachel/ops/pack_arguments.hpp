// The kernels that pack and unpack a weight take these arguments, and report these findings.
#pragma once

#include "kachel/gemm/packing.hpp"

namespace kachel::detail {

/// Each field is the row-major index of the first element with that finding, or kNone.
struct PackFindings {
  static constexpr u64 kNone = ~0ULL;

  u64 bad_value = kNone;   ///< A value is not finite or too large for the format, or a 4-bit code is over 15.
  u64 wild_code = kNone;   ///< A given code stands for NaN or infinity.
  u64 too_dense = kNone;   ///< More than two of the four values from here on are not zero.
  u64 bad_scale = kNone;   ///< A given scale is not finite.
  u64 bad_global = kNone;  ///< A given global scale is not finite.
  u64 bad_zero = kNone;
  u64 beyond_int8 = kNone;           ///< A given code, less its zero and times its two-level scale, does not fit int8.
  u64 scale_unfit_for_bf16 = kNone;  ///< A scale fails can_dequantize_with.
  u64 scale_unfit_for_fp16 = kNone;
  u64 tiny_scale = kNone;  ///< A scale fails can_dequantize_finely_with.
  u64 unfoldable = kNone;  ///< An e8m0 scale is more than kFoldedSpan below the largest of its row.
};

/// Says where the plain weight's rows, columns and groups are in the packed one.
struct WeightShape {
  /// Groups start at multiples of this.
  static constexpr int kChunk = 16;

  int experts = 1;
  int n = 0;  ///< This and the other counts of rows are for one expert.
  int k = 0;
  int packed_rows = 0;
  i64 packed_k = 0;
  bool gated = false;
  int group_size = 1;
  int group_rows = 1;
  int scale_rows = 0;  ///< This and the next are the shape of the plain scales.
  int scale_cols = 0;
  // These three tables are rows of int32, and are empty where the order is the plain one.
  StridedArray column_of = {};    ///< Gives each packed column's plain one, or -1. Each expert may have a row.
  StridedArray group_of = {};     ///< Gives each packed chunk's group.
  StridedArray first_chunk = {};  ///< Gives each group's first packed chunk, or -1.
};

/// The plain arrays are read by the kernel that packs, and written by the one that unpacks. Any may be null.
struct PackArguments {
  enum class Phase : u8 {
    survey_values,  ///< Writes the findings and the reaches.
    survey_scales,  ///< Reads the reaches, and writes the findings.
    write,
    nothing,
  };

  Phase phase = Phase::nothing;
  WeightShape shape = {};
  StridedArray values = {};  ///< When packing, this holds either values or codes.
  StridedArray codes = {};
  StridedArray scales = {};
  StridedArray zeros = {};
  StridedArray global_scales = {};  ///< They are [experts, 1], or [experts * N, 1] with one for each row.
  PackedArray packed[kPartCount] = {};
  /// They are [experts * N, 1], in the plain order. mxfp4 keeps each row's largest scale here.
  StridedArray row_scales = {};
  /// While quantising, these hold the largest magnitude (amax) that each scale must cover, and each global scale. With
  /// zero points, `depth` is for the negative values, and `reach` for the others. An element is 8 bytes, and holds the
  /// inverted bits of an fp32, so that atomic_min raises it.
  StridedArray reach = {};
  StridedArray depth = {};
  StridedArray global_reach = {};
  PackFindings* findings = nullptr;
};

inline constexpr int kPackThreads = 128;

}  // namespace kachel::detail
