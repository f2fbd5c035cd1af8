// What TMA's im2col mode needs beside a tensor map. It shows channels-last images as a matrix of *patches*, with a row
// for each window, and a column for each tap and channel. Every list here has the fastest dimension first.
#pragma once

#include "kachel/core/descriptor.hpp"

namespace kachel::detail {

inline constexpr int kMaxImageDims = 3;

struct Im2colAxis {
  Divisor windows = {};
  Divisor taps = {};
  int first = 0;  ///< The first window starts at this coordinate.
  int stride = 1;
  int dilation = 1;
};

struct Im2colGeometry {
  Im2colAxis axes[kMaxImageDims] = {};
  Divisor pitch = {};  ///< A tap has this many columns, which are whole panels.
  int channels = 0;    ///< This counts those of all groups.
  int group_channels = 0;
};

/// A copy starts at a channel of a window's first pixel, and adds the offsets to each window that it goes through.
template <int Dims>
struct PixelCorner {
  int at[Dims + 2] = {};
  u16 offsets[Dims] = {};
};

template <int Dims>
KACHEL_CONSTEXPR PixelCorner<Dims> corner_of_patches(const Im2colGeometry& geometry, int group, Coord where) {
  PixelCorner<Dims> corner;
  int window = where.row;
  int tap = geometry.pitch.quotient(where.col);
  const int channel = group * geometry.group_channels + (where.col - tap * geometry.pitch.value);
  KACHEL_UNROLL
  for (int dim = 0; dim < Dims; ++dim) {
    const Im2colAxis& axis = geometry.axes[dim];
    const int further_windows = axis.windows.quotient(window);
    const int further_taps = axis.taps.quotient(tap);
    corner.at[1 + dim] = axis.first + (window - further_windows * axis.windows.value) * axis.stride;
    corner.offsets[dim] = static_cast<u16>((tap - further_taps * axis.taps.value) * axis.dilation);
    window = further_windows;
    tap = further_taps;
  }
  corner.at[0] = tap > 0 ? geometry.channels : channel;  // Columns past the last tap read as zeros.
  corner.at[Dims + 1] = window;
  return corner;
}

}  // namespace kachel::detail
