// The entries of conv and its two gradients.
#include "kachel/host/conv.hpp"
#include "op/entry.hpp"
#include "ops/conv/layer.hpp"
#include "ops/gemm/call.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/reference.hpp"
#include "ops/table.hpp"

namespace kachel::detail::op {
namespace {

Extents spatial(const Extents& shape) { return Extents::of(shape.begin() + 2, shape.size() - 2); }

Extents with_leading(std::int64_t first, std::int64_t second, const Extents& rest) {
  Extents index{first, second};
  for (const std::int64_t each : rest) index.push_back(each);
  return index;
}

/// The pairs of factors in one element of a result.
struct Terms {
  void add(double a, double b) {
    left.push_back(a);
    right.push_back(b);
  }

  std::vector<double> left;
  std::vector<double> right;
};

/// What the three entries share. Each has two of the arrays as inputs, and the third as its result.
struct Convolution : Sliding {
  Convolution() { stride = {1}; }

  Array x;
  Array w;
  Array y;
  std::int64_t groups = 1;
  bool fast_math = false;

  using Config = kachel::Config;

  static Parameters with_window(Parameters first, const Parameters& last) {
    first.insert(first.end(), {value("stride", &Sliding::stride), value("padding", &Sliding::padding),
                               value("padding_after", &Sliding::padding_after), value("dilation", &Sliding::dilation),
                               value("groups", &Convolution::groups), value("fast_math", &Convolution::fast_math)});
    first.insert(first.end(), last.begin(), last.end());
    return first;
  }

  static void check_inputs(const Array& first, const Array& second) {
    check_float(first.name, first.type);
    check_type(second.name, second.type, {first.type});
    if (first.rank() >= 3 && first.rank() <= 2 + kMostSpatialDims && second.rank() == first.rank()) return;
    throw BadCall(
        fmt::format("{} has shape {} and {} has shape {}: both must have two dimensions, and then the same one to "
                    "three spatial ones",
                    first.name.text(), shape_text(first.shape), second.name.text(), shape_text(second.shape)));
  }

  void check_groups(const Array& array, std::size_t dim) const {
    if (groups >= 1 && groups <= kLargestDimension && array.shape[dim] % groups == 0) return;
    throw BadCall(fmt::format("groups is {}, but it must be at least 1, and divide the {} channels of {}", groups,
                              array.shape[dim], array.name.text()));
  }

  /// Checks the window against the shapes of x and w, and returns that of y.
  Sizes check_layer(const Results& results, const Array& images, const Extents& filters) {
    size = spatial(filters);
    if (has_no_elements(size))
      throw BadCall(fmt::format("w has shape {}: a filter needs a tap in each dimension", shape_text(filters)));
    Sizes shape = check_windows(results, images);
    const auto pixels = [](const auto& of) { return count_elements(with_leading(of[0], 1, spatial(of))); };
    Extents values;
    for (const Size& each : shape) values.push_back(each.value);
    // A group's channels may be padded to four times as many.
    const std::int64_t weights = count_elements(with_leading(std::max(filters[0], images.shape[1]), 4, size));
    const auto refusal = [&](std::string_view what) {
      return BadCall(fmt::format("x has shape {} and w has shape {}, so {}. Split the problem",
                                 shape_text(images.shape), shape_text(filters), what));
    };
    if (std::max(pixels(images.shape), pixels(values)) > kLargestDimension) {
      throw refusal("the pixels of all images are 2^31 or more");
    }
    if (weights > kLargestDimension) throw refusal("the taps times the channels are 2^29 or more");
    shape[1] = filters[0];
    return shape;
  }

  void check_gradient_of_y(const Sizes& expected) const {
    Extents shape;
    for (const Size& each : expected) shape.push_back(each.value);
    check_shape(y.name, y, shape, "which is that of the convolution's result");
  }

  ConvLayer layer() const { return {x, w, y, slides_over(x), groups, fast_math}; }

  double operations() const {
    return 2.0 * static_cast<double>(count_elements(y.shape)) * static_cast<double>(w.shape[1] * count_elements(size));
  }

