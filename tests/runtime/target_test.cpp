// What every target must do, on the simulators and on a GPU where there is one.
#include "support/target.hpp"

#include <array>
#include <future>
#include <numeric>

#include "runtime/cuda_device.hpp"
#include "runtime/cuda_driver.hpp"
#include "runtime/gpu_graph.hpp"
#include "runtime/kernels.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

std::vector<int> count_from(int first, std::size_t size) {
  std::vector<int> values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

/// Launches enough blocks to fill `out`.
void run(const Kernel& kernel, const DeviceArray<int>& out, int value, Launch launch = {}) {
  const Arguments arguments = {.out = out.data(), .value = value};
  const Region region = out.output();
  launch.blocks = static_cast<std::int64_t>(out.size()) / kThreads;
  launch.threads = kThreads;
  launch.arguments = &arguments;
  launch.regions = {&region, 1};
  kernel.launch(launch);
}

std::vector<Target*> targets_with(const std::function<bool(const Target&)>& property) {
  std::vector<Target*> targets = test_targets();
  std::erase_if(targets, [&](const Target* target) { return !property(*target); });
  return targets;
}

std::vector<Target*> hoppers() {
  return targets_with([](const Target& target) { return target.hardware().arch == Arch::sm90; });
}

std::vector<Target*> gpus() {
  return targets_with([](const Target& target) { return target.device().kind == Device::Kind::cuda; });
}

TEST(Target, AllocatesFillsAndCopies) {
  for (Target* target : test_targets()) {
    SCOPED_TRACE(target->name());
    const DeviceArray<std::uint8_t> array(*target, {1, 2, 3, 4, 5});
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(array.data()) % 256, 0);
    target->fill(array.data() + 1, 9, 3, nullptr);
    EXPECT_THAT(array.download(), testing::ElementsAre(1, 9, 9, 9, 5));
    EXPECT_TRUE(DeviceArray<int>(*target, 0).download().empty());
    EXPECT_THAT([&] { target->allocate(std::size_t{1} << 60); }, throws_with<Error>("1152921504606846976 bytes"));
  }
}

TEST(Target, RunsOneKernelFromSeveralThreads) {
  for (Target* target : test_targets()) {
    std::array<std::future<const Kernel*>, 4> kernels;
    for (int i = 0; i < std::ssize(kernels); ++i) {
      kernels.at(i) = std::async(std::launch::async, [=] {
        const Kernel& kernel = target->kernel(counting_kernel());
        const DeviceArray<int> out(*target, 3 * kThreads);
        run(kernel, out, i);
        EXPECT_EQ(out.download(), count_from(i, out.size())) << target->name();
        return &kernel;
      });
    }
    for (auto& kernel : kernels) EXPECT_EQ(kernel.get(), &target->kernel(counting_kernel()));
  }
}

TEST(Target, CompilesForItsOwnArchitectureAndGivesAllSharedMemory) {
  const KernelSource source = kernel_with(R"(
    const SharedAddress mine = arch::shared_memory() + (arguments.value - 4 - 4 * thread);
    arch::store<4>(mine, {{kArch == Arch::sm90 ? 90u : 80u}});
    write(arch::load<4>(mine).words[0]);)");
  for (Target* target : test_targets()) {
    const DeviceArray<int> out(*target, kThreads);
    const int bytes = target->hardware().shared_bytes_per_block;
    run(target->kernel(source), out, bytes, {.shared_bytes = bytes});
    EXPECT_THAT(out.download(), testing::Each(target->hardware().arch == Arch::sm90 ? 90 : 80)) << target->name();
    EXPECT_THROW(run(target->kernel(source), out, bytes, {.shared_bytes = bytes + 1024}), Error) << target->name();
  }
}

TEST(Target, ReportsABrokenSourceEachTime) {
  for (Target* target : test_targets()) {
    for (int i = 0; i < 2; ++i) {
      EXPECT_THAT([&] { target->kernel({"broken", "int x = undeclared;"}); }, throws_with<Error>("undeclared"));
    }
    EXPECT_THAT([&] { target->kernel({"other", counting_kernel().text}); }, throws_with<Error>("no kernel other"));
  }
}

TEST(Target, LaunchesOverlappedClusters) {
  if (hoppers().empty()) GTEST_SKIP() << "no target has clusters";
  const KernelSource source = kernel_with(R"(
    arch::let_next_kernel_start();
    const SharedAddress mine = arch::shared_memory() + 4 * thread;
    arch::store<4>(mine, {{u32((block ^ 1) * kThreads + thread + arguments.value)}});
    arch::cluster_arrive();
    arch::cluster_wait();
    arch::wait_for_previous_kernel();
    write(arch::load<4>(arch::in_block(mine, (block % 2) ^ 1)).words[0]);
    arch::cluster_arrive();
    arch::cluster_wait();)");
  for (Target* target : hoppers()) {
    const DeviceArray<int> out(*target, 4 * kThreads);
    for (const int value : {1, 2, 3}) {
      run(target->kernel(source), out, value, {.cluster = 2, .shared_bytes = 4 * kThreads, .overlap = true});
    }
    EXPECT_EQ(out.download(), count_from(3, out.size())) << target->name();
  }
}

