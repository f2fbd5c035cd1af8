#include "tile/harness.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "runtime/hip_compiler.hpp"
#include "runtime/nvrtc.hpp"

namespace kachel::detail::test {
namespace {

constexpr int kMarginBytes = 256;
constexpr int kSharedBytes = 48 * 1024;

struct Arguments {
  TensorMap in_map = {};
  TensorMap out_map = {};
  StridedArray in = {};
  StridedArray other = {};
  StridedArray annex = {};
  StridedArray out = {};
  Coord in_origin = {};
  Coord out_origin = {};
  Coord step = {};
  int function = 0;
  int threads = 0;
  bool flag = false;
  Descriptor descriptor = {};
};

constexpr const char* kPrelude = R"(
#include "kachel/pipeline/ping_pong.hpp"
#include "kachel/tile/dequantize.hpp"
#include "kachel/tile/descriptor_view.hpp"
#include "kachel/tile/lanes.hpp"
#include "kachel/tile/mma.hpp"
#include "kachel/tile/reduce.hpp"
#include "kachel/tile/sync.hpp"

using namespace kachel;
using namespace kachel::detail;

struct Arguments {
  TensorMap in_map, out_map;
  StridedArray in, other, annex, out;
  Coord in_origin, out_origin, step;
  int function;
  int threads;
  bool flag;
  Descriptor descriptor;
};

constexpr Axis kRow = Axis::row;
constexpr Axis kCol = Axis::col;
constexpr Access kVectors{.vector_bytes = 16};
constexpr Distribution kFragment = mma_sync(Type::bf16).a();

/// Element by element, or byte by byte for 4-bit types.
template <Type T>
using Plain = GlobalView<T, Access{.vector_bytes = 1}>;

template <Distribution D>
KACHEL_DEVICE bool takes_part() {
  constexpr int kThreads = D.threads();
  return arch::thread_index() < kThreads;
}

template <Distribution D, class To, class From>
KACHEL_DEVICE void copy(const To& to, Coord to_origin, const From& from, Coord from_origin) {
  if (!takes_part<D>()) return;
  Tile<To::kType, D> tile;
  load_tile(tile, make_window<D>(from, from_origin));
  store_tile(make_window<D>(to, to_origin), tile);
}

/// A packed matrix comes as one row for each slab.
template <Type T, Distribution Unit>
KACHEL_DEVICE PackedView<T, Unit> packed_view(const StridedArray& slabs) {
  constexpr int kUnitElements = storage_order(Unit).size();
  return PackedView<T, Unit>({slabs.data, slabs.rows, slabs.cols / kUnitElements});
}
)";

/// Without `data`.
StridedArray strides_of(const Matrix& matrix) {
  const auto [along, gap, stride] = matrix.storage;
  const int line = matrix.shape.along(along) * stride + gap;
  const bool row_major = along == Axis::col;
  return {nullptr, matrix.shape.row, matrix.shape.col, row_major ? line : stride, row_major ? stride : line};
}

i64 first_bit(const Matrix& matrix, int row, int col) {
  const StridedArray array = strides_of(matrix);
  return 8 * kMarginBytes + (row * array.row_stride + col * array.col_stride) * bits_of(matrix.type);
}

std::vector<u8> memory_image(const Matrix& matrix) {
  std::vector<u8> bytes(first_bit(matrix, matrix.shape.row, matrix.shape.col) / 8 + kMarginBytes, 0xff);
  for (int row = 0; row < matrix.shape.row; ++row) {
    for (int col = 0; col < matrix.shape.col; ++col) {
      const i64 bit = first_bit(matrix, row, col);
      u32 zeros = (matrix.code(row, col) ^ unwritten(matrix.type)) << bit % 8;
      for (i64 byte = bit / 8; zeros != 0; zeros >>= 8) bytes[byte++] &= ~zeros;
    }
  }
  return bytes;
}

bool same(Type type, u32 got, u32 expected, Match match) {
  if (got == expected) return true;
  if (match == Match::bits) return false;
  if (std::isnan(decode(type, got)) && std::isnan(decode(type, expected))) return true;
  return match == Match::value && decode(type, got) == decode(type, expected);
}

TensorMap map_of(Target& target, std::optional<TensorMapSpec> spec, const DeviceMatrix& matrix) {
  if (!spec) return {};
  spec->data = matrix.array().data;
  return target.make_tensor_map(*spec);
}

Matrix execute(Target& target, const Kernels& kernels, const Call& call, const Matrix& blank) {
  const auto function = std::ranges::find(kernels.functions, call.function);
  if (function == kernels.functions.end()) throw std::invalid_argument("no test kernel is called " + call.function);
  const DeviceMatrix in(target, call.in);
  const DeviceMatrix other(target, call.other);
  const DeviceMatrix annex(target, call.annex);
  const DeviceMatrix out(target, blank);
  const std::array regions = {in.region(false), other.region(false), annex.region(false), out.region(true)};
  const Arguments arguments{
      .in_map = map_of(target, call.in_map, in),
      .out_map = map_of(target, call.out_map, out),
      .in = in.array(),
      .other = other.array(),
      .annex = annex.array(),
      .out = out.array(),
      .in_origin = call.in_origin,
      .out_origin = call.out_origin,
      .step = call.step,
      .function = static_cast<int>(function - kernels.functions.begin()),
      .threads = call.threads,
      .flag = call.flag,
      .descriptor = call.describe ? call.describe(in.array(), other.array(), out.array()) : Descriptor{}};
  target.kernel(kernels.source())
      .launch({.blocks = call.blocks,
               .threads = call.threads,
               .cluster = call.cluster,
               .shared_bytes = kSharedBytes,
               .arguments = &arguments,
               .regions = regions});
  return out.download();
}

bool is_for(const Kernels& kernels, Arch arch) {
  if (kernels.needs != Arch::sm80) return arch == kernels.needs;
  return !is_amd(arch) || (kernels.portable && test_all());
}

std::vector<Target*> targets_for(const Kernels& kernels) {
  std::vector<Target*> targets = test_targets();
  std::erase_if(targets, [](const Target* target) { return is_amd(target->hardware().arch); });
  for (Target* target : amd_targets()) targets.push_back(target);
  std::erase_if(targets, [&](const Target* target) { return !is_for(kernels, target->hardware().arch); });
  return targets;
}

}  // namespace

