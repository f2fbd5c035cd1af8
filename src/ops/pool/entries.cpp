// The entries of pool and im2col.
#include "kachel/host/pool.hpp"
#include "ops/pool/launch.hpp"
#include "ops/row/reduce.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {

KACHEL_VALUE_NAMES(Pooling, "max", "mean", "sum", "absmax")

namespace {

/// What the reference sees at one tap of one window.
struct Tap {
  Tap(const Array& x, const Slides& slides, Extents place, const Extents& window, std::int64_t number) {
    const Extents tap = index_at(each_of(slides, &Slide::size), number);
    for (std::size_t dim = 0; dim < slides.size(); ++dim) {
      const Slide& slide = slides[dim];
      place.push_back(slide.coordinate(window[dim], tap[dim]));
      is_inside = is_inside && place.back() >= 0 && place.back() < slide.extent;
      overhangs = overhangs || place.back() >= slide.extent + slide.after;
      index = index * static_cast<double>(slide.extent) + static_cast<double>(place.back());
    }
    value = is_inside ? element_at(x, place) : 0;
  }

  bool is_inside = true;
  bool overhangs = false;
  double index = 0;
  double value = 0;
};

/// Draws the window and x. A large sample is a layer of a network for images.
Array sample_windows(Sampler& draw, Sliding& call, Type type, std::int64_t most_images) {
  Extents shape{draw.extent({2, most_images / 4, most_images}), draw.extent({20, 64, 128, 8})};
  const std::int64_t dims = draw.is_large() ? 2 : draw.pick({1, 2, 2, 3});
  call.padding = call.dilation = {};
  for (std::int64_t dim = 0; dim < dims; ++dim) {
    call.size.push_back(draw.is_large() ? 3 : draw.between(1, dims == 1 ? 20 : 4));
    call.stride.push_back(draw.is_large() && dim > 0 ? call.stride[0] : draw.between(1, draw.is_large() ? 2 : 3));
    call.dilation.push_back(!draw.is_large() && draw.one_in(4) ? 2 : 1);
    call.padding.push_back(draw.is_large() ? 1 : draw.between(0, 2));
    call.padding_after.push_back(draw.is_large() ? 1 : draw.between(0, 2));
    shape.push_back(draw.extent({dims == 1 ? 40 : 6, 56, 112, 4}) + (call.size.back() - 1) * call.dilation.back() + 1);
  }
  Array x = Sampler::array(type, shape);
  if (draw.one_in(2)) x.strides = strides_in_order(shape, channels_last_order(shape.size()));
  return x;
}

struct Pool : Sliding {
  Array x;
  Pooling reduction = Pooling::max;
  bool count_include_pad = true;
  bool return_indices = false;
  Array out = {};
  Array indices = {};

  static constexpr std::string_view kName = "pool";

  static Parameters parameters() {
    return between(
        {input("x", &Pool::x), value("reduction", &Pool::reduction)},
        {value("ceil_mode", &Pool::ceil_mode), value("count_include_pad", &Pool::count_include_pad),
         value("return_indices", &Pool::return_indices), output("out", &Pool::out), result("indices", &Pool::indices)});
  }

  bool adds() const { return reduction == Pooling::mean || reduction == Pooling::sum; }

  void check(Results& results) {
    check_float(x.name, x.type);
    if (return_indices && adds()) throw BadCall("return_indices is set, but a mean or a sum has none. Leave it out");
    const Sizes shape = check_windows(results, x);
    results.define(out, x.type, shape, order_like(x));
    results.define(indices, Type::int32, return_indices ? shape : Sizes{0}, return_indices ? order_like(x) : Extents{});
  }

  void launch(Launcher& launcher) const {
    const Slides slides = slides_over(x);
    const auto is_whole = [](const Slide& s) {
      return s.size == s.extent && s.dilation == 1 && s.before + s.after == 0;
    };
    // One window on all of a channel would leave a thread with all the work, and its loads apart from its neighbours'.
    if (std::ranges::all_of(slides, is_whole) && !return_indices && reduction != Pooling::absmax &&
        launcher.constraints().empty() && x.shape[0] * x.shape[1] <= kLargestDimension) {
      const RowOp op = !adds() ? RowOp::max : reduction == Pooling::mean ? RowOp::mean : RowOp::sum;
      return launch_reduction(op, x, DimSet{~0U << 2},
                              {out.data, x.type, x.device, x.shape.first(2), out.strides.first(2)}, launcher);
    }
    launch_windows(launcher, {static_cast<WindowOp>(reduction), slides, x, out, return_indices ? &indices : nullptr, 0,
                              count_include_pad});
  }

