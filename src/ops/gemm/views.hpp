// Hands a call's views to the kernel.
#pragma once

#include "kachel/gemm/described_arguments.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {

/// Fills in the descriptors. Returns the source of the call's functions, with the descriptors' forms if it has any.
std::string add_views(DescribedArguments& arguments, const Call& call, bool transpose_c, std::string functions);

}  // namespace kachel::detail