u32 unwritten(Type type) { return ~0U >> (32 - bits_of(type)); }

Matrix make_matrix(Type type, Coord shape, const std::function<u32(int, int)>& code, Storage storage) {
  Matrix matrix{type, shape, storage};
  for (int row = 0; row < shape.row; ++row) {
    for (int col = 0; col < shape.col; ++col) matrix.codes.push_back(code(row, col));
  }
  return matrix;
}

Matrix random_codes(Type type, Coord shape, Storage storage) {
  std::mt19937 random(1);
  return make_matrix(type, shape, [&](int, int) { return static_cast<u32>(random()) & unwritten(type); }, storage);
}

Matrix small_integers(Type type, Coord shape, u32 seed) {
  std::mt19937 random(seed);
  return make_matrix(type, shape, [&](int, int) { return encode(type, static_cast<float>(random() % 9) - 4); });
}

Matrix window_of(const Matrix& matrix, Coord origin, Coord shape) {
  return make_matrix(matrix.type, shape,
                     [&](int row, int col) { return matrix.code(origin.row + row, origin.col + col); });
}

Matrix product(const Matrix& a, const Matrix& b, float factor) {
  return make_matrix(Type::fp32, {a.shape.row, b.shape.row}, [&](int m, int n) {
    float sum = 0;
    for (int k = 0; k < a.shape.col; ++k) sum += a.value(m, k) * b.value(n, k);
    return encode(Type::fp32, sum * factor);
  });
}

Matrix blank_like(const Matrix& matrix) {
  Matrix blank = matrix;
  std::ranges::fill(blank.codes, unwritten(matrix.type));
  return blank;
}

DeviceMatrix::DeviceMatrix(Target& target, const Matrix& matrix)
    : matrix_(matrix), bytes_(target, memory_image(matrix)) {}

