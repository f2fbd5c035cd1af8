// The Configs that `kachel tune` has measured to be fastest, which go before the cost model's choice.
#pragma once

#include <optional>

#include "ops/gemm/problem.hpp"
#include "runtime/target.hpp"

namespace kachel::detail {

/// `problem` is as_planned. A stored choice that is stale or damaged gives nothing, and a warning once in a process.
std::optional<Config> tuned_config(const Problem& problem, const Hardware& hardware);

/// For processes that have not planned this problem yet. Throws Error if the cache cannot be written.
void store_tuned_config(const Problem& problem, const Hardware& hardware, const Config& config);

}  // namespace kachel::detail
