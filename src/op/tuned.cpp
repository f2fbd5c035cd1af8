#include "op/tuned.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstdio>

#include "runtime/cache.hpp"

namespace kachel::detail::op {
namespace {

constexpr std::string_view kConfigLine = "\nconfig ";

void warn_once(std::atomic_flag& warned, const StoredChoice& choice, std::string_view reason) {
  if (warned.test_and_set()) return;
  const std::string warning = fmt::format(
      "kachel: ignoring the tuned choice in {}, and any others like it, as {}. Run kachel tune again, or kachel cache "
      "--clear-tuned.\n",
      choice.path.string(), reason);
  std::fputs(warning.c_str(), stderr);
}

}  // namespace

std::string tuning_subject(std::string_view problem, const Hardware& hardware) {
  // A slice of a GPU has that GPU's name, but fewer SMs.
  return fmt::format("gpu {}, {}, {} SMs\nproblem {}\n", hardware.name, traits_of(hardware.arch).name,
                     hardware.sm_count, problem);
}

bool take_tuned_config(const std::string& subject, const std::function<bool(std::string_view)>& take) {
  static std::atomic_flag warned_of_damage;
  static std::atomic_flag warned_of_misfit;
  const std::optional<StoredChoice> choice = load_choice(subject);
  if (!choice) return false;
  // Other lines may stand between the subject and the config, and are passed over.
  const std::string text = choice->text.value_or("");
  const std::size_t line = text.find(kConfigLine);
  if (!text.starts_with(subject) || line == std::string::npos) {
    warn_once(warned_of_damage, *choice, "it is damaged");
    return false;
  }
  if (take(std::string_view(text).substr(line + kConfigLine.size()))) return true;
  warn_once(warned_of_misfit, *choice, "its config does not fit the problem");
  return false;
}

void store_tuned_config(const std::string& subject, std::string_view config) {
  store_choice(subject, fmt::format("{}config {}\n", subject, config));
}

}  // namespace kachel::detail::op
