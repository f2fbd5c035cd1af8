// Cuts a product into slices of rows that take turns in one workspace, where gathering all of x would need too much.
#pragma once

#include "op/launcher.hpp"
#include "ops/gemm/call.hpp"

namespace kachel::detail {

/// For a packed weight. Experts' rows are known only on the device, and a pinned pad_m is for the caller's own M.
bool can_slice(const Call& call, std::string_view constraints);

/// The same call for `rows` rows from `first` on, or for as many as there are.
Call slice_of(Call call, std::int64_t first, std::int64_t rows);

struct Slicing {
  std::int64_t rows;  ///< Each slice but the last has so many.
  std::size_t workspace_bytes;
};

/// The fewest slices, of about one size, whose scratch the call can have, up to 64 MiB. Failing that, the smallest.
Slicing slicing_for(op::Launcher& launcher, const Call& call);

}  // namespace kachel::detail
