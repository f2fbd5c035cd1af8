// Turns an entry's parameters into flags, and the flags' texts into a call.
#pragma once

#include "cli/description.hpp"
#include "cli/options.hpp"

namespace kachel::detail::cli {

struct ParameterFlag {
  std::string_view parameter;
  std::string name;  ///< The parameter out_dtype has the flag --out-dtype.
  std::string form;  ///< It shows how a value is written, and is empty for a switch.
  std::string help;
  bool repeats = false;
};

std::vector<ParameterFlag> parameter_flags(const op::Operator& entry);

/// Where no array or weight is typed, it starts from a sample of the usual size. The result refers to the options.
Description describe_call(const CallOptions& options, op::SampleSize usual_size);

/// Gives the operator, the flags that repeat the call, and its results. Throws BadCall for a bad call.
void report_call(Report& report, const Description& description);

}  // namespace kachel::detail::cli
