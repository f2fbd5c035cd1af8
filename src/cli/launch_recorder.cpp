#include "cli/launch_recorder.hpp"

#include <list>
#include <utility>

namespace kachel::detail::cli {
namespace {

class RecordedKernel final : public Kernel {
 public:
  /// With null, its launches go unrecorded.
  explicit RecordedKernel(Recording* recording) : recording_(recording) {}

  void launch(const Launch& launch) const override {
    if (recording_ == nullptr) return;
    recording_->launches.push_back({launch.blocks, launch.threads, launch.cluster, launch.shared_bytes,
                                    *static_cast<const GemmArguments*>(launch.arguments)});
  }

 private:
  Recording* recording_;
};

class LaunchRecorder final : public Target {
 public:
  LaunchRecorder(Hardware hardware, std::string kernel_name, Recording& recording)
      : hardware_(std::move(hardware)), kernel_name_(std::move(kernel_name)), recording_(recording) {}

  const std::string& name() const override { return hardware_.name; }
  Device device() const override { return Device::cpu(); }
  const Hardware& hardware() const override { return hardware_; }

  const Kernel& kernel(const KernelSource& source) override {
    return source.name == kernel_name_ ? recorded_ : ignored_;
  }

  TensorMap make_tensor_map(const TensorMapSpec& spec) override {
    recording_.tensor_maps.push_back(spec);
    return {{recording_.tensor_maps.size()}};
  }

  void synchronize() override {}
  bool is_capturing(Stream /*stream*/) override { return false; }
  std::shared_ptr<void> allocate(std::size_t /*bytes*/) override { refuse(); }
  void fill(void* /*data*/, std::uint8_t /*value*/, std::size_t /*bytes*/, Stream /*stream*/) override { refuse(); }
  void upload(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, Stream /*stream*/) override { refuse(); }
  void download(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/, Stream /*stream*/) override { refuse(); }
  double time_graph(const std::function<void(Stream)>& /*enqueue*/, Replays /*replays*/) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { throw Error("this call does more than launch kernels, and cannot be described"); }

  Hardware hardware_;
  std::string kernel_name_;
  Recording& recording_;
  RecordedKernel recorded_{&recording_};
  RecordedKernel ignored_{nullptr};
};

}  // namespace

Target& launch_recorder(Hardware hardware, std::string kernel_name, Recording& recording) {
  static std::list<LaunchRecorder> recorders;  // The library remembers its plans by a target's address.
  return recorders.emplace_back(std::move(hardware), std::move(kernel_name), recording);
}

}  // namespace kachel::detail::cli
