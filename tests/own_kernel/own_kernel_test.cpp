// The host interface for a kernel of one's own, and the errors that its author meets. tests/package builds such kernels
// by the CMake call, also for a GPU.
#include <fmt/format.h>

#include <numeric>
#include <sstream>

#include "base/files.hpp"
#include "base/process.hpp"
#include "kachel/host/launch.hpp"
#include "kachel/tile/arguments.hpp"
#include "kachel/tile/sync.hpp"
#include "runtime/host_compiler.hpp"
#include "runtime/nvrtc.hpp"
#include "support/matrix.hpp"
#include "support/target.hpp"

namespace kachel::detail::test {
namespace {

constexpr Device kCpu = Device::cpu();
constexpr std::size_t kRowBytes = 32 * sizeof(float);

/// Block b copies row b. It reads before it waits for the previous kernel.
struct CopyRows {
  struct Arguments {
    StridedArray from, to;
  };
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kRow = Distribution{}.spread(Axis::col, kThreads);
    Tile<Type::fp32, kRow> tile;
    load_tile(tile, make_window<kRow>(GlobalView<Type::fp32>(arguments.from), {block_index(), 0}));
    wait_for_previous_kernel();
    store_tile(make_window<kRow>(GlobalView<Type::fp32>(arguments.to), {block_index(), 0}), tile);
  }
};

std::vector<float> values_of(const Buffer& buffer) {
  std::vector<float> values(buffer.bytes() / sizeof(float));
  buffer.download(values.data(), buffer.bytes());
  return values;
}

class OwnKernel : public testing::Test {
 protected:
  OwnKernel() {
    std::iota(values_.begin(), values_.end(), 0.0F);
    from_.upload(values_.data(), from_.bytes());
  }

  /// The arrays claim a row more than the buffers have.
  void copy(const LaunchOptions& options, void* from = nullptr, Device device = kernel_device()) {
    launch<CopyRows>(device, options, {{from != nullptr ? from : from_.data(), 3, 32, 32}, {to_.data(), 3, 32, 32}});
  }

  bool is_untouched() const {
    return std::ranges::all_of(values_of(to_), [](float x) { return x != x; });
  }

