// DeepSeek's router: the k experts with the highest biased scores, from the best groups only. A team of lanes holds a
// row in registers, with each group in neighbouring lanes.
#pragma once

#include "kachel/ops/moe/router_arguments.hpp"
#include "kachel/ops/top_ranks.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/lanes.hpp"

namespace kachel::detail {

template <RouterConfig C>
struct RouterKernel {
  using Arguments = RouterArguments;
  static constexpr int kThreads = C.threads;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const int member = thread_index() % kTeam;
    // A team past the last row stays, for its warp's shuffles, with nothing to read or write.
    const int row = block_index() * (kThreads / kTeam) + thread_index() / kTeam;
    const Share share(arguments, member);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const GlobalView<C.x> x(arguments.x);
    float logits[C.elements];
    float biases[C.elements];
    KACHEL_UNROLL
    for (int e = 0; e < C.elements; ++e) {
      logits[e] = load_element(x, {row, share.col(e)}).get(0);
      biases[e] = C.biased ? load_element(GlobalView<C.bias>(arguments.bias), {0, share.col(e)}).get(0) : 0;
    }
    const Score score(logits, share);
    Ranks ranks;
    KACHEL_UNROLL
    for (int e = 0; e < C.elements; ++e) {
      // Without a bias the logits have the scores' order, and keep apart what a rounded score would not.
      ranks[e] =
          share.has(e) ? rank_of({.x = C.biased ? score(logits[e]) + biases[e] : logits[e], .col = share.col(e)}) : 0;
    }
    if constexpr (C.lanes < kTeam) keep_top_groups(arguments, ranks, member);

    const int k = arguments.indices.cols;
    const int chosen = choice_for(ranks, k, member);
    const float own = score(load_element(x, {row, chosen}).get(0));
    const float sum = reduce_lanes<kTeam>(member < k ? own : 0, Plus{});
    Tile<Type::fp32, Distribution{}> value;
    value.set(0, arguments.renormalize ? own / (sum + 1e-20F) : own);
    store_element(GlobalView<Type::fp32>(arguments.values), {row, member}, value);
    Tile<Type::int32, Distribution{}> index;
    index.set_code(0, static_cast<u32>(chosen));
    store_element(GlobalView<Type::int32>(arguments.indices), {row, member}, index);
  }

 private:
  static constexpr int kTeam = RouterConfig::kTeam;
  static constexpr float kLog2OfE = 1.442695041F;

  /// A rank of 0 stands for no expert.
  using Ranks = u64[C.elements];

  /// Says which experts a lane has.
  struct Share {
    KACHEL_DEVICE Share(const Arguments& arguments, int member)
        : first(member / C.lanes * arguments.group_size + member % C.lanes),
          end(lesser(member / C.lanes + 1, arguments.groups) * arguments.group_size) {}

    KACHEL_DEVICE int col(int element) const { return first + element * C.lanes; }
    KACHEL_DEVICE bool has(int element) const { return col(element) < end; }

    int first;
    int end;
  };

  /// Maps a logit to its score.
  struct Score {
    KACHEL_DEVICE Score([[maybe_unused]] const float (&logits)[C.elements], [[maybe_unused]] const Share& share) {
      if constexpr (!C.sigmoid) {
        KACHEL_UNROLL
        for (int e = 0; e < C.elements; ++e) top = share.has(e) ? Maximum{}(top, logits[e]) : top;
        top = reduce_lanes<kTeam>(top, Maximum{});
        float sum = 0;
        KACHEL_UNROLL
        for (int e = 0; e < C.elements; ++e) sum += share.has(e) ? (*this)(logits[e]) : 0;
        factor = fast_reciprocal(reduce_lanes<kTeam>(sum, Plus{}));
      }
    }

    KACHEL_DEVICE float operator()(float logit) const {
      if constexpr (C.sigmoid) return fast_reciprocal(1 + fast_exp2(-logit * kLog2OfE));
      return fast_exp2((logit - top) * kLog2OfE) * factor;
    }

    float top = -kInfinity;
    float factor = 1;
  };

  /// Returns the highest rank below a limit in each `Lanes` lanes.
  template <int Lanes>
  static KACHEL_DEVICE u64 best_below(const Ranks& ranks, u64 limit) {
    u64 best = 0;
    KACHEL_UNROLL
    for (int e = 0; e < C.elements; ++e) best = greater(best, ranks[e] < limit ? ranks[e] : 0);
    if constexpr (Lanes == kLanes && !is_amd(kArch)) {
      const u32 value = arch::largest_in_warp(static_cast<u32>(best >> 32));
      const u32 column = arch::largest_in_warp(best >> 32 == value ? static_cast<u32>(best) : 0);
      return u64{value} << 32 | column;
    } else {
      return reduce_lanes<Lanes>(best, Greater{});
    }
  }

  /// With a bias a group counts by its two best experts, as in DeepSeek-V3, and without by its best, as in V2.
  static KACHEL_DEVICE void keep_top_groups(const Arguments& arguments, Ranks& ranks, int member) {
    const u64 best = best_below<C.lanes>(ranks, ~0ULL);
    float merit = element_of(best).x;
    if constexpr (C.biased) {
      const u64 second = best_below<C.lanes>(ranks, best);
      merit += second == 0 ? 0 : element_of(second).x;
    }
    const auto own = static_cast<u32>(rank_of({.x = merit}) >> 32);
    int ahead = 0;
    KACHEL_UNROLL
    for (int group = 0; group < kTeam / C.lanes; ++group) {
      const auto other = static_cast<u32>(from_lane(static_cast<int>(own), lane_index() - member + group * C.lanes));
      ahead += group < arguments.groups && (other > own || (other == own && group < member / C.lanes)) ? 1 : 0;
    }
    KACHEL_UNROLL
    for (int e = 0; e < C.elements; ++e) ranks[e] = ahead < arguments.top_groups ? ranks[e] : 0;
  }

  /// Gives the i-th member of the team the i-th best expert.
  static KACHEL_DEVICE int choice_for(const Ranks& ranks, int k, int member) {
    u64 last = ~0ULL;
    int chosen = 0;
    KACHEL_NO_UNROLL
    for (int place = 0; place < k; ++place) {
      last = best_below<kTeam>(ranks, last);
      chosen = place == member ? element_of(last).col : chosen;
    }
    return chosen;
  }
};

}  // namespace kachel::detail
