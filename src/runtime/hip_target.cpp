#include "runtime/hip_target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/gpu_graph.hpp"
#include "runtime/gpu_table.hpp"
#include "runtime/hip_compiler.hpp"
#include "runtime/hip_runtime.hpp"
#include "runtime/kernel_table.hpp"

namespace kachel::detail {
namespace {

using gpu::RelaxedCaptureScope;
using hip::DeviceScope;
using hip::Result;

std::string text_of(const std::array<char, 256>& field) { return {field.begin(), std::ranges::find(field, '\0')}; }

/// The features after the colon do not matter: a code object that names none runs with either setting.
Arch arch_of(const hip::DeviceProperties& properties, int index) {
  const std::string full_name = text_of(properties.arch_name);
  const std::string name = full_name.substr(0, full_name.find(':'));
  if (const auto arch = amd_arch_named(name)) return *arch;
  throw Unavailable(
      fmt::format("no usable GPU: hip:{} ({}) is a {}, and Kachel has kernels for gfx942, gfx950 and gfx1201.", index,
                  text_of(properties.name), name));
}

/// Shared memory is fixed by the architecture. The caches and rates steer only the planner, and stay typical ones.
Hardware read_hardware(int index) {
  hip::DeviceProperties properties = {};
  check(hip::runtime().device_properties(&properties, index), "read the device's properties");
  Hardware hardware = typical_hardware(arch_of(properties, index));
  hardware.name = properties.name[0] == '\0' ? traits_of(hardware.arch).name : text_of(properties.name);
  hardware.sm_count = properties.multiprocessors;
  return hardware;
}

class HipKernel final : public Kernel {
 public:
  HipKernel(int device, std::string name, std::string code_object)
      : device_(device), name_(std::move(name)), code_object_(std::move(code_object)) {
    const RelaxedCaptureScope relaxed(api_);
    const DeviceScope scope(device_);
    gpu::Module module = nullptr;
    check(api_.load_module(&module, code_object_.data()), "load the kernel " + name_);
    const Result result = api_.module_function(&function_, module, name_.c_str());
    if (result == Result::not_found) {
      api_.take_last_error();
      throw Error(fmt::format("the source has no kernel {0}. Add KACHEL_EXPORT_KERNEL({0}, ...) to it.", name_));
    }
    check(result, "load the kernel " + name_);
  }

  void launch(const Launch& launch) const override {
    // A dispatch counts its threads, not its blocks, in 32 bits.
    const std::int64_t most_blocks = std::numeric_limits<std::uint32_t>::max() / std::max(launch.threads, 1);
    if (launch.blocks < 1 || launch.blocks > most_blocks) {
      throw BadCall(
          fmt::format("a launch of {} has {} blocks of {} threads, and must have from 1 to {}. Split the problem",
                      name_, launch.blocks, launch.threads, most_blocks));
    }
    if (launch.cluster != 1) {
      throw Error(fmt::format("a launch of {} has clusters of {}, and this GPU has none", name_, launch.cluster));
    }
    void* parameter = const_cast<void*>(launch.arguments);
    const DeviceScope scope(device_);
    const Result result = api_.launch(function_, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes,
                                      launch.stream, &parameter, nullptr);
    if (result == Result::success) return;
    hip::throw_failure(result, fmt::format("launch {} with {} blocks of {} threads and {} bytes of shared memory",
                                           name_, launch.blocks, launch.threads, launch.shared_bytes));
  }

 private:
  const hip::Api& api_ = hip::runtime();
  int device_;
  std::string name_;
  std::string code_object_;  ///< kept, as HIP does not promise to copy it
  gpu::Function function_ = nullptr;
};

class HipTarget final : public Target {
 public:
  explicit HipTarget(int index)
      : index_(index), name_(to_string(Device::hip(index))), hardware_(read_hardware(index)) {}

