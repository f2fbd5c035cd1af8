// Implements `kachel run`.
#include "cli/run.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "cli/call_flags.hpp"
#include "cli/check.hpp"
#include "cli/commands.hpp"
#include "ops/table.hpp"
#include "sim/simulator.hpp"

namespace kachel::detail::cli {
namespace {

/// Without a word, a real layer on the simulator would look like a hang.
void warn_if_slow(Target& target, const Description& description) {
  const ImaginedCall imagined(description, target);
  const op::CallRef& call = imagined.call();
  if (call.entry().operations(call.arguments()) + 64 * op::bytes_moved(call) < 0x1p34) return;
  std::fputs("kachel: this problem is large for the simulator, and can take minutes or longer\n", stderr);
}

op::Workbench workbench_for(Target& target, const Description& description) {
  if (is_simulator(target)) warn_if_slow(target, description);
  return {target, description.call, description.workbench_options()};
}

/// An entry refuses where it has no reference, as for an expression that the host cannot evaluate.
std::optional<op::Verifier> verifier_for(const op::Workbench& workbench, Report& report) {
  try {
    return op::Verifier(workbench.call(), workbench.target());
  } catch (const BadCall& refusal) {
    report.say("verify", fmt::format("NOT DONE: {}", refusal.what()));
    std::fprintf(stderr, "kachel: the results are not verified: %s\n", refusal.what());
    return std::nullopt;
  }
}

void report_operator_verdict(Report& report, const op::Verdict& verdict) {
  const std::string coverage =
      verdict.compared == verdict.elements
          ? fmt::format("all {} elements", verdict.elements)
          : fmt::format("a seeded sample of {} of {} elements", verdict.compared, verdict.elements);
  report.say("verify", fmt::format("{}: relative error {:.2e}, on {}", verdict.passed() ? "passed" : "FAILED",
                                   verdict.relative_error, coverage));
  report.set("/verify/passed", verdict.passed());
  if (!verdict.passed()) report.fail("wrong result: " + verdict.failure);
}

}  // namespace

Target& target_to_run_on(const RunOptions& options) {
  const std::string& name = options.target;
  if (!options.check) return find_target(name);
  if (name.starts_with("cuda") || name.starts_with("hip")) {
    throw BadCall("--check needs the simulator, and --target is " + name +
                  ". Leave it out, or use one such as sim:sm90 or sim:gfx950");
  }
  set_sim_checking(true);
  return name == "auto" ? target_for(Device::cpu()) : find_target(name);
}

Trial::Trial(Target& target, const Description& description, const RunOptions& options, Report& report)
    : description_(&description), replays_(options.replays), workbench_(workbench_for(target, description)) {
  for (const char* optional_part : {"/check", "/verify", "/speed"}) report.set(optional_part, nullptr);
  const std::optional<op::Verifier> verifier = options.verify ? verifier_for(workbench_, report) : std::nullopt;
  const auto launch = [&] { workbench_.run(description.constraints); };
  if (options.check) {
    run_checked(launch, report);
  } else {
    launch();
  }
  target.synchronize();
  if (!verifier || report.failure()) return;
  verdict_ = workbench_.verify(*verifier);
  report.set("/verify/relative_error", verdict_->relative_error);
  report.set("/verify/compared", verdict_->compared);
  report.set("/verify/elements", verdict_->elements);
  report.set("/verify/not_finite", verdict_->not_finite);
  report.set("/verify/stray_writes", verdict_->stray_writes);
}

int Trial::report_speed(Report& report) {
  if (is_simulator(workbench_.target()) || report.failure()) return 0;
  const op::CallRef& call = workbench_.call();
  op::Stopwatch stopwatch(workbench_);
  const double seconds = stopwatch.seconds(description_->constraints, replays_);
  const double tflops = call.entry().operations(call.arguments()) / seconds / 1e12;
  const double gigabytes_per_second = (op::bytes_moved(call) + description_->reread_bytes) / seconds / 1e9;
  report.say("speed", fmt::format("{:.2f} us, {}{:.4g} GB/s, over {} of the arrays", seconds * 1e6,
                                  tflops > 0 ? fmt::format("{:.4g} TFLOP/s, ", tflops) : "", gigabytes_per_second,
                                  count_text(stopwatch.copies(), "copy", "copies")));
  report.set("/speed/microseconds", seconds * 1e6);
  report.set("/speed/tflops", tflops);
  report.set("/speed/gigabytes_per_second", gigabytes_per_second);
  report.set("/speed/copies", stopwatch.copies());
  report.set("/speed/warm_up_replays", replays_.warm_up);
  report.set("/speed/timed_replays", replays_.timed);
  return stopwatch.copies();
}

Report run_operator(const CallOptions& call, const RunOptions& options) {
  Target& target = target_to_run_on(options);
  const Description description =
      describe_call(call, is_simulator(target) ? op::SampleSize::small : op::SampleSize::large);
  const op::Rehearsal rehearsal = rehearse_on(target, description, options.verify);
  Report report;
  report_call(report, description);
  report_target(report, target);
  report_launches(report, rehearsal);
  Trial trial(target, description, options, report);
  if (trial.verdict()) report_operator_verdict(report, *trial.verdict());
  if (!rehearsal.steps.empty()) trial.report_speed(report);
  return report;
}

Report list_operators() {
  Report report;
  int count = 0;
  for (const op::Operator* entry : op::all_operators()) {
    Report::List names;
    std::string line;
    for (const ParameterFlag& flag : parameter_flags(*entry)) line += " " + names.emplace_back(flag.name);
    const std::string pointer = fmt::format("/operators/{}", count++);
    report.say(std::string(entry->name()), line.substr(1));
    report.set(pointer + "/name", std::string(entry->name()));
    report.set(pointer + "/flags", names);
  }
  report.show("\nkachel run OPERATOR --help explains an operator's flags. compile and tune take them too.\n");
  return report;
}

}  // namespace kachel::detail::cli
