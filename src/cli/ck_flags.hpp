// Reads the flags of CK Tile's GEMM example, such as -prec=fp16. CLI11 cannot read a long name after one dash.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/options.hpp"

namespace kachel::detail::cli {

class CkFlags {
 public:
  /// Takes them out of a command line of `kachel gemm`. Throws BadCall for an unknown or repeated one.
  explicit CkFlags(std::span<const char* const> words);

  /// Lists them for --help.
  static std::string help();

  bool empty() const { return typed_.empty(); }
  std::span<const char* const> other_words() const { return other_words_; }

  /// Does nothing if none was typed. Otherwise the example's defaults fill in what neither these flags nor Kachel's own
  /// have set. `was_given` says whether one of Kachel's own flags was typed. Throws BadCall.
  void apply_to(GemmOptions& options, const std::function<bool(const char*)>& was_given) const;

 private:
  void take(std::string_view word);

  std::map<std::string_view, std::string_view> typed_;
  std::vector<const char*> other_words_;
};

}  // namespace kachel::detail::cli
