// The options of topk_softmax that make it DeepSeek's router. They have a kernel of their own.
#pragma once

#include "kachel/host/ops.hpp"
#include "op/entry.hpp"

namespace kachel::detail::op {

template <>
ValueNames value_names<Scoring>();

/// The arguments of topk_softmax.
struct Router {
  Array x;
  std::int64_t k = 0;
  bool renormalize = false;
  Scoring scoring = Scoring::softmax;
  Array bias = {};
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
  Array values = {};
  Array indices = {};

  /// Without any of the options, the kernel for rows of any length serves.
  bool is_plain() const { return scoring == Scoring::softmax && !bias && groups == 1 && top_groups == 1; }

  /// The router's kernel is also the quicker one for the plain calls of a model's router.
  bool is_small() const { return x.shape.back() <= 512 && k >= 1 && k <= 32; }

  /// x and k have passed their own checks.
  void check_router() const;
  void launch_router(Launcher& launcher) const;
  ExpectedRow router_reference(const Array& result, const Extents& index) const;
  /// Gives some samples the options, where their sizes allow.
  void draw_options(Sampler& draw);
};

}  // namespace kachel::detail::op
