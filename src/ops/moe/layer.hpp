// The entry of moe.
#pragma once

#include "ops/gemm/linear_entry.hpp"

namespace kachel::detail::op {

/// Its base is the first product, of x and w1, but `out` is the whole layer's result.
struct Moe : LinearCall {
  WeightArgument w2 = {};
  Array ids = {};
  Array weights = {};
  Array bias2 = {};

  static constexpr std::string_view kName = "moe";

  static Parameters parameters();
  void check(Results& results);
  void launch(Launcher& launcher) const;
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view constraints) const;

  ExpectedRow reference(const Array& result, const Extents& index) const;
  double operations() const;
  double error_bound() const;
  static Moe sample(Sampler& draw);
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;

  std::int64_t experts() const { return *w.info.experts; }
  std::int64_t slots() const { return ids.shape.back(); }
  /// Returns the type of the activations between the two products.
  Type hidden_type() const;
  /// Its x has no rows and no memory.
  LinearCall second_product() const;
};

}  // namespace kachel::detail::op
