// Callers' elementwise functions: their checks, and their part of a kernel's source.
#pragma once

#include "ops/gemm/call.hpp"

namespace kachel::detail {

/// `like` is the caller's matrix that the function is for.
Function checked_function(std::string_view name, const Elementwise& given, const ConstMatrix& like,
                          std::int64_t batches);

/// Defines the Fusion `Functions` for the call's kernel, or is empty if the call has no functions.
std::string fusion_source(const Call& call, bool transpose_c);

}  // namespace kachel::detail
