// clang 22 reads the wrong member of a template argument whose type ends in padding, or crashes (LLVM's pull request
// 204174). So every struct that device code takes as one must end with a member of its full alignment.
#include <gtest/gtest.h>

#include "kachel/gemm/config.hpp"
#include "kachel/gemm/fusion.hpp"
#include "kachel/ops/column_arguments.hpp"
#include "kachel/ops/elementwise/arguments.hpp"
#include "kachel/ops/elementwise/brick_arguments.hpp"
#include "kachel/ops/row_arguments.hpp"
#include "kachel/ops/transpose_arguments.hpp"

namespace kachel::detail {
namespace {

template <class T>
struct WithOneMoreByte : T {
  char byte = 0;
};

template <class T>
constexpr bool kEndsInPadding = sizeof(WithOneMoreByte<T>) == sizeof(T);

struct Padded {
  int whole = 0;
  bool flag = false;
};

template <class T>
class TemplateArgument : public testing::Test {};

using Structs = testing::Types<Access, BrickConfig, ColumnConfig, MapConfig, Config, Config::Unstable, Coord, Digit,
                               Digits, Dimension, Distribution, ProblemTraits, Input, Instruction, Layout, Packing,
                               Repeats, RowConfig, Shape, TiledMma, Transform, TransposeConfig, WaveMmaForm, WgmmaForm>;
TYPED_TEST_SUITE(TemplateArgument, Structs);

TYPED_TEST(TemplateArgument, DoesNotEndInPadding) {
  static_assert(kEndsInPadding<Padded>);
  EXPECT_FALSE(kEndsInPadding<TypeParam>);
}

}  // namespace
}  // namespace kachel::detail
