// Says how `kachel gemm` judges a result, which is more strictly than `kachel run` does.
#pragma once

#include "cli/options.hpp"
#include "op/verifier.hpp"

namespace kachel::detail::cli {

/// A right result's relative error stays under this. 0 asks for equality.
double error_bound(const ProblemOptions& problem);

/// Says why C is wrong, or nothing if it is right.
std::string failure_of(const op::Verdict& verdict, const ProblemOptions& problem);

}  // namespace kachel::detail::cli
