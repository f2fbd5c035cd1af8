// A product whose arguments have passed the checks, and the Problem that it poses.
#pragma once

#include "ops/gemm/check.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail {

/// A caller's function, with its further inputs shaped like the Call's matrix that it is for.
struct Function {
  std::string_view source;  ///< empty without one
  std::vector<Matrices> inputs;

  int arguments() const { return source.empty() ? 0 : 1 + static_cast<int>(inputs.size()); }
};

/// C[M, N] = activation(alpha * A[M, K] * B[N, K]^T + beta * C + bias).
struct Call {
  Matrices a;
  Weight* weight = nullptr;      ///< B, if it is packed
  Matrices b = {ConstMatrix{}};  ///< otherwise. Like A's, its extents may be padded with zeros
  Matrices c;
  std::int64_t k = 0;
  std::int64_t batches = 1;
  std::optional<ConstVector> bias = {};
  std::optional<ConstMatrix> a_scales = {};  ///< [M, groups]
  std::int64_t a_group_size = -1;            ///< -1 wherever that is one column
  std::optional<ConstVector> offsets = {};   ///< of experts
  Function of_a = {};
  Function of_b = {};
  Function of_c = {};
  Activation activation = Activation::none;
  float alpha = 1;
  float beta = 0;
  bool fast_math = false;
  Stream stream = nullptr;
};

/// How a batch of matrices lies in memory.
struct Contiguity {
  bool along_rows = true;  ///< a row is more nearly contiguous than a column
  int vector_bytes = 0;    ///< the widest access, up to 16, that the address, the strides and a line's length allow
  bool fits_tma = false;
};

Contiguity contiguity_of(const Matrices& matrices);
/// A packed weight's kernels take everything by rows, so that few of them serve it.
Contiguity contiguity_in(const Call& call, const Matrices& matrices);
Matrices transposed(Matrices matrices);

Problem problem_of(const Call& call);

/// Says that the activations have scales, for groups of this size or, with -1, for rows.
void describe_a_scales(ProblemTraits& traits, std::int64_t group_size);

/// Calls visit(name, matrices) for each array of the caller's that the call reads.
void for_each_input(const Call& call, const std::function<void(std::string_view, const Matrices&)>& visit);

/// That C's elements lie apart from each other, and from all that the call reads.
void check_output(const Call& call);

/// That it lies apart from all of the call's arrays.
void check_workspace(const Call& call, const void* workspace, std::size_t bytes);

inline bool is_empty(const Call& call) { return call.c.rows == 0 || call.c.cols == 0 || call.batches == 0; }

}  // namespace kachel::detail
