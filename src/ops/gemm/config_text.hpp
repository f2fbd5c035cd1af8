// A Config as text: what users write to constrain the planner, what the command line prints, and a kernel's source.
#pragma once

#include "op/constraints.hpp"
#include "ops/gemm/problem.hpp"

namespace kachel::detail {

template <>
op::FieldList op::describe_fields<Config>();
template <>
op::FieldList op::describe_fields<Problem>();

using Constraints = op::Constraints<Config>;

/// Gives the same constraints on the transposed() Config.
Constraints transposed(Constraints constraints);

/// Writes a value as a user would: by its name, if `subject` is a field whose values have names.
std::string value_text(std::string_view subject, int value);

/// Gives every field that can be constrained, in the form that Constraints reads.
inline std::string to_string(const Config& config) { return op::choices_text(config); }

/// Configs that differ only in their launch choices have the same source. `fusion` is from fusion_source.
KernelSource gemm_source(const Config& config, std::string_view fusion = {});

}  // namespace kachel::detail