  /// Gives the element of x that a tap of a window sees.
  double seen_by(const Slides& slides, std::int64_t image, std::int64_t channel, const Extents& window,
                 const Extents& tap) const {
    Extents place{image, channel};
    for (std::size_t dim = 0; dim < slides.size(); ++dim) {
      place.push_back(slides[dim].coordinate(window[dim], tap[dim]));
      if (place.back() < 0 || place.back() >= slides[dim].extent) return 0;
    }
    return element_at(x, place);
  }

  std::int64_t outputs() const { return w.shape[0] / groups; }

  Expected sum_of(const Terms& terms) const {
    return expected_dot(terms.left, terms.right,
                        {Type::fp32, Type::fp32, fast_math && x.type == Type::fp32, std::ssize(terms.left)});
  }

  /// Draws all three arrays. A large sample is a layer of a network for images.
  static Convolution sample_layer(Sampler& draw) {
    const bool is_large = draw.is_large();
    Convolution call;
    const std::int64_t direct = draw.one_in(4) ? draw.pick({1, 1, 4}) : 0;
    const std::int64_t images = draw.extent({2, 8, 64});
    const std::int64_t drawn = draw.extent({12, 64, 512, 32});
    const std::int64_t inputs = direct > 0 ? direct : drawn * (is_large ? 1 : draw.pick({1, 8}));
    const std::int64_t outputs = direct > 0 ? direct : draw.extent({20, 64, 512, 32});
    call.groups = direct > 0 ? std::max<std::int64_t>(drawn, 1) : is_large ? 1 : draw.pick({1, 1, 2});
    Extents pixels;
    call.stride = call.padding = call.dilation = {};
    for (std::int64_t dim = is_large ? 2 : draw.pick({1, 2, 2, 3}); dim > 0; --dim) {
      const bool repeats = is_large && !pixels.empty();
      call.size.push_back(repeats ? call.size[0] : is_large ? draw.pick({1, 3, 3, 3}) : draw.between(1, 3));
      call.stride.push_back(repeats ? call.stride[0] : draw.one_in(3) ? 2 : 1);
      call.dilation.push_back(!is_large && draw.one_in(4) ? 2 : 1);
      call.padding.push_back(is_large ? call.size[0] / 2 : draw.between(0, 2));
      call.padding_after.push_back(is_large ? call.size[0] / 2 : draw.between(0, 2));
      pixels.push_back(draw.extent({dim == 1 ? 9 : 3, 12, 62}) + (call.size.back() - 1) * call.dilation.back() + 1);
    }
    const Type type = is_large ? Type::bf16 : draw.float_type();
    call.x = Sampler::array(type, with_leading(images, call.groups * inputs, pixels));
    call.w = Sampler::array(type, with_leading(call.groups * outputs, inputs, call.size));
    call.y =
        Sampler::array(type, with_leading(images, call.w.shape[0], each_of(call.slides_over(call.x), &Slide::windows)));
    if (!is_large && draw.one_in(3)) return call;
    for (Array* array : {&call.x, &call.w, &call.y})
      array->strides = strides_in_order(array->shape, channels_last_order(array->rank()));
    return call;
  }

  static Convolution of(const ConstTensor& x, const ConstTensor& w, const ConstTensor& y, const ConvOptions& options) {
    Convolution call;
    static_cast<Sliding&>(call) = {{}, options.stride, options.padding, options.padding_after, options.dilation};
    call.x = x;
    call.w = w;
    call.y = y;
    call.groups = options.groups;
    call.fast_math = options.fast_math;
    return call;
  }

  static Convolution gradient_of(const ConstTensor& x, const ConstTensor& w, const ConstTensor& y,
                                 const ConvOptions& options) {
    if (!options.bias && options.activation == Activation::none) return of(x, w, y, options);
    throw BadCall(
        "bias or activation is set, but a gradient takes neither. Leave them out, and give the gradient of the plain "
        "sum");
  }
};

struct Conv : Convolution {
  Array bias = {};
  Activation activation = Activation::none;

  static constexpr std::string_view kName = "conv";

  static Parameters parameters() {
    return with_window({input("x", &Conv::x), input("w", &Conv::w), input("bias", &Conv::bias).optional()},
                       {value("activation", &Conv::activation), output("out", &Conv::y)});
  }

