// A product whose arguments have passed the checks, and the Problem that it poses.
#pragma once

#include "gpu/tensor_map_spec.hpp"
#include "kachel/gemm/layer_arguments.hpp"
#include "kachel/host/descriptor.hpp"
#include "op/check.hpp"
#include "ops/weight/weight.hpp"

namespace kachel::detail {

/// The sum of more products of int8 could wrap in int32.
inline constexpr std::int64_t kLongestInt8Sum = kLargestDimension / 128 / 128;

/// A caller's function, with its further inputs shaped like the Call's matrix that it is for.
struct Function {
  std::string_view source;  ///< empty without one
  std::vector<Matrices> inputs;

  int arguments() const { return source.empty() ? 0 : 1 + static_cast<int>(inputs.size()); }
};

/// The patches of channels-last images, for TMA's im2col mode. Each group is one of a batch.
struct Patches {
  TensorMapSpec map;  ///< The plan gives its box the number of windows.
  Im2colGeometry geometry;
  bool windows_along_k = false;
};

/// A view takes the place of an unpacked array, whose Matrices then give only the type and the shape. It has their rows
/// and columns, after the batch if there is one.
struct Views {
  const TensorDescriptor* a = nullptr;
  const TensorDescriptor* b = nullptr;
  const TensorDescriptor* c = nullptr;
  const Patches* patches = nullptr;  ///< It is another kind of view for A.
  int a_repeats = 1;                 ///< It is as in Problem.
};

/// What makes a product one of a model's layer. The facts are as in ProblemTraits.
struct Layered {
  Routing routing = Routing::by_offsets;
  bool a_has_squares = false;
  Tail tail = Tail::none;
  u8 tail_span = 0;
  bool in_fours = true;  ///< The tail's arrays are aligned as c_in_fours asks.
  LayerParts parts = {};
};

/// C[M, N] = activation(alpha * A[M, K] * B[N, K]^T + beta * C + bias).
struct Call {
  Matrices a;
  Weight* weight = nullptr;      ///< It is B, if that is packed.
  Matrices b = {ConstMatrix{}};  ///< It is B otherwise. Like A's, its extents may be padded with zeros.
  Matrices c;
  std::int64_t k = 0;
  std::int64_t batches = 1;
  std::optional<ConstVector> bias = {};
  std::int64_t bias_expert_stride = 0;       ///< With 0, all experts share the bias.
  std::optional<ConstMatrix> a_scales = {};  ///< They are [M, groups].
  std::int64_t a_group_size = -1;            ///< It is -1 wherever a row has one scale.
  std::optional<ConstVector> offsets = {};   ///< Each is the end of an expert's rows.
  bool clears_rest = false;                  ///< C gets zeros in the rows past the last offset.
  const Layered* layered = nullptr;
  Function of_a = {};
  Function of_b = {};
  Function of_c = {};
  Activation activation = Activation::none;
  float alpha = 1;
  float beta = 0;
  bool fast_math = false;
  Views views = {};
};

/// How a batch of matrices lies in memory.
struct Contiguity {
  bool along_rows = true;  ///< a row is more nearly contiguous than a column
  int vector_bytes = 0;    ///< the widest access, up to 16, that the address, the strides and a line's length allow
  bool fits_tma = false;
  bool straddles = false;  ///< most lines start within a line of the L2, so that TMA needs twice as many requests
};

Contiguity contiguity_of(const Matrices& matrices);
/// A packed weight's kernels take everything by rows, so that few of them serve it.
Contiguity contiguity_in(const Call& call, const Matrices& matrices);
Matrices transposed(Matrices matrices);

Problem problem_of(const Call& call);

/// Says that the activations have scales, for groups of this size or, with -1, for rows.
void describe_a_scales(ProblemTraits& traits, std::int64_t group_size);

void check_activation(Activation activation, bool gated = false);

}  // namespace kachel::detail
