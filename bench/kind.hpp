// A kind of layer by its name: a format, and then any of +fp8 or +int8 (the activations), +blocks (scales for 128 x 128
// weights and 128 activations), +zeros, +gptq (fp16 scales), +sparse and +eE (E experts, with M rows each in the mean).
#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "ops/gemm/linear.hpp"

namespace kachel::detail {

struct Kind {
  std::string name;
  Format format = Format::int4;
  Type x = Type::bf16;
  bool blocks = false;
  bool zeros = false;
  bool fp16_scales = false;
  bool sparse = false;
  std::int64_t experts = 0;

  explicit Kind(const std::string& text) : name(text) {
    const std::string first = text.substr(0, text.find('+'));
    const auto found = std::ranges::find(all_formats(), first, &FormatTraits::name);
    if (found == all_formats().end()) throw BadCall(fmt::format("there is no format '{}'", first));
    const auto has = [&](const char* word) { return text.find(word) != std::string::npos; };
    format = found->format;
    x = has("+fp8") ? Type::fp8 : has("+int8") ? Type::int8 : Type::bf16;
    blocks = has("+blocks");
    zeros = has("+zeros");
    fp16_scales = has("+gptq");
    sparse = has("+sparse");
    if (has("+e")) experts = std::stoll(text.substr(text.find("+e") + 2));
  }

  std::int64_t matrices() const { return std::max<std::int64_t>(experts, 1); }
  std::int64_t x_group_size() const { return blocks ? 128 : -1; }

  PackOptions packing() const {
    PackOptions options{.group_rows = blocks ? 128 : 1, .sparse = sparse};
    if (blocks) options.group_size = 128;
    if (x == Type::int8) options.activations = x;
    if (experts > 0) options.experts = experts;
    return options;
  }

  Problem problem(std::int64_t m, std::int64_t n, std::int64_t k) const {
    PackOptions options = packing();
    if (zeros) options.zeros = ConstMatrix{};
    if (fp16_scales) options.scales = ConstMatrix{.type = Type::fp16};
    const WeightPlan weight = plan_weight(format, matrices() * n, k, options);
    Problem problem = contiguous_problem(matrices() * m, weight, x, Type::bf16, {.x_group_size = x_group_size()});
    if (fp16_scales && is_half(x) && weight.packing.has_groups()) problem.earliest_scaling = Scaling::fine;
    return problem;
  }
};

}  // namespace kachel::detail
