// Shares out the pixels and the channels among the threads, and loads the taps of a thread's window.
#pragma once

#include "kachel/ops/pool/arguments.hpp"
#include "kachel/tile/load_store.hpp"

namespace kachel::detail {

/// A place along the depth, the height and the width.
struct Place {
  int at[3] = {};
};

/// The first channel and the first pixel that a thread has.
struct WindowItem {
  bool exists = false;
  int image = 0;
  int channel = 0;
  int pixel = 0;
};

template <WindowConfig C>
KACHEL_DEVICE WindowItem item_at(const WindowArguments& arguments, i64 index) {
  if (index >= arguments.items) return {};
  const bool is_short = arguments.items >> 31 == 0;
  const auto next_digit = [&](const Divisor& base) KACHEL_INLINE_LAMBDA {
    const i64 rest = is_short ? base.quotient(static_cast<int>(index)) : index / base.value;
    const auto digit = static_cast<u32>(index - rest * base.value);
    index = rest;
    return digit;
  };
  const u32 in_run = next_digit(arguments.neighbours);
  const u32 channel = next_digit(arguments.channel_groups) * C.channels;
  const u32 group = next_digit(arguments.pixel_runs) * arguments.neighbours.value + in_run;
  if (group >= static_cast<u32>(arguments.pixel_groups)) return {};
  return {true, static_cast<int>(index), static_cast<int>(channel), static_cast<int>(group) * C.pixels};
}

/// Calls visit(corner) with the first tap of each patch, in row-major order.
template <WindowConfig C, class Visit>
KACHEL_DEVICE void for_each_patch(const WindowArguments& arguments, const Visit& visit) {
  KACHEL_NO_UNROLL
  for (int depth = 0; depth < (C.deep ? arguments.axes[0].size : 1); ++depth) {
    KACHEL_NO_UNROLL
    for (u32 row = 0; row < static_cast<u32>(C.one_patch ? 1 : arguments.axes[1].size); row += C.rows) {
      KACHEL_NO_UNROLL
      for (u32 col = 0; col < static_cast<u32>(C.one_patch ? 1 : arguments.axes[2].size); col += C.cols) {
        visit(Place{{depth, static_cast<int>(row), static_cast<int>(col)}});
      }
    }
  }
}

/// The window at one pixel, for a thread's channels.
template <WindowConfig C>
class Taps {
 public:
  static constexpr int kInPatch = C.rows * C.cols;
  static constexpr Distribution kChannels = Distribution{}.repeat(Axis::col, C.channels);
  using Values = Tile<C.type, kChannels>;

  KACHEL_DEVICE Taps(const WindowArguments& arguments, const WindowItem& item, int in_run)
      : arguments_(arguments), item_(item) {
    const int pixel = item.pixel + in_run;
    const int row = arguments.axes[2].pixels.quotient(pixel);
    const int plane = C.deep ? arguments.axes[1].pixels.quotient(row) : 0;
    pixel_ = {{plane, row - plane * arguments.axes[1].pixels.value, pixel - row * arguments.axes[2].pixels.value}};
    if constexpr (C.in_strips) pixel_.at[1] *= arguments.strip;
    KACHEL_UNROLL
    for (int axis = kFirstAxis; axis < 3; ++axis) {
      start_.at[axis] = pixel_.at[axis] * arguments.axes[axis].stride - arguments.axes[axis].before;
    }
  }

  KACHEL_DEVICE int pixels_in_strip() const { return lesser(arguments_.strip, arguments_.height - pixel_.at[1]); }

  KACHEL_DEVICE void step_down() {
    ++pixel_.at[1];
    start_.at[1] += arguments_.axes[1].stride;
  }

  /// Returns a patch's `index`-th tap. It may lie beyond the window.
  static KACHEL_DEVICE Place tap_of(const Place& corner, int index) {
    const Coord tap = Coord{corner.at[1], corner.at[2]} + Coord{index / C.cols, index % C.cols};
    return {{corner.at[0], tap.row, tap.col}};
  }

