#include "runtime/cuda_target.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <span>
#include <utility>

#include "runtime/cuda_device.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/gpu_graph.hpp"
#include "runtime/gpu_table.hpp"
#include "runtime/kernel_table.hpp"
#include "runtime/nvrtc.hpp"
#include "runtime/nvrtc_library.hpp"

namespace kachel::detail {
namespace {

using cuda::check;
using cuda::ContextScope;
using cuda::Result;
using gpu::RelaxedCaptureScope;

cuda::Address address_of(const void* data) { return std::bit_cast<cuda::Address>(data); }

cuda::ElementType element_type(int bytes) {
  switch (bytes) {
    case 1: return cuda::ElementType::uint8;
    case 2: return cuda::ElementType::uint16;
    case 4: return cuda::ElementType::uint32;
    default: throw Error(fmt::format("a tensor map's element_bytes is {}, and must be 1, 2 or 4", bytes));
  }
}

cuda::Swizzle swizzle(int bytes) {
  switch (bytes) {
    case 0: return cuda::Swizzle::none;
    case 32: return cuda::Swizzle::bytes32;
    case 64: return cuda::Swizzle::bytes64;
    case 128: return cuda::Swizzle::bytes128;
    default: throw Error(fmt::format("a tensor map's swizzle_bytes is {}, and must be 0, 32, 64 or 128", bytes));
  }
}

Result encode_tiled(const cuda::Api& api, TensorMap& map, const TensorMapSpec& spec) {
  static constexpr std::array<std::uint32_t, kMaxMapRank> kEveryElement = {1, 1, 1, 1, 1};
  return api.encode_tensor_map(&map, element_type(spec.element_bytes), spec.rank, const_cast<void*>(spec.data),
                               spec.extents.data(), spec.stride_bytes.data(), spec.box.data(), kEveryElement.data(),
                               cuda::Interleave::none, swizzle(spec.swizzle_bytes), cuda::L2Promotion::bytes128,
                               cuda::OutOfBoundsFill::zeros);
}

Result encode_im2col(const cuda::Api& api, TensorMap& map, const TensorMapSpec& spec) {
  std::array<int, kMaxImageDims> lower{};
  std::array<int, kMaxImageDims> upper{};
  std::array<std::uint32_t, kMaxMapRank> strides{1, 1, 1, 1, 1};
  std::ranges::copy(spec.im2col.lower, lower.begin());
  std::ranges::copy(spec.im2col.upper, upper.begin());
  std::copy_n(spec.im2col.strides.begin(), spec.rank - 2, strides.begin() + 1);
  return api.encode_im2col_map(&map, element_type(spec.element_bytes), spec.rank, const_cast<void*>(spec.data),
                               spec.extents.data(), spec.stride_bytes.data(), lower.data(), upper.data(), spec.box[0],
                               spec.box[1], strides.data(), cuda::Interleave::none, swizzle(spec.swizzle_bytes),
                               cuda::L2Promotion::bytes128, cuda::OutOfBoundsFill::zeros);
}

std::string describe(const TensorMapSpec& spec) {
  return fmt::format(
      "a tensor map of rank {} at {} with {}-byte elements, extents {}, strides {}, box {} and swizzle {}", spec.rank,
      spec.data, spec.element_bytes, std::span(spec.extents).first(spec.rank),
      std::span(spec.stride_bytes).first(spec.rank - 1), std::span(spec.box).first(spec.rank), spec.swizzle_bytes);
}

cuda::Module load_module(const std::string& name, const std::string& cubin) {
  cuda::Module module = nullptr;
  const Result result = cuda::driver().load_module(&module, cubin.data());
  if (result == Result::success) return module;
  const int driver_major = cuda::driver_version() / 1000;
  if (nvrtc().major > driver_major) {
    throw Unavailable(
        fmt::format("NVRTC {} is too new for this driver, which runs CUDA {}: {}. Update the driver, or set "
                    "KACHEL_NVRTC to the path of a libnvrtc.so.{}.",
                    nvrtc().major, driver_major, cuda::describe(result), driver_major));
  }
  cuda::throw_failure(result, "load the kernel " + name);
}

cuda::Function load_function(const std::string& name, const std::string& cubin) {
  cuda::Function function = nullptr;
  const Result result = cuda::driver().module_function(&function, load_module(name, cubin), name.c_str());
  if (result == Result::not_found) {
    throw Error(fmt::format("the source has no kernel {0}. Add KACHEL_EXPORT_KERNEL({0}, ...) to it.", name));
  }
  check(result, "load the kernel " + name);
  return function;
}

class CudaKernel final : public Kernel {
 public:
  /// `find` is called in the device's context.
  CudaKernel(const cuda::OpenDevice& device, std::string name, const std::function<cuda::Function()>& find)
      : context_(device.context), can_overlap_(device.hardware.arch == Arch::sm90), name_(std::move(name)) {
    const RelaxedCaptureScope relaxed(api_);
    const ContextScope scope(context_);
    function_ = find();
    allow_shared_memory(device.hardware.shared_bytes_per_block);
  }

