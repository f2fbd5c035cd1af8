#include "cli/check.hpp"

#include "sim/check/tally.hpp"
#include "sim/finding.hpp"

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

void run_checked(const std::function<void()>& launches, Report& report) {
  sim::Tally tally;
  std::optional<sim::Finding> finding;
  try {
    launches();
  } catch (const sim::Finding& found) {
    finding = found;
  }
  const sim::LineCounts& lines = tally.lines();
  report.say("check", finding ? std::string("FAILED: ") + name_of(finding->kind()) : "passed: no finding");
  report.set("/check/passed", !finding);
  report.set("/check/finding", nullptr);
  if (finding) {
    report.set("/check/finding/kind", name_of(finding->kind()));
    report.set("/check/finding/message", finding->what());
    report.fail(finding->what());
  }
  sim::Counts total;
  for (const auto& [line, counts] : lines) total += counts;
  report.say("counts", to_string(total));
  set_counts(report, "/check/total", total);
  report.set("/check/lines", Report::List{});
  int index = 0;
  for (const auto& [line, counts] : lines) {
    report.say("", line.text() + ": " + to_string(counts));
    const std::string pointer = "/check/lines/" + std::to_string(index++);
    report.set(pointer + "/file", line.file);
    report.set(pointer + "/line", std::int64_t{line.line});
    set_counts(report, pointer, counts);
  }
}

}  // namespace kachel::detail::cli