  KACHEL_DEVICE bool has(const Place& tap) const {
    return C.one_patch || (below(tap.at[1], arguments_.axes[1].size) && below(tap.at[2], arguments_.axes[2].size));
  }

  KACHEL_DEVICE bool is_inside(const Place& tap) const {
    bool inside = has(tap);
    KACHEL_UNROLL
    for (int axis = kFirstAxis; axis < 3; ++axis) inside &= coordinate(tap, axis) < extent(axis);
    return inside;
  }

  KACHEL_DEVICE bool is_counted(const Place& tap) const {
    bool counted = has(tap);
    KACHEL_UNROLL
    for (int axis = kFirstAxis; axis < 3; ++axis) {
      const WindowAxis& along = arguments_.axes[axis];
      counted &= coordinate(tap, axis) - static_cast<u32>(along.first_counted) < static_cast<u32>(along.counted);
    }
    return counted;
  }

  /// Counts through the spatial dimensions of x in row-major order.
  KACHEL_DEVICE u32 index_of(const Place& tap) const {
    return ((C.deep ? coordinate(tap, 0) : 0) * extent(1) + coordinate(tap, 1)) * extent(2) + coordinate(tap, 2);
  }

  /// Gives zeros outside x.
  KACHEL_DEVICE Values load(const Place& tap) const {
    const Images& x = arguments_.x;
    u64 offset = 0;
    KACHEL_UNROLL
    for (int axis = kFirstAxis; axis < 3; ++axis) {
      const u64 step =
          axis == 2 && C.dense_rows ? bytes_for<C.type>(1) : times(arguments_.axes[axis].dilation, x, axis);
      offset += static_cast<u32>(tap.at[axis]) * step;
    }
    return loaded<kChannels>(channels_at<C.type>(x, address_in(x, start_) + offset, is_inside(tap)));
  }

  /// Returns the address of the thread's first channel at its pixel.
  KACHEL_DEVICE u64 result_in(const Images& images) const { return address_in(images, pixel_); }

  template <Type T>
  static KACHEL_DEVICE auto channels_at(const Images& images, u64 address, bool exists = true) {
    constexpr Access kAccess{.vector_bytes = C.vectors ? lesser(bytes_for<T>(int{C.channels}), 16) : 0,
                             .guard_cols = false};
    const i64 stride = images.channel_stride / bytes_for<T>(1);
    return make_window<kChannels>(GlobalView<T, kAccess>({bit_cast<char*>(address), exists, C.channels, 0, stride}), {},
                                  0);
  }

 private:
  static constexpr int kFirstAxis = C.deep ? 0 : 1;

  /// Addresses have no sign, as they may wrap around in the padding.
  static KACHEL_DEVICE u64 times(i64 count, const Images& images, int axis) {
    return static_cast<u64>(count) * static_cast<u64>(images.strides[axis]);
  }

  KACHEL_DEVICE u64 address_in(const Images& images, const Place& place) const {
    u64 address =
        bit_cast<u64>(images.data) + item_.image * images.image_stride + item_.channel * images.channel_stride;
    KACHEL_UNROLL
    for (int axis = kFirstAxis; axis < 3; ++axis) address += times(place.at[axis], images, axis);
    return address;
  }

  KACHEL_DEVICE u32 extent(int axis) const { return static_cast<u32>(arguments_.axes[axis].extent); }

  /// One before the start of x wraps around to beyond its end.
  KACHEL_DEVICE u32 coordinate(const Place& tap, int axis) const {
    return static_cast<u32>(start_.at[axis]) +
           static_cast<u32>(tap.at[axis]) * static_cast<u32>(arguments_.axes[axis].dilation);
  }

  const WindowArguments& arguments_;
  WindowItem item_;
  Place pixel_;
  Place start_;
};

}  // namespace kachel::detail
