#include "ops/gemm/tuned.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>
#include <string>
#include <type_traits>

#include "ops/gemm/plan.hpp"
#include "runtime/cache.hpp"
#include "runtime/embedded_headers.hpp"

namespace kachel::detail {
namespace {

/// Values that are the default stay out, so that a member which is added later does not rename the files. They are
/// then still found, and reported as stale.
template <class Value>
std::string unless_usual(const char* name, Value value, Value usual) {
  if (value == usual) return {};
  if constexpr (requires { name_of(value); }) {
    return fmt::format(" {}={}", name, name_of(value));
  } else {
    return fmt::format(" {}={}", name, static_cast<std::int64_t>(value));
  }
}

#define KACHEL_MEMBER(name) unless_usual(#name, name, kUsual.name)

// Naming all members, as these two do, fails to compile when one is added.
std::string text_of(const ProblemTraits& traits) {
  constexpr ProblemTraits kUsual;
  const auto& [scale, scale_group, scale_rows, zeros, row_scales, gated, experts, a_scale_group, a_row_scales,
               a_is_packed, a_k_major, b_k_major, c_row_major, c_in_fours, bias_along_m, fast_math, grouped, activation,
               a_inputs, b_inputs, c_inputs, a_has_descriptor, b_has_descriptor, c_has_descriptor] = traits;
  return KACHEL_MEMBER(scale) + KACHEL_MEMBER(scale_group) + KACHEL_MEMBER(scale_rows) + KACHEL_MEMBER(zeros) +
         KACHEL_MEMBER(row_scales) + KACHEL_MEMBER(gated) + KACHEL_MEMBER(experts) + KACHEL_MEMBER(a_scale_group) +
         KACHEL_MEMBER(a_row_scales) + KACHEL_MEMBER(a_is_packed) + KACHEL_MEMBER(a_k_major) +
         KACHEL_MEMBER(b_k_major) + KACHEL_MEMBER(c_row_major) + KACHEL_MEMBER(c_in_fours) +
         KACHEL_MEMBER(bias_along_m) + KACHEL_MEMBER(fast_math) + KACHEL_MEMBER(grouped) + KACHEL_MEMBER(activation) +
         KACHEL_MEMBER(a_inputs) + KACHEL_MEMBER(b_inputs) + KACHEL_MEMBER(c_inputs) + KACHEL_MEMBER(a_has_descriptor) +
         KACHEL_MEMBER(b_has_descriptor) + KACHEL_MEMBER(c_has_descriptor);
}

std::string text_of(const Problem& problem) {
  constexpr Problem kUsual;
  const auto& [m, n, k, a, b, c, traits, packed, sparse, earliest_scaling, vector_bytes, inputs_fit_tma, c_fits_tma,
               fits_buffers, has_workspace, batches, experts] = problem;
  return fmt::format("m={} n={} k={} a={} b={} c={}", m, n, k, name_of(a), name_of(b), name_of(c)) +
         KACHEL_MEMBER(packed) + KACHEL_MEMBER(sparse) + KACHEL_MEMBER(earliest_scaling) + KACHEL_MEMBER(vector_bytes) +
         KACHEL_MEMBER(inputs_fit_tma) + KACHEL_MEMBER(c_fits_tma) + KACHEL_MEMBER(fits_buffers) +
         KACHEL_MEMBER(has_workspace) + KACHEL_MEMBER(batches) + KACHEL_MEMBER(experts) + text_of(traits);
}

#undef KACHEL_MEMBER

/// A slice of a GPU has its name, but fewer SMs.
std::string subject_of(const Problem& problem, const Hardware& hardware) {
  return fmt::format("gpu {}, {}, {} SMs\nproblem {}\n", hardware.name, traits_of(hardware.arch).name,
                     hardware.sm_count, text_of(problem));
}

/// All of a choice's text before its Config.
std::string heading_of(const std::string& subject) {
  return fmt::format("{}kernels {}\nconfig ", subject, embedded_headers_digest());
}

void warn_once(std::atomic_flag& warned, const StoredChoice& choice, std::string_view reason) {
  if (warned.test_and_set()) return;
  const std::string warning = fmt::format(
      "kachel: ignoring the tuned choice in {}, and any others like it, as {}. Run kachel tune again, or kachel cache "
      "--clear-tuned.\n",
      choice.path.string(), reason);
  std::fputs(warning.c_str(), stderr);
}

/// The planner checks it like a caller's constraints, so no file can bring about an invalid launch.
std::optional<Config> checked(std::string_view text, const Problem& problem, const Hardware& hardware) {
  try {
    const Config config = plan(problem, hardware, Constraints(text));
    // A packed weight's plan also serves the M below the planned one, which the tile need not divide.
    if (problem.packed && !config.pad_m) return std::nullopt;
    return config;
  } catch (const BadCall&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<Config> tuned_config(const Problem& problem, const Hardware& hardware) {
  static std::atomic_flag warned_of_damage;
  static std::atomic_flag warned_of_age;
  const std::string subject = subject_of(problem, hardware);
  const std::optional<StoredChoice> choice = load_choice(subject);
  if (!choice) return std::nullopt;
  if (!choice->text) {
    warn_once(warned_of_damage, *choice, "it is damaged");
    return std::nullopt;
  }
  const std::string heading = heading_of(subject);
  if (!choice->text->starts_with(heading)) {
    warn_once(warned_of_age, *choice, "it was measured with the kernels of another release");
    return std::nullopt;
  }
  const std::optional<Config> config = checked(choice->text->substr(heading.size()), problem, hardware);
  if (!config) warn_once(warned_of_age, *choice, "its config does not fit the problem");
  return config;
}

void store_tuned_config(const Problem& problem, const Hardware& hardware, const Config& config) {
  const std::string subject = subject_of(problem, hardware);
  store_choice(subject, fmt::format("{}{}\n", heading_of(subject), to_string(config)));
}

}  // namespace kachel::detail
