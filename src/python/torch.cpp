// PyTorch's tensors at the speed of its own operators, with no link to its ABI. They are read through DLPack's C
// exchange interface, and made by the functions that torch.compile's generated code calls.
#include <nanobind/ndarray.h>

#include <array>

#include "python/bindings.hpp"
#include "python/framework.hpp"

namespace kachel::detail::python {
namespace {

/// DLPackExchangeAPI, as dlpack.h has it from version 1.2 on.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous;
  void (*allocate_managed_tensor)();
  void (*managed_tensor_from_object)();
  void (*managed_tensor_to_object)();
  /// It returns 0, or else sets a Python exception. The tensor borrows from the object.
  int (*tensor_from_object)(void* object, nb::dlpack::dltensor* tensor);
  void (*current_work_stream)();
};

std::optional<Type> type_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto if_bits = [&](int bits, Type type) { return dtype.bits == bits ? std::optional(type) : std::nullopt; };
  if (dtype.lanes != 1) return std::nullopt;
  switch (static_cast<Code>(dtype.code)) {
    case Code::Bfloat: return if_bits(16, Type::bf16);
    case Code::Float: return dtype.bits == 32 ? Type::fp32 : if_bits(16, Type::fp16);
    case Code::Int: return dtype.bits == 32 ? Type::int32 : if_bits(8, Type::int8);
    case Code::UInt: return if_bits(8, Type::uint8);
    case Code::Float8_E4M3FN: return if_bits(8, Type::fp8);
    case Code::Float8_E5M2: return if_bits(8, Type::bf8);
    default: return std::nullopt;
  }
}

/// Unlike nanobind's call operator, it has nothing to convert.
template <class... Handles>
nb::object call_quickly(nb::handle function, const Handles&... arguments) {
  const std::array<PyObject*, sizeof...(Handles)> pointers{arguments.ptr()...};
  PyObject* const result = PyObject_Vectorcall(function.ptr(), pointers.data(), pointers.size(), nullptr);
  if (result == nullptr) nb::raise_python_error();
  return nb::steal(result);
}

class TorchFramework final : public Framework {
 public:
  TorchFramework(nb::object python, const nb::object& shortcuts)
      : Framework(std::move(python)),
        api_(static_cast<const ExchangeApi*>(
            nb::cast<nb::capsule>(shortcuts.attr("exchange_api")).data("dlpack_exchange_api"))),
        is_neg_(shortcuts.attr("is_neg")),
        is_grad_enabled_(shortcuts.attr("is_grad_enabled")),
        forward_ad_(shortcuts.attr("forward_ad")),
        empty_on_cpu_(shortcuts.attr("empty_on_cpu")),
        empty_on_gpu_(shortcuts.attr("empty_on_gpu")),
        count_gpus_(shortcuts.attr("count_gpus")),
        current_gpu_(shortcuts.attr("current_gpu")),
        current_stream_(shortcuts.attr("current_stream")),
        increment_versions_(shortcuts.attr("increment_versions")) {
    for (const auto [type, dtype] : nb::cast<nb::dict>(shortcuts.attr("dtypes"))) {
      dtypes_.at(static_cast<std::size_t>(nb::cast<Type>(type))) = nb::borrow(dtype);
    }
  }

  bool has_usable_api() const { return api_->major == 1 && api_->minor >= 2 && api_->tensor_from_object != nullptr; }

  nb::object read(ArgumentName name, nb::handle array, Tensor& tensor) override {
    if (is_plain(array) && try_to_read(array, tensor)) return {};
    return Framework::read(name, array, tensor);
  }

  nb::object allocate(Tensor& tensor) override {
    const nb::object& dtype = dtypes_.at(static_cast<std::size_t>(tensor.type));
    const bool on_cpu = tensor.device == Device::cpu();
    if (!dtype || !(on_cpu || is_current(tensor.device))) {
      return Framework::allocate(tensor);
    }
    nb::object array =
        call_quickly(on_cpu ? empty_on_cpu_ : empty_on_gpu_, to_tuple(tensor.shape), to_tuple(tensor.strides), dtype);
    nb::dlpack::dltensor made;
    if (api_->tensor_from_object(array.ptr(), &made) != 0) nb::raise_python_error();
    tensor.data = address_of(made);
    return array;
  }

  Stream stream(Device device) override {
    if (device == Device::cpu()) return nullptr;
    return stream_at(nb::cast<std::uintptr_t>(call_quickly(current_stream_, nb::int_(device.index))));
  }

  void finish(Device /*device*/) override {}
  void refuse_read_only(nb::handle /*out*/) override {}
  void mark_written(nb::handle out) override { call_quickly(increment_versions_, nb::make_tuple(out)); }

 private:
  static void* address_of(const nb::dlpack::dltensor& tensor) {
    return static_cast<char*>(tensor.data) + tensor.byte_offset;
  }

  /// A process that sees one GPU need not ask. PyTorch has counted them by the time that it has a tensor on one.
  bool is_current(Device gpu) {
    if (gpu_count_ == 0) gpu_count_ = nb::cast<int>(call_quickly(count_gpus_));
    return gpu_count_ == 1 || nb::cast<int>(call_quickly(current_gpu_)) == gpu.index;
  }

  /// Whether the tensor's values are those in its memory, and nobody expects a derivative.
  bool is_plain(nb::handle array) const {
    if (nb::cast<int>(nb::getattr(forward_ad_, current_level_)) >= 0) return false;
    if (nb::getattr(array, requires_grad_).is(Py_True) && call_quickly(is_grad_enabled_).is(Py_True)) return false;
    return call_quickly(is_neg_, array).is(Py_False);
  }

  bool try_to_read(nb::handle array, Tensor& tensor) const {
    nb::dlpack::dltensor source;
    if (api_->tensor_from_object(array.ptr(), &source) != 0) {
      PyErr_Clear();
      return false;
    }
    const std::optional<Type> type = type_of(source.dtype);
    const std::optional<Device> device = device_of(source.device);
    if (!type || !device || source.data == nullptr || (source.strides == nullptr && source.ndim > 0)) return false;
    tensor.data = address_of(source);
    tensor.type = *type;
    tensor.device = *device;
    tensor.shape.assign(source.shape, source.ndim);
    tensor.strides.assign(source.strides, source.ndim);
    return !has_no_elements(tensor.shape);
  }

  const ExchangeApi* api_;
  nb::object is_neg_;
  nb::object is_grad_enabled_;
  nb::object forward_ad_;
  nb::object empty_on_cpu_;
  nb::object empty_on_gpu_;
  nb::object count_gpus_;
  nb::object current_gpu_;
  nb::object current_stream_;
  nb::object increment_versions_;
  int gpu_count_ = 0;
  std::array<nb::object, kTypeCount> dtypes_;
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object current_level_ = nb::steal(PyUnicode_InternFromString("_current_level"));
};

}  // namespace

std::unique_ptr<Framework> make_torch_framework(nb::object python) {
  auto framework = std::make_unique<TorchFramework>(python, python.attr("shortcuts"));
  if (framework->has_usable_api()) return framework;
  return std::make_unique<Framework>(std::move(python));
}

}  // namespace kachel::detail::python
