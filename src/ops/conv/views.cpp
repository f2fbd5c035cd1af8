#include "ops/conv/views.hpp"

#include <bit>

#include "kachel/ops/conv/arguments.hpp"
#include "op/axes.hpp"
#include "ops/elementwise/map.hpp"

namespace kachel::detail::op {

KACHEL_FIELDS(DensifyConfig, KACHEL_FACT(form), KACHEL_FACT(from), KACHEL_FACT(to))

namespace {

struct DensifyKernels {
  using Config = DensifyConfig;

  static KernelSource source(const Config& config) {
    return kernel_source({"conv_densify", "ops/conv/densify.hpp", "DensifyKernel<chosen()>"}, config);
  }
};

/// Where the source is not contiguous along a row, a block needs many rows to use the sectors that it reads.
int threads_across(const Descriptor& from, std::int64_t runs) {
  constexpr std::int64_t kNearBytes = 32;
  const bool is_near = std::abs(static_cast<std::int64_t>(from.digits[0].step.offset)) <= kNearBytes;
  return static_cast<int>(std::bit_ceil<std::uint64_t>(std::min<std::int64_t>(runs, is_near ? 64 : 4)));
}

}  // namespace

Tensor with_dim_moved(const Tensor& tensor, std::size_t from, std::size_t to) {
  Tensor moved = tensor;
  for (Extents* values : {&moved.shape, &moved.strides}) {
    std::int64_t* const first = values->begin() + std::min(from, to);
    std::int64_t* const end = values->begin() + std::max(from, to) + 1;
    std::rotate(first, from < to ? first + 1 : end - 1, end);
  }
  return moved;
}

Tensor with_groups(const Tensor& tensor, std::size_t dim, std::int64_t groups) {
  Tensor split = tensor;
  split.shape[dim] /= groups;
  split.shape.push_back(groups);
  split.strides.push_back(split.shape[dim] * split.strides[dim]);
  return with_dim_moved(split, tensor.rank(), dim);
}

TensorDescriptor patches_of(const Tensor& images, std::int64_t groups, const Slides& slides) {
  const int dims = static_cast<int>(slides.size());
  TensorDescriptor view(with_groups(images, images.rank() - 1, groups));
  for (int dim = dims; dim > 0; --dim) {
    const Slide& slide = slides[dim - 1];
    const std::int64_t length = (slide.windows() - 1) * slide.stride + slide.span();
    view.pad(dim, std::max<std::int64_t>(slide.before, 0),
             std::max<std::int64_t>(length - slide.before - slide.extent, 0));
    view.slice(dim, std::max<std::int64_t>(-slide.before, 0), length);
    view.embed(dim, slide.windows(), slide.stride, slide.size, slide.dilation);
  }
  Extents order{2 * dims + 1, 0};
  for (const int first : {1, 2}) {
    for (int dim = 0; dim < dims; ++dim) order.push_back(first + 2 * dim);
  }
  order.push_back(2 * dims + 2);
  return view.permute(order).merge(dims + 2, dims + 1).merge(1, dims + 1);
}

Slides each_pixel_of(const Tensor& images) {
  Slides slides;
  for (std::size_t dim = 1; dim + 1 < images.rank(); ++dim) slides.push_back({images.shape[dim]});
  return slides;
}

Matrix densify(StepLauncher& steps, const TensorDescriptor& view, const Tensor& of, Type type, std::int64_t multiple) {
  const std::int64_t cols = round_up(view.extent(1), multiple);
  const Tensor memory = steps.take(type, of.device, {view.extent(0), cols});
  const Matrix to{memory.data, type, of.device, view.extent(0), cols, cols};
  if (to.rows == 0 || cols == 0) return to;
  DescriptorForm form = view.form();
  form.col_digits = std::max<u8>(form.col_digits, 1);
  DensifyArguments arguments{view.for_kernel(form), strided(to), {}, {}};
  const std::int64_t runs = cols / DensifyArguments::kRun;
  arguments.across = Divisor::of(threads_across(arguments.from, runs));
  arguments.pieces = Divisor::of(static_cast<int>(ceil_div<std::int64_t>(runs, arguments.across.value)));
  const std::int64_t rows = DensifyArguments::kThreads / arguments.across.value * DensifyArguments::kRowsOfAThread;
  const auto kept = [&](Type each) { return type == of.type ? type_of_size(bytes_of(each)) : each; };
  steps.others.launch(steps.others.plan<DensifyKernels>({form, kept(of.type), kept(type)}),
                      {.blocks = ceil_div(to.rows, rows) * arguments.pieces.value,
                       .threads = DensifyArguments::kThreads,
                       .overlap = true},
                      arguments);
  return to;
}

Tensor with_channels_last(StepLauncher& steps, const Tensor& images, std::int64_t groups, bool whole_vectors) {
  const std::size_t last = images.rank() - 1;
  const std::int64_t channels = images.shape[last] / groups;
  // The three channels of a picture take half a vector, which halves the product's K.
  const std::int64_t vector = !whole_vectors                       ? 1
                              : channels <= DensifyArguments::kRun ? DensifyArguments::kRun
                                                                   : 16 / bytes_of(images.type);
  const bool is_padded = channels % vector != 0;
  const bool is_ready =
      images.strides[last] == 1 && !is_padded && widest_access(images) >= vector * bytes_of(images.type);
  if (is_ready || has_no_elements(images.shape)) return images;
  Extents shape = images.shape;
  shape[last] = groups * round_up(channels, vector);
  if (!is_padded) {
    const Tensor copy = steps.take(images.type, images.device, shape);
    launch_copy(steps.others, images, copy);
    return copy;
  }
  const auto dims = static_cast<int>(last);
  TensorDescriptor view(with_groups(images, last, groups));
  view.pad(dims + 1, 0, round_up(channels, vector) - channels).merge(dims).merge(0, dims);
  return {densify(steps, view, images, images.type, vector).data, images.type, images.device, shape};
}

}  // namespace kachel::detail::op
