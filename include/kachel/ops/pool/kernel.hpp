// Pooling and im2col. A thread has a few channels of a window, and neighbouring windows share their taps in the L1.
#pragma once

#include "kachel/ops/pool/taps.hpp"
#include "kachel/tile/arithmetic.hpp"
#include "kachel/tile/sync.hpp"

namespace kachel::detail {

/// Reduces the taps of one window. A NaN is passed on.
template <WindowConfig C>
class Pooler {
 public:
  KACHEL_DEVICE explicit Pooler(const Taps<C>& taps) : taps_(taps) {
    fill_tile(totals_, C.op == WindowOp::max ? -kInfinity : 0);
    KACHEL_UNROLL
    for (int e = 0; e < C.channels; ++e) indices_.set_code(e, ~0U);
  }

  KACHEL_DEVICE void add(const Place& tap, const typename Taps<C>::Values& values) {
    if constexpr (C.op == WindowOp::mean) count_ += taps_.is_counted(tap) ? 1 : 0;
    if constexpr (kInPairs) {
      add_pairs(taps_.is_inside(tap), values);
    } else {
      add_each(tap, values);
    }
  }

  KACHEL_DEVICE void store(const WindowArguments& arguments) {
    const float factor = C.op == WindowOp::mean ? 1 / static_cast<float>(count_) : 1;
    typename Taps<C>::Values results;
    if constexpr (kInPairs) {
      results = totals_;
    } else {
      map_tile(results, [=](float total) KACHEL_INLINE_LAMBDA { return total * factor; }, totals_);
    }
    store_in(arguments.out, results);
    if constexpr (C.indices) store_in(arguments.indices, indices_);
  }

 private:
  /// One instruction then takes the maxima of two channels, with no conversion.
  static constexpr bool kInPairs =
      !is_amd(kArch) && C.op == WindowOp::max && !C.indices && is_half(C.type) && C.channels % 2 == 0;

  KACHEL_DEVICE void add_pairs(bool is_inside, const typename Taps<C>::Values& values) {
    KACHEL_UNROLL
    for (int i = 0; i < C.channels / 2; ++i) {
      if (is_inside) totals_.words[i] = arch::max_or_nan_pairs<C.type>(totals_.words[i], values.words[i]);
    }
  }

  KACHEL_DEVICE void add_each(const Place& tap, const typename Taps<C>::Values& values) {
    const bool is_inside = taps_.is_inside(tap);
    KACHEL_UNROLL
    for (int e = 0; e < C.channels; ++e) {
      const float value = C.op == WindowOp::absmax ? absolute(values.get(e)) : values.get(e);
      const float total = totals_.get(e);
      if constexpr (C.op == WindowOp::mean || C.op == WindowOp::sum) {
        totals_.set(e, total + value);
      } else if constexpr (C.indices) {
        // As in PyTorch, the first of equal numbers wins, and the last NaN.
        const bool wins = is_inside & (!has_any_ | (value > total) | !(value <= kInfinity));
        totals_.set(e, wins ? value : total);
        indices_.set_code(e, wins ? taps_.index_of(tap) : indices_.code(e));
      } else {
        totals_.set(e, is_inside ? arch::max_or_nan(total, value) : total);
      }
    }
    has_any_ |= is_inside;
  }

  template <Type T, Distribution D>
  KACHEL_DEVICE void store_in(const Images& images, const Tile<T, D>& tile) const {
    store_tile(Taps<C>::template channels_at<T>(images, taps_.result_in(images)), tile);
  }

  const Taps<C>& taps_;
  Tile<kInPairs ? Type{C.type} : Type::fp32, Taps<C>::kChannels> totals_;
  Tile<Type::int32, Taps<C>::kChannels> indices_;
  int count_ = 0;
  bool has_any_ = false;
};

/// Pixels counts a thread's pixels from 0.
template <WindowConfig C, int... Pixels>
struct WindowKernel {
  using Arguments = WindowArguments;
  static constexpr int kThreads = C.threads;
  /// Given more registers, the compiler spends them on all that a strip's pixels share.
  static constexpr int kBlocksPerSm =
      (C.in_strips && C.vectors && C.one_patch && C.rows * C.cols <= 9 && !C.deep && !is_amd(kArch) ? 896 : 512) /
      C.threads;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    const WindowItem item = item_at<C>(arguments, static_cast<i64>(block_index()) * kThreads + thread_index());
    Taps<C> windows[]{{arguments, item, Pixels}...};
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (!item.exists) return;
    if constexpr (C.op == WindowOp::im2col) {
      for_each_tap(arguments, windows, [&](const Place& tap, const Values* values) KACHEL_INLINE_LAMBDA {
        if (windows[0].has(tap)) store_tap(arguments, windows[0].result_in(arguments.out), tap, values);
      });
    } else {
      KACHEL_NO_UNROLL
      for (int left = windows[0].pixels_in_strip();; windows[0].step_down()) {
        Pooler<C> pooler(windows[0]);
        for_each_tap(arguments, windows,
                     [&](const Place& tap, const Values* values) KACHEL_INLINE_LAMBDA { pooler.add(tap, values[0]); });
        pooler.store(arguments);
        if (!C.in_strips || --left == 0) return;
      }
    }
  }

 private:
  using Values = typename Taps<C>::Values;

  /// Calls visit(tap, its values in each window). All of a patch's loads are in flight before the first is waited for.
  template <class Visit>
  static KACHEL_DEVICE void for_each_tap(const Arguments& arguments, const Taps<C>* windows, const Visit& visit) {
    for_each_patch<C>(arguments, [&](const Place& corner) KACHEL_INLINE_LAMBDA {
      Values patch[Taps<C>::kInPatch][C.pixels];
      KACHEL_UNROLL
      for (int i = 0; i < Taps<C>::kInPatch; ++i)
        ((patch[i][Pixels] = windows[Pixels].load(Taps<C>::tap_of(corner, i))), ...);
      KACHEL_UNROLL
      for (int i = 0; i < Taps<C>::kInPatch; ++i) visit(Taps<C>::tap_of(corner, i), patch[i]);
    });
  }

  static KACHEL_DEVICE void store_tap(const Arguments& arguments, u64 first, const Place& tap, const Values* values) {
    constexpr Distribution kRun = Distribution{}.repeat(Axis::col, C.pixels);
    using Sink = GlobalView<C.type, Access{.vector_bytes = bytes_for<C.type>(C.pixels)}>;
    const int row = (tap.at[0] * arguments.axes[1].size + tap.at[1]) * arguments.axes[2].size + tap.at[2];
    KACHEL_UNROLL
    for (int channel = 0; channel < C.channels; ++channel) {
      Tile<C.type, kRun> run;
      (run.set_code(Pixels, values[Pixels].code(channel)), ...);
      char* const address =
          bit_cast<char*>(first) + row * arguments.tap_stride + channel * arguments.out.channel_stride;
      store_tile(make_window<kRun>(Sink({address, 1, C.pixels}), {}, 0), run);
    }
  }
};

}  // namespace kachel::detail