  void check(Results& results) {
    check_inputs(x, w);
    check_groups(x, 1);
    check_groups(w, 0);
    check_shape(w.name, w, with_leading(w.shape[0], x.shape[1] / groups, spatial(w.shape)),
                "with the channels of one group of x");
    check_activation(activation);
    if (bias) check_float(bias.name, bias.type);
    if (bias) check_shape(bias.name, bias, {w.shape[0]}, "one for each filter");
    Sizes shape = check_layer(results, x, w.shape);
    shape[1] = results.shape_of(w)[0];
    results.define(y, x.type, shape, x.shape[1] == 1 ? order_like(w) : order_like(x));
  }

  void launch(Launcher& launcher) const { layer().launch_forward(launcher, bias ? &bias : nullptr, activation); }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const Slides slides = slides_over(x);
    const std::int64_t filter = index[1];
    return row_by_element(y, index, [&](const Extents& place) {
      Terms terms;
      for (std::int64_t number = 0; number < count_elements(size); ++number) {
        const Extents tap = index_at(size, number);
        for (std::int64_t input = 0; input < w.shape[1]; ++input) {
          terms.add(seen_by(slides, index[0], filter / outputs() * w.shape[1] + input, spatial(place), tap),
                    element_at(w, with_leading(filter, input, tap)));
        }
      }
      return expected_epilogue(sum_of(terms), 1, bias ? element_at(bias, {filter}) : 0, activation);
    });
  }

  static Conv sample(Sampler& draw) {
    Conv call{sample_layer(draw)};
    call.y = {};
    if (draw.one_in(2)) call.bias = Sampler::array(call.x.type, {call.w.shape[0]});
    call.activation = draw.pick({Activation::none, Activation::none, Activation::relu});
    return call;
  }
};

struct ConvBackwardInput : Convolution {
  Extents input_size = {};

  static constexpr std::string_view kName = "conv_backward_input";

  static Parameters parameters() {
    using Self = ConvBackwardInput;
    return with_window({input("dy", &Self::y), input("w", &Self::w), value("input_size", &Self::input_size)},
                       {output("out", &Self::x)});
  }

  void check(Results& results) {
    check_inputs(y, w);
    check_groups(w, 0);
    const auto is_in_range = [](std::int64_t extent) { return extent >= 0 && extent <= kLargestDimension; };
    if (input_size.size() + 2 != y.rank() || !std::ranges::all_of(input_size, is_in_range)) {
      throw BadCall(fmt::format("input_size is {}. Give the extent of each of x's {} spatial dimensions",
                                shape_text(input_size), y.rank() - 2));
    }
    Sizes shape{results.shape_of(y)[0], results.shape_of(w)[1] * groups};
    for (const std::int64_t extent : input_size) shape.push_back(extent);
    Array images = Sampler::array(y.type, with_leading(y.shape[0], shape[1].value, input_size));
    images.name = "x";
    check_gradient_of_y(check_layer(Results(y.device), images, w.shape));
    results.define(x, y.type, shape, order_like(y));
  }

  void launch(Launcher& launcher) const { layer().launch_input_gradient(launcher); }

  /// Gives the window whose tap lies at a pixel, if there is one.
  static std::optional<Extents> window_at(const Slides& slides, const Extents& pixel, const Extents& tap) {
    Extents window;
    for (std::size_t dim = 0; dim < slides.size(); ++dim) {
      const std::int64_t distance = pixel[dim] - slides[dim].coordinate(0, tap[dim]);
      window.push_back(distance / slides[dim].stride);
      if (distance < 0 || distance % slides[dim].stride != 0 || window.back() >= slides[dim].windows())
        return std::nullopt;
    }
    return window;
  }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const Slides slides = slides_over(x);
    const std::int64_t first = index[1] / w.shape[1] * outputs();
    return row_by_element(x, index, [&](const Extents& place) {
      Terms terms;
      for (std::int64_t number = 0; number < count_elements(size); ++number) {
        const Extents tap = index_at(size, number);
        const std::optional<Extents> window = window_at(slides, spatial(place), tap);
        for (std::int64_t filter = first; window && filter < first + outputs(); ++filter) {
          terms.add(element_at(y, with_leading(index[0], filter, *window)),
                    element_at(w, with_leading(filter, index[1] % w.shape[1], tap)));
        }
      }
      return sum_of(terms);
    });
  }

