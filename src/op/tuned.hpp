// The store of the configs that `kachel tune` has measured to be fastest. They go before the planner's own choice.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "runtime/target.hpp"

namespace kachel::detail::op {

/// Names a problem on a model of GPU. A choice is stored under this text, so it must stay the same between releases.
std::string tuning_subject(std::string_view problem, const Hardware& hardware);

/// Offers the stored config's text to `take`, which says whether it fits. Returns whether one was taken. A choice that
/// is damaged or does not fit costs a warning, once in a process.
bool take_tuned_config(const std::string& subject, const std::function<bool(std::string_view config)>& take);

/// It serves the processes that have not planned this problem yet. Throws Error if the cache cannot be written.
void store_tuned_config(const std::string& subject, std::string_view config);

}  // namespace kachel::detail::op
