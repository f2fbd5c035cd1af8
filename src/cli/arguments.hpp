// Reads the command line.
#pragma once

#include <functional>
#include <span>

#include "cli/report.hpp"

namespace kachel::detail::cli {

/// Gives the subcommand with its options, or nothing after --help or --version, which it prints. Throws BadCall.
std::function<Report()> parse_arguments(std::span<const char* const> words);

/// It works on a command line that cannot be parsed too, so that its error can be given as JSON.
bool asks_for_json(std::span<const char* const> words);

}  // namespace kachel::detail::cli
