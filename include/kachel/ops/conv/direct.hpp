// Depthwise convolution, and that of groups too small for a matrix instruction, by plain multiply-adds. A thread widens
// each pixel of its strip once, and uses it for all the taps of a chunk.
#pragma once

#include "kachel/ops/conv/arguments.hpp"
#include "kachel/pipeline/feed.hpp"
#include "kachel/tile/activation.hpp"
#include "kachel/tile/any_float.hpp"
#include "kachel/tile/arithmetic.hpp"

namespace kachel::detail {

/// Takes the fastest digit off a number.
KACHEL_DEVICE int take_digit(int& number, const Divisor& base) {
  const int rest = base.quotient(number);
  const int digit = number - rest * base.value;
  number = rest;
  return digit;
}

/// Neighbouring threads have neighbouring vectors, and then the same vector of the next item.
struct DirectThread {
  KACHEL_DEVICE explicit DirectThread(const DirectArguments& a) {
    // The thread's number in the grid could take over 31 bits.
    int blocks = block_index();
    int threads = take_digit(blocks, a.vectors) * DirectArguments::kThreads + thread_index();
    vector = take_digit(threads, a.vectors);
    item = static_cast<int>(static_cast<u32>(blocks) * DirectArguments::kThreads + threads);
  }

  int vector;
  int item;
};

/// Strips follow each other down the lines first, as those share most of their pixels.
template <DirectConfig C>
class Strip {
 public:
  static constexpr Distribution kVector = Distribution{}.repeat(Axis::col, C.vector);
  using Values = Tile<Type::fp32, kVector>;
  using Floats = GlobalView<Type::fp32, Access{lesser(4 * C.vector, 16)}>;

  KACHEL_DEVICE Strip(const DirectArguments& a, int index, int channel) : a_(a), channel_(channel) {
    windows_[0] = take_digit(index, a.outer[0].windows);
    first_ = take_digit(index, a.line.windows) * C.strip;
    windows_[1] = take_digit(index, a.outer[1].windows);
    windows_[2] = index;
  }

  /// Returns how many of its windows exist, or more.
  KACHEL_DEVICE int windows() const { return a_.y.rows - first_; }

  /// It starts at the strip's first window.
  KACHEL_DEVICE auto window_on_y() const {
    StridedArray line = a_.y;
    KACHEL_UNROLL
    for (int i = 0; i < kAxes; ++i) line = in_batch<C.type>(line, a_.outer[i].y_step, windows_[i]);
    return make_window<kVector>(Line(line), {first_, channel_}, 0);
  }

  /// Calls use(window, tap, pixel) for each of the strip's windows and each of the chunk's taps.
  template <class Use>
  KACHEL_DEVICE void for_each_product(int chunk, const Use& use) const {
    auto window = window_on_x(chunk);
    Tile<C.type, kVector> pixels[C.pixels_of_a_chunk()];
    KACHEL_UNROLL
    for (int i = 0; i < C.pixels_of_a_chunk(); ++i) {
      load_tile(pixels[i], window);
      window.move({a_.unit, 0});
    }
    KACHEL_UNROLL
    for (int i = 0; i < C.pixels_of_a_chunk(); ++i) {
      Values pixel;
      convert_tile(pixel, pixels[i]);
      KACHEL_UNROLL
      for (int tap = 0; tap < C.taps; ++tap) {
        const int start = i - tap * C.dilation;
        if (start >= 0 && start % C.stride == 0 && start / C.stride < C.strip) use(start / C.stride, tap, pixel);
      }
    }
  }

  /// Returns the value of the pixel that belongs to an input of an element's group.
  static KACHEL_DEVICE float in_group(const Values& pixel, int element, int input) {
    return pixel.get(element / C.group * C.group + input);
  }

 private:
  static constexpr int kAxes = DirectArguments::kOuterAxes;
  using Line = GlobalView<C.type, Access{C.aligned ? lesser(C.vector * bits_of(C.type) / 8, 16) : 0}>;

  /// A line in the padding has no pixels.
  KACHEL_DEVICE auto window_on_x(int chunk) const {
    const int first_tap = take_digit(chunk, a_.line.taps) * C.taps;
    StridedArray line = a_.x;
    KACHEL_UNROLL
    for (int i = 0; i < kAxes; ++i) {
      const DirectAxis& axis = a_.outer[i];
      const int tap = i == 0 ? take_digit(chunk, axis.taps) : i == 1 ? chunk : 0;
      const int coordinate = axis.first + windows_[i] * axis.stride + tap * axis.dilation;
      line = in_batch<C.type>(line, axis.x_step, coordinate);
      if (!below(coordinate, axis.extent)) line.rows = 0;
    }
    const int pixel = a_.line.first + first_ * a_.line.stride + first_tap * a_.line.dilation;
    return make_window<kVector>(Line(line), {pixel, channel_}, 0);
  }

