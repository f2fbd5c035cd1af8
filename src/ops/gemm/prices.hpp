// The cost model's constants are in cycles of an SM's peak clock, unless they are a share or a rate. bench/fit.py fits
// them to times on an H100, with programmatic dependent launch. They are what ranks the candidates best, and only
// roughly physical.
#pragma once

namespace kachel::detail {

struct LoopPrices {
  double tensor_cores;    ///< A product takes this many times as long as at the tensor cores' peak.
  double issue;           ///< A fragment occupies one of an SM's schedulers this long.
  double issue_widening;  ///< Each instruction that widens the fragment adds this.
  double alone;           ///< This and the next are the same for a warp that has a scheduler to itself.
  double alone_widening;
  double step;
  double load_latency;
  double block_start;
  /// A launch that fills over half the slots gets those that the last one frees first, and so fills some SMs up.
  double crowding;
  double memory_rate;  ///< This is a share of the peak bandwidth. It also makes up for what the soft maximum adds.
};

struct Prices {
  LoopPrices warp;
  LoopPrices specialised;
  double partial_sum;   ///< A warp takes this long to add one register of each lane.
  double column_scale;  ///< This comes on top where the activations' scales go with the columns.
  double wait_for_sum;  ///< A warp stalls for this share of a partial sum's time.
  double wait_for_deferred_sum;
  double exposed_widening;  ///< A narrow tile of 4-bit weights takes this share longer if nothing hides its widening.
  double shared_bytes_per_cycle;
  double narrow_bytes_per_cycle;  ///< This limits an SM's narrow loads.
  double loaded_bytes_per_cycle;  ///< This limits an SM's loads of a packed product,
  double split_bytes_per_cycle;   ///< and this those that its neighbours do not share, as under split-K.
  double line;                    ///< An SM takes this long to request a line,
  double straddling_line;         ///< and this much longer for one that lies in two of the L2's.
  double gathered_step;           ///< Threads that follow a descriptor take this long for a step,
  double gathered_copy;  ///< and this long for each of a thread's copies. Only producers hide those of another block.
  double ill_fitting;    ///< A decoding step's product takes this share longer if it fills too many slots, or too few.
  double launch;
  double multicast_set_up;
  double unpacked_multicast_set_up;
  double expert_search;
  double empty_line;
  double stored_element;   ///< The buffered epilogue takes this long for an element.
  double stored_twice;     ///< It takes this long for one that two pieces have.
  double single_buffer;    ///< With a single store buffer it takes longer by this share.
  double reduced_element;  ///< The reducing epilogue takes this long for an element of each k group.
  double split;            ///< Split-K in a cluster costs this, and the next two for each split and element.
  double split_part;
  double split_element;
  double second_launch;  ///< Stream-K costs this, and the next for each element of a partial tile.
  double part_element;
  double part_byte;           ///< Where every tile is split, each of their bytes adds this.
  double finishing_splits;    ///< There, an unpacked product pays this for the second launch.
  double misses_in_splits;    ///< Its clusters that split K miss this share of what others have loaded.
  double misses_out_of_step;  ///< Blocks at different places along K find little of each other's data in the L2.
  double crossing;            ///< A byte between the L2's halves costs this share of one from memory.
  double fewest_sms;          ///< This share of the SMs can saturate the memory.
  double busiest_sm;          ///< The busiest SM has this weight, as idle SMs give it some power and bandwidth.
  double sharpness_in_sm;
  double sharpness_against_memory;
};

inline constexpr Prices kPrices{
    .warp =
        {
            .tensor_cores = 2.27,
            .issue = 5.18,
            .issue_widening = 0.829,
            .alone = 0.398,
            .alone_widening = 0.953,
            .step = 562,
            .load_latency = 1100,
            .block_start = 2040,
            .crowding = 0.622,
            .memory_rate = 1.02,
        },
    .specialised =
        {
            .tensor_cores = 1.07,
            .issue = 19.6,
            .issue_widening = 1.27,
            .alone = 3.26,
            .alone_widening = 2.14,
            .step = 214,
            .load_latency = 1270,
            .block_start = 873,
            .crowding = 0.371,
            .memory_rate = 1.04,
        },
    .partial_sum = 0.785,
    .column_scale = 1.35,
    .wait_for_sum = 0.717,
    .wait_for_deferred_sum = 0.158,
    .exposed_widening = 0.12,
    .shared_bytes_per_cycle = 368,
    .narrow_bytes_per_cycle = 110,
    .loaded_bytes_per_cycle = 46,
    .split_bytes_per_cycle = 35,
    .line = 2.25,
    .straddling_line = 3.8,
    .gathered_step = 1400,
    .gathered_copy = 15,
    .ill_fitting = 0.15,
    .launch = 2040,
    .multicast_set_up = 5520,
    .unpacked_multicast_set_up = 600,
    .expert_search = 3840,
    .empty_line = 0.941,
    .stored_element = 0.0948,
    .stored_twice = 0.119,
    .single_buffer = 0.227,
    .reduced_element = 0.188,
    .split = 605,
    .split_part = 545,
    .split_element = 0.00566,
    .second_launch = 8010,
    .part_element = 0.0866,
    .part_byte = 0.000397,
    .finishing_splits = 2720,
    .misses_in_splits = 0.164,
    .misses_out_of_step = 0.342,
    .crossing = 0.648,
    .fewest_sms = 0.594,
    .busiest_sm = 0.736,
    .sharpness_in_sm = 2.5,
    .sharpness_against_memory = 2.21,
};

}  // namespace kachel::detail
