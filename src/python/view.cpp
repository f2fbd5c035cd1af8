#include "python/view.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <utility>

#include "runtime/cuda_driver.hpp"
#include "runtime/hip_runtime.hpp"

namespace kachel::detail::python {
namespace {

std::int64_t saturating_product(std::int64_t a, std::int64_t b) {
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  return b != 0 && a > kLargest / b ? kLargest : a * b;
}

Extents dense_strides(const Extents& shape) {
  Extents strides(shape.size());
  std::int64_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride = saturating_product(stride, shape[dim]);
  }
  return strides;
}

/// Whose GPUs the indices count, or `cpu` until that is settled.
std::atomic<Device::Kind> settled_gpu_kind = Device::Kind::cpu;

/// The first proposal stands.
Device::Kind settle_gpu_kind(Device::Kind proposed) {
  Device::Kind settled = Device::Kind::cpu;
  return settled_gpu_kind.compare_exchange_strong(settled, proposed) ? proposed : settled;
}

Device::Kind gpu_kind() {
  if (const Device::Kind kind = settled_gpu_kind; kind != Device::Kind::cpu) return kind;
  const bool only_amd = cuda::device_count() == 0 && hip::device_count() > 0;
  return settle_gpu_kind(only_amd ? Device::Kind::hip : Device::Kind::cuda);
}

int device_index_of(const nb::ndarray<nb::ro>& capsule) {
  switch (capsule.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: return index_of(Device::cpu());
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: use_gpus_of(Device::Kind::cuda); return capsule.device_id();
    case nb::device::rocm::value: use_gpus_of(Device::Kind::hip); return capsule.device_id();
    default:
      throw BadCall(fmt::format("an array lies on a device of DLPack type {}: move it to the CPU or a GPU",
                                capsule.device_type()));
  }
}

}  // namespace

void use_gpus_of(Device::Kind kind) {
  if (settle_gpu_kind(kind) == kind) return;
  const bool amd = kind == Device::Kind::hip;
  throw BadCall(fmt::format("an array is for {}'s GPUs, and this process has used {}'s: give each its own process",
                            amd ? "AMD" : "NVIDIA", amd ? "NVIDIA" : "AMD"));
}

Device device_at(int index) { return index < 0 ? Device::cpu() : Device{gpu_kind(), index}; }

int index_of(Device device) { return device.kind == Device::Kind::cpu ? -1 : device.index; }

std::string to_string(const Extents& shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

nb::tuple to_tuple(const Extents& extents) {
  nb::list list;
  for (const std::int64_t extent : extents) list.append(extent);
  return nb::tuple(list);
}

View::View(nb::object array, std::uintptr_t address, Type type, int device, Extents shape,
           std::optional<Extents> strides)
    : array_(std::move(array)),
      data_(reinterpret_cast<void*>(address)),  // NOLINT(performance-no-int-to-ptr): frameworks give it as an integer
      type_(type),
      device_(device_at(device)),
      shape_(std::move(shape)),
      // Frameworks leave arbitrary strides on an array without elements.
      strides_(strides && !empty() ? std::move(*strides) : dense_strides(shape_)) {}

View View::from_dlpack(nb::object array, const nb::ndarray<nb::ro>& capsule, Type type) {
  const std::size_t rank = capsule.ndim();
  View view(std::move(array), reinterpret_cast<std::uintptr_t>(capsule.data()), type, device_index_of(capsule),
            Extents(capsule.shape_ptr(), capsule.shape_ptr() + rank),
            Extents(capsule.stride_ptr(), capsule.stride_ptr() + rank));
  view.capsule_ = capsule;
  return view;
}

bool View::empty() const { return std::ranges::find(shape_, 0) != shape_.end(); }

std::int64_t View::rows() const {
  std::int64_t rows = 1;
  for (std::size_t dim = 0; dim + 1 < shape_.size(); ++dim) rows = saturating_product(rows, shape_[dim]);
  return rows;
}

std::optional<std::int64_t> View::row_stride() const {
  if (shape_.empty()) return std::nullopt;
  // The stride of a dimension of one element is arbitrary, so it must neither decide nor be passed on.
  std::int64_t stride = shape_.back();
  if (empty()) return stride;
  std::int64_t inner_rows = 1;
  for (std::size_t dim = shape_.size() - 1; dim-- > 0;) {
    if (shape_[dim] == 1) continue;
    if (inner_rows == 1) stride = strides_[dim];
    if (strides_[dim] != stride * inner_rows) return std::nullopt;
    inner_rows *= shape_[dim];
  }
  return stride;
}

Matrix View::as_rows(std::string_view name) const {
  const std::optional<std::int64_t> stride = row_stride();
  if (!stride) {
    throw BadCall(fmt::format("{} has shape {} and strides {}, so its rows are not evenly spaced: make it contiguous",
                              name, to_string(shape_), to_string(strides_)));
  }
  return {data_, type_, device_, rows(), shape_.back(), *stride, shape_.back() == 1 ? 1 : strides_.back()};
}

Matrix View::as_matrix(std::string_view name) const {
  if (shape_.size() != 2) {
    throw BadCall(fmt::format("{} has shape {}: it must have two dimensions", name, to_string(shape_)));
  }
  return as_rows(name);
}

ConstVector View::as_vector(std::string_view name) const {
  if (shape_.size() != 1) {
    throw BadCall(fmt::format("{} has shape {}: it must have one dimension", name, to_string(shape_)));
  }
  return {data_, type_, device_, shape_[0], as_rows(name).col_stride};
}

}  // namespace kachel::detail::python
