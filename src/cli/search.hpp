// Searches for the fastest Config of the product that the flags describe.
#pragma once

#include "cli/operands.hpp"
#include "op/tuner.hpp"

namespace kachel::detail::cli {

using op::SearchOptions;
using op::SearchResult;
using op::Timed;
using op::Wrong;

/// The candidates are those under the operands' constraints, and the cost model's choice without any. When
/// `options.time` is called, the operands have that config.
SearchResult search(Operands& operands, const SearchOptions& options);

}  // namespace kachel::detail::cli
