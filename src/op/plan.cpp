#include "op/plan.hpp"

#include <fmt/format.h>

namespace kachel::detail::op {

void refuse_constraints(std::string_view family, std::string_view first_candidate) {
  throw BadCall(
      fmt::format("config fits no {} kernel for this call. Leave it out, or start from {}", family, first_candidate));
}

void refuse_batch_invariance(std::string_view family) {
  throw BadCall(fmt::format("config has {}=1, which no {} kernel promises. Leave it out", kBatchInvariant, family));
}

const Kernel& AnyPlan::kernel(Target& target, std::string_view text) const {
  const auto load = [&] { return &target.kernel(source(text)); };
  return *(text.empty() ? without_text_.get(load) : by_text_.get(text, load));
}

}  // namespace kachel::detail::op
