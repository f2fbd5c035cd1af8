// What the kernels of pool and im2col are compiled for, and what they learn at run time. They see every array as
// [images, channels, depth, height, width]. A *pixel* is a place of the window, and a *tap* a place in it.
#pragma once

#include "kachel/core/descriptor.hpp"
#include "kachel/core/number.hpp"

namespace kachel::detail {

enum class WindowOp : u8 { max, mean, sum, absmax, im2col };

struct WindowConfig {
  WindowOp op = WindowOp::max;
  Type type = Type::bf16;
  bool indices = false;
  bool deep = false;        ///< Otherwise the depth is one pixel of one tap, without padding.
  bool vectors = false;     ///< A thread's channels are one aligned vector in x, and in the results of pool.
  bool dense_rows = false;  ///< Neighbouring taps of a row are neighbours in memory.
  bool in_strips = false;   ///< A thread of pool may take a *strip* of pixels in turn, each below the last.
  u8 channels = 1;          ///< A thread has so many channels.
  u8 pixels = 1;            ///< A thread of im2col has so many pixels, which are one aligned vector of the result.
  u8 rows = 1;              ///< A thread loads a *patch* of so many rows and columns of taps at once.
  u8 cols = 1;
  bool one_patch = false;  ///< That is all of the window's height and width.
  u8 strip = 0;            ///< It pins WindowArguments::strip. With 0 the call's sizes decide.
  int threads = 128;
};

struct WindowAxis {
  int extent = 1;
  int size = 1;
  int stride = 1;
  int dilation = 1;
  int before = 0;
  int first_counted = 0;  ///< A mean counts the taps that lie in `counted` coordinates from this one on.
  int counted = 1;
  Divisor pixels = {};  ///< Along the height it counts strips.
};

/// Its strides count bytes.
struct Images {
  char* data = nullptr;
  i64 image_stride = 0;
  i64 channel_stride = 0;
  i64 strides[3] = {};
};

struct WindowArguments {
  Images x = {};
  Images out = {};
  Images indices = {};
  i64 tap_stride = 0;       ///< In the result of im2col, so many bytes lie between the taps of a channel.
  i64 items = 0;            ///< These three digits, and then the image, number so many threads.
  Divisor neighbours = {};  ///< So many threads in a row have neighbouring pixels.
  Divisor channel_groups = {};
  Divisor pixel_runs = {};
  int pixel_groups = 0;  ///< The last run of neighbours may reach beyond these.
  int strip = 1;         ///< A strip has so many pixels.
  int height = 1;        ///< The result has so many rows of pixels.
  WindowAxis axes[3] = {};
};

}  // namespace kachel::detail