  /// Code from older PTX has no instruction with which to wait for the previous kernel.
  bool can_wait() const {
    const ContextScope scope(context_);
    int version = 0;
    check(api_.function_attribute(&version, cuda::FunctionAttribute::ptx_version, function_), "read a kernel's target");
    return version >= 90;
  }

  void launch(const Launch& launch) const override {
    if (launch.blocks < 1 || launch.blocks > std::numeric_limits<int>::max()) {
      throw Error(fmt::format("a launch of {} has {} blocks, and must have from 1 to 2^31 - 1", name_, launch.blocks));
    }
    std::array<cuda::LaunchAttribute, 2> attributes;
    unsigned count = 0;
    if (launch.cluster > 1) {
      attributes[count++] = {cuda::LaunchAttributeId::cluster_dimension, {static_cast<unsigned>(launch.cluster), 1, 1}};
    }
    if (launch.overlap && can_overlap_) {
      attributes[count++] = {cuda::LaunchAttributeId::programmatic_stream_serialization, {1}};
    }
    const cuda::LaunchConfig config = {.grid = {static_cast<unsigned>(launch.blocks), 1, 1},
                                       .block = {static_cast<unsigned>(launch.threads), 1, 1},
                                       .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                                       .stream = launch.stream,
                                       .attributes = attributes.data(),
                                       .attribute_count = count};
    void* parameter = const_cast<void*>(launch.arguments);
    const ContextScope scope(context_);
    const Result result = api_.launch(&config, function_, &parameter, nullptr);
    if (result != Result::success) throw_refused(result, launch);
  }

 private:
  /// The limit starts at 48 KiB. A high one costs nothing: occupancy follows what each launch asks for.
  void allow_shared_memory(int bytes_per_block) {
    int static_bytes = 0;
    check(api_.function_attribute(&static_bytes, cuda::FunctionAttribute::static_shared_bytes, function_),
          "read a kernel's shared memory size");
    check(api_.set_function_attribute(function_, cuda::FunctionAttribute::max_dynamic_shared_bytes,
                                      bytes_per_block - static_bytes),
          "raise a kernel's shared memory limit");
  }

  [[noreturn]] void throw_refused(Result result, const Launch& launch) const {
    cuda::throw_failure(
        result, fmt::format("launch {} with {} blocks of {} threads, clusters of {} and {} bytes of shared memory",
                            name_, launch.blocks, launch.threads, launch.cluster, launch.shared_bytes));
  }

  const cuda::Api& api_ = cuda::driver();
  cuda::Context context_;
  cuda::Function function_ = nullptr;
  bool can_overlap_;
  std::string name_;
};

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(int index)
      : index_(index), name_(to_string(Device::cuda(index))), gpu_(cuda::open_device(index)) {}

  const std::string& name() const override { return name_; }
  Device device() const override { return Device::cuda(index_); }
  const Hardware& hardware() const override { return gpu_.hardware; }
  const std::string& gpu_arch() const { return gpu_.gpu_arch; }

  const Kernel& kernel(const KernelSource& source) override {
    return kernels_.find_or_load(source, [&] {
      const std::string cubin = compile_cuda(source, gpu_.gpu_arch).binary;
      return std::make_unique<CudaKernel>(gpu_, source.name, [&] { return load_function(source.name, cubin); });
    });
  }

