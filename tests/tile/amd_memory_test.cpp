// AMD's ways through memory: buffers, loads straight to shared memory, transposing loads, and their bank conflicts.
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <array>

#include "kachel/core/instruction.hpp"
#include "sim/check/tally.hpp"
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kThreads = 256;
constexpr int kOperandRows = 128;

constexpr const char* kText = R"(
template <Type T, int Bytes, Axis Along = kCol>
using Buffered = GlobalView<T, Access{.vector_bytes = Bytes, .vector_axis = Along, .buffered = true}>;

KACHEL_DEVICE Coord before(Coord where, Coord step) { return {where.row - step.row, where.col - step.col}; }

template <Type T, int Bytes>
KACHEL_DEVICE void through_buffers(const Arguments& a) {
  constexpr Distribution kRuns = coalesced({32, 32}, greater(Bytes * 8 / bits_of(T), 1), 128);
  if (!takes_part<kRuns>()) return;
  Tile<T, kRuns> tile;
  load_tile(tile, make_window<kRuns>(Buffered<T, Bytes>(a.in), before(a.in_origin, a.step)).moved(a.step));
  store_tile(make_window<kRuns>(Buffered<T, Bytes>(a.out), before(a.out_origin, a.step)).moved(a.step), tile);
}

/// The first operand of a product of 128 rows, in the block's 256 threads.
template <Type T, int Side, int Depth>
inline constexpr Distribution kOperand = [] {
  const Instruction one = is_gfx9(kArch) ? mfma(T, T, Side) : wmma(T, T);
  return TiledMma{one, {128 / Side / (256 / kLanes), 1, Depth / one.shape.k}, 256 / kLanes}.a();
}();

template <Distribution D, Type T, Layout L>
KACHEL_DEVICE void read_stage(const Arguments& a, const SharedView<T, L>& stage) {
  sync_threads(256);
  copy<D>(Plain<T>(a.out), {}, stage, {});
}

template <Type T, int Side, int Depth>
KACHEL_DEVICE void k_major(const Arguments& a) {
  constexpr Distribution kCopy = line_after_line(T, {128, Depth}, kArch == Arch::gfx942 ? 4 : 16, 256);
  const SharedView<T, operand_layout(kArch, T, {128, Depth})> stage(shared_memory());
  const int copier = async_copier<kCopy>(stage);
  async_load_tile(make_window<kCopy>(stage, {}, copier),
                  make_window<kCopy>(Buffered<T, 16>(a.in), a.in_origin, copier));
  commit_async_loads();
  wait_async_loads<0>();
  read_stage<kOperand<T, Side, Depth>>(a, stage);
}

template <Type T, int Side, int Depth>
KACHEL_DEVICE void turned(const Arguments& a) {
  constexpr Distribution kLoad = transposing_blocks({128, Depth}, 128 / bits_of(T), 256, kRow);
  constexpr Distribution kStore = transposing_blocks({128, Depth}, 128 / bits_of(T), 256, kCol);
  const SharedView<T, operand_layout(kArch, T, {128, Depth})> stage(shared_memory());
  Tile<T, kLoad> tile;
  load_tile(tile, make_window<kLoad>(Buffered<T, 16, kRow>(a.in), a.in_origin));
  if (takes_part<kStore>()) store_tile(make_window<kStore>(stage), rearranged<kStore>(tile));
  read_stage<kOperand<T, Side, Depth>>(a, stage);
}

/// The input is the operand's transpose: K by rows.
template <Distribution D, class View>
KACHEL_DEVICE void output_transpose(const Arguments& a, const View& lines, Coord origin) {
  static_assert(detail::TransposingLoad<View, D.transposed()>::possible());
  Tile<View::kType, D> tile;
  load_tile_transpose(tile, make_window<D.transposed()>(lines, origin));
  store_tile(make_window<D>(Plain<View::kType>(a.out)), tile);
}

KACHEL_DEVICE StridedArray lines_of(const StridedArray& array) {
  return {array.data, array.cols, array.rows, array.col_stride, array.row_stride};
}

/// With the flag by load_tile from the operand's view, and otherwise by load_tile_transpose from that of its lines.
template <Type T, int Side, int Depth>
KACHEL_DEVICE void transposed_from_shared(const Arguments& a) {
  constexpr Layout kLayout = operand_layout(kArch, T, {128, Depth}, kRow);
  constexpr Distribution kCopy = line_after_line(T, {Depth, 128}, 16, 256).transposed();
  const SharedView<T, kLayout> stage(shared_memory());
  const int copier = async_copier<kCopy>(stage);
  async_load_tile(make_window<kCopy>(stage, {}, copier),
                  make_window<kCopy>(Buffered<T, 16, kRow>(a.in), a.in_origin, copier));
  wait_async_loads<0>();
  if (a.flag) return read_stage<kOperand<T, Side, Depth>>(a, stage);
  sync_threads(256);
  output_transpose<kOperand<T, Side, Depth>>(a, SharedView<T, kLayout.swap(0, 1)>(shared_memory()), {});
}

