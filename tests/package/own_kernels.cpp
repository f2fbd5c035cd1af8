// Kernels of a user's own, with what the tutorial leaves out: tensor maps, clusters, and a fault for the checker.
#include <cstdio>
#include <numeric>
#include <vector>

#include "kachel/host/launch.hpp"
#include "kachel/tile/reduce.hpp"
#include "kachel/tile/sync.hpp"

using namespace kachel;

constexpr int kRows = 40;
constexpr int kCols = 72;
constexpr int kSkipped = 77;

/// Copies one tile a block, by TMA into shared memory and from there through registers.
template <Axis Contiguous>
struct Fetch {
  struct Arguments {
    TensorMap from;
    StridedArray to;
  };
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 1;
  using Stage = SharedView<Type::fp32, swizzled_layout(Type::fp32, {64, 32}, Contiguous)>;

  static KACHEL_DEVICE void run(const Arguments& arguments) {
    constexpr Distribution kCopy = coalesced({64, 32}, 1, kThreads);
    const Coord corner{0, 32 * block_index()};
    const Stage stage(shared_memory());
    const StageRing<1> ring(shared_memory() + Stage::kBytes);
    ring.initialise(kThreads, 1, kThreads / kLanes);
    wait_for_previous_kernel();
    if (thread_index() == 0) async_load_tile(stage, arguments.from, corner, ring.expect(Stage::kBytes));
    ring.wait_until_full();
    Tile<Type::fp32, kCopy> tile;
    load_tile(tile, make_window<kCopy>(stage));
    store_tile(make_window<kCopy>(GlobalView<Type::fp32>(arguments.to), corner), tile);
  }
};

/// Each block writes the sum of the block indices in its cluster of two.
struct SumPairs {
  using Arguments = StridedArray;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& out) {
    BlockReducer reducer(shared_memory(), 1, 2);
    const float own = thread_index() == 0 ? static_cast<float>(block_index()) : 0.0F;
    Tile<Type::fp32, Distribution{}> sum;
    sum.set(0, reducer.reduce(own, 0.0F, [](float a, float b) { return a + b; }));
    reducer.finish();
    if (thread_index() == 0)
      store_tile(make_window<Distribution{}>(GlobalView<Type::fp32>(out), {0, block_index()}), sum);
  }
};

/// Reads what another warp wrote, with no barrier between.
struct Race {
  struct Arguments {};
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& /*arguments*/) {
    constexpr Distribution kRow = Distribution{}.spread(Axis::col, kThreads);
    const SharedView<Type::fp32, Layout::strided(1, kThreads, kThreads)> row(shared_memory());
    Tile<Type::fp32, kRow> tile;
    store_tile(make_window<kRow>(row), tile);
    load_tile(tile, make_window<kRow>(row, {}, thread_index() + kLanes));  // the racing read
  }
};

std::vector<float> values_of(const Buffer& buffer) {
  std::vector<float> values(buffer.bytes() / sizeof(float));
  buffer.download(values.data(), buffer.bytes());
  return values;
}

template <Axis Contiguous>
void check_fetch(Device device, int row_stride, int col_stride) {
  std::vector<float> values(kRows * kCols);
  std::iota(values.begin(), values.end(), 0.0F);
  Buffer from(device, values.size() * sizeof(float));
  from.upload(values.data(), from.bytes());
  const Buffer to(device, from.bytes());
  const ConstMatrix matrix{from.data(), Type::fp32, device, kRows, kCols, row_stride, col_stride};
  launch<Fetch<Contiguous>>(
      device, {.blocks = ceil_div(kCols, 32), .shared_bytes = 64 << 10, .overlap = true},
      {make_tensor_map(matrix, {64, 32}, Contiguous), {to.data(), kRows, kCols, row_stride, col_stride}});
  if (values_of(to) != values) throw Error("the copy by TMA is wrong");
}

void check_clusters(Device device) {
  const Buffer out(device, 4 * sizeof(float));
  launch<SumPairs>(device, {.blocks = 4, .cluster = 2, .shared_bytes = BlockReducer::kBytes}, {out.data(), 1, 4, 4});
  if (values_of(out) != std::vector<float>{1, 1, 5, 5}) throw Error("the sums over clusters are wrong");
}

int main(int argc, char** /*argv*/) {
  const Device device = kernel_device();
  try {
    const Buffer probe(device, 16);
    make_tensor_map({probe.data(), Type::fp32, device, 1, 4}, {8, 32});
  } catch (const Unavailable& no_hopper) {
    std::printf("Skipped: %s\n", no_hopper.what());
    return kSkipped;
  }
  try {
    if (argc > 1) launch<Race>(device, {.shared_bytes = 256}, {});
    check_fetch<Axis::col>(device, kCols, 1);
    check_fetch<Axis::row>(device, 1, kRows);
    check_clusters(device);
  } catch (const Error& error) {
    std::printf("%s\n", error.what());
    return 1;
  }
  return 0;
}
