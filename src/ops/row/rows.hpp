// Plans and launches the row-wise kernel.
#pragma once

#include <optional>

#include "ops/kernels.hpp"

namespace kachel::detail {

inline constexpr std::int64_t kWholeRow = -1;

/// A call that has passed its checks. The arrays that an operator lacks are empty.
struct RowCall {
  RowOp op = RowOp::quantize;
  ConstMatrix x = {};
  ConstMatrix residual = {};
  std::optional<ConstVector> weight = {};
  std::optional<ConstVector> bias = {};
  Matrix out = {};
  Matrix new_residual = {};
  Matrix notes = {};  ///< as in RowArguments
  std::int64_t group_size = kWholeRow;
  float epsilon = 0;
  bool renormalize = false;
};

struct RowPlan {
  RowConfig config;
  RowArguments arguments;
  std::int64_t blocks = 0;
};

RowPlan plan_rows(const RowCall& call, const Hardware& hardware);

void run_rows(const RowCall& call, const std::string& target_name, Stream stream);

}  // namespace kachel::detail