  Expected pooled(const Slides& slides, const Extents& place, const Extents& window, bool gives_index) const {
    double total = reduction == Pooling::max ? -std::numeric_limits<double>::infinity() : 0;
    double magnitude = 0;
    double count = 0;
    double winner = -1;
    for (std::int64_t number = 0; number < count_elements(each_of(slides, &Slide::size)); ++number) {
      const Tap tap(x, slides, place, window, number);
      const double value = reduction == Pooling::absmax ? std::abs(tap.value) : tap.value;
      const bool wins = !adds() && tap.is_inside && (winner < 0 || value > total || std::isnan(value));
      count += (count_include_pad ? !tap.overhangs : tap.is_inside) ? 1 : 0;
      magnitude += adds() ? std::abs(value) : 0;
      total = adds() ? total + value : wins ? value : total;
      winner = wins ? tap.index : winner;
    }
    if (reduction != Pooling::mean) count = 1;
    return gives_index ? Expected{winner} : Expected{total / count, 1e-6 * magnitude / count};
  }

  ExpectedRow reference(const Array& result, const Extents& index) const {
    if (has_no_elements(result.shape)) return {};
    const Slides slides = slides_over(x);
    return row_by_element(out, index, [&](const Extents& place) {
      return pooled(slides, place.first(2), Extents::of(place.begin() + 2, slides.size()), &result == &indices);
    });
  }

  static Pool sample(Sampler& draw) {
    Pool call;
    call.x = sample_windows(draw, call, draw.float_type(), 128);
    call.reduction = draw.pick({Pooling::max, Pooling::max, Pooling::mean, draw.pick({Pooling::sum, Pooling::absmax})});
    call.ceil_mode = draw.one_in(3);
    call.count_include_pad = !draw.one_in(3);
    call.return_indices = draw.one_in(2) && !call.adds();
    return call;
  }
};

struct Im2col : Sliding {
  Im2col() { stride = {1}; }
  Im2col(const Sliding& window, const ConstTensor& images, const Tensor& columns)
      : Sliding(window), x(images), out(columns) {}

  Array x;
  Array out;

  static constexpr std::string_view kName = "im2col";

  static Parameters parameters() { return between({input("x", &Im2col::x)}, {output("out", &Im2col::out)}); }

  std::int64_t taps() const { return count_elements(each_of(slides_over(x), &Slide::size)); }

  void check(Results& results) {
    const Sizes shape = check_windows(results, x);
    Size pixels = 1;
    for (std::size_t dim = 2; dim < shape.size(); ++dim) pixels = pixels * shape[dim];
    results.define(out, x.type, {shape[0], shape[1] * taps(), pixels});
  }

  void launch(Launcher& launcher) const {
    const Slides slides = slides_over(x);
    Tensor by_pixel(out.data, x.type, x.device, x.shape.first(2), {out.strides[0], out.strides[1] * taps()});
    for (const Slide& slide : slides) by_pixel.shape.push_back(slide.windows());
    for (const std::int64_t step : dense_strides(each_of(slides, &Slide::windows))) {
      by_pixel.strides.push_back(step * out.strides[2]);
    }
    launch_windows(launcher, {WindowOp::im2col, slides, x, by_pixel, nullptr, out.strides[1]});
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const Slides slides = slides_over(x);
    const Extents windows = each_of(slides, &Slide::windows);
    const std::int64_t count = taps();
    ExpectedRow row;
    for (std::int64_t pixel = 0; pixel < out.shape[2]; ++pixel) {
      row.push_back({Tap(x, slides, {index[0], index[1] / count}, index_at(windows, pixel), index[1] % count).value});
    }
    return row;
  }

  static Im2col sample(Sampler& draw) {
    Im2col call;
    call.stride = {};
    call.x = sample_windows(draw, call, draw.pick({Type::bf16, Type::bf16, Type::fp32, Type::int8}), 16);
    return call;
  }
};

}  // namespace

Operators pool_operators() { return operators_of<Pool, Im2col>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void pool(const ConstTensor& x, Pooling reduction, const Extents& size, const Tensor& out, const PoolOptions& o) {
  const Tensor none(nullptr, Type::int32, x.device, {0});
  op::run(op::Pool{{size, o.stride, o.padding, o.padding_after, o.dilation, o.ceil_mode},
                   x,
                   reduction,
                   o.count_include_pad,
                   o.indices.has_value(),
                   out,
                   o.indices.value_or(none)},
          o);
}

void im2col(const ConstTensor& x, const Extents& size, const Tensor& out, const Im2colOptions& o) {
  op::run(op::Im2col({size, o.stride, o.padding, o.padding_after, o.dilation}, x, out), o);
}

}  // namespace kachel
