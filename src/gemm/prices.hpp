// The cost model's constants, in cycles of an SM's peak clock unless they are a share or a rate. bench/fit.py fits them
// to times on an H100, with overlapped launches. They are what ranks the candidates best, and only roughly physical.
#pragma once

namespace kachel::detail {

struct LoopPrices {
  double tensor_cores;    ///< a product's time over that at their peak
  double issue;           ///< a fragment's, of one of an SM's schedulers
  double issue_widening;  ///< and for each instruction that widens it
  double alone;           ///< the same two for a warp that has a scheduler to itself
  double alone_widening;
  double step;
  double load_latency;
  double block_start;
  /// A launch that fills over half the slots gets those that the last one frees first, and so fills some SMs up.
  double crowding;
  double memory_rate;  ///< over the peak. It makes up for what the soft maximum adds, too
};

struct Prices {
  LoopPrices warp;
  LoopPrices specialised;
  double partial_sum;   ///< for adding one register of each lane of a warp
  double column_scale;  ///< more, where the activations' scales go with the columns
  double wait_for_sum;  ///< the share of a partial sum's time that its warp stands still
  double wait_for_deferred_sum;
  double shared_bytes_per_cycle;
  double narrow_bytes_per_cycle;  ///< of an SM's loads
  double launch;
  double multicast_set_up;
  double expert_search;
  double empty_line;
  double stored_element;   ///< of a tile that leaves by TMA
  double reduced_element;  ///< or otherwise, for each k group
  double split;            ///< in a cluster
  double split_part;
  double split_element;
  double second_launch;  ///< of stream-K
  double part_element;
  double misses_out_of_step;  ///< blocks at different places along K find little of each other's data in the L2
  double crossing;            ///< a byte between the L2's halves, over one from memory
  double fewest_sms;          ///< the share of them that can take all the memory's bytes
  double busiest_sm;          ///< its weight: idle SMs give the others some of their power and bandwidth
  double sharpness_in_sm;
  double sharpness_against_memory;
};

inline constexpr Prices kPrices{
    .warp =
        {
            .tensor_cores = 1.86,
            .issue = 6.16,
            .issue_widening = 0.667,
            .alone = 0.417,
            .alone_widening = 1.74,
            .step = 522,
            .load_latency = 1080,
            .block_start = 2220,
            .crowding = 0.586,
            .memory_rate = 1.01,
        },
    .specialised =
        {
            .tensor_cores = 1.04,
            .issue = 10.3,
            .issue_widening = 1.56,
            .alone = 19.9,
            .alone_widening = 1.62,
            .step = 103,
            .load_latency = 1390,
            .block_start = 1910,
            .crowding = 0.374,
            .memory_rate = 1.04,
        },
    .partial_sum = 2.05,
    .column_scale = 1.54,
    .wait_for_sum = 0.666,
    .wait_for_deferred_sum = 0.1,
    .shared_bytes_per_cycle = 242,
    .narrow_bytes_per_cycle = 110,
    .launch = 1560,
    .multicast_set_up = 1950,
    .expert_search = 6650,
    .empty_line = 3.05,
    .stored_element = 0.164,
    .reduced_element = 0.223,
    .split = 786,
    .split_part = 393,
    .split_element = 0.00544,
    .second_launch = 7280,
    .part_element = 0.095,
    .misses_out_of_step = 0.328,
    .crossing = 0.623,
    .fewest_sms = 0.656,
    .busiest_sm = 0.626,
    .sharpness_in_sm = 2.51,
    .sharpness_against_memory = 2.08,
};

}  // namespace kachel::detail
