// Declares the subcommands. Each prints nothing to stdout, and throws what the library throws.
#pragma once

#include "cli/options.hpp"
#include "cli/report.hpp"

namespace kachel::detail::cli {

Report list_operators();
Report run_operator(const CallOptions& call, const RunOptions& options);
Report compile_operator(const CallOptions& call, const CompileOptions& options);
Report tune_operator(const CallOptions& call, const SearchFlags& flags);

Report run_gemm(const GemmOptions& options);
Report compile_gemm(const ProblemOptions& problem, const CompileOptions& options);
Report tune_gemm(const TuneOptions& options);

Report run_cache(const CacheOptions& options);
Report run_info();

}  // namespace kachel::detail::cli
