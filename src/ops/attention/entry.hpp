// The entries of `attention` and `attention_backward` in the table of operators.
#pragma once

#include "ops/attention/inputs.hpp"

namespace kachel::detail::op {

struct Attention : AttentionInputs {
  bool return_lse = false;
  Array out = {};
  Array lse = {};  ///< It is empty without return_lse.
  Array prefetch = {};

  static constexpr std::string_view kName = "attention";
  static Parameters parameters();

  void check(Results& results);
  void launch(Launcher& launcher) const;
  std::vector<KernelSource> kernels_for_other_sizes(const Hardware& hardware, std::string_view config) const;

  ExpectedRow reference(const Array& result, const Extents& index) const;
  double operations() const { return forward_operations(); }
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const {
    return sample_index(input, index, uniform);
  }
  static Attention sample(Sampler& draw);
};

struct AttentionBackward : AttentionInputs {
  Array dy = {};
  Array y = {};
  Array lse = {};
  Array dlse = {};
  bool bias_gradient = false;
  bool sink_gradient = false;
  Array dq = {};
  Array dk = {};
  Array dv = {};
  Array dbias = {};  ///< This and the next are empty unless they are asked for.
  Array dsinks = {};

  static constexpr std::string_view kName = "attention_backward";
  static Parameters parameters();

  void check(Results& results);
  void launch(Launcher& launcher) const;

  ExpectedRow reference(const Array& result, const Extents& index) const;
  /// The field counts five products where the forward pass has two.
  double operations() const { return 2.5 * forward_operations(); }
  std::optional<double> sample_value(const Array& input, std::int64_t index, double uniform) const;
  static AttentionBackward sample(Sampler& draw);
};

}  // namespace kachel::detail::op
