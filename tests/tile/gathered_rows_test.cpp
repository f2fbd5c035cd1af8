// Views whose rows lie anywhere, with an address from each lane.
#include "tile/harness.hpp"

namespace kachel::detail::test {
namespace {

constexpr const char* kText = R"(
#include "kachel/tile/gathered_rows.hpp"

constexpr Distribution kPiece = coalesced({32, 16}, 8, 32);

/// Row r of the view is the row of `array` that line r of `other` names, and is missing where that is negative.
template <Access A>
KACHEL_DEVICE auto chosen_rows(const Arguments& a, const StridedArray& array) {
  const int row = static_cast<int>(load_element(Plain<Type::int32>(a.other), {lane_index(), 0}).code(0));
  char* address = row < 0 ? nullptr : static_cast<char*>(array.data) + 2 * row * array.row_stride;
  return GatheredRows<Type::bf16, A>(address, array.cols, array.col_stride);
}

KACHEL_DEVICE void move_pieces(auto from, auto to) {
  for (int piece = 0; piece < 2; ++piece) {
    Tile<Type::bf16, kPiece> tile;
    load_tile(tile, from);
    store_tile(to, tile);
    from.move({0, 16});
    to.move({0, 16});
  }
}

template <Access A>
KACHEL_DEVICE void gather(const Arguments& a) {
  move_pieces(make_window<kPiece>(chosen_rows<A>(a, a.in)), make_window<kPiece>(Plain<Type::bf16>(a.out)));
}

template <Access A>
KACHEL_DEVICE void scatter(const Arguments& a) {
  move_pieces(make_window<kPiece>(Plain<Type::bf16>(a.in)), make_window<kPiece>(chosen_rows<A>(a, a.out)));
}
)";

const Kernels kKernels{kText, {"gather<kVectors>", "gather<Access{}>", "scatter<kVectors>", "scatter<Access{}>"}};

/// A permutation of 32 rows that is its own inverse, with every fifth row missing.
int chosen(int row) { return row % 5 == 0 ? -1 : row ^ 13; }

const Matrix kChoice = make_matrix(Type::int32, {32, 1}, [](int row, int) { return chosen(row); });

void expect_gathers(const char* function, const Matrix& in) {
  expect_output(kKernels, {.function = function, .threads = 32, .in = in, .other = kChoice},
                make_matrix(Type::bf16, {32, 32}, [&](int row, int col) { return in.code(chosen(row), col); }));
}

void expect_scatters(const char* function, int cols, Storage storage) {
  const Matrix in = random_codes(Type::bf16, {32, 32});
  const auto code = [&](int row, int col) {
    return chosen(row ^ 13) < 0 ? unwritten(Type::bf16) : in.code(row ^ 13, col);
  };
  expect_output(kKernels, {.function = function, .threads = 32, .in = in, .other = kChoice},
                make_matrix(Type::bf16, {32, cols}, code, storage));
}

TEST(GatheredRows, ReadZerosInMissingRowsAndPastTheEnd) {
  expect_gathers("gather<kVectors>", random_codes(Type::bf16, {32, 24}, {.gap = 8}));
  expect_gathers("gather<Access{}>", random_codes(Type::bf16, {32, 21}, {.gap = 1, .stride = 3}));
}

TEST(GatheredRows, DropWritesToMissingRowsAndPastTheEnd) {
  expect_scatters("scatter<kVectors>", 24, {.gap = 8});
  expect_scatters("scatter<Access{}>", 21, {.gap = 1, .stride = 3});
}

TEST(GatheredRows, CompileForGpus) { expect_compiles_for_gpus(kKernels.source()); }

}  // namespace
}  // namespace kachel::detail::test