TEST(Target, MakesTensorMapsThatFillWithZeros) {
  if (hoppers().empty()) GTEST_SKIP() << "no target has TMA";
  const KernelSource source = kernel_with(R"(
    const SharedAddress barrier = arch::shared_memory() + 4 * kThreads;
    if (thread == 0) {
      arch::barrier_init(barrier, 1);
      arch::fence_barrier_init();
    }
    arch::sync_threads(0, kThreads);
    if (thread == 0) {
      arch::barrier_arrive_and_expect(barrier, 4 * kThreads);
      arch::load_box(arch::shared_memory(), arguments.map, {0, 0}, barrier);
    }
    arch::barrier_wait(barrier, 0);
    write(arch::load<4>(arch::shared_memory() + 4 * thread).words[0]);)");
  std::vector<int> expected(kThreads);
  for (int i = 0; i < kThreads; ++i) expected[i] = i / 32 < 3 && i % 32 < 20 ? 1 + i / 32 * 24 + i % 32 : 0;

  for (Target* target : hoppers()) {
    const DeviceArray<int> in(*target, count_from(1, 3 * 24));
    TensorMapSpec spec = {
        .data = in.data(), .element_bytes = 4, .rank = 2, .extents = {20, 3}, .stride_bytes = {96}, .box = {32, 4}};
    for_each_completion(*target, [&] {
      const DeviceArray<int> out(*target, kThreads);
      const Arguments arguments = {.map = target->make_tensor_map(spec), .out = out.data()};
      const std::array regions = {in.input(), out.output()};
      target->kernel(source).launch(
          {.threads = kThreads, .shared_bytes = 1024, .arguments = &arguments, .regions = regions});
      EXPECT_EQ(out.download(), expected);
    });
    spec.stride_bytes = {100};
    EXPECT_THAT([&] { target->make_tensor_map(spec); }, throws_with<Error>("100"));
  }
}

TEST(Target, DescribesPossibleHardware) {
  for (const Target* target : test_targets()) {
    SCOPED_TRACE(target->name());
    const Hardware& hardware = target->hardware();
    EXPECT_EQ(hardware.shared_bytes_per_sm, hardware.shared_bytes_per_block + 1024);
    for (int size = 2; size <= 8; ++size) {
      for (int blocks = 1; blocks <= 8; ++blocks) {
        const int slots = hardware.slots(size, blocks);
        EXPECT_EQ(slots > 0, hardware.arch == Arch::sm90) << size << ", " << blocks;
        EXPECT_GE(slots, blocks * hardware.slots(size, 1)) << size << ", " << blocks;
        EXPECT_LE(slots, blocks * hardware.sm_count) << size << ", " << blocks;
      }
    }
  }
}

TEST(Simulator, RefusesToBeTimed) {
  EXPECT_THAT([] { find_target("sim:sm90").time_graph([](Stream) {}); }, throws_with<BadCall>("sim:sm90"));
}

TEST(Simulator, RefusesAnUnknownCompletion) {
  in_new_process([] {
    const ScopedVariable completion("KACHEL_SIM_COMPLETION", "soon");
    Target& target = find_target("sim:sm90");
    EXPECT_THAT([&] { run(target.kernel(counting_kernel()), {target, kThreads}, 0); },
                throws_with<BadCall>("'soon'", "early or late"));
  });
}

TEST(Gpu, CompilesAllocatesAndFreesDuringACapture) {
  if (gpus().empty()) GTEST_SKIP() << "there is no GPU";
  Target& target = *gpus().front();
  const cuda::Api& api = cuda::driver();
  const cuda::ContextScope scope(cuda::open_device(target.device().index).context);
  const DeviceArray<int> out(target, kThreads);
  auto older = target.allocate(1 << 22);
  const auto stream = gpu::make_stream(api);

  ASSERT_EQ(api.begin_capture(stream.get(), cuda::CaptureMode::global), cuda::Result::success);
  EXPECT_TRUE(target.is_capturing(stream.get()));
  older.reset();
  target.allocate(1 << 22).reset();
  std::async(std::launch::async, [&] { target.allocate(1 << 22).reset(); }).get();
  run(target.kernel(kernel_with("write(thread + 7);")), out, 0, {.stream = stream.get()});
  cuda::Graph graph = nullptr;
  ASSERT_EQ(api.end_capture(stream.get(), &graph), cuda::Result::success);

  cuda::GraphExec executable = nullptr;
  ASSERT_EQ(api.instantiate_graph(&executable, graph, 0), cuda::Result::success);
  EXPECT_THAT(out.download(), testing::Each(-1));
  ASSERT_EQ(api.launch_graph(executable, stream.get()), cuda::Result::success);
  EXPECT_EQ(out.download(), count_from(7, out.size()));
  api.destroy_graph_exec(executable);
  api.destroy_graph(graph);
}

TEST(Gpu, ReplaysTheGraphThatItTimes) {
  if (gpus().empty()) GTEST_SKIP() << "there is no GPU";
  Target& target = *gpus().front();
  const DeviceArray<int> out(target, kThreads);
  target.time_graph([&](Stream stream) { run(target.kernel(counting_kernel()), out, 5, {.stream = stream}); });
  EXPECT_EQ(out.download(), count_from(5, out.size()));
}

}  // namespace
}  // namespace kachel::detail::test
