#include "ops/conv/layer.hpp"

#include <numeric>

#include "ops/conv/correlation.hpp"
#include "ops/conv/views.hpp"
#include "ops/elementwise/map.hpp"
#include "ops/gemm/config_text.hpp"

namespace kachel::detail::op {
namespace {

Tensor as_images(const Tensor& tensor) { return with_dim_moved(tensor, 1, tensor.rank() - 1); }

/// Gives [groups, outputs, taps..., inputs].
Tensor filters_of(const ConvLayer& layer) { return with_groups(as_images(layer.w), 0, layer.groups); }

/// Inserts a dimension of one phase for each dimension of the pixels.
Tensor with_phases(Tensor filters) {
  for (std::size_t left = filters.rank() - 3; left > 0; --left) filters = with_groups(filters, 1, 1);
  return filters;
}

/// A config names the GEMM's fields. It is read first, so that a call with no product also refuses a malformed one.
bool is_direct(const ConvLayer& layer, const Launcher& launcher) {
  if (Constraints<Config>(launcher.constraints()).pins_any()) return false;
  const std::int64_t taps = count_elements(each_of(layer.slides, &Slide::size));
  return suits_direct_kernels(layer.groups, layer.w.shape[1], layer.w.shape[0] / layer.groups, taps) &&
         !has_no_elements(layer.x.shape);
}

/// Calls write(images), where those are `out` if the kernels can write that fast, and else scratch that is then copied.
template <class Write>
void write_images(StepLauncher& steps, const Tensor& out, bool needs_channels_last, const Write& write) {
  if (!needs_channels_last || out.strides.back() == 1) return write(out);
  const Tensor staged = steps.take(out.type, out.device, out.shape);
  write(staged);
  launch_copy(steps.others, staged, out);
}

/// Along one dimension, the taps whose numbers are a *period* apart reach the same pixels of x, which are a stride
/// apart: a phase. So the gradient of each phase is a correlation with a stride of one, and with those taps in reverse.
/// Phases with equally many taps go into one product.
struct Phases {
  Slide gather;
  Slide scatter;
  std::int64_t last_tap = 0;  ///< It belongs to the first phase.
  std::int64_t period = 1;
};

std::int64_t period_of(const Slide& slide) { return slide.stride / std::gcd(slide.stride, slide.dilation); }

Slide with_windows(Slide slide, std::int64_t windows) {
  slide.after = (windows - 1) * slide.stride + slide.span() - slide.before - slide.extent;
  return slide;
}

/// Adds the phases whose first taps are from `first` up to `end`, unless they reach no pixel.
void add_phases(std::vector<Phases>& all, const Slide& slide, std::int64_t first, std::int64_t end) {
  const std::int64_t period = period_of(slide);
  const std::int64_t taps = ceil_div(slide.size - first, period);
  const std::int64_t dilation = period * slide.dilation / slide.stride;
  const std::int64_t lowest = divide_up(slide.before - (end - 1) * slide.dilation, slide.stride).value;
  const std::int64_t highest = (Size(slide.extent - 1 + slide.before - first * slide.dilation) / slide.stride).value;
  if (first >= end || highest < lowest) return;
  const Slide gather{slide.windows(), taps, 1, dilation, (taps - 1) * dilation - lowest};
  const Slide scatter{slide.extent, end - first, slide.stride, slide.dilation, -slide.coordinate(lowest, first)};
  all.push_back({with_windows(gather, highest - lowest + 1), with_windows(scatter, highest - lowest + 1),
                 first + (taps - 1) * period, period});
}

std::vector<Phases> phases_of(const Slide& slide, bool one_by_one) {
  const std::int64_t count = std::min(period_of(slide), slide.size);
  const std::int64_t longer = slide.size % count;
  std::vector<Phases> all;
  for (std::int64_t first = 0, end = 0; first < count; first = end) {
    end = one_by_one ? first + 1 : first < longer ? longer : count;
    add_phases(all, slide, first, end);
  }
  return all;
}

bool reaches_every_phase(const Slide& slide) { return std::min(period_of(slide), slide.size) == slide.stride; }

/// Launches each combination of the phases of the dimensions that `call` does not have yet.
void launch_phases(StepLauncher& steps, const Correlation& call, const Slides& slides, bool direct) {
  const std::size_t dim = call.gather.size();
  if (dim == slides.size()) return direct ? launch_directly(steps, call) : launch_by_gemm(steps, call);
  const std::size_t of_taps = 2 + slides.size() + dim;
  const std::int64_t step = call.filters.strides[of_taps];
  for (const Phases& phases : phases_of(slides[dim], direct)) {
    Correlation part = call;
    part.gather.push_back(phases.gather);
    part.scatter.push_back(phases.scatter);
    part.filters.data = advanced(call.filters.data, phases.last_tap * step, call.filters.type);
    part.filters.shape[1 + dim] = phases.scatter.size;
    part.filters.strides[1 + dim] = step;
    part.filters.shape[of_taps] = phases.gather.size;
    part.filters.strides[of_taps] = -phases.period * step;
    launch_phases(steps, part, slides, direct);
  }
}

}  // namespace

void ConvLayer::launch_forward(Launcher& launcher, const Array* bias, Activation activation) const {
  const bool direct = is_direct(*this, launcher);
  launch_steps(launcher, "conv_workspace_bytes", [&](StepLauncher& steps) {
    const Tensor images = with_channels_last(steps, as_images(x), groups, !direct);
    write_images(steps, as_images(y), direct, [&](const Tensor& out) {
      const Correlation call{images,     slides,   with_phases(filters_of(*this)), out, each_pixel_of(out), bias,
                             activation, fast_math};
      direct ? launch_directly(steps, call) : launch_by_gemm(steps, call);
    });
  });
}

void ConvLayer::launch_input_gradient(Launcher& launcher) const {
  const bool direct = is_direct(*this, launcher);
  Tensor filters = filters_of(*this);
  std::swap(filters.shape[1], filters.shape.back());
  std::swap(filters.strides[1], filters.strides.back());
  // A phase's pixels are not neighbours, so only whole channels can leave in vectors.
  const bool is_strided = count_elements(each_of(slides, &Slide::stride)) > 1 && x.shape[1] >= 8;
  launch_steps(launcher, "conv_backward_input_workspace_bytes", [&](StepLauncher& steps) {
    const Tensor images = with_channels_last(steps, as_images(y), groups, !direct);
    write_images(steps, as_images(x), direct || is_strided, [&](const Tensor& out) {
      if (!std::ranges::all_of(slides, reaches_every_phase)) launch_clearing(steps, out);
      launch_phases(steps, {images, {}, with_phases(filters), out, {}, nullptr, Activation::none, fast_math}, slides,
                    direct);
    });
  });
}

void ConvLayer::launch_weight_gradient(Launcher& launcher) const {
  const bool direct = is_direct(*this, launcher);
  launch_steps(launcher, "conv_backward_weight_workspace_bytes", [&](StepLauncher& steps) {
    const Tensor images = with_channels_last(steps, as_images(x), groups, !direct);
    const WeightGradient call{images, slides, with_channels_last(steps, as_images(y), groups, !direct),
                              filters_of(*this), fast_math};
    direct ? launch_directly(steps, call) : launch_by_gemm(steps, call);
  });
}

}  // namespace kachel::detail::op
