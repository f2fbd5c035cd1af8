// Says what each Format is made of.
#pragma once

#include <optional>
#include <span>

#include "kachel/host/weight.hpp"

namespace kachel::detail {

struct FormatTraits {
  Format format;
  const char* name;
  Type codes;
  std::int64_t group_size = 0;     ///< This is the default, and 0 for a format without scales.
  std::optional<Type> scale = {};  ///< A format that prescribes its scales' type also fixes the group size.
};

std::span<const FormatTraits> all_formats();

/// Throws BadCall for a value that is no Format.
const FormatTraits& format_traits(Format format);

inline const char* name_of(Format format) { return format_traits(format).name; }

}  // namespace kachel::detail
