#include "cli/check.hpp"

#include "sim/simulator.hpp"

namespace kachel::detail::cli {
namespace {

void set_counts(Report& report, const std::string& pointer, const sim::Counts& counts) {
  report.set(pointer + "/shared_requests", counts.shared_requests);
  report.set(pointer + "/bank_conflicts", counts.bank_conflicts);
  report.set(pointer + "/global_requests", counts.global_requests);
  report.set(pointer + "/sectors", counts.sectors);
  report.set(pointer + "/fewest_sectors", counts.fewest_sectors);
}

}  // namespace

Target& target_to_check(const std::string& name) {
  if (name.starts_with("cuda") || name.starts_with("hip")) {
    throw BadCall("--check needs the simulator, and --target is " + name +
                  ". Leave it out, or use one such as sim:sm90 or sim:gfx950");
  }
  set_sim_checking(true);
  return name == "auto" ? target_for(Device::cpu()) : find_target(name);
}

Check run_checked(const std::function<void()>& launches) {
  sim::Tally tally;
  try {
    launches();
  } catch (const sim::Finding& finding) {
    return {finding, tally.lines()};
  }
  return {std::nullopt, tally.lines()};
}

void report_check(Report& report, const Check& check) {
  report.say("check", check.finding ? std::string("FAILED: ") + name_of(check.finding->kind()) : "passed: no finding");
  report.set("/check/passed", !check.finding);
  report.set("/check/finding", nullptr);
  if (check.finding) {
    report.set("/check/finding/kind", name_of(check.finding->kind()));
    report.set("/check/finding/message", check.finding->what());
    report.fail(check.finding->what());
  }
  sim::Counts total;
  for (const auto& [line, counts] : check.lines) total += counts;
  report.say("counts", to_string(total));
  set_counts(report, "/check/total", total);
  report.set("/check/lines", Report::List{});
  int index = 0;
  for (const auto& [line, counts] : check.lines) {
    report.say("", line.text() + ": " + to_string(counts));
    const std::string pointer = "/check/lines/" + std::to_string(index++);
    report.set(pointer + "/file", line.file);
    report.set(pointer + "/line", std::int64_t{line.line});
    set_counts(report, pointer, counts);
  }
}

}  // namespace kachel::detail::cli
