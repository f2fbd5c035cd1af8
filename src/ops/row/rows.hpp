// Plans and launches the row-wise kernel, which all the row operators share.
#pragma once

#include "kachel/ops/row_arguments.hpp"
#include "op/entry.hpp"
#include "op/groups.hpp"

namespace kachel::detail::op {

template <>
ValueNames value_names<RowOp>();

/// A call that has passed its checks. The arrays that an operator lacks are null.
struct RowCall {
  RowOp op = RowOp::quantize;
  const Tensor* x = nullptr;
  const Tensor* residual = nullptr;
  std::optional<ConstVector> weight = {};
  std::optional<ConstVector> bias = {};
  const Tensor* out = nullptr;
  const Tensor* new_residual = nullptr;
  const Tensor* notes = nullptr;        ///< They are the scales, or the indices of the top k.
  std::int64_t group_size = kWholeRow;  ///< A reduction gives a column of `out` for each group.
  float epsilon = 0;
  bool renormalize = false;
};

/// The matrices of one launch. Those that the operator lacks have no rows.
struct RowMatrices {
  ConstMatrix x;
  ConstMatrix residual = {};
  ConstMatrix out = {};
  ConstMatrix new_residual = {};
  ConstMatrix notes = {};
  ConstMatrix weight = {};
  ConstMatrix bias = {};
  ConstMatrix ids = {};  ///< It is one column, which chooses each row's weight.
  int sharers = 1;       ///< With ids, x counts each of its rows so many times.
};

void launch_rows(const RowCall& call, Launcher& launcher);

/// Makes one of the launches of launch_rows.
void launch_matrices(const RowCall& call, const RowMatrices& m, Launcher& launcher);

/// Checks that x has rows of floats.
void check_rows(const Array& x);

/// Checks a norm's weight or bias, if there is one.
void check_for_each_column(const Array& vector, const Array& x);

void check_epsilon(float epsilon);

/// Describes the x of a sample call. A large one has from 16 to 128 Mi elements.
Array sample_rows(Sampler& draw);

}  // namespace kachel::detail::op
