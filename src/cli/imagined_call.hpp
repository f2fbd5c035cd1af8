// A problem as the library's call, on addresses that have no memory behind them.
#pragma once

#include <memory>

#include "cli/options.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail::cli {

enum class Array : std::uint8_t { a = 1, b, c, bias, a_scales, workspace };

/// More than any array that the library accepts.
inline constexpr std::uintptr_t kRoomForAnArray = std::uintptr_t{1} << 59;

/// The planner reads no memory, but it does refuse arrays that overlap.
void* imagined_address(Array array);

struct ImaginedCall {
  std::unique_ptr<detail::Weight> weight;  ///< in the target's order, if B is packed
  Call call;
};

/// The target must outlive the result. Throws BadCall for scales of A that do not suit the weight.
ImaginedCall imagine_call(const ProblemOptions& problem, Target& target);

}  // namespace kachel::detail::cli