template <Type T, int Side, int Depth>
KACHEL_DEVICE void transposed_from_global(const Arguments& a) {
  const GlobalView<T, kVectors> lines(lines_of(a.in));
  output_transpose<kOperand<T, Side, Depth>>(a, lines, {a.in_origin.col, a.in_origin.row});
}
)";

struct Copy {
  Type type = Type::bf16;
  int bytes = 0;  ///< of one access. With 0, any strides will do

  std::string function() const { return fmt::format("through_buffers<Type::{}, {}>", name_of(type), bytes); }
};

constexpr std::array<Copy, 5> kCopies = {
    {{Type::uint8, 0}, {Type::bf16, 0}, {Type::int4, 4}, {Type::fp32, 8}, {Type::bf16, 16}}};

/// An operand's way from global memory to the registers of mma.
struct Route {
  std::string way;
  Type type = Type::bf16;
  int side = 16;
  int line_bytes = 128;  ///< along K

  int depth() const { return line_bytes * 8 / bits_of(type); }
  std::string function() const { return fmt::format("{}<Type::{}, {}, {}>", way, name_of(type), side, depth()); }
};

std::vector<Route> routes_of(Arch arch) {
  std::vector<Route> routes;
  for (const int side : is_gfx9(arch) ? std::vector{16, 32} : std::vector{16}) {
    for (const int line_bytes : test_all() ? std::vector{128, 256} : std::vector{128}) {
      for (const Type type : {Type::bf16, Type::int8, Type::fp32}) {
        if (type == Type::fp32 && (!test_all() || !is_gfx9(arch))) continue;
        routes.push_back({"k_major", type, side, line_bytes});
        if (test_all() || arch == Arch::gfx942 || (type == Type::bf16 && side == 16))
          routes.push_back({"turned", type, side, line_bytes});
        if (type == Type::fp32 || arch == Arch::gfx942) continue;
        routes.push_back({is_gfx9(arch) ? "transposed_from_shared" : "transposed_from_global", type, side, line_bytes});
      }
    }
  }
  return routes;
}

Kernels kernels_for(Arch arch) {
  Kernels kernels{kText, {}, arch};
  for (const Copy& copy : kCopies) kernels.functions.push_back(copy.function());
  for (const Route& route : routes_of(arch)) kernels.functions.push_back(route.function());
  return kernels;
}

class AmdMemory : public testing::TestWithParam<Arch> {
 protected:
  /// The window at `origin` of a matrix that is a little larger than it.
  void expect_operand(const Route& route, Coord origin, bool flag) const {
    const Storage storage{.along = route.way == "k_major" ? Axis::col : Axis::row, .gap = 16};
    const Matrix in = random_codes(route.type, {kOperandRows + 16, route.depth() + 16}, storage);
    expect_output(kernels_,
                  {.function = route.function(), .threads = kThreads, .in = in, .in_origin = origin, .flag = flag},
                  window_of(in, origin, {kOperandRows, route.depth()}));
  }

  Kernels kernels_ = kernels_for(GetParam());
};

TEST_P(AmdMemory, BuffersReadZerosAndDropWritesBeyondEachEdge) {
  constexpr Coord kShape{37, 40};
  for (const Copy& copy : kCopies) {
    const Storage storage = copy.bytes == 0 ? Storage{Axis::row, 3, 2} : Storage{.gap = 8};
    const Matrix in = random_codes(copy.type, kShape, storage);
    for (const auto& [from, to] : {std::pair<Coord, Coord>{{-3, -8}, {2, 8}},
                                   {{20, 24}, {0, 0}},
                                   {{1, 8}, {-5, -16}},
                                   {{0, 0}, {30, 32}},
                                   {{40, 0}, {0, 0}}}) {
      const Matrix window = window_of(in, from, {32, 32});
      const Coord corner = to;
      const auto written = [&](int row, int col) {
        const Coord inside{row - corner.row, col - corner.col};
        return window.contains(inside.row, inside.col) ? window.code(inside.row, inside.col) : unwritten(copy.type);
      };
      expect_output(kernels_,
                    {.function = copy.function(), .in = in, .in_origin = from, .out_origin = to, .step = {7, -16}},
                    make_matrix(copy.type, kShape, written, storage));
    }
  }
}

TEST_P(AmdMemory, OperandsArriveWithZerosBeyondEachEdge) {
  for (const Route& route : routes_of(GetParam())) {
    expect_operand(route, {48, 32}, false);
    expect_operand(route, {-16, -16}, true);
  }
}

