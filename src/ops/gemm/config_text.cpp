#include "ops/gemm/config_text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace kachel::detail {
namespace {

enum class Kind : std::uint8_t { number, flag, loop, scaling };

struct Field {
  std::string_view name;
  Kind kind;
  bool compiled;  ///< false for a run-time argument
  int (*get)(const Config&);
  void (*set)(Config&, int);
};

#define KACHEL_FIELD(member, kind, compiled)                                                   \
  Field {                                                                                      \
    #member, Kind::kind, compiled, [](const Config& c) { return static_cast<int>(c.member); }, \
        [](Config& c, int value) { c.member = static_cast<decltype(c.member)>(value); }        \
  }

constexpr std::array kFields{
    KACHEL_FIELD(tile.m, number, true),
    KACHEL_FIELD(tile.n, number, true),
    KACHEL_FIELD(tile.k, number, true),
    KACHEL_FIELD(split_k, number, false),
    KACHEL_FIELD(pad_m, flag, true),
    KACHEL_FIELD(pad_n, flag, true),
    KACHEL_FIELD(pad_k, flag, true),
    KACHEL_FIELD(stages, number, true),
    KACHEL_FIELD(transpose_c, flag, true),
    KACHEL_FIELD(persistent, flag, true),
    KACHEL_FIELD(wave_groups, number, true),
    KACHEL_FIELD(async, flag, true),
    KACHEL_FIELD(preshuffle, flag, true),
    KACHEL_FIELD(vector_bytes, number, true),
    KACHEL_FIELD(sparse, flag, true),
    KACHEL_FIELD(unstable.loop, loop, true),
    KACHEL_FIELD(unstable.k_groups, number, true),
    KACHEL_FIELD(unstable.ping_pong, flag, true),
    KACHEL_FIELD(unstable.multicast, number, true),
    KACHEL_FIELD(unstable.store_buffers, number, true),
    KACHEL_FIELD(unstable.blocks_per_sm, number, true),
    KACHEL_FIELD(unstable.stream_k, flag, true),
    KACHEL_FIELD(unstable.overlap, flag, false),
    KACHEL_FIELD(unstable.transposing_loads, flag, true),
    KACHEL_FIELD(unstable.wave_tile, number, true),
    KACHEL_FIELD(unstable.buffers, flag, true),
    KACHEL_FIELD(unstable.scaling, scaling, true),
    KACHEL_FIELD(unstable.may_spill, flag, true),
};

#undef KACHEL_FIELD

constexpr std::size_t kTileFields = 3;

/// Of the values of an enumeration, and otherwise none.
std::vector<std::string_view> names_of(Kind kind) {
  if (kind == Kind::loop) return {"warp", "specialised"};
  if (kind == Kind::scaling) return {"early", "fine", "late"};
  return {};
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlank), text.size()));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    pieces.push_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return pieces;
}

std::size_t find_field(std::string_view name) {
  const auto* found = std::ranges::find(kFields, name, &Field::name);
  if (found != kFields.end()) return found - kFields.begin();
  std::string known = "tile";
  for (const Field& field : kFields) {
    if (!field.name.starts_with("unstable.")) known += fmt::format(", {}", field.name);
  }
  throw BadCall(fmt::format("config has the unknown field '{}'. Use one of: {}", name, known));
}

int parse_value(const Field& field, std::string_view text) {
  const auto refusal = [&](std::string_view wanted) {
    return BadCall(fmt::format("config has {}='{}'. Give {}", field.name, text, wanted));
  };
  if (const auto names = names_of(field.kind); !names.empty()) {
    const auto found = std::ranges::find(names, text);
    if (found == names.end()) throw refusal(fmt::format("{}", fmt::join(names, " or ")));
    return static_cast<int>(found - names.begin());
  }
  if (field.kind == Kind::flag) {
    if (text == "1" || text == "true") return 1;
    if (text == "0" || text == "false") return 0;
    throw refusal("0 or 1");
  }
  constexpr int kLargest = 1 << 16;
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value < 0 || value > kLargest) {
    throw refusal(fmt::format("a whole number from 0 to {}", kLargest));
  }
  return value;
}

std::string value_text(const Field& field, int value) {
  const auto names = names_of(field.kind);
  return names.empty() ? std::to_string(value) : std::string(names.at(value));
}

