// Plans a checked call, or remembers its plan; gets its kernel; launches.
#pragma once

#include "ops/gemm/call.hpp"
#include "ops/gemm/grid.hpp"

namespace kachel::detail {

/// Gives so many bytes of scratch, or null. It is asked once at most, and only by a call that wants some.
using Workspace = std::function<void*(std::size_t bytes)>;

/// A caller's own memory. Throws BadCall if it is not aligned.
Workspace workspace_at(void* memory, std::size_t bytes);

/// What a call that is not empty does on some hardware, with or without a workspace.
struct CallPlan {
  Problem problem;  ///< as the GEMM kernel sees it, after any copies
  Config config;
  int copies = 0;
  std::size_t workspace_bytes = 0;
  bool tuned = false;
};

/// Looks only at the alignment of the addresses, so they need not be real.
CallPlan plan_call(const Call& call, const Hardware& hardware, const std::string& constraints,
                   std::size_t workspace_bytes);

/// The call must not be empty. If it throws, it has launched nothing. Returns the Config.
const Config& run(Target& target, const Call& call, const std::string& constraints, const Workspace& workspace);

/// What run() asks of the workspace.
std::size_t workspace_bytes(Target& target, const Call& call, const std::string& constraints);

/// Runs calls that are not empty, and independent of each other, in as few launches as their kinds allow. If it throws
/// BadCall, it has launched nothing.
void run_grouped(Target& target, std::span<const Call> calls, const std::string& constraints);

}  // namespace kachel::detail
