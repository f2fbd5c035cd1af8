// Shows images and filters as matrices, and copies them where no kernel could read them fast as they lie.
#pragma once

#include "kachel/host/descriptor.hpp"
#include "op/sliding.hpp"
#include "op/steps.hpp"

namespace kachel::detail::op {

/// Moves one dimension to another place.
Tensor with_dim_moved(const Tensor& tensor, std::size_t from, std::size_t to);

/// Puts the groups, and each one's share, in the place of a dimension.
Tensor with_groups(const Tensor& tensor, std::size_t dim, std::int64_t groups);

/// Gives [groups, windows of all images, taps and a group's channels] of images [N, pixels..., channels]. A slide's
/// padding may be negative.
TensorDescriptor patches_of(const Tensor& images, std::int64_t groups, const Slides& slides);

/// With these slides, each pixel is a window.
Slides each_pixel_of(const Tensor& images);

/// Copies a view of rank 2 into scratch, whose rows are padded with zeros to a multiple of `multiple`, itself one of 4.
Matrix densify(StepLauncher& steps, const TensorDescriptor& view, const Tensor& of, Type type, std::int64_t multiple);

/// Gives images whose channels are contiguous. With `whole_vectors`, each group is aligned and padded to those.
Tensor with_channels_last(StepLauncher& steps, const Tensor& images, std::int64_t groups, bool whole_vectors);

}  // namespace kachel::detail::op
