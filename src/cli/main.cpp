// Runs a subcommand, prints its report or its error, and chooses the exit code.
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <exception>
#include <new>

#include "base/interrupt.hpp"
#include "cli/arguments.hpp"
#include "cli/pip_nvrtc.hpp"
#include "cli/signals.hpp"
#include "kachel/kachel.hpp"

namespace kachel::detail::cli {
namespace {

constexpr int kDone = 0;
constexpr int kFault = 1;
constexpr int kBadCall = 2;

void complain(const std::string& message) { std::fprintf(stderr, "kachel: %s\n", message.c_str()); }

/// A script must not take a report that was cut short for a whole one.
bool print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return true;
  complain(std::string("cannot write to stdout: ") + std::strerror(errno));
  return false;
}

int end_with_report(const Report& report, bool json) {
  const bool printed = print(json ? report.json() : report.text());
  if (report.failure()) complain(*report.failure());
  return printed && !report.failure() ? kDone : kFault;
}

int end_with_error(int exit_code, const char* kind, const char* message, bool json) {
  Report report;
  report.set("/error/kind", kind);
  report.set("/error/message", message);
  if (json) print(report.json());
  complain(message);
  return exit_code;
}

int run(std::span<const char* const> words) {
  const bool json = asks_for_json(words);
  try {
    const auto command = parse_arguments(words);
    if (!command) return kDone;
    offer_pip_nvrtc();
    return end_with_report(command(), json);
  } catch (const Interrupted&) {
    return kFault;
  } catch (const BadCall& error) {
    return end_with_error(kBadCall, "bad_call", error.what(), json);
  } catch (const Unavailable& error) {
    return end_with_error(kBadCall, "unavailable", error.what(), json);
  } catch (const std::bad_alloc&) {
    return end_with_error(kBadCall, "bad_call", "the host is out of memory. Use a smaller problem", json);
  } catch (const std::exception& error) {
    return end_with_error(kFault, "fault", error.what(), json);
  }
}

}  // namespace
}  // namespace kachel::detail::cli

int main(int argc, char** argv) {
  namespace cli = kachel::detail::cli;
  cli::unwind_on_sigint();
  const int exit_code = cli::run({argv, static_cast<std::size_t>(argc)});
  cli::end_if_interrupted();
  return exit_code;
}
