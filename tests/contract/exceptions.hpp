// The lines of the contract that do not apply to some calls. Nothing else in this folder names an operator.
#pragma once

#include <algorithm>

#include "op/call.hpp"
#include "ops/kv_cache/heads.hpp"

namespace kachel::detail::op::contract {

enum class Line : std::uint8_t { exact_small_integers, contains_a_nan, refuses_a_bad_config, takes_2_to_31_elements };

struct Exception {
  Line line;
  std::vector<std::string_view> operators;
  std::string_view reason;
  bool (*covers)(const CallRef& call) = [](const CallRef&) { return true; };
};

inline std::string_view choice_of(const CallRef& call, std::string_view parameter) {
  const auto choice = std::get<Choice>(call[parameter]);
  return choice.names[*choice.value];
}

inline std::vector<Exception> exceptions() {
  constexpr Line kExact = Line::exact_small_integers;
  return {
      {kExact,
       {"softmax", "topk_softmax", "attention", "attention_backward", "merge_attention"},
       "an exponential is not exact"},
      {kExact, {"rms_norm", "layer_norm", "add_rms_norm_quantize"}, "a square root is not exact"},
      {kExact, {"moe"}, "it rounds after each of its products"},
      {kExact, {"linear_normalized", "linear_add_norm", "linear_qkv"}, "they round twice, or take a square root"},
      {kExact, {"quantize"}, "it divides by a scale that was rounded"},
      {kExact,
       {"append_kv"},
       "it multiplies by a scale's rounded inverse",
       [](const CallRef& call) { return *std::get<Array*>(call["k_scale"]) || *std::get<Array*>(call["v_scale"]); }},
      {kExact,
       {"reduce", "pool"},
       "a mean divides",
       [](const CallRef& call) { return choice_of(call, "reduction") == "mean"; }},
      {kExact,
       {"elementwise"},
       "silu has an exponential",
       [](const CallRef& call) { return std::get<std::string*>(call["expression"])->starts_with("silu"); }},
      {kExact,
       {"linear", "grouped_linear"},
       "a narrow weight has been rounded to its codes, and most activations have an exponential",
       [](const CallRef& call) {
         const std::string_view activation = choice_of(call, "activation");
         return std::get<WeightArgument*>(call["w"])->info.format != Format::bf16 ||
                (activation != "none" && activation != "relu");
       }},
      {Line::contains_a_nan,
       {"attention_backward"},
       "as in the explicit product, a hidden key's weight of 0 times a NaN of q is NaN",
       [](const CallRef& call) {
         const auto has = [&](std::string_view side) {
           return std::get<std::optional<std::int64_t>*>(call[side])->has_value();
         };
         return *std::get<bool*>(call["causal"]) || has("window_left") || has("window_right");
       }},
      {Line::refuses_a_bad_config, {"ck_shuffle", "ck_unshuffle"}, "they have one kernel, and take no config"},
      {Line::takes_2_to_31_elements, {"moe_sort"}, "its result counts the ids in int32"},
  };
}

inline bool applies(Line line, const CallRef& call) {
  return std::ranges::none_of(exceptions(), [&](const Exception& each) {
    return each.line == line && std::ranges::count(each.operators, call.entry().name()) > 0 && each.covers(call);
  });
}

/// Bounds a call's launches, which must not follow the number of its batches.
inline std::int64_t most_launches(const CallRef& call) {
  constexpr std::int64_t kUsual = 16;
  if (call.entry().name() == "linear_qkv") {
    // It takes its rows in pieces, so that the last row with a slot wins, and may align each before its product.
    return std::max(kUsual, 2 * ceil_div(std::get<Array*>(call["x"])->shape[0], kMostRowsWithSlots));
  }
  if (call.entry().name() == "conv_backward_input") {
    // Each phase may copy both operands of its product. dy and the result may be copied too, and the result cleared.
    return std::max(kUsual, 3 * count_elements(*std::get<Extents*>(call["stride"])) + 3);
  }
  return kUsual;
}

}  // namespace kachel::detail::op::contract
