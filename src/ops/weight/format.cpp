#include "ops/weight/format.hpp"

#include <fmt/format.h>

#include <array>

namespace kachel::detail {
namespace {

constexpr std::array kFormats{
    FormatTraits{Format::bf16, "bf16", Type::bf16},
    FormatTraits{Format::fp16, "fp16", Type::fp16},
    FormatTraits{Format::int4, "int4", Type::int4, 128},
    FormatTraits{Format::fp8, "fp8", Type::fp8, -1},
    FormatTraits{Format::bf8, "bf8", Type::bf8, -1},
    FormatTraits{Format::int8, "int8", Type::int8, -1},
    FormatTraits{Format::mxfp4, "mxfp4", Type::fp4, 32, Type::e8m0},
    FormatTraits{Format::nvfp4, "nvfp4", Type::fp4, 16, Type::fp8},
};

}  // namespace

std::span<const FormatTraits> all_formats() { return kFormats; }

const FormatTraits& format_traits(Format format) {
  std::string names;
  for (const FormatTraits& traits : kFormats) {
    if (traits.format == format) return traits;
  }
  for (const FormatTraits& traits : kFormats) names += fmt::format("{}{}", names.empty() ? "" : ", ", traits.name);
  throw BadCall(fmt::format("format is {}. Use one of: {}", static_cast<int>(format), names));
}

}  // namespace kachel::detail
