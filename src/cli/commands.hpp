// The subcommands. Each prints nothing to stdout, and throws what the library throws.
#pragma once

#include "cli/options.hpp"
#include "cli/report.hpp"

namespace kachel::detail::cli {

Report run_gemm(const GemmOptions& options);
Report run_compile(const CompileOptions& options);
Report run_tune(const TuneOptions& options);
Report run_cache(const CacheOptions& options);
Report run_info();

}  // namespace kachel::detail::cli
