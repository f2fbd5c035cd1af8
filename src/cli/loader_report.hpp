// Reports what another loader needs in order to run a GEMM's kernel: its buffers, its arguments and its launches.
#pragma once

#include "cli/description.hpp"

namespace kachel::detail::cli {

/// It writes only JSON. The description must come from describe_gemm, and have passed rehearse.
void report_for_loader(Report& report, const Description& description, const Hardware& hardware,
                       const std::string& kernel_name);

}  // namespace kachel::detail::cli
