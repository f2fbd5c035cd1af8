#include "python/view.hpp"

#include <fmt/format.h>

#include <atomic>
#include <utility>

#include "op/check.hpp"
#include "op/merge.hpp"
#include "python/bindings.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/hip_runtime.hpp"

namespace kachel::detail::python {
namespace {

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

}  // namespace

std::optional<Device> device_of(nb::dlpack::device device) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: return Device::cpu();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value: use_gpus_of(Device::Kind::cuda); return Device::cuda(device.device_id);
    case nb::device::rocm::value: use_gpus_of(Device::Kind::hip); return Device::hip(device.device_id);
    default: return std::nullopt;
  }
}

void use_gpus_of(Device::Kind kind) {
  if (settled_gpu_kind == kind || settle_gpu_kind(kind) == kind) return;
  const bool amd = kind == Device::Kind::hip;
  throw BadCall(fmt::format("an array is for {}'s GPUs, and this process has used {}'s: give each its own process",
                            amd ? "AMD" : "NVIDIA", amd ? "NVIDIA" : "AMD"));
}

Device device_at(int index) { return index < 0 ? Device::cpu() : Device{gpu_kind(), index}; }

int index_of(Device device) { return device.kind == Device::Kind::cpu ? -1 : device.index; }

IntTuple to_tuple(const Extents& extents) {
  auto tuple = nb::steal<IntTuple>(PyTuple_New(std::ssize(extents)));
  for (Py_ssize_t dim = 0; dim < std::ssize(extents); ++dim) {
    PyTuple_SetItem(tuple.ptr(), dim, nb::int_(extents[dim]).release().ptr());
  }
  return tuple;
}

View::View(nb::object array, std::uintptr_t address, Type type, int device, const Integers& shape,
           const std::optional<Integers>& strides)
    : array_(std::move(array)),
      tensor_(pointer_at(address), type, device_at(device), Extents::of(shape.data(), shape.size())) {
  // Frameworks leave arbitrary strides on an array without elements.
  if (strides && !has_no_elements(tensor_.shape)) tensor_.strides.assign(strides->data(), strides->size());
}

View View::from_dlpack(nb::object array, const nb::ndarray<nb::ro>& capsule, Type type) {
  const std::optional<Device> device = device_of({capsule.device_type(), capsule.device_id()});
  if (!device) {
    throw BadCall(
        fmt::format("an array lies on a device of DLPack type {}: move it to the CPU or a GPU", capsule.device_type()));
  }
  const std::size_t rank = capsule.ndim();
  View view(std::move(array), reinterpret_cast<std::uintptr_t>(capsule.data()), type, index_of(*device),
            Integers(capsule.shape_ptr(), capsule.shape_ptr() + rank),
            Integers(capsule.stride_ptr(), capsule.stride_ptr() + rank));
  view.capsule_ = capsule;
  return view;
}

bool View::collapses() const { return op::as_one_matrix(tensor_).has_value(); }

Matrix View::as_rows(std::string_view name) const {
  if (const std::optional<Matrix> matrix = op::as_one_matrix(tensor_)) return *matrix;
  check_leading(name, tensor_, 1);
  throw BadCall(fmt::format("{} has shape {} and strides {}, so its rows are not evenly spaced: make it contiguous",
                            name, shape_text(shape()), shape_text(strides())));
}

ConstVector View::as_vector(std::string_view name) const {
  check_rank(name, tensor_, 1);
  return detail::as_vector(tensor_);
}

}  // namespace kachel::detail::python
