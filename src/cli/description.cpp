#include "cli/description.hpp"

#include <fmt/format.h>

#include <bit>
#include <fstream>

#include "runtime/sim_target.hpp"

namespace kachel::detail::cli {
namespace {

constexpr double kMoreThanAnyMemory = 0x1p56;

/// Linux grants more than it has, and kills the process that then uses it.
double available_on_host() {
  double available = kMoreThanAnyMemory;
  std::ifstream file("/proc/meminfo");
  for (std::string word; file >> word;) {
    if (double kibibytes = 0; word == "MemAvailable:" && file >> kibibytes) available = 1024 * kibibytes;
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (double limit = 0; std::ifstream(path) >> limit) available = std::min(available, limit);
  }
  return available;
}

/// It includes the gaps. It is a double, as an unchecked array can span more than 2^64 bytes.
double spanned_bytes(const op::Array& array) {
  if (has_no_elements(array.shape)) return 0;
  double elements = 1;
  for (std::size_t dim = 0; dim < array.rank(); ++dim) {
    elements += static_cast<double>(array.shape[dim] - 1) * std::abs(static_cast<double>(array.strides[dim]));
  }
  return elements * bytes_of(array.type);
}

void check_memory(Target& target, const op::CallRef& call, const ScaleTraits& scales, std::size_t scratch_bytes,
                  bool verifies) {
  double on_target = static_cast<double>(scratch_bytes);
  double on_host = 0;
  call.for_each_array([&](const op::Parameter& parameter, const op::Array& array) {
    const double bytes = spanned_bytes(array);
    on_target += bytes;
    // The host fills one array at a time. To verify, it holds all inputs, or a result twice.
    on_host = verifies ? on_host + (parameter.is_written() ? 2 : 1) * bytes : std::max(on_host, bytes);
  });
  call.for_each_weight([&](const op::Parameter&, const op::WeightArgument& weight) {
    const auto packed = static_cast<double>(plan_described_weight(weight.info, scales).offsets.end);
    // A weight is packed from codes of up to 16 bits, and unpacked into fp32 for the reference.
    const double plain = (verifies ? 4 : 2) * static_cast<double>(count_elements(weight.shape()));
    on_target += packed + plain;
    on_host += plain;
  });
  const auto refusal = [](double bytes, std::string_view where, std::string_view reason) {
    return BadCall(fmt::format("this call needs {} of memory on {}, but {}. Use a smaller problem", size_text(bytes),
                               where, reason));
  };
  if (on_target >= kMoreThanAnyMemory) throw refusal(on_target, target.name(), "no machine has that much");
  if (is_simulator(target)) on_host += on_target;
  if (const double available = available_on_host(); on_host > available) {
    throw refusal(on_host, "the host", fmt::format("only {} is available", size_text(available)));
  }
  try {
    target.allocate(static_cast<std::size_t>(on_target));
  } catch (const Error& error) {
    throw refusal(on_target, target.name(), error.what());
  }
}

}  // namespace

op::WorkbenchOptions Description::workbench_options() const {
  return {.small_integers = small_integers,
          .make_weight = [traits = scales](const WeightInfo& info, Target& target, std::uint64_t seed) {
            return random_checkpoint_weight(info, traits, target, seed);
          }};
}

ImaginedCall::ImaginedCall(const Description& description, Target& target) : call_(description.call) {
  call_.for_each_weight([&](const op::Parameter&, op::WeightArgument& weight) {
    const PackedWeight& imagined =
        weights_.emplace_back(imagined_weight(weight.info, description.scales, target, next_address()));
    weight = {imagined.info(), &imagined, &target};
  });
  op::check_arguments(call_);
}

void* ImaginedCall::next_address() { return std::bit_cast<void*>(++addresses_ << 59); }

op::Rehearsal rehearse(const Description& description, const Hardware& hardware) {
  const ImaginedCall imagined(description, sim_target(hardware.arch));
  try {
    return op::rehearse(imagined.call(), hardware, description.constraints);
  } catch (const BadCall& error) {
    // The library speaks of a config, which someone who typed -persistent=1 has never written.
    if (description.pinned_by.empty()) throw;
    throw BadCall(fmt::format("with {}: {}", description.pinned_by, error.what()));
  }
}

op::Rehearsal rehearse_on(Target& target, const Description& description, bool verifies) {
  // The inputs come first, as the library would only call an absurd size out of range.
  check_memory(target, description.call, description.scales, 0, verifies);
  op::Rehearsal rehearsal = rehearse(description, target.hardware());
  const ImaginedCall with_results(description, sim_target(target.hardware().arch));
  check_memory(target, with_results.call(), description.scales, rehearsal.scratch_bytes, verifies);
  return rehearsal;
}

void report_target(Report& report, const Target& target) {
  const std::string& gpu = target.hardware().name;
  report.say("target", fmt::format("{} ({}{})", target.name(), is_simulator(target) ? "simulated " : "", gpu));
  report.set("/target/name", target.name());
  report.set("/target/gpu", gpu);
  report.set("/target/simulated", is_simulator(target));
}

std::string report_step(Report& report, const std::string& pointer, const op::Rehearsal::Step& step) {
  const op::LaunchShape& shape = step.shape;
  const std::string config = step.plan->config_text();
  if (!config.empty()) report.say("plan", config);
  if (step.plan->is_tuned()) report.say("chosen", "by kachel tune");
  report.set(pointer + "/config", config);
  report.set(pointer + "/tuned", step.plan->is_tuned());
  report.set(pointer + "/blocks", shape.blocks);
  report.set(pointer + "/cluster", shape.cluster);
  report.set(pointer + "/threads", shape.threads);
  report.set(pointer + "/shared_bytes", shape.shared_bytes);
  return fmt::format(
      "{}{}, with {} threads and {} bytes of shared memory a block", count_text(shape.blocks, "block", "blocks"),
      shape.cluster > 1 ? fmt::format(" in clusters of {}", shape.cluster) : "", shape.threads, shape.shared_bytes);
}

void report_launches(Report& report, const op::Rehearsal& rehearsal) {
  report.set("/launches", Report::List());
  if (rehearsal.steps.empty()) report.say("launch", "none, as the results are empty");
  for (std::size_t i = 0; i < rehearsal.steps.size(); ++i) {
    const std::string pointer = fmt::format("/launches/{}", i);
    const std::string kernel = rehearsal.steps[i].source().name;
    report.set(pointer + "/kernel", kernel);
    report.say("launch", kernel + ": " + report_step(report, pointer, rehearsal.steps[i]));
  }
  if (rehearsal.scratch_bytes > 0) report.say("workspace", size_text(static_cast<double>(rehearsal.scratch_bytes)));
  report.set("/workspace_bytes", static_cast<std::int64_t>(rehearsal.scratch_bytes));
}

}  // namespace kachel::detail::cli