  const DirectArguments& a_;
  int channel_;
  int first_;
  int windows_[kAxes];
};

template <DirectConfig C>
struct DirectConvKernel {
  using Arguments = DirectArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = is_amd(kArch) ? 1 : 3;

  static KACHEL_DEVICE void run(const Arguments& a) {
    const DirectThread own(a);
    follow_previous_kernel();
    if (!below(own.item, a.strips)) return;
    const int channel = own.vector * C.vector;
    const Strip<C> strip(a, own.item, channel);
    auto filters = make_window<kVector>(typename Strip<C>::Floats(a.filters), {0, channel}, 0);
    Values sums[C.strip];
    KACHEL_NO_UNROLL
    for (int chunk = 0; chunk < a.chunks.value; ++chunk) {
      Values weights[C.taps * C.group];
      KACHEL_UNROLL
      for (Values& row : weights) {
        load_tile(row, filters);
        filters.move({1, 0});
      }
      strip.for_each_product(chunk, [&](int window, int tap, const Values& pixel) KACHEL_INLINE_LAMBDA {
        KACHEL_UNROLL
        for (int input = 0; input < C.group; ++input)
          add_products(sums[window], weights[tap * C.group + input], pixel, input);
      });
    }
    store(a, strip, sums, channel);
  }

  /// Adds each factor times one input of its group.
  template <class Vector>
  static KACHEL_DEVICE void add_products(Vector& sums, const Vector& factors, const Vector& pixel, int input) {
    KACHEL_UNROLL
    for (int e = 0; e < C.vector; ++e)
      sums.set(e, multiply_add(factors.get(e), Strip<C>::in_group(pixel, e, input), sums.get(e)));
  }

 private:
  static constexpr Distribution kVector = Strip<C>::kVector;
  using Values = typename Strip<C>::Values;

  static KACHEL_DEVICE void store(const Arguments& a, const Strip<C>& strip, Values (&sums)[C.strip], int channel) {
    Values bias;
    load_floats(bias, a.bias, {0, channel}, 0);
    auto out = strip.window_on_y();
    KACHEL_UNROLL
    for (Values& each : sums) {
      map_tile(
          each, [](float sum, float more) KACHEL_INLINE_LAMBDA { return activate<C.activation>(sum + more); }, each,
          bias);
      convert_and_store_tile(out, each);
      out.move({1, 0});
    }
  }
};

/// A thread sums one chunk's taps over one *part* of the strips. A reduction then adds up the parts in a fixed order.
template <DirectConfig C>
struct DirectWeightGradientKernel {
  using Arguments = DirectArguments;
  static constexpr int kThreads = Arguments::kThreads;
  static constexpr int kBlocksPerSm = is_amd(kArch) ? 1 : 3;

  static KACHEL_DEVICE void run(const Arguments& a) {
    const DirectThread own(a);
    follow_previous_kernel();
    if (!below(own.item, a.filters.rows / kRows)) return;
    const int channel = own.vector * C.vector;
    int part = own.item;
    const int chunk = take_digit(part, a.chunks);
    const int first = part * a.strips_of_a_part;
    Values sums[kRows];
    KACHEL_NO_UNROLL
    for (int i = 0; i < lesser(a.strips_of_a_part, a.strips - first); ++i) {
      const Strip<C> strip(a, first + i, channel);
      strip.windows() >= C.strip ? add_strip<true>(sums, strip, chunk) : add_strip<false>(sums, strip, chunk);
    }
    const typename Strip<C>::Floats parts(a.filters);
    KACHEL_UNROLL
    for (int row = 0; row < kRows; ++row)
      store_tile(make_window<kVector>(parts, {own.item * kRows + row, channel}, 0), sums[row]);
  }

 private:
  static constexpr int kRows = C.taps * C.group;
  static constexpr Distribution kVector = Strip<C>::kVector;
  using Values = typename Strip<C>::Values;

  /// A window that does not exist must not even add zeros, as its pixels may be infinite.
  template <bool IsWhole>
  static KACHEL_DEVICE void add_strip(Values (&sums)[kRows], const Strip<C>& strip, int chunk) {
    Values gradients[C.strip];
    auto from = strip.window_on_y();
    KACHEL_UNROLL
    for (Values& each : gradients) {
      load_and_convert_tile(each, from);
      from.move({1, 0});
    }
    strip.for_each_product(chunk, [&](int window, int tap, const Values& pixel) KACHEL_INLINE_LAMBDA {
      if (!IsWhole && window >= strip.windows()) return;
      KACHEL_UNROLL
      for (int input = 0; input < C.group; ++input)
        DirectConvKernel<C>::add_products(sums[tap * C.group + input], gradients[window], pixel, input);
    });
  }
};

}  // namespace kachel::detail
