// The one way from a problem to its config, and from the config to its kernel.
//
// A *family* of kernels is a struct of static members. Problem and Config each have a KACHEL_FIELDS list.
//
//   using Problem = ...;  // All that the choice depends on. Keep it coarse, as a plan is remembered for each.
//   using Config = ...;
//   static constexpr std::string_view kName = "transpose";
//   static std::vector<Config> candidates(const Problem&, const Hardware&);  // The expected best comes first.
//   static KernelSource source(const Config&);
//
// A family with nothing to choose has only Config and source. These members are optional:
//
//   candidates(problem, hardware, constraints)  plans around the pinned fields, where the default only filters
//   best(problem, hardware, constraints)        finds the first of those faster
//   kKeepsBatchInvariance                       lets the default take batch_invariant, which it otherwise refuses
//   source(config, text)                        makes a kernel that also depends on a text, such as an expression
//   Geometry                                    is made from the config once, for what each launch would work out anew
//   problem_text(problem)                       names the problem in the tuned store
//   may_be_tuned_to(problem, config)            rules a stored choice out
//
// A call with batch_invariant takes no tuned choice. A family keeps that promise if all its candidates give the same
// bits, or if its entry asks Launcher::batch_invariant() and then poses a problem that does not depend on the batch.
#pragma once

#include <optional>
#include <tuple>
#include <variant>

#include "op/constraints.hpp"
#include "op/tuned.hpp"

namespace kachel::detail::op {

template <class Family>
concept Tunable = requires { typename Family::Problem; };

template <class Family>
using ConfigOf = Family::Config;

template <class Family>
auto problem_type() {
  if constexpr (Tunable<Family>) {
    return typename Family::Problem{};
  } else {
    return ConfigOf<Family>{};
  }
}

/// A family with nothing to choose is asked for its config itself.
template <class Family>
using ProblemOf = decltype(problem_type<Family>());

template <class Family>
auto geometry_of(const ConfigOf<Family>& config) {
  if constexpr (requires { typename Family::Geometry; }) {
    return typename Family::Geometry(config);
  } else {
    return std::monostate{};
  }
}

template <class Family>
KernelSource source_of(const ConfigOf<Family>& config, std::string_view text = {}) {
  if constexpr (requires { Family::source(config, text); }) {
    return Family::source(config, text);
  } else {
    return Family::source(config);
  }
}

[[noreturn]] void refuse_constraints(std::string_view family, std::string_view first_candidate);
[[noreturn]] void refuse_batch_invariance(std::string_view family);

/// The expected best comes first. Throws BadCall if the constraints leave none.
template <Tunable Family>
std::vector<ConfigOf<Family>> candidates_of(const ProblemOf<Family>& problem, const Hardware& hardware,
                                            const Constraints<ConfigOf<Family>>& constraints) {
  if constexpr (requires { Family::candidates(problem, hardware, constraints); }) {
    return Family::candidates(problem, hardware, constraints);
  } else {
    if constexpr (!requires { requires Family::kKeepsBatchInvariance; }) {
      if (constraints.batch_invariant()) refuse_batch_invariance(Family::kName);
    }
    std::vector<ConfigOf<Family>> configs = Family::candidates(problem, hardware);
    const ConfigOf<Family> first = configs.at(0);
    std::erase_if(configs, [&](const auto& config) { return !constraints.allow(config); });
    if (configs.empty()) refuse_constraints(Family::kName, choices_text(first));
    return configs;
  }
}

template <Tunable Family>
ConfigOf<Family> best_of(const ProblemOf<Family>& problem, const Hardware& hardware,
                         const Constraints<ConfigOf<Family>>& constraints) {
  if constexpr (requires { Family::best(problem, hardware, constraints); }) {
    return Family::best(problem, hardware, constraints);
  } else {
    return candidates_of<Family>(problem, hardware, constraints).front();
  }
}

template <Tunable Family>
std::string subject_of(const ProblemOf<Family>& problem, const Hardware& hardware) {
  if constexpr (requires { Family::problem_text(problem); }) {
    return tuning_subject(Family::problem_text(problem), hardware);
  } else {
    return tuning_subject(std::string(Family::kName) + " " + facts_text(problem), hardware);
  }
}

/// The planner checks a stored choice like a caller's constraints, so no file can bring about an invalid launch.
template <Tunable Family>
std::optional<ConfigOf<Family>> tuned_config(const ProblemOf<Family>& problem, const Hardware& hardware) {
  using Config = ConfigOf<Family>;
  Config config;
  const auto take = [&](std::string_view text) {
    try {
      const Constraints<Config> stored(without_retired_fields(fields_of<Config>(), text));
      config = best_of<Family>(problem, hardware, stored);
    } catch (const BadCall&) {
      return false;
    }
    if constexpr (requires { Family::may_be_tuned_to(problem, config); }) {
      return Family::may_be_tuned_to(problem, config);
    } else {
      return true;
    }
  };
  return take_tuned_config(subject_of<Family>(problem, hardware), take) ? std::optional(config) : std::nullopt;
}

struct Candidate {
  std::string config;
  KernelSource source;
};

/// What the tuner needs to know of a problem, whatever its family.
struct TuningProblem {
  std::string subject;                ///< The winner is stored under this.
  Candidate planned;                  ///< This is the planner's own choice, under no constraints.
  std::vector<Candidate> candidates;  ///< The expected best comes first.
};

template <Tunable Family>
TuningProblem tuning_problem(const ProblemOf<Family>& problem, const Hardware& hardware, std::string_view constraints,
                             std::string_view text = {}) {
  using Config = ConfigOf<Family>;
  const auto describe = [&](const Config& config) {
    return Candidate{choices_text(config), source_of<Family>(config, text)};
  };
  TuningProblem tuning{
      subject_of<Family>(problem, hardware), describe(candidates_of<Family>(problem, hardware, {}).front()), {}};
  for (const Config& config : candidates_of<Family>(problem, hardware, Constraints<Config>(constraints))) {
    tuning.candidates.push_back(describe(config));
  }
  return tuning;
}

/// A plan of any family. `text` is as for the family's source().
class AnyPlan {
 public:
  AnyPlan() = default;
  AnyPlan(const AnyPlan&) = delete;
  AnyPlan& operator=(const AnyPlan&) = delete;
  virtual ~AnyPlan() = default;

