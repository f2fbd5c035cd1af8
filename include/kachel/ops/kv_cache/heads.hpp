// How a thread finds its token, and its runs of that token's heads.
#pragma once

#include "kachel/ops/kv_cache/arguments.hpp"
#include "kachel/tile/heads.hpp"

namespace kachel::detail {

struct TokenWork {
  bool exists = false;  ///< The last block may have threads to spare.
  Coord token;          ///< These are its indices in the batch and in the sequence.
  int group = 0;
  int run = 0;
};

KACHEL_DEVICE TokenWork work_of_thread(const TokenGrid& grid, int threads) {
  const auto [all_groups, run] = split_by(grid.runs, block_index() * threads + thread_index());
  const auto [token, group] = split_by(grid.groups, all_groups);
  const bool exists = token < grid.tokens;
  return {exists, split_by(grid.sequence, grid.first_token + (exists ? token : 0)), group, run};
}

}  // namespace kachel::detail