  /// Nothing is remembered, since the library that holds the kernel may be unloaded. The CUDA runtime has a table.
  void launch_linked(void* (*find_function)(), Launch launch) const {
    const CudaKernel kernel(gpu_, "a kernel", [find_function] { return static_cast<cuda::Function>(find_function()); });
    launch.overlap = launch.overlap && kernel.can_wait();
    kernel.launch(launch);
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const RelaxedCaptureScope relaxed(api_);
    const ContextScope scope(gpu_.context);
    cuda::Address address = 0;
    const Result result = api_.allocate(&address, std::max<std::size_t>(bytes, 1));
    if (result != Result::success) cuda::throw_failure(result, fmt::format("allocate {} bytes on {}", bytes, name_));
    return {std::bit_cast<void*>(address), [this](void* data) { release(data); }};
  }

  void fill(void* data, std::uint8_t value, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const ContextScope scope(gpu_.context);
    check(api_.fill(address_of(data), value, bytes, stream), "fill memory");
  }

  void upload(void* to, const void* from_host, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    copy_and_wait(stream, "copy to the device", [&] { return api_.upload(address_of(to), from_host, bytes, stream); });
  }

  void download(void* to_host, const void* from, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    copy_and_wait(stream, "copy from the device",
                  [&] { return api_.download(to_host, address_of(from), bytes, stream); });
  }

  void synchronize() override {
    const ContextScope scope(gpu_.context);
    check(api_.synchronize_context(), "finish the device's work");
  }

  bool is_capturing(Stream stream) override {
    const ContextScope scope(gpu_.context);
    cuda::CaptureStatus status = cuda::CaptureStatus::none;
    const Result result = api_.capture_status(stream, &status);
    // The default stream, while one that it waits for is capturing. Using it would break that capture just the same.
    if (result == Result::capture_implicit) return true;
    check(result, "tell whether the stream is capturing");
    return status != cuda::CaptureStatus::none;
  }

  TensorMap make_tensor_map(const TensorMapSpec& spec) override {
    if (spec.rank < 1 || spec.rank > kMaxMapRank) {
      throw Error(fmt::format("a tensor map's rank is {}, and must be from 1 to 5", spec.rank));
    }
    alignas(128) TensorMap map = {};  // as CUDA 13 declares its own type
    const ContextScope scope(gpu_.context);
    const Result result = spec.im2col.exists ? encode_im2col(api_, map, spec) : encode_tiled(api_, map, spec);
    if (result != Result::success) cuda::throw_failure(result, "make " + describe(spec));
    return map;
  }

  double time_graph(const std::function<void(Stream)>& enqueue, Replays replays) override {
    const ContextScope scope(gpu_.context);
    synchronize();  // the graph's inputs may still be on their way in another stream
    return gpu::time_graph(api_, enqueue, replays);
  }

 private:
  template <class Copy>
  void copy_and_wait(Stream stream, std::string_view action, const Copy& copy) {
    gpu::refuse_during_capture(*this, stream, action);
    const RelaxedCaptureScope relaxed(api_);
    const ContextScope scope(gpu_.context);
    check(copy(), action);
    check(api_.synchronize_stream(stream), action);
  }

  /// cuMemFree waits for the device itself. An explicit wait would break a capture, even in the relaxed mode.
  /// It fails only when the context is lost or the process is exiting, and then the memory is gone anyway.
  void release(void* data) const {
    const RelaxedCaptureScope relaxed(api_);
    if (api_.push_context(gpu_.context) != Result::success) return;
    api_.free(address_of(data));
    cuda::Context popped = nullptr;
    api_.pop_context(&popped);
  }

  const cuda::Api& api_ = cuda::driver();
  int index_;
  std::string name_;
  cuda::OpenDevice gpu_;
  KernelTable kernels_;
};

int count_devices() {
  cuda::driver();  // says why, if there is no GPU at all
  return cuda::device_count();
}

CudaTarget& opened(int index) {
  return opened_gpu<CudaTarget>(Device::cuda(index), count_devices, "CUDA_VISIBLE_DEVICES");
}

}  // namespace

Target& cuda_target(int index) { return opened(index); }

const std::string& cuda_gpu_arch(int index) { return opened(index).gpu_arch(); }

void launch_on_cuda(int index, void* (*find_function)(), const Launch& launch) {
  opened(index).launch_linked(find_function, launch);
}

}  // namespace kachel::detail