  std::vector<float> values_ = std::vector<float>(64);
  Buffer from_{kCpu, 2 * kRowBytes};
  Buffer to_{kCpu, 2 * kRowBytes};
};

TEST_F(OwnKernel, RunsAsManyBlocksAsAsked) {
  copy({.blocks = 0});
  EXPECT_TRUE(is_untouched());
  copy({.blocks = 2});
  EXPECT_EQ(values_of(to_), values_);
}

TEST_F(OwnKernel, ABadLaunchNamesTheOption) {
  expect_error<BadCall>([&] { copy({.blocks = -1}); }, "blocks is -1", "from 0 to");
  expect_error<BadCall>([&] { copy({.blocks = std::int64_t{1} << 31}); }, "blocks is 2147483648");
  expect_error<BadCall>([&] { copy({.cluster = 0}); }, "cluster is 0", "sim:sm90", "from 1 to 8");
  expect_error<BadCall>([&] { copy({.blocks = 3, .cluster = 2}); }, "blocks is 3", "multiple of cluster, 2");
  expect_error<BadCall>([&] { copy({.shared_bytes = 1 << 20}); }, "shared_bytes is 1048576", "to 232448");
  expect_error<BadCall>([&] { copy({.read_early = {values_.data()}}); }, "read_early", "no Buffer");
  expect_error<BadCall>([&] { copy({}, nullptr, Device::cuda(1)); }, "device is cuda:1", "kernel_device()");
  EXPECT_TRUE(is_untouched());
}

TEST_F(OwnKernel, MayTouchOnlyLiveBuffers) {
  expect_error<Error>([&] { copy({.blocks = 3}); }, "outside every region");
  expect_error<Error>([&] { copy({}, values_.data()); }, "outside every region");
  void* const data = from_.data();
  {
    const Buffer last_handle = std::move(from_);
    copy({}, data);
  }
  expect_error<Error>([&] { copy({}, data); }, "outside every region");
}

TEST_F(OwnKernel, ReadsEarlyOnlyWhatTheLaunchAllows) {
  expect_error<Error>([&] { copy({.overlap = true, .read_early = {to_.data()}}); }, "wait_for_previous_kernel");
  copy({.blocks = 2, .overlap = true, .read_early = {from_.data()}});
  EXPECT_EQ(values_of(to_), values_);
}

TEST(Buffer, CopiesItsFirstBytesAndNoMoreThanItHas) {
  for (const Target* target : test_targets()) {
    Buffer buffer(target->device(), 3 * sizeof(float));
    std::vector<float> host = {1, 2, 3, 4};
    buffer.upload(host.data(), 12);
    buffer.upload(&host.back(), 4);
    expect_error<BadCall>([&] { buffer.upload(host.data(), 16); }, "bytes is 16", "only 12");
    expect_error<BadCall>([&] { buffer.download(host.data(), 16); }, "bytes is 16", "only 12");
    expect_error<BadCall>([&] { buffer.download(nullptr, 4); }, "to_host is null");
    synchronize(buffer.device());
    EXPECT_THAT(values_of(buffer), testing::ElementsAre(4, 2, 3));
  }
}

TEST(TensorMap, ABadOneNamesTheArgument) {
  const Buffer buffer(kCpu, 4096);
  const char* data = static_cast<const char*>(buffer.data());
  const auto refuses = [](const ConstMatrix& matrix, Coord shape, Axis contiguous, const char* reason) {
    expect_error<BadCall>([&] { make_tensor_map(matrix, shape, contiguous); }, reason);
  };
  const ConstMatrix good{data, Type::bf16, kCpu, 8, 72};
  refuses({data, Type::int4, kCpu, 8, 64}, {8, 256}, Axis::col, "the type int4");
  refuses({data + 2, Type::bf16, kCpu, 8, 64}, {8, 64}, Axis::col, "multiple of 16");
  refuses({data, Type::bf16, kCpu, 0, 64}, {8, 64}, Axis::col, "matrix is [0, 64]");
  refuses({data, Type::bf16, kCpu, 8, 68}, {8, 64}, Axis::col, "row_stride of 68, but needs a multiple of 8");
  refuses(good, {64, 8}, Axis::row, "row_stride of 72, but needs 1");
  refuses(good, {8, 32}, Axis::col, "shape.col is 32");
  refuses(good, {12, 64}, Axis::col, "shape.row is 12");
  refuses(good, {264, 64}, Axis::col, "shape.row is 264");
  const auto refuses_tensor = [&](const Extents& shape, const Extents& strides, int swizzle, const char* reason) {
    const ConstTensor tensor(data, Type::bf16, kCpu, shape, strides);
    expect_error<BadCall>([&] { make_tensor_map(tensor, {8, 64}, Axis::col, swizzle); }, reason);
  };
  refuses_tensor({1, 1, 1, 1, 8, 64}, {}, 128, "has 6 extents");
  refuses_tensor({2, 8, 64}, {516, 64, 1}, 128, "the stride 516");
  refuses_tensor({2, 8, 64}, {}, 48, "swizzle_bytes is 48");
}

/// Loads 8 tokens of one head of 48 from [batch, head, token, 48], and writes them out.
struct CopyHead {
  struct Arguments {
    TensorMap map;
    StridedArray to;
  };
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerSm = 1;

  static void run(const Arguments& arguments) {
    constexpr Distribution kCopy = coalesced({8, 48}, 4, kThreads);
    const SharedView<Type::fp32, swizzled_layout(Type::fp32, {8, 48}, Axis::col, 64)> stage(shared_memory());
    const StageRing<1> ring(shared_memory() + 2048);
    ring.initialise(kThreads, 1, 1);
    if (elect_lane()) async_load_tile(stage, matrix_of(arguments.map, 1, 2), {}, ring.expect(decltype(stage)::kBytes));
    ring.wait_until_full();
    store_tile(make_window<kCopy>(GlobalView<Type::fp32>(arguments.to)), loaded<kCopy>(make_window<kCopy>(stage)));
  }
};

TEST(TensorMap, OfHeadsEndsWithEachSequence) {
  std::vector<float> values(std::size_t{3} * 5 * 4 * 48);
  std::iota(values.begin(), values.end(), 0.0F);
  const Buffer from(kCpu, sizeof(float) * values.size());
  const Buffer to(kCpu, sizeof(float) * 8 * 48);
  std::ranges::copy(values, static_cast<float*>(from.data()));
  // The memory is [batch, token, head, 48].
  const ConstTensor heads(from.data(), Type::fp32, kCpu, {3, 4, 5, 48}, {960, 48, 192, 1});
  launch<CopyHead>(kCpu, {.shared_bytes = 4096},
                   {make_tensor_map(heads, {8, 48}, Axis::col, 64), {to.data(), 8, 48, 48}});
  for (int i = 0; i < 8 * 48; ++i) {
    EXPECT_EQ(static_cast<const float*>(to.data())[i], i / 48 < 5 ? 960 + 96 + (i / 48 * 192) + (i % 48) : 0) << i;
  }
}

/// Each block writes the number of blocks into its column of the second matrix.
struct CountBlocks {
  struct Arguments {
    OutArray<Type::fp32, 3> counts;
  };
  static constexpr int kThreads = 1;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kSharedBytes = 4;

