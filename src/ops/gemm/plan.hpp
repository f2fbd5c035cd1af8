// Chooses the Config for a problem.
#pragma once

#include <optional>
#include <vector>

#include "kachel/gemm/arguments.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/problem.hpp"

namespace kachel::detail {

/// What a call on aligned inputs may ask of its workspace, where there is a choice.
inline constexpr std::size_t kMostScratch = std::size_t{64} << 20;

/// Every valid Config that the planner weighs. Throws BadCall, with the reason, if the constraints leave none.
std::vector<Config> candidates(const Problem& problem, const Hardware& hardware, const Constraints& constraints);

/// The same, by the time that the cost model expects, the shortest first.
std::vector<Config> ranked_candidates(const Problem& problem, const Hardware& hardware, const Constraints& constraints);

/// The first of those, which for an unpacked product is found without the others.
Config plan(const Problem& problem, const Hardware& hardware, const Constraints& constraints);

/// Gives a candidate for other sizes of the same kind of problem the guards that these need. There is none if it is
/// invalid for them.
std::optional<Config> fitted_to(const Problem& problem, const Hardware& hardware, const Config& design);

/// For a packed weight, plans are made for about 140 sizes of M, and any other M takes the plan of the next one. That
/// bounds the memory for plans, and lets warm_up know every kernel.
std::int64_t planned_m(std::int64_t m);
std::vector<std::int64_t> all_planned_m();

/// Rounds M up to one of four sizes in each doubling. Tuned choices, and plans for sizes that vary, are made for those.
std::int64_t coarse_m(std::int64_t m);

/// The problem with that M. With experts, it is their mean M that is rounded.
Problem as_planned(Problem problem);

}  // namespace kachel::detail