  virtual bool is_tuned() const = 0;
  virtual std::string config_text() const = 0;
  virtual KernelSource source(std::string_view text) const = 0;
  /// There is none for a family with nothing to choose.
  virtual std::optional<TuningProblem> tuning(const Hardware& hardware, std::string_view constraints,
                                              std::string_view text) const = 0;

  /// Remembers the kernel, as writing out a source takes about as long as a launch. A plan serves one target.
  const Kernel& kernel(Target& target, std::string_view text) const;

 private:
  mutable Once<const Kernel*> without_text_;
  mutable Memo<std::string, const Kernel*> by_text_;
};

template <class Family>
class Plan final : public AnyPlan {
 public:
  using Config = ConfigOf<Family>;

  /// Takes the tuned choice if there is one and nothing is pinned, and otherwise the planner's.
  Plan(const ProblemOf<Family>& problem, const Hardware& hardware, const Constraints<Config>& constraints)
      : problem_(problem), config_(choose(hardware, constraints)), geometry_(geometry_of<Family>(config_)) {}

  const Config& config() const { return config_; }
  const auto& geometry() const { return geometry_; }

  bool is_tuned() const override { return is_tuned_; }
  std::string config_text() const override { return choices_text(config_); }
  KernelSource source(std::string_view text) const override { return source_of<Family>(config_, text); }

  std::optional<TuningProblem> tuning(const Hardware& hardware, std::string_view constraints,
                                      std::string_view text) const override {
    if constexpr (Tunable<Family>) return tuning_problem<Family>(problem_, hardware, constraints, text);
    return std::nullopt;
  }

 private:
  Config choose(const Hardware& hardware, const Constraints<Config>& constraints) {
    if constexpr (Tunable<Family>) {
      const auto tuned = constraints.empty() ? tuned_config<Family>(problem_, hardware) : std::nullopt;
      is_tuned_ = tuned.has_value();
      return tuned ? *tuned : best_of<Family>(problem_, hardware, constraints);
    } else {
      return problem_;
    }
  }

  ProblemOf<Family> problem_;
  bool is_tuned_ = false;
  Config config_;
  decltype(geometry_of<Family>(Config{})) geometry_;
};

/// Remembers each plan for as long as the process lives, as planning takes far longer than a launch.
template <class Family>
const Plan<Family>& cached_plan(Target& target, const ProblemOf<Family>& problem, std::string_view constraints) {
  static Memo<std::tuple<FieldKey<ProblemOf<Family>>, Target*, std::string>, Plan<Family>> plans;
  return plans.get(std::tuple(key_of(problem), &target, constraints), [&] {
    return Plan<Family>(problem, target.hardware(), Constraints<ConfigOf<Family>>(constraints));
  });
}

}  // namespace kachel::detail::op
