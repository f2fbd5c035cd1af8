// Convolution as the GEMM on a view of the images' patches. Each group is one product of a batch.
#include <optional>

#include "gpu/swizzled_map.hpp"
#include "ops/conv/correlation.hpp"
#include "ops/conv/views.hpp"
#include "ops/gemm/config_text.hpp"
#include "ops/gemm/launch.hpp"

namespace kachel::detail::op {
namespace {

/// A view of rank 3 as the GEMM takes it. One whose axes are evenly spaced is plain matrices, which TMA can move.
class Operand {
 public:
  Operand(const TensorDescriptor& view, const Tensor& of)
      : matrices_(ConstMatrix{of.data, of.type, of.device, view.extent(1), view.extent(2), 0, 0}, view.extent(0)) {
    const DescriptorForm form = view.form();
    if (form.guards > 0 || std::max(form.row_digits, form.col_digits) > 1) {
      view_ = view;
      return;
    }
    const Descriptor even = view.for_kernel({.batch_digits = 1});
    const auto stride = [&](int digit) { return static_cast<std::int64_t>(even.digits[digit].step.offset); };
    const void* first = advanced(of.data, static_cast<std::int64_t>(even.origin.offset), of.type);
    matrices_ = {ConstMatrix{first, of.type, of.device, even.rows, even.cols, stride(1), stride(0)}, even.batches,
                 stride(2)};
  }

  const Matrices& matrices() const { return matrices_; }
  const TensorDescriptor* view() const { return view_ ? &*view_ : nullptr; }

 private:
  Matrices matrices_;
  std::optional<TensorDescriptor> view_;
};

TensorDescriptor turned(TensorDescriptor view) { return view.permute({0, 2, 1}); }

std::int64_t channels_of(const Tensor& x, std::int64_t groups) { return x.shape.back() / groups; }

/// In im2col mode a tap takes whole panels.
std::int64_t im2col_pitch(const Tensor& x, std::int64_t groups) {
  return round_up<std::int64_t>(channels_of(x, groups), swizzle_width(x.type));
}

bool fits_im2col(const Slide& slide, int dims) {
  const std::int64_t reach = std::int64_t{1} << (WindowWalk::bits_for(dims) - 1);
  const auto [least, most] =
      std::minmax({-slide.before, slide.coordinate(slide.windows() - 1, 0) - (slide.extent - 1)});
  return least >= -reach && most < reach && slide.span() <= 2 * reach && slide.stride <= WindowWalk::kLongestStride;
}

/// TMA wants the dimensions of x in order in memory.
bool suits_im2col(const Tensor& x, std::int64_t groups, const Slides& slides) {
  constexpr std::int64_t kLongestStride = std::int64_t{1} << 37;
  // A tap that is mostly padding is quicker to gather.
  if (channels_of(x, groups) * bytes_of(x.type) % 16 != 0 || 2 * channels_of(x, groups) <= im2col_pitch(x, groups))
    return false;
  std::int64_t inner = x.shape.back();
  for (std::size_t dim = x.rank() - 1; dim-- > 0;) {
    if (x.shape[dim] == 1) continue;
    if (x.strides[dim] < inner || x.strides[dim] >= kLongestStride) return false;
    inner = x.strides[dim] * x.shape[dim];
  }
  const auto fits = [&](const Slide& slide) { return fits_im2col(slide, static_cast<int>(slides.size())); };
  return std::ranges::all_of(slides, fits) && inner < kLongestStride;
}

Patches im2col_patches(Tensor x, std::int64_t groups, const Slides& slides, bool windows_along_k) {
  for (std::size_t dim = x.rank() - 1; dim-- > 0;) {
    if (x.shape[dim] == 1) x.strides[dim] = x.strides[dim + 1] * x.shape[dim + 1];
  }
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  Patches patches{swizzled_map(x, 1),
                  {.pitch = Divisor::of(narrow(im2col_pitch(x, groups))),
                   .channels = narrow(x.shape.back()),
                   .group_channels = narrow(channels_of(x, groups))},
                  windows_along_k};
  WindowWalk& walk = patches.map.im2col;
  walk.exists = true;
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[slides.size() - 1 - i];
    walk.lower.at(i) = static_cast<std::int16_t>(-slide.before);
    walk.upper.at(i) = static_cast<std::int16_t>(slide.coordinate(slide.windows() - 1, 0) - (slide.extent - 1));
    walk.strides.at(i) = static_cast<std::uint8_t>(slide.stride);
    patches.geometry.axes[i] = {Divisor::of(narrow(slide.windows())), Divisor::of(narrow(slide.size)),
                                narrow(-slide.before), narrow(slide.stride), narrow(slide.dilation)};
  }
  return patches;
}

/// The product's A. Its taps are `pitch` columns apart.
class PatchOperand {
 public:
  PatchOperand(const Tensor& x, std::int64_t groups, const Slides& slides, bool windows_along_k, bool may_take_im2col)
      : pitch_(channels_of(x, groups)),
        taps_(count_elements(each_of(slides, &Slide::size))),
        repeats_(std::max<std::int64_t>(taps_ / count_elements(each_of(slides, &Slide::stride)), 1)),
        gathered_(windows_along_k ? turned(patches_of(x, groups, slides)) : patches_of(x, groups, slides), x) {
    if (!may_take_im2col || gathered_.view() == nullptr || !suits_im2col(x, groups, slides)) return;
    if (taps_ * im2col_pitch(x, groups) > kLargestDimension / 2) return;
    pitch_ = im2col_pitch(x, groups);
    patches_ = im2col_patches(x, groups, slides, windows_along_k);
  }