std::string as_code(const ProblemTraits& traits) {
  // Naming them all like this fails to compile when a member is added.
  const auto& [scale, scale_group, scale_rows, zeros, row_scales, gated, experts, a_scale_group, a_row_scales,
               a_is_packed, a_k_major, b_k_major, c_row_major, c_in_fours, bias_along_m, fast_math, grouped, activation,
               a_inputs, b_inputs, c_inputs, a_has_descriptor, b_has_descriptor, c_has_descriptor] = traits;
  return fmt::format(
      "{{.scale = Type::{}, .scale_group = {}, .scale_rows = {}, .zeros = {}, .row_scales = {}, .gated = {},\n"
      "    .experts = {}, .a_scale_group = {}, .a_row_scales = {}, .a_is_packed = {},"
      " .a_k_major = {}, .b_k_major = {}, .c_row_major = "
      "{},\n"
      "    .c_in_fours = {}, .bias_along_m = {}, .fast_math = {}, .grouped = {}, .activation = Activation::{},\n"
      "    .a_inputs = {}, .b_inputs = {}, .c_inputs = {},\n"
      "    .a_has_descriptor = {}, .b_has_descriptor = {}, .c_has_descriptor = {}}}",
      name_of(scale), scale_group, scale_rows, zeros, row_scales, gated, experts, a_scale_group, a_row_scales,
      a_is_packed, a_k_major, b_k_major, c_row_major, c_in_fours, bias_along_m, fast_math, grouped, name_of(activation),
      a_inputs, b_inputs, c_inputs, a_has_descriptor, b_has_descriptor, c_has_descriptor);
}

}  // namespace

Constraints::Constraints(std::string_view text) {
  for (const std::string_view item : split(text, ',')) {
    if (item.empty()) continue;
    const auto sides = split(item, '=');
    if (sides.size() != 2) throw BadCall(fmt::format("config has '{}'. Write each as field=value", item));
    if (sides[0] != "tile") {
      add(sides[0], sides[1]);
      continue;
    }
    const auto extents = split(sides[1], 'x');
    if (extents.size() != kTileFields) {
      throw BadCall(fmt::format("config has tile='{}'. Give M, N and K, as in tile=16x128x256", sides[1]));
    }
    for (std::size_t i = 0; i < kTileFields; ++i) add(kFields.at(i).name, extents[i]);
  }
}

void Constraints::add(std::string_view name, std::string_view value) {
  const std::size_t field = find_field(name);
  if (pins(name)) throw BadCall(fmt::format("config sets {} twice. Keep one", name));
  pinned_.push_back({field, parse_value(kFields.at(field), value)});
}

bool Constraints::pins(std::string_view field) const {
  return std::ranges::any_of(pinned_, [field](const Pin& pin) { return kFields.at(pin.field).name == field; });
}

void Constraints::apply_to(Config& config) const {
  for (const Pin& pin : pinned_) kFields.at(pin.field).set(config, pin.value);
}

Constraints Constraints::transposed() const {
  Constraints result = *this;
  for (Pin& pin : result.pinned_) {
    const std::string_view name = kFields.at(pin.field).name;
    if (name == "transpose_c") pin.value = 1 - pin.value;
    if (name == "tile.m" || name == "tile.n") pin.field = find_field(name == "tile.m" ? "tile.n" : "tile.m");
    if (name == "pad_m" || name == "pad_n") pin.field = find_field(name == "pad_m" ? "pad_n" : "pad_m");
  }
  return result;
}

std::string value_text(std::string_view subject, int value) {
  const auto* field = std::ranges::find(kFields, subject, &Field::name);
  return field == kFields.end() ? std::to_string(value) : value_text(*field, value);
}

std::string to_string(const Config& config) {
  std::string text = fmt::format("tile={}x{}x{}", config.tile.m, config.tile.n, config.tile.k);
  for (const Field& field : std::span(kFields).subspan(kTileFields)) {
    text += fmt::format(",{}={}", field.name, value_text(field, field.get(config)));
  }
  return text;
}

KernelSource gemm_source(const Config& config, const std::string& fusion) {
  std::string fields = fmt::format(
      "  c.arch = Arch::{};\n  c.a = Type::{};\n  c.b = Type::{};\n  c.c = Type::{};\n  c.traits = {};\n",
      traits_of(config.arch).name, name_of(config.a), name_of(config.b), name_of(config.c), as_code(config.traits));
  for (const Field& field : kFields) {
    if (!field.compiled) continue;
    const std::string scope = names_of(field.kind).empty() ? "" : fmt::format("decltype(c.{})::", field.name);
    fields += fmt::format("  c.{} = {}{};\n", field.name, scope, value_text(field, field.get(config)));
  }
  return {"kachel_gemm", fmt::format(R"(#include "kachel/gemm/kernel.hpp"
using namespace kachel;
KACHEL_CONSTEXPR Config chosen() {{
  Config c;
{}  return c;
}}
{}using Kernel = detail::GemmKernel<chosen(){}>;
KACHEL_EXPORT_KERNEL(kachel_gemm, Kernel)
)",
                                     fields, fusion, fusion.empty() ? "" : ", Functions")};
}

}  // namespace kachel::detail