  static void run(const Arguments& arguments) {
    const SharedView<Type::fp32, Layout::strided(1, 1, 1)> stage(shared_memory());
    Tile<Type::fp32, Distribution{}> count;
    count.set(0, static_cast<float>(block_count()));
    store_element(stage, {}, count);
    store_element(arguments.counts.view(1), {0, block_index()}, load_element(stage, {}));
  }
};

TEST(DeclaredArguments, AreCheckedAndAPersistentGridFillsTheDevice) {
  const Buffer counts(kCpu, 2 * sizeof(float));
  const auto count = [&](Type type, const Extents& shape, std::int64_t blocks) {
    launch<CountBlocks>(kCpu, {.blocks = blocks, .persistent = true},
                        {array_argument({counts.data(), type, kCpu, shape}, "counts")});
    return values_of(counts).back();
  };
  EXPECT_EQ(count(Type::fp32, {2, 1, 1}, 5), 5);
  EXPECT_EQ(count(Type::fp32, {2, 1, 1}, 1000), 2 * 132);
  expect_error<BadCall>([&] { count(Type::bf16, {2, 1, 1}, 1); }, "counts has type bf16");
  expect_error<BadCall>([&] { count(Type::fp32, {2, 1}, 1); }, "counts has shape (2, 1)", "3 dimensions");
}

struct Mistake {
  const char* source;
  std::vector<std::string> cause;
};

const std::vector<Mistake> kMistakes = {
    {R"(#include "kachel/gemm/kernel.hpp"
using Kernel = kachel::detail::GemmKernel<kachel::Config{.stages = 77}>;
KACHEL_EXPORT_KERNEL(mistake, Kernel))",
     {"InvalidConfig", "\"stages\"", "77", "\"it must be from 1 to 16\""}},
    {R"(#include "kachel/tile/mma.hpp"
using namespace kachel;
constexpr TiledMma kMma{mma_sync(Type::bf16)};
KACHEL_DEVICE void mistake(Tile<Type::fp32, kMma.c()>& c, const Tile<Type::bf16, kMma.a()>& a) {
  mma<kMma>(c, a, a);
})",
     {"mma needs a B tile in the distribution TiledMma::b()"}},
    {R"(#include "kachel/tile/load_store.hpp"
using namespace kachel;
KACHEL_DEVICE void mistake(Tile<Type::bf16, coalesced({16, 16}, 8, 32)>& tile, const GlobalView<Type::bf16>& view) {
  load_tile(tile, make_window<coalesced({16, 32}, 8, 32)>(view));
})",
     {"load_tile needs a tile and a window of the same distribution"}},
};

/// `compile` throws Error with the compiler's log.
void expect_causes_first(const std::function<void(const KernelSource&)>& compile) {
  for (const Mistake& mistake : kMistakes) {
    std::istringstream log;
    try {
      compile({"mistake", mistake.source});
    } catch (const Unavailable& missing) {
      GTEST_SKIP() << missing.what();
    } catch (const Error& error) {
      log.str(error.what());
    }
    std::string line;
    while (std::getline(log, line) && line.find("error: ") == std::string::npos) continue;
    for (const std::string& part : mistake.cause) EXPECT_THAT(line, testing::HasSubstr(part)) << log.str();
  }
}

TEST(FirstErrorLine, NamesTheCauseUnderGcc) {
  const auto gcc = find_program("g++");
  if (!gcc) GTEST_SKIP() << "there is no g++";
  const ScopedVariable compiler("KACHEL_CXX", gcc);
  expect_causes_first([](const KernelSource& source) { compile_for_simulator(source, Arch::sm90); });
}

TEST(FirstErrorLine, NamesTheCauseUnderNvrtc) {
  expect_causes_first([](const KernelSource& source) { compile_cuda(source, "sm_90a"); });
}

TEST(FirstErrorLine, NamesTheCauseUnderNvcc) {
  if (!find_program(KACHEL_NVCC)) GTEST_SKIP() << "there is no nvcc";
  expect_causes_first([](const KernelSource& source) {
    const TemporaryFolder folder;
    const std::string path = folder.path() / "mistake.cu";
    write_file(path, source.text);
    const auto result = run_process({KACHEL_NVCC, "-std=c++20", "-arch=sm_90a", "-I",
                                     std::string(KACHEL_SOURCE_DIR) + "/include", "-cubin", path, "-o", path + "bin"});
    if (!result.succeeded) throw Error(result.output);
  });
}

}  // namespace
}  // namespace kachel::detail::test