  std::int64_t pitch() const { return pitch_; }

  Call call() const {
    Call call{.a = gathered_.matrices(), .c = ConstMatrix{}};
    call.views.a_repeats = static_cast<int>(repeats_);
    if (patches_) {
      (patches_->windows_along_k ? call.a.rows : call.a.cols) = taps_ * pitch_;
      call.views.patches = &*patches_;
    } else {
      call.views.a = gathered_.view();
    }
    call.k = call.a.cols;
    return call;
  }

 private:
  std::int64_t pitch_;
  std::int64_t taps_;
  std::int64_t repeats_;
  Operand gathered_;
  std::optional<Patches> patches_;
};

/// Only the specialised loop's TMA has im2col mode, and a caller may pin another way.
bool allows_im2col(const Launcher& launcher) {
  Config pinned{.unstable = {.loop = Loop::specialised}};
  Constraints<Config>(launcher.constraints()).apply_to(pinned);
  return traits_of(launcher.hardware().arch).warpgroups && pinned.async && pinned.vector_bytes == 16 &&
         pinned.unstable.loop == Loop::specialised && !launcher.batch_invariant();
}

/// Gives [groups, outputs, taps and inputs], or with `outer` more dimensions before the outputs merged into them.
TensorDescriptor filter_matrices(const Tensor& filters, int outer, std::int64_t pitch) {
  const int rank = static_cast<int>(filters.rank());
  TensorDescriptor view(filters);
  return view.pad(rank - 1, 0, pitch - filters.shape.back()).merge(outer + 2, rank - outer - 2).merge(1, outer + 1);
}

Matrices k_major_filters(StepLauncher& steps, const Correlation& call, std::int64_t pitch) {
  TensorDescriptor view = filter_matrices(call.filters, static_cast<int>(call.gather.size()), pitch);
  const Operand given(view, call.filters);
  const Contiguity contiguity = contiguity_of(given.matrices());
  if (given.view() == nullptr && contiguity.along_rows && contiguity.fits_tma) return given.matrices();
  constexpr int kWholeLine = 32;  // TMA is slower where rows straddle the lines of the L2.
  const std::int64_t rows = view.extent(1);
  Matrix copy = densify(steps, view.merge(0), call.filters, call.filters.type, kWholeLine);
  copy.rows = rows;
  return {ConstMatrix(copy), call.groups(), rows * copy.row_stride};
}

Matrices without_k(const Tensor& like, std::int64_t rows) {
  return ConstMatrix{nullptr, like.type, like.device, rows, 0, 0};
}

void launch_product(Launcher& launcher, Call product, const Operand& c, std::int64_t groups, bool fast_math) {
  product.c = c.matrices();
  product.views.c = c.view();
  product.batches = groups;
  product.fast_math = fast_math;
  launch_gemm(launcher, product);
}

/// There is nothing to sum.
Call empty_product(const Tensor& x, const Operand& c) {
  return {.a = without_k(x, c.matrices().rows), .b = without_k(x, c.matrices().cols), .c = ConstMatrix{}};
}

}  // namespace

void launch_by_gemm(StepLauncher& steps, const Correlation& call) {
  const Operand c(patches_of(call.y, call.groups(), call.scatter), call.y);
  // A panel's padding would be the next group's channels, where even a weight of 0 would let a NaN in.
  const bool pads_with_zeros =
      call.groups() == 1 || im2col_pitch(call.x, call.groups()) == channels_of(call.x, call.groups());
  const bool by_wgmma = is_half(call.x.type) || call.fast_math;
  std::optional<PatchOperand> a;
  if (!has_no_elements(call.x.shape))
    a.emplace(call.x, call.groups(), call.gather, false, pads_with_zeros && by_wgmma && allows_im2col(steps.main));
  Call product = a ? a->call() : empty_product(call.x, c);
  if (a) product.b = k_major_filters(steps, call, a->pitch());
  product.activation = call.activation;
  if (call.bias != nullptr) {
    product.bias = as_vector(*call.bias);
    product.bias->size /= call.groups();
    product.bias_expert_stride = product.bias->size * product.bias->stride;
  }
  launch_product(steps.main, product, c, call.groups(), call.fast_math);
}

void launch_clearing(StepLauncher& steps, const Tensor& images) {
  const Operand c(patches_of(images, 1, each_pixel_of(images)), images);
  launch_product(steps.others, empty_product(images, c), c, 1, false);
}

void launch_by_gemm(StepLauncher& steps, const WeightGradient& call) {
  const auto result = [&](std::int64_t pitch) {
    return Operand(turned(filter_matrices(call.filters, 0, pitch)), call.filters);
  };
  if (has_no_elements(call.x.shape)) {
    const Operand c = result(call.filters.shape.back());
    return launch_product(steps.main, empty_product(call.x, c), c, call.groups(), call.fast_math);
  }
  const PatchOperand a(
      call.x, call.groups(), call.gather, true,
      is_half(call.x.type) && allows_im2col(steps.main) && channels_of(call.y, call.groups()) % 8 == 0);
  const Operand b(turned(patches_of(call.y, call.groups(), each_pixel_of(call.y))), call.y);
  Call product = a.call();
  product.b = b.matrices();
  product.views.b = b.view();
  launch_product(steps.main, product, result(a.pitch()), call.groups(), call.fast_math);
}

}  // namespace kachel::detail::op
