#include "op/launcher.hpp"

#include <fmt/format.h>

#include <bit>
#include <set>

#include "op/tensor.hpp"

namespace kachel::detail::op {

std::vector<KernelSource> Rehearsal::kernels() const {
  std::vector<KernelSource> sources;
  std::set<std::string> seen;
  for (const Step& step : steps) {
    KernelSource source = step.source();
    if (seen.insert(source.text).second) sources.push_back(std::move(source));
  }
  return sources;
}

void* imagined_address(int index) { return std::bit_cast<void*>(static_cast<std::uintptr_t>(index + 1) << 48); }

Launcher::Launcher(Target& target, std::string_view constraints, Stream stream, ScratchSource scratch)
    : hardware_(&target.hardware()),
      target_(&target),
      constraints_(constraints),
      stream_(stream),
      scratch_(std::move(scratch)),
      checks_accesses_(target.device() == Device::cpu()) {}

Launcher::Launcher(Rehearsal& rehearsal, const Hardware& hardware, Target* target, std::string_view constraints,
                   std::size_t scratch_limit)
    : hardware_(&hardware),
      target_(target),
      rehearsal_(&rehearsal),
      constraints_(constraints),
      scratch_{[&rehearsal](std::size_t bytes) {
                 rehearsal.scratch_bytes = std::max(rehearsal.scratch_bytes, bytes);
                 return imagined_address(0);
               },
               scratch_limit} {}

Launcher Launcher::rehearsing(Rehearsal& rehearsal) const {
  return {rehearsal, *hardware_, target_, constraints_, scratch_.allocate ? scratch_.limit : 0};
}

Launcher Launcher::within(void* scratch, std::size_t bytes, std::string_view constraints) const {
  Launcher step = *this;
  step.constraints_ = constraints;
  step.scratch_ = {{}, bytes};
  step.granted_ = {scratch, bytes, /*writable=*/true};
  return step;
}

Launcher Launcher::constrained(std::string_view constraints) const {
  Launcher step = *this;
  step.constraints_ = constraints;
  return step;
}

void* Launcher::scratch(std::size_t bytes) {
  if (bytes > granted_.bytes) {
    if (!scratch_.allocate || bytes > scratch_.limit) return nullptr;
    granted_ = {scratch_.allocate(bytes), bytes, /*writable=*/true};
    allow(granted_);
  }
  return const_cast<void*>(granted_.begin);
}

void Launcher::allow(const Region& region) {
  if (checks_accesses_) regions_.push_back(region);
}

void Launcher::launch_erased(const AnyPlan& plan, const LaunchShape& shape, const void* arguments,
                             std::string_view text) {
  if (shape.blocks == 0) return;
  if (shape.blocks > kLargestDimension) {
    throw BadCall(
        fmt::format("the call needs {} blocks, and a launch has fewer than 2^31. Split the problem", shape.blocks));
  }
  if (rehearsal_ != nullptr) {
    rehearsal_->steps.push_back({&plan, shape, std::string(text)});
    return;
  }
  plan.kernel(*target_, text)
      .launch({.blocks = shape.blocks,
               .threads = shape.threads,
               .cluster = shape.cluster,
               .shared_bytes = shape.shared_bytes,
               .overlap = shape.overlap,
               .stream = stream_,
               .arguments = arguments,
               .regions = regions_});
}

}  // namespace kachel::detail::op
