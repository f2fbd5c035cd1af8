// A Config as text: what users write to constrain the planner, what the command line prints, and a kernel's source.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kachel/gemm/config.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// Fields of a Config that the caller has pinned. Only numbers are kept, so none of the text gets any further.
class Constraints {
 public:
  Constraints() = default;
  /// From such as "async=0,tile=16x128x256". Throws BadCall for an unknown field or a malformed value.
  explicit Constraints(std::string_view text);

  bool empty() const { return pinned_.empty(); }
  bool pins(std::string_view field) const;
  void apply_to(Config& config) const;
  /// The same constraints on the transposed() Config.
  Constraints transposed() const;

 private:
  struct Pin {
    std::size_t field;
    int value;
  };

  void add(std::string_view name, std::string_view value);

  std::vector<Pin> pinned_;
};

/// As a user would write it: by its name, if `subject` is a field whose values have names.
std::string value_text(std::string_view subject, int value);

/// Every field that can be constrained, in the form that Constraints reads.
std::string to_string(const Config& config);

/// Configs that differ only in run-time fields have the same source. `fusion` is from fusion_source.
KernelSource gemm_source(const Config& config, const std::string& fusion = {});

}  // namespace kachel::detail
