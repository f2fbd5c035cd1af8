// Where in a kernel's source an instruction is. While the kernel runs, a site is only a chain of return addresses,
// read from the frame pointers. It becomes lines when someone is to read it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "sim/scheduler.hpp"

namespace kachel::detail::sim {

/// For a kernel that was loaded without debug information: the bytes of a library that has it, and the same code.
using DebugBuild = std::function<std::string()>;

/// The folder that a DebugBuild claims for its sources. Lines are shown without it.
inline constexpr std::string_view kDebugBuildFolder = "/kachel-debug-build/";

struct SourceLine {
  std::string file;  ///< where there is no debug information, the binary's name and an offset
  int line = 0;

  auto operator<=>(const SourceLine&) const = default;
  std::string text() const { return line == 0 ? file : file + ":" + std::to_string(line); }
};

class Sites {
 public:
  explicit Sites(DebugBuild debug_build) : debug_build_(std::move(debug_build)), sites_(1) {}

  /// `frame` is that of the function which the kernel called, and `top` that of the one which called the kernel.
  Site find(std::string_view instruction, const void* frame, const void* top);

  std::string_view instruction(Site site) const { return sites_[site].instruction; }

  /// The author's own line, which called into Kachel's tile layer or instructions.
  SourceLine line(Site site);

  /// That line, and the ones that called it.
  std::string describe(Site site);

 private:
  struct Chain {
    std::string_view instruction;
    std::vector<std::uintptr_t> returns;  ///< the innermost first
  };

  std::vector<SourceLine> own_lines(Site site);
  void resolve_new_addresses();

  DebugBuild debug_build_;
  std::vector<Chain> sites_;
  std::unordered_map<std::uint64_t, Site> by_hash_;
  std::array<std::pair<std::uint64_t, Site>, 256> recent_ = {};        ///< a quicker way to some of those
  std::unordered_map<std::uintptr_t, std::vector<SourceLine>> lines_;  ///< several where calls were inlined
};

}  // namespace kachel::detail::sim
