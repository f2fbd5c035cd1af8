// Declares `kachel layout`.
#pragma once

#include <optional>
#include <string>

#include "cli/report.hpp"

namespace kachel::detail::cli {

struct LayoutOptions {
  std::optional<std::string> expression;
  std::optional<std::string> packed;  ///< It is a Format's name.
  std::optional<std::string> type;
  bool unit = false;
  std::optional<std::string> title;
  std::optional<std::string> svg;
};

inline constexpr const char* kLayoutHelp =
    R"(The expression is written as in a kernel, and Type::, Axis:: and Layout:: may be left out:
  kachel layout 'coalesced({8, 32}, 8, 32)'
  kachel layout 'TiledMma{.instruction = mma_sync(Type::bf16), .groups_m = 2}.c()'
  kachel layout 'swizzled_layout(bf16, {8, 64})' --svg stage.svg
  kachel layout 'linear(8 * 32).swizzle(0, 3, 2, 3).unmerge(0, 32)' --type fp32
  kachel layout --packed int4)";

Report run_layout(const LayoutOptions& options);

}  // namespace kachel::detail::cli