  static ConvBackwardInput sample(Sampler& draw) {
    ConvBackwardInput call{sample_layer(draw)};
    call.input_size = spatial(std::exchange(call.x, {}).shape);
    return call;
  }
};

struct ConvBackwardWeight : Convolution {
  static constexpr std::string_view kName = "conv_backward_weight";

  static Parameters parameters() {
    using Self = ConvBackwardWeight;
    return with_window({input("x", &Self::x), input("dy", &Self::y), value("size", &Self::size)},
                       {output("out", &Self::w)});
  }

  void check(Results& results) {
    check_inputs(x, y);
    check_groups(x, 1);
    check_groups(y, 1);
    check_windows(results, x);
    const Extents filters = with_leading(y.shape[1], x.shape[1] / groups, each_of(slides_over(x), &Slide::size));
    check_gradient_of_y(check_layer(results, x, filters));
    Sizes shape{results.shape_of(y)[1], results.shape_of(x)[1] / groups};
    for (const std::int64_t taps : size) shape.push_back(taps);
    results.define(w, x.type, shape, order_like(x));
  }

  void launch(Launcher& launcher) const { layer().launch_weight_gradient(launcher); }

  ExpectedRow reference(const Array& /*result*/, const Extents& index) const {
    const Slides slides = slides_over(x);
    const Extents windows = spatial(y.shape);
    const std::int64_t channel = index[0] / outputs() * w.shape[1] + index[1];
    return row_by_element(w, index, [&](const Extents& place) {
      Terms terms;
      for (std::int64_t number = 0; number < count_elements(windows); ++number) {
        const Extents window = index_at(windows, number);
        for (std::int64_t image = 0; image < x.shape[0]; ++image) {
          terms.add(seen_by(slides, image, channel, window, spatial(place)),
                    element_at(y, with_leading(image, index[0], window)));
        }
      }
      return sum_of(terms);
    });
  }

  static ConvBackwardWeight sample(Sampler& draw) {
    ConvBackwardWeight call{sample_layer(draw)};
    call.w = {};
    return call;
  }
};

Extents spatial_if_any(const Extents& shape) { return shape.size() < 2 ? Extents{} : spatial(shape); }

Conv forward_call(const ConstTensor& x, const ConstTensor& w, const Tensor& y, const ConvOptions& options) {
  return {Convolution::of(x, w, y, options), options.bias, options.activation};
}

ConvBackwardInput input_call(const ConstTensor& dy, const ConstTensor& w, const Tensor& dx,
                             const ConvOptions& options) {
  return {Convolution::gradient_of(dx, w, dy, options), spatial_if_any(dx.shape)};
}

ConvBackwardWeight weight_call(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                               const ConvOptions& options) {
  ConvBackwardWeight call{Convolution::gradient_of(x, dw, dy, options)};
  call.size = spatial_if_any(dw.shape);
  return call;
}

}  // namespace

Operators conv_operators() { return operators_of<Conv, ConvBackwardInput, ConvBackwardWeight>(); }

}  // namespace kachel::detail::op

namespace kachel {

namespace op = detail::op;

void conv(const ConstTensor& x, const ConstTensor& w, const Tensor& y, const ConvOptions& options) {
  op::run(op::forward_call(x, w, y, options), options);
}

std::size_t conv_workspace_bytes(const ConstTensor& x, const ConstTensor& w, const Tensor& y,
                                 const ConvOptions& options) {
  return op::workspace_bytes(op::forward_call(x, w, y, options), options);
}

void conv_backward_input(const ConstTensor& dy, const ConstTensor& w, const Tensor& dx, const ConvOptions& options) {
  op::run(op::input_call(dy, w, dx, options), options);
}

std::size_t conv_backward_input_workspace_bytes(const ConstTensor& dy, const ConstTensor& w, const Tensor& dx,
                                                const ConvOptions& options) {
  return op::workspace_bytes(op::input_call(dy, w, dx, options), options);
}

void conv_backward_weight(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw, const ConvOptions& options) {
  op::run(op::weight_call(x, dy, dw, options), options);
}

std::size_t conv_backward_weight_workspace_bytes(const ConstTensor& x, const ConstTensor& dy, const Tensor& dw,
                                                 const ConvOptions& options) {
  return op::workspace_bytes(op::weight_call(x, dy, dw, options), options);
}

}  // namespace kachel
