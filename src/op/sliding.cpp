#include "op/sliding.hpp"

#include <fmt/format.h>

#include <utility>

namespace kachel::detail::op {
namespace {

void check_list(std::string_view name, const Extents& values, std::size_t dims, std::int64_t least) {
  const auto is_in_range = [&](std::int64_t value) { return value >= least && value <= kLargestDimension; };
  if ((values.size() == 1 || values.size() == dims) && std::ranges::all_of(values, is_in_range)) return;
  throw BadCall(
      fmt::format("{} is {}. Give one number from {} to 2^31 - 1, or one for each of x's {} spatial dimensions", name,
                  shape_text(values), least, dims));
}

void check_count(const Extents& extents, std::string_view what) {
  if (count_elements(extents) <= kLargestDimension) return;
  throw BadCall(fmt::format("{} {}, which is 2^31 or more in all. Split the problem", what, shape_text(extents)));
}

}  // namespace

Size Slide::count_windows(const Size& length) const {
  const std::int64_t slack = after - span();
  const std::int64_t overhang = ceil_mode ? std::clamp<std::int64_t>(-1 - slack, 0, stride - 1) : 0;
  return (length + (before + slack + overhang)) / stride + 1;
}

Parameters Sliding::between(Parameters first, const Parameters& last) {
  first.insert(first.end(),
               {value("size", &Sliding::size), value("stride", &Sliding::stride), value("padding", &Sliding::padding),
                value("padding_after", &Sliding::padding_after), value("dilation", &Sliding::dilation)});
  first.insert(first.end(), last.begin(), last.end());
  return first;
}

Sizes Sliding::check_windows(const Results& results, const Array& x) const {
  if (x.rank() < 3 || x.rank() > 2 + kMostSpatialDims) {
    throw BadCall(fmt::format("{} has shape {}: it must be [N, C] and then one to three spatial dimensions",
                              x.name.text(), shape_text(x.shape)));
  }
  const std::size_t dims = x.rank() - 2;
  check_list("size", size, dims, 1);
  if (!stride.empty()) check_list("stride", stride, dims, 1);
  check_list("padding", padding, dims, 0);
  if (!padding_after.empty()) check_list("padding_after", padding_after, dims, 0);
  check_list("dilation", dilation, dims, 1);
  const Slides slides = slides_over(x);
  Sizes shape = results.shape_of(x);
  for (std::size_t dim = 0; dim < dims; ++dim) {
    const Slide& slide = slides[dim];
    const std::int64_t padded = slide.before + slide.extent + slide.after;
    if (std::max(padded, slide.span()) > kLargestDimension || slide.windows() < 1) {
      throw BadCall(
          fmt::format("{} has shape {}, and its dimension {} is {} long with its padding, where the window spans {}. "
                      "The window must fit, and both must be under 2^31",
                      x.name.text(), shape_text(x.shape), 2 + dim, padded, slide.span()));
    }
    shape[2 + dim] = slide.count_windows(shape[2 + dim]);
  }
  check_count(each_of(slides, &Slide::size), "size is");
  check_count(each_of(slides, &Slide::extent), "the spatial dimensions of x are");
  check_count(each_of(slides, &Slide::windows), "the windows count");
  return shape;
}

Slides Sliding::slides_over(const ConstTensor& x) const {
  Slides slides;
  for (std::size_t dim = 0; dim + 2 < x.rank(); ++dim) {
    const auto of = [dim](const Extents& values) { return values[values.size() == 1 ? 0 : dim]; };
    slides.push_back({x.shape[2 + dim], of(size), of(stride.empty() ? size : stride), of(dilation), of(padding),
                      of(padding_after.empty() ? padding : padding_after), ceil_mode});
  }
  return slides;
}

bool is_channels_last(const ConstTensor& x) {
  bool has_pixels = false;
  for (std::size_t dim = 2; dim < x.rank(); ++dim) {
    if (x.shape[dim] > 1 && std::abs(x.strides[dim]) <= std::abs(x.strides[1])) return false;
    has_pixels = has_pixels || x.shape[dim] > 1;
  }
  return has_pixels && x.shape[1] > 1 && x.strides[1] != 0;
}

Extents channels_last_order(std::size_t rank) {
  Extents order{0};
  for (std::int64_t dim = 2; std::cmp_less(dim, rank); ++dim) order.push_back(dim);
  order.push_back(1);
  return order;
}

}  // namespace kachel::detail::op
