#include "support/target.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <sstream>
#include <string>
#include <string_view>

namespace kachel::detail::test {
namespace {

std::vector<Target*> named_targets(const std::string& list) {
  std::vector<Target*> targets;
  std::istringstream names(list);
  for (std::string name; std::getline(names, name, ',');) targets.push_back(&find_target(name));
  return targets;
}

}  // namespace

std::vector<Target*> test_targets() {
  const char* list = std::getenv("KACHEL_TEST_TARGETS");
  if (list != nullptr && *list != '\0') return named_targets(list);
  try {
    return named_targets("sim:sm90,sim:sm80,cuda:0");
  } catch (const Unavailable&) {
    return named_targets("sim:sm90,sim:sm80");
  }
}

std::vector<Target*> amd_targets() {
  const char* list = std::getenv("KACHEL_TEST_TARGETS");
  auto targets = named_targets(list != nullptr && *list != '\0' ? list : "sim:gfx942,sim:gfx950,sim:gfx1201");
  std::erase_if(targets, [](const Target* target) { return !is_amd(target->hardware().arch); });
  return targets;
}

void for_each_completion(Target& target, const std::function<void()>& body) {
  SCOPED_TRACE(target.name());
  if (target.device().kind != Device::Kind::cpu) {
    body();
    return;
  }
  // Late comes last, which leaves the process with its default.
  for (const auto completion : {Completion::early, Completion::late}) {
    SCOPED_TRACE(completion == Completion::early ? "early completion" : "late completion");
    set_sim_completion(completion);
    body();
  }
}

bool test_all() {
  const char* value = std::getenv("KACHEL_TEST_ALL");
  return value != nullptr && std::string_view(value) == "1";
}

std::uint32_t test_seed() {
  const char* value = std::getenv("KACHEL_TEST_SEED");
  return value == nullptr || *value == '\0' ? 0 : static_cast<std::uint32_t>(std::stoull(value));
}

}  // namespace kachel::detail::test
