// Plans a checked product, and launches its copies and its kernel.
#pragma once

#include "op/launcher.hpp"
#include "ops/gemm/call.hpp"
#include "ops/gemm/grid.hpp"

namespace kachel::detail {

/// What a product that is not empty does on some hardware.
struct CallPlan {
  Problem problem;  ///< It is as the GEMM kernel sees it, after any copies.
  Config config;
  int copies = 0;
  std::size_t workspace_bytes = 0;
  bool tuned = false;
};

/// It looks only at the alignment of the addresses, so they need not be real.
CallPlan plan_call(const Call& call, const Hardware& hardware, std::string_view constraints,
                   std::size_t workspace_bytes);

/// The product must not be empty. If this throws BadCall, it has launched nothing. Returns the Config.
const Config& launch_gemm(op::Launcher& launcher, const Call& call);

/// How much scratch launch_gemm asks for.
std::size_t wanted_scratch(op::Launcher& launcher, const Call& call);

/// Runs products that are not empty, and independent of each other, in as few launches as their kinds allow. If this
/// throws BadCall, it has launched nothing.
void launch_grouped(op::Launcher& launcher, std::span<const Call> calls);

}  // namespace kachel::detail
