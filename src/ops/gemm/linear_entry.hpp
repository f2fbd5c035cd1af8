// The entries of linear and grouped_linear.
#pragma once

#include "op/entry.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/launch.hpp"

namespace kachel::detail::op {

/// The call's own weight, or for a call that is only described, one that has no memory behind its address.
class WeightOfCall {
 public:
  WeightOfCall(const WeightArgument& w, const Hardware& hardware);

  Weight& operator*() const { return weight_->internals(); }

 private:
  const PackedWeight* weight_;
  std::optional<PackedWeight> imagined_;
};

inline WeightArgument argument_of(const PackedWeight& weight) {
  return {weight.info(), &weight, weight.internals().target};
}

/// Launches a product with a packed weight, which remembers if a graph has captured it.
void launch_packed(Launcher& launcher, const Call& call);

/// What the two share. Only grouped_linear has offsets.
struct LinearCall {
  Array x;
  Array x_scales = {};
  std::optional<Type> x_format = {};  ///< It is the type of x's codes, whose array may hold their bits as uint8.
  std::optional<std::int64_t> x_group_size = {};
  WeightArgument w = {};
  Array offsets = {};
  Array bias = {};
  Activation activation = Activation::none;
  Array out = {};
  std::optional<Type> out_dtype = {};
  bool fast_math = false;
  ElementFunction epilogue = {};
  ArrayList epilogue_inputs = {};

  using Config = kachel::Config;

  static Parameters parameters(bool grouped);
  void check(Results& results, bool grouped);
  /// Refuses a weight with experts, or with `grouped` one without.
  void check_experts(bool grouped) const;
  /// Checks all but the offsets and the result, which will have this type.
  void check_operands(Type result);
  void launch(Launcher& launcher) const;
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const;

  ExpectedRow reference(const Array& result, const Extents& index) const;
  /// Returns what the weight, or one of its experts, makes of a row of x: up to `count` columns from `first` on.
  ExpectedRow reference_for(const ExpectedRow& row, const Extents& expert, std::int64_t first = 0,
                            std::int64_t count = kLargestDimension) const;
  /// Returns a row of x, with its scales applied.
  ExpectedRow row_of_x(const Extents& index) const;
  double operations() const;
  double error_bound() const { return op::error_bound({x.type, out.type, fast_math, w.info.k}); }
  static LinearCall sample(Sampler& draw, bool grouped);
  /// Draws the other operands for a weight.
  static LinearCall sample(Sampler& draw, const WeightInfo& info, const Extents& leading);
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;

  /// Returns the type of a result that the caller has not chosen.
  Type usual_result() const;
  /// The product of some rows of the checked call. `scales` has no rows if x has no scales.
  Call product_of(Weight& weight, const Matrix& rows_of_x, const Matrix& rows_of_out, const Matrix& scales) const;
  /// x's scales, with a single one broadcast to every row.
  Tensor scales_of_rows() const;
};

template <bool Grouped>
struct Linear : LinearCall {
  static constexpr std::string_view kName = Grouped ? "grouped_linear" : "linear";

  static Parameters parameters() { return LinearCall::parameters(Grouped); }
  void check(Results& results) { LinearCall::check(results, Grouped); }
  static Linear sample(Sampler& draw) { return {LinearCall::sample(draw, Grouped)}; }
};

/// Draws a format, and its options, for a weight of these sizes.
WeightInfo sample_weight(Sampler& draw, std::int64_t n, std::int64_t k);

void check_linear_types(const WeightInfo& weight, Type x, Type out);

/// Returns the group size of 8-bit activations, or -1 where each row has one scale.
std::int64_t checked_x_group(const WeightPlan& weight, Type x, std::int64_t size);

inline std::int64_t out_cols(const WeightInfo& weight, Activation activation) {
  return is_gate(activation) ? weight.n / 2 : weight.n;
}

}  // namespace kachel::detail::op
