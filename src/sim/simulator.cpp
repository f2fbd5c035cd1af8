#include "sim/simulator.hpp"

#include <atomic>
#include <cfenv>
#include <cstdio>
#include <limits>
#include <optional>

#include "base/environment.hpp"
#include "sim/checked_scope.hpp"
#include "sim/cluster.hpp"
#include "sim/fault.hpp"

namespace kachel::detail::sim {
namespace {

constexpr int kMostThreads = 1024;
constexpr std::int64_t kMostBlocks = std::numeric_limits<int>::max();

void check_launch(const Launch& launch, const Hardware& hardware) {
  const ArchTraits traits = traits_of(hardware.arch);
  const auto require = [&](std::string_view what, std::int64_t value, std::int64_t least, std::int64_t most) {
    if (value >= least && value <= most) return;
    fail("cannot launch with {} {}: {} allows {} to {}", value, what, traits.name, least, most);
  };
  require("blocks", launch.blocks, 1, kMostBlocks);
  require("threads in a block", launch.threads, 1, kMostThreads);
  require("bytes of shared memory", launch.shared_bytes, 0, hardware.shared_bytes_per_block);
  require("blocks in a cluster", launch.cluster, 1, traits.max_cluster);
  if (launch.blocks % launch.cluster != 0) {
    fail("cannot launch {} blocks in clusters of {}: the last cluster would not be whole", launch.blocks,
         launch.cluster);
  }
}

/// The calling program may have told the CPU to flush subnormals or to round otherwise, which a GPU would not follow.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment(DefaultFloatEnvironment&&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(DefaultFloatEnvironment&&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_ = {};
};

enum class Checking : std::uint8_t { off, on, on_and_printing_counts };

std::atomic<std::optional<Checking>> chosen_checking;

Checking checking_from_environment() {
  const std::string setting = detail::environment("KACHEL_CHECK").value_or("0");
  if (setting == "0") return Checking::off;
  if (setting == "1") return Checking::on;
  if (setting == "counts") return Checking::on_and_printing_counts;
  throw BadCall(fmt::format("KACHEL_CHECK is '{}'. Set it to 0, 1 or counts.", setting));
}

Checking checking() {
  if (const auto chosen = chosen_checking.load()) return *chosen;
  static const Checking at_start = checking_from_environment();
  return at_start;
}

void run_grid(Cluster& cluster, const Launch& launch, Completion completion, Tally* tally) {
  try {
    for (std::int64_t done = 0; done < launch.blocks; done += launch.cluster) {
      cluster.run(completion == Completion::late ? launch.blocks - launch.cluster - done : done);
    }
  } catch (const Finding&) {
    if (tally != nullptr) cluster.add_counts_to(*tally);
    throw;
  }
  if (tally != nullptr) cluster.add_counts_to(*tally);
}

void print_counts(const Launch& launch, const LineCounts& lines) {
  std::string text = fmt::format("kachel: counts of a launch of {} x {} threads\n", launch.blocks, launch.threads);
  for (const auto& [line, counts] : lines) text += fmt::format("  {}: {}\n", line.text(), to_string(counts));
  std::fputs(text.c_str(), stderr);
}

}  // namespace

void run(Entry entry, const Launch& launch, const Hardware& hardware, Completion completion,
         const DebugBuild& debug_build) {
  check_launch(launch, hardware);
  const DefaultFloatEnvironment environment;
  std::optional<Tally> to_print;
  if (checking() == Checking::on_and_printing_counts && Tally::current() == nullptr) to_print.emplace();
  Tally* tally = Tally::current();
  const CheckOptions options{.checks = tally != nullptr || checking() != Checking::off || CheckedScope::is_checking(),
                             .counts = tally != nullptr,
                             .debug_build = debug_build};
  Cluster cluster(entry, launch, hardware.arch, completion, options);
  run_grid(cluster, launch, completion, tally);
  if (to_print) print_counts(launch, to_print->lines());
}

}  // namespace kachel::detail::sim

namespace kachel::detail {

bool set_sim_checking(bool on) {
  const bool was_on = sim::checking() != sim::Checking::off;
  sim::chosen_checking = on ? sim::Checking::on : sim::Checking::off;
  return was_on;
}

}  // namespace kachel::detail