TEST_P(AmdMemory, OperandsCrossSharedMemoryWithoutBankConflicts) {
  for (const Route& route : routes_of(GetParam())) {
    const sim::Tally tally;
    expect_operand(route, {}, true);
    if (IsSkipped()) return;
    std::int64_t requests = 0;
    for (const auto& [line, counts] : tally.lines()) {
      requests += counts.shared_requests;
      EXPECT_EQ(counts.bank_conflicts, 0) << route.function() << " at " << line.text() << ": " << to_string(counts);
    }
    EXPECT_EQ(requests > 0, route.way != "transposed_from_global") << route.function();
  }
}

TEST_P(AmdMemory, CompilesToACodeObject) { expect_compiles_for_gpus(kernels_); }

// ---- Past 4 GiB

/// Copies 16 rows from column 0 to column 64 by way of shared memory: first at `row`, and then at 16 more.
const KernelSource kFarCopy = {"far_copy", R"(
#include "kachel/tile/sync.hpp"
using namespace kachel;

struct FarCopy {
  struct Arguments {
    StridedArray array;
    int row;
  };
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerSm = 1;

  static KACHEL_DEVICE void run(const Arguments& a) {
    constexpr Distribution kRuns =
        Distribution{}.repeat(Axis::col, 4).spread(Axis::col, 16).spread(Axis::row, 4).repeat(Axis::row, 4);
    const GlobalView<Type::uint8, Access{.vector_bytes = 4, .buffered = true}> view(a.array);
    auto window = make_window<kRuns>(view, {a.row, 0});
    const auto stage = make_window<kRuns>(SharedView<Type::uint8, Layout::strided(16, 64, 64)>(shared_memory()));
    Tile<Type::uint8, kRuns> tile;
    async_load_tile(stage, window);
    wait_async_loads<0>();
    load_tile(tile, stage);
    store_tile(window.moved({0, 64}), tile);
    window.move({16, 0});
    load_tile(tile, window);
    store_tile(window.moved({0, 64}), tile);
  }
};
KACHEL_EXPORT_KERNEL(far_copy, FarCopy)
)"};

/// 72 rows of 128 bytes, 128 MiB apart. Only their own pages take memory.
class FarRows {
 public:
  static constexpr int kRows = 72;
  static constexpr i64 kStride = i64{1} << 27;
  static constexpr std::size_t kBytes = kRows * kStride;

  FarRows() = default;
  FarRows(const FarRows&) = delete;
  FarRows& operator=(const FarRows&) = delete;
  ~FarRows() { munmap(start_, kBytes); }

  bool exists() const { return start_ != MAP_FAILED; }
  u8& at(int row, int col) const { return static_cast<u8*>(start_)[(row * kStride) + col]; }

  void copy(Arch arch, int first_row, i64 stride = kStride) const {
    const struct {
      StridedArray array;
      int row;
    } arguments{{start_, kRows, 128, stride, 1}, first_row};
    const std::array regions = {Region{.begin = start_, .bytes = kBytes, .writable = true}};
    find_target(fmt::format("sim:{}", traits_of(arch).name))
        .kernel(kFarCopy)
        .launch({.threads = 64, .shared_bytes = 1024, .arguments = &arguments, .regions = regions});
  }

 private:
  void* start_ = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
};

TEST_P(AmdMemory, BuffersReachPast4GiB) {
  const FarRows rows;
  if (!rows.exists()) GTEST_SKIP() << "this process cannot reserve 9 GiB of addresses";
  const auto code = [](int row, int col) { return 1 + (((3 * row) + col) % 255); };
  for (int i = 0; i < FarRows::kRows * 64; ++i) rows.at(i / 64, i % 64) = code(i / 64, i % 64);
  rows.copy(GetParam(), 12);  // the second window lies across 4 GiB
  rows.copy(GetParam(), 50);  // and here across the array's end
  for (int i = 0; i < FarRows::kRows * 64; ++i) {
    const int row = i / 64;
    const bool copied = (row >= 12 && row < 44) || row >= 50;
    ASSERT_EQ(rows.at(row, 64 + (i % 64)), copied ? code(row, i % 64) : 0) << "row " << row;
  }
  const auto refusal = [](const char* part) { return testing::ThrowsMessage<Error>(testing::HasSubstr(part)); };
  EXPECT_THAT([&] { rows.copy(GetParam(), 0, 2 * FarRows::kStride); }, refusal("2 GiB"));
  EXPECT_THAT([&] { rows.copy(GetParam(), -16, -128); }, refusal("no negative stride"));
  expect_compiles_for_gpus(kFarCopy, GetParam());
}

INSTANTIATE_TEST_SUITE_P(On, AmdMemory, kAmdArchs, name_of_arch);

}  // namespace
}  // namespace kachel::detail::test
