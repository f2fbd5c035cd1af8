// Callers' elementwise functions: their checks, and their part of a kernel's source.
#pragma once

#include "op/parameter.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {

/// The function's inputs as arrays. Unless `batches` is 1, they have a first dimension for the batch.
op::ArrayList inputs_of(std::string_view name, const Elementwise& given, std::int64_t batches = 1);

/// `like` is the caller's array that the function is for.
void check_function(std::string_view name, const ElementFunction& function, const op::ArrayList& inputs,
                    const op::Array& like);

inline bool has_functions(const MatmulOptions& options) {
  return options.prologue_a.function.arguments() + options.prologue_b.function.arguments() +
             options.epilogue.function.arguments() >
         0;
}

Function function_of(const ElementFunction& function, const op::ArrayList& inputs);

/// Defines the Fusion `Functions` for the call's kernel, or is empty if the call has no functions.
std::string fusion_source(const Call& call, bool transpose_c);

}  // namespace kachel::detail
