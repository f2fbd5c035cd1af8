// This epilogue puts the whole tile into shared memory, where it can reduce split-K before it writes C.
#pragma once

#include "kachel/gemm/tails.hpp"

namespace kachel::detail {

/// Returns how the threads share the lines of C that they write in one pass. A line runs along C's contiguous axis.
KACHEL_CONSTEXPR Distribution pass_of(const Config& c) {
  if (c.traits.tail != Tail::none) return pass_of_tail(c);
  const Axis along = c_axis(c);
  const Coord tile{c.traits.gated ? c.tile.n / 2 : c.tile.n, c.tile.m};
  const int threads = threads_of(c).consumers;
  const int run = c.traits.c_in_fours ? 4 : 1;
  int across = tile.along(along) / run;
  while (across > threads) across /= 2;
  int lines_at_once = threads / across;
  while (tile.along(other(along)) % lines_at_once != 0) --lines_at_once;
  // Several loads in flight hide the latency of another block's memory, but there must be enough passes to share out.
  const int rounds = tile.along(other(along)) / lines_at_once;
  const int repeats = common_divisor(rounds, lesser(greater(rounds / 8, 1), 8));
  const Distribution line = Distribution{}.repeat(along, run).spread(along, across);
  const Distribution lines = line.spread(other(along), lines_at_once).repeat(along, tile.along(along) / run / across);
  return lines.repeat(other(along), repeats);
}

/// Adds up the k groups of all the blocks that split K, in a fixed order, and writes C with any strides. Function is
/// a Fused or Unfused.
template <Config C, class Function>
class ReducingEpilogue {
 public:
  static constexpr Access kAccess{.vector_bytes = C.traits.c_in_fours ? bits_of(C.c) / 2 : 0,
                                  .vector_axis = c_axis(C),
                                  .guard_rows = C.pad_n,
                                  .guard_cols = C.pad_m,
                                  .buffered = C.unstable.buffers};

  KACHEL_DEVICE ReducingEpilogue(const GemmArguments& arguments, const Scheduler<C>& scheduler, const Role<C>& role)
      : arguments_(arguments), scheduler_(scheduler), role_(role) {}

  /// The sink is any view of the transposed C that has kAccess.
  template <class Sink>
  KACHEL_DEVICE void write(const typename Accumulator<C>::Sums& sums, const Work& work, const Sink& sink) const {
    Terms terms;
    terms.template load<kAlong>(arguments_, work, 0);
    if constexpr (C.traits.tail != Tail::none) {
      write_through_tail(sums, work, terms);
    } else {
      share(sums);
      if (!is_reader()) return;
      KACHEL_UNROLL
      for (int half = 0; half < (kGates ? 1 : kHalves); ++half) write_passes(sink, {arguments_, work, half}, terms);
    }
  }

  KACHEL_DEVICE void finish() const {
    if constexpr (kHasClusters) {
      if (!split()) return;
      done_with_other_blocks();
      wait_until_others_are_done();
    }
  }

 private:
  static constexpr bool kHasClusters = traits_of(C.arch).max_cluster > 1;
  static constexpr int kConsumers = kThreads<C>.consumers;
  static constexpr Axis kAlong = c_axis(C);
  static constexpr Axis kAcross = other(kAlong);
  static constexpr Distribution kPass = pass_of(C);
  static constexpr int kPassLines = kPass.shape().along(kAcross);
  static constexpr int kTileLines = kAcross == Axis::col ? C.tile.m : C.tile.n;
  static constexpr int kReaders = kPass.threads();
  static constexpr int kHalves = C.traits.gated ? 2 : 1;
  static constexpr bool kGates = is_gate(C.traits.activation);

  using Sums = SharedView<Accumulator<C>::kType, sums_layout(C)>;
  /// With a gated weight, this views eight of each slab's sixteen rows.
  using Half = SharedView<Accumulator<C>::kType,
                          kHalves == 1 ? sums_layout(C) : sums_layout(C).unmerge(0, kSlabRows).slice(1, 0, 8).merge(0)>;
  using Pass = Tile<Accumulator<C>::kType, kPass>;
  using Values = Tile<Type::fp32, kPass>;

  struct Terms {
    LineTerms<C, kPass, Axis::row> rows[kHalves];
    LineTerms<C, kPass, Axis::col> cols;

    /// Loads the terms for the pass that starts at line `first` of the tile.
    template <Axis A>
    KACHEL_DEVICE void load(const GemmArguments& arguments, const Work& work, int first) {
      if constexpr (A == Axis::col) {
        cols.load(arguments, work, work.m + first);
      } else {
        KACHEL_UNROLL
        for (int half = 0; half < kHalves; ++half) {
          rows[half].load(arguments, work, half * (arguments.n / 2) + work.n / kHalves + first);
        }
      }
    }
  };

  KACHEL_DEVICE bool split() const { return kHasClusters && scheduler_.splits() > 1; }