  const std::string& name() const override { return name_; }
  Device device() const override { return Device::hip(index_); }
  const Hardware& hardware() const override { return hardware_; }

  const Kernel& kernel(const KernelSource& source) override {
    return kernels_.find_or_load(source, [&] {
      return std::make_unique<HipKernel>(index_, source.name, compile_hip(source, hardware_.arch).binary);
    });
  }

  const Kernel& kernel_in(std::string_view code_object, const char* digest, const std::string& symbol) {
    return kernels_.find_or_load({symbol, digest},
                                 [&] { return std::make_unique<HipKernel>(index_, symbol, std::string(code_object)); });
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    const RelaxedCaptureScope relaxed(api_);
    const DeviceScope scope(index_);
    void* data = nullptr;
    const Result result = api_.allocate(&data, std::max<std::size_t>(bytes, 1));
    if (result != Result::success) hip::throw_failure(result, fmt::format("allocate {} bytes on {}", bytes, name_));
    return {data, [this](void* memory) { release(memory); }};
  }

  void fill(void* data, std::uint8_t value, std::size_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const DeviceScope scope(index_);
    check(api_.fill(data, value, bytes, stream), "fill memory");
  }

  void upload(void* to, const void* from_host, std::size_t bytes, Stream stream) override {
    copy_and_wait(api_.upload, to, from_host, bytes, stream, "copy to the device");
  }

  void download(void* to_host, const void* from, std::size_t bytes, Stream stream) override {
    copy_and_wait(api_.download, to_host, from, bytes, stream, "copy from the device");
  }

  void synchronize() override {
    const DeviceScope scope(index_);
    check(api_.synchronize_device(), "finish the device's work");
  }

  bool is_capturing(Stream stream) override {
    const DeviceScope scope(index_);
    gpu::CaptureStatus status = gpu::CaptureStatus::none;
    const Result result = api_.capture_status(stream, &status);
    if (result == Result::capture_implicit) {  // the default stream, while one that it waits for is capturing
      api_.take_last_error();
      return true;
    }
    check(result, "tell whether the stream is capturing");
    return status != gpu::CaptureStatus::none;
  }

  TensorMap make_tensor_map(const TensorMapSpec& /*spec*/) override {
    throw Error(fmt::format("{} has no tensor maps, which only Hopper's copy engine reads", name_));
  }

  double time_graph(const std::function<void(Stream)>& enqueue, Replays replays) override {
    const DeviceScope scope(index_);
    synchronize();  // the graph's inputs may still be on their way in another stream
    return gpu::time_graph(api_, enqueue, replays);
  }

 private:
  void copy_and_wait(decltype(hip::Api::upload) copy, void* to, const void* from, std::size_t bytes, Stream stream,
                     std::string_view action) {
    if (bytes == 0) return;
    gpu::refuse_during_capture(*this, stream, action);
    const RelaxedCaptureScope relaxed(api_);
    const DeviceScope scope(index_);
    check(copy(to, from, bytes, stream), action);
    check(api_.synchronize_stream(stream), action);
  }

  /// hipFree finds the memory's device and waits for it. If it fails, the device is lost and the memory with it.
  void release(void* data) const {
    const RelaxedCaptureScope relaxed(api_);
    api_.free(data);
  }

  const hip::Api& api_ = hip::runtime();
  int index_;
  std::string name_;
  Hardware hardware_;
  KernelTable kernels_;
};

int count_devices() {
  hip::runtime();  // says why, if there is no GPU at all
  return hip::device_count();
}

HipTarget& opened_hip(int index) {
  return opened_gpu<HipTarget>(Device::hip(index), count_devices, "HIP_VISIBLE_DEVICES");
}

}  // namespace

Target& hip_target(int index) { return opened_hip(index); }

const Kernel& hip_kernel_in(int index, std::string_view code_object, const char* digest, const std::string& symbol) {
  return opened_hip(index).kernel_in(code_object, digest, symbol);
}

}  // namespace kachel::detail
