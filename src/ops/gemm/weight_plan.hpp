// How a weight will lie in memory. It follows from pack's arguments, and never changes.
#pragma once

#include <array>
#include <vector>

#include "kachel/ops/pack_arguments.hpp"
#include "ops/gemm/problem.hpp"
#include "ops/weight/format.hpp"

namespace kachel::detail {

/// The tables of WeightShape, for a weight with a group_index.
struct GroupTables {
  std::vector<std::int32_t> column_of;  ///< It has packed_k entries for each row of the group_index.
  std::vector<std::int32_t> group_of;
  std::vector<std::int32_t> first_chunk;
};

/// One allocation holds the findings of the last survey, and then each of these that the weight has.
struct WeightOffsets {
  std::array<std::size_t, kPartCount> parts = {};
  std::size_t row_scales = 0;
  std::size_t column_of = 0;
  std::size_t group_of = 0;
  std::size_t first_chunk = 0;
  std::size_t end = 0;
};

struct WeightPlan {
  WeightInfo info;
  Packing packing;  ///< its scale is the plain scales' type, even where only the rows have one
  WeightShape shape;
  bool has_row_scales = false;  ///< Every product applies them.
  std::vector<std::int32_t> group_index;
  GroupTables tables;
  std::array<PackedArray, kPartCount> parts = {};  ///< without their addresses
  WeightOffsets offsets;

  /// Returns 1 if all experts share the group_index, and otherwise their number.
  std::int64_t index_rows() const { return std::ssize(group_index) > info.k ? shape.experts : 1; }

  /// Whether x's columns must be gathered into the packed order.
  bool is_permuted() const { return !tables.column_of.empty(); }

  /// mxfp4 keeps each row's largest scale in the same place, which only some products need.
  bool stores_row_scales() const { return has_row_scales || info.format == Format::mxfp4; }

  /// Returns how many global scales each expert has.
  std::int64_t global_scales() const { return info.two_level ? info.n : info.format == Format::nvfp4 ? 1 : 0; }
  bool has_global_scales() const { return info.two_level || info.format == Format::nvfp4; }

  /// Fills in what a problem knows of this weight, but for what its values say of earliest_scaling.
  void describe_in(Problem& problem) const;
};

/// For a plain weight of so many rows in all. Of the options' arrays it looks at types and shapes only, so
/// `group_index` comes in host memory. Throws BadCall.
WeightPlan plan_weight(Format format, std::int64_t rows, std::int64_t k, const PackOptions& options,
                       std::vector<std::int32_t> group_index = {});

/// The same weight in a target's order. plan_weight gives the one that NVIDIA's targets share.
WeightPlan laid_out_for(Arch arch, WeightPlan plan);

/// Packing::scale_group for a caller's group size: a longer group has its scale stored once for each such part. Throws
/// BadCall, naming the argument, for a size that cannot be packed.
int stored_scale_group(std::string_view name, std::int64_t group_size, std::int64_t k);

}  // namespace kachel::detail