  static KACHEL_DEVICE Sums sums_of(int k_group) { return stage_at<Sums, kShared<C>.sums>(k_group); }

  static KACHEL_DEVICE Half half_of(int k_group, int half) { return Half(sums_of(k_group).start + half * 8 * 4); }

  static KACHEL_DEVICE bool is_reader() { return kReaders == kConsumers || thread_index() < kReaders; }

  KACHEL_DEVICE void share(const typename Accumulator<C>::Sums& sums) const {
    sync_shared(kConsumers);  // Nobody reads the stages, or the last tile's sums, after this.
    store_tile(make_window<Accumulator<C>::kDistribution>(sums_of(role_.k_group())), sums);
    if constexpr (kHasClusters) {
      if (split()) sync_cluster();
    }
    if (!split()) sync_shared(kConsumers);
  }

  /// The first pass's loads travel while the sums are shared.
  KACHEL_DEVICE void write_through_tail(const typename Accumulator<C>::Sums& sums, const Work& work,
                                        Terms& terms) const {
    const int lines = is_reader() ? lesser(int{kTileLines}, arguments_.c.array.cols - work.m) : 0;
    int line = scheduler_.split_index() * kPassLines;
    TailOf<C> tail;
    if (line < lines) tail.load(arguments_, work, line);
    share(sums);
    KACHEL_NO_UNROLL
    while (line < lines) {
      terms.template load<kAcross>(arguments_, work, line);
      tail.store(arguments_, work, line, linear_values<C>(arguments_, total(line, 0), terms.rows[0], terms.cols));
      line += scheduler_.splits() * kPassLines;
      if (line < lines) tail.load(arguments_, work, line);
    }
  }

  /// The blocks that split K share the passes round robin.
  template <class Sink>
  KACHEL_DEVICE void write_passes(const Sink& sink, const OutputRegion<C>& region, Terms terms) const {
    const Sink output = region.of(sink);
    const int own_line = place<kPass.thread>(thread_index()).along(kAcross);
    const int end = output.shape().along(kAcross) - region.corner().along(kAcross);
    const int lines = lesser(int{kTileLines}, end);
    KACHEL_NO_UNROLL
    for (int line = scheduler_.split_index() * kPassLines; line + own_line < lines;
         line += scheduler_.splits() * kPassLines) {
      const auto window = make_window<kPass>(output, region.corner() + toward(kAcross, line));
      terms.template load<kAcross>(arguments_, region.work, line);
      if constexpr (C.c == Type::int32) {
        store_tile(window, total(line, 0));
      } else {
        convert_and_store_tile(window, final_values(region, terms, line, window));
      }
    }
  }

  template <class Sink>
  KACHEL_DEVICE Values final_values(const OutputRegion<C>& region, const Terms& terms, int line,
                                    const Window<Sink, kPass>& window) const {
    Tile<C.c, kPass> old;
    if (!C.preshuffle && arguments_.beta != 0) load_tile(old, window);
    Values values = activated<C>([&](int up) KACHEL_INLINE_LAMBDA {
      const int half = region.half + up;
      Values linear = linear_values<C>(arguments_, total(line, half), terms.rows[half], terms.cols);
      // Adding a zero could change the sign of one, which the other epilogue keeps.
      if (!C.preshuffle && arguments_.beta != 0) {
        KACHEL_UNROLL
        for (int e = 0; e < Values::kElements; ++e) linear.words[e] += arguments_.beta * old.get(e);
      }
      return linear;
    });
    if constexpr (Function::kExists) Function::apply(values, window.position, region);
    return values;
  }

  KACHEL_DEVICE Pass total(int line, int half) const {
    const Coord origin = toward(kAcross, line);
    Pass sum;
    if constexpr (kHasClusters) {
      if (split()) {
        for (int other = 0; other < scheduler_.splits(); ++other) {
          add_k_groups(sum, origin, [&](int k_group) KACHEL_INLINE_LAMBDA {
            return half_of(k_group, half).in_block(scheduler_.rank_of(other));
          });
        }
        return sum;
      }
    }
    add_k_groups(sum, origin, [&](int k_group) KACHEL_INLINE_LAMBDA { return half_of(k_group, half); });
    return sum;
  }

  template <class ViewOf>
  static KACHEL_DEVICE void add_k_groups(Pass& sum, Coord origin, const ViewOf& view_of) {
    KACHEL_UNROLL
    for (int k_group = 0; k_group < C.unstable.k_groups; ++k_group) {
      Pass term;
      load_tile(term, make_window<kPass>(view_of(k_group), origin));
      KACHEL_UNROLL
      for (int e = 0; e < Pass::kElements; ++e) sum.words[e] += term.words[e];
    }
  }

  const GemmArguments& arguments_;
  const Scheduler<C>& scheduler_;
  const Role<C>& role_;
};

}  // namespace kachel::detail