StridedArray DeviceMatrix::array() const {
  StridedArray array = strides_of(matrix_);
  array.data = bytes_.data() + kMarginBytes;
  return array;
}

Region DeviceMatrix::region(bool writable) const {
  const i64 end = first_bit(matrix_, matrix_.shape.row - 1, matrix_.shape.col - 1) + bits_of(matrix_.type);
  const i64 bytes = matrix_.codes.empty() ? 0 : (end + 7) / 8 - kMarginBytes;
  return {.begin = array().data, .bytes = static_cast<std::size_t>(bytes), .writable = writable};
}

Matrix DeviceMatrix::download() const {
  const std::vector<u8> bytes = bytes_.download();
  const u32 mask = unwritten(matrix_.type);
  const auto code = [&](int row, int col) {
    const i64 bit = first_bit(matrix_, row, col);
    u32 word = 0;
    for (int i = 3; i >= 0; --i) word = word << 8 | bytes[bit / 8 + i];
    return word >> bit % 8 & mask;
  };
  Matrix result = make_matrix(matrix_.type, matrix_.shape, code, matrix_.storage);
  EXPECT_TRUE(memory_image(result) == bytes) << "the kernel wrote outside the matrix";
  return result;
}

testing::AssertionResult matches(const Matrix& got, const Matrix& expected, Match match) {
  for (std::size_t i = 0; i < expected.codes.size(); ++i) {
    if (same(expected.type, got.codes.at(i), expected.codes[i], match)) continue;
    return testing::AssertionFailure() << fmt::format("({}, {}) is {:#x}, not {:#x}", i / expected.shape.col,
                                                      i % expected.shape.col, got.codes[i], expected.codes[i]);
  }
  return testing::AssertionSuccess();
}

KernelSource Kernels::source() const {
  std::string calls;
  for (std::size_t i = 0; i < functions.size(); ++i) {
    calls += fmt::format("    if (a.function == {}) return {}(a);\n", i, functions[i]);
  }
  return {"tile_kernels", fmt::format(R"({}{}
struct TileKernels {{
  using Arguments = ::Arguments;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 1;
  static KACHEL_DEVICE void run(const Arguments& a) {{
{}  }}
}};
KACHEL_EXPORT_KERNEL(tile_kernels, TileKernels)
)",
                                      kPrelude, text, calls)};
}

void expect_output(const Kernels& kernels, const Call& call, const Matrix& expected, Match match) {
  SCOPED_TRACE(fmt::format("{} from ({}, {}) to ({}, {})", call.function, call.in_origin.row, call.in_origin.col,
                           call.out_origin.row, call.out_origin.col));
  for (Target* target : targets_for(kernels)) {
    for_each_completion(
        *target, [&] { EXPECT_TRUE(matches(execute(*target, kernels, call, blank_like(expected)), expected, match)); });
  }
  if (targets_for(kernels).empty())
    GTEST_SKIP() << "no test target has the instructions of " << traits_of(kernels.needs).name;
}

void expect_compiles_for_gpus(const KernelSource& source, Arch needs) {
  std::vector<std::string> gpus = {"sm_90a"};
  if (needs == Arch::sm80) gpus.emplace_back("sm_80");
  try {
    if (is_amd(needs)) {
      EXPECT_EQ(compile_hip(source, needs).resources.stack_frame_bytes, 0) << traits_of(needs).name;
      return;
    }
    for (const std::string& gpu : gpus) EXPECT_EQ(compile_cuda(source, gpu).resources.stack_frame_bytes, 0) << gpu;
  } catch (const Unavailable& missing) {
    GTEST_SKIP() << missing.what();
  }
}

void expect_compiles_for_gpus(const Kernels& kernels) {
  if (!is_amd(kernels.needs)) expect_compiles_for_gpus(kernels.source(), kernels.needs);
  for (const Arch arch : kAllArchs) {
    if (is_amd(arch) && is_for(kernels, arch)) expect_compiles_for_gpus(kernels.source(), arch);
  }
}

}  // namespace kachel::detail::test
