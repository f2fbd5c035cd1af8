#include "op/steps.hpp"

#include <fmt/format.h>

#include "op/tensor.hpp"

namespace kachel::detail::op {

Tensor StepLauncher::take(Type type, Device device, const Extents& shape) {
  constexpr std::size_t kAlignment = 256;
  constexpr std::int64_t kMostElements = std::int64_t{1} << 44;
  const std::int64_t elements = count_elements(shape);
  if (elements > kMostElements)
    throw BadCall(fmt::format("the call needs scratch of shape {}. Split it", shape_text(shape)));
  void* const data = static_cast<char*>(arrays_) + taken_;
  taken_ += round_up<std::size_t>(elements * bytes_of(type), kAlignment);
  return {data, type, device, shape};
}

void launch_steps(Launcher& launcher, std::string_view query, const std::function<void(StepLauncher&)>& steps) {
  Rehearsal rehearsal;
  StepLauncher rehearsed(launcher.rehearsing(rehearsal), imagined_address(0));
  steps(rehearsed);
  const std::size_t arrays = rehearsed.taken_bytes();
  // A step can do with less than it wants.
  const std::size_t bytes = std::max(std::min(arrays + rehearsal.scratch_bytes, launcher.scratch_limit()), arrays);
  auto* const scratch = static_cast<char*>(launcher.scratch(bytes));
  if (scratch == nullptr && arrays > 0) {
    throw BadCall(fmt::format("workspace is missing or too small. Give as much as {} asks for", query));
  }
  const std::size_t rest = scratch == nullptr ? 0 : bytes - arrays;
  StepLauncher real(launcher.within(scratch + arrays, rest, launcher.constraints()), scratch);
  steps(real);
}

}  // namespace kachel::detail::op
