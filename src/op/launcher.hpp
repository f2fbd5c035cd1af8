// What an operator launches its kernels through: plans, scratch and the stream.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "op/plan.hpp"

namespace kachel::detail::op {

struct LaunchShape {
  std::int64_t blocks = 0;
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  bool overlap = false;  ///< The kernel waits for its predecessor itself, so it can be a programmatic dependent launch.
};

/// Scratch belongs to one call, is aligned to 16 bytes, and holds anything at first.
struct ScratchSource {
  /// Gives memory that stays valid until the call's work has ended. Without this function there is no scratch.
  std::function<void*(std::size_t bytes)> allocate = {};
  std::size_t limit = std::numeric_limits<std::size_t>::max();
};

/// What a call would do, found out without memory or a device.
struct Rehearsal {
  struct Step {
    const AnyPlan* plan;
    LaunchShape shape;
    std::string text;

    KernelSource source() const { return plan->source(text); }
  };

  std::vector<Step> steps;
  std::size_t scratch_bytes = 0;
  std::vector<std::unique_ptr<AnyPlan>> own_plans;  ///< Plans for hardware that has no target are not cached.

  /// Each different kernel comes once.
  std::vector<KernelSource> kernels() const;
};

/// An aligned address with no memory behind it, and with room for any array before the next index's.
void* imagined_address(int index);

class Launcher {
 public:
  /// The constraints, which are a caller's `config`, must outlive it.
  Launcher(Target& target, std::string_view constraints, Stream stream, ScratchSource scratch);

  /// It launches nothing, and notes each launch in the rehearsal. Its scratch has an imagined address. `target` may be
  /// null, and otherwise has this hardware and lends its cached plans.
  Launcher(Rehearsal& rehearsal, const Hardware& hardware, Target* target, std::string_view constraints,
           std::size_t scratch_limit = std::numeric_limits<std::size_t>::max());

  /// A launcher that rehearses what this one would do.
  Launcher rehearsing(Rehearsal& rehearsal) const;

  /// A launcher for one step of a call, whose only scratch is this part of the call's.
  Launcher within(void* scratch, std::size_t bytes, std::string_view constraints) const;

  /// The same launcher with other constraints, for a step of another family.
  Launcher constrained(std::string_view constraints) const;

  const Hardware& hardware() const { return *hardware_; }
  std::string_view constraints() const { return constraints_; }
  bool batch_invariant() const { return asks_for_batch_invariance(constraints_); }
  Stream stream() const { return stream_; }
  /// It is null in a rehearsal, which needs no kernel arguments.
  Target* target() const { return rehearsal_ == nullptr ? target_ : nullptr; }

  /// The caller's constraints apply to each family that has choices.
  template <class Family>
  const Plan<Family>& plan(const ProblemOf<Family>& problem) {
    const std::string_view constraints = Tunable<Family> ? constraints_ : "";
    if (target_ != nullptr) return cached_plan<Family>(*target_, problem, constraints);
    auto own = std::make_unique<Plan<Family>>(problem, *hardware_, Constraints<ConfigOf<Family>>(constraints));
    return static_cast<Plan<Family>&>(*rehearsal_->own_plans.emplace_back(std::move(own)));
  }

  /// Gives the call's scratch, or null if it cannot have so much. Each request takes the place of those before it, and
  /// may get the same memory, so ask at once for all that must lie side by side.
  void* scratch(std::size_t bytes);
  std::size_t scratch_limit() const { return scratch_.limit; }

  TensorMap tensor_map(const TensorMapSpec& spec) const {
    return rehearsal_ == nullptr ? target_->make_tensor_map(spec) : TensorMap{};
  }

  /// Only the simulator checks accesses, so only it needs allow().
  bool checks_accesses() const { return checks_accesses_; }
  /// Lets the kernels touch this memory. The scratch, and the arrays of a call from the table, are allowed already.
  void allow(const Region& region);

  /// With no blocks it does nothing. `text` goes to the family's source().
  template <class Arguments>
  void launch(const AnyPlan& plan, const LaunchShape& shape, const Arguments& arguments, std::string_view text = {}) {
    static_assert(std::is_trivially_copyable_v<Arguments> && !std::is_pointer_v<Arguments>);
    launch_erased(plan, shape, &arguments, text);
  }

 private:
  void launch_erased(const AnyPlan& plan, const LaunchShape& shape, const void* arguments, std::string_view text);

  const Hardware* hardware_;
  Target* target_;
  Rehearsal* rehearsal_ = nullptr;
  std::string_view constraints_;
  Stream stream_ = nullptr;
  ScratchSource scratch_;
  Region granted_;
  bool checks_accesses_ = false;
  std::vector<Region> regions_;
};

}  // namespace kachel::detail::op
