// What one list of a config's fields yields.
#include <gmock/gmock.h>

#include "op/constraints.hpp"
#include "support/matrix.hpp"

namespace kachel::detail::op {
namespace {

enum class Order : u8 { rows, columns };

struct Box {
  int rows = 1;
  int cols = 2;
};

struct Example {
  Type types[2] = {Type::bf16, Type::fp32};
  Box box = {};
  Order order = Order::rows;
  u8 stages = 3;
  int split = 1;
  std::int64_t shift = -1;
};

}  // namespace

KACHEL_VALUE_NAMES(Order, "rows", "columns")
KACHEL_FIELDS(Box, KACHEL_CHOICE(rows), KACHEL_CHOICE(cols))
KACHEL_FIELDS(Example, KACHEL_FACT(types), KACHEL_TUPLE_CHOICE(box), KACHEL_CHOICE(order), KACHEL_CHOICE(stages),
              KACHEL_LAUNCH_CHOICE(split), KACHEL_FACT(shift))

namespace {

using test::expect_error;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

static_assert(count_scalars<Example>() == 8);

TEST(Fields, PrintWhatConstraintsRead) {
  const Example config{.box = {16, 64}, .order = Order::columns, .stages = 200, .split = 4};
  EXPECT_EQ(choices_text(config), "box=16x64,order=columns,stages=200,split=4");
  Example read;
  const Constraints<Example> constraints(choices_text(config));
  EXPECT_FALSE(constraints.allow(read));
  constraints.apply_to(read);
  EXPECT_TRUE(constraints.allow(read));
  EXPECT_EQ(key_of(read), key_of(config));
}

TEST(Fields, RefuseFactsAndValuesThatDoNotFit) {
  expect_error<BadCall>([] { Constraints<Example>("shift=1"); }, "unknown field 'shift'", "box, box.rows");
  expect_error<BadCall>([] { Constraints<Example>("stages=256"); }, "from 0 to 255");
  expect_error<BadCall>([] { Constraints<Example>("order=1"); }, "rows or columns");
  expect_error<BadCall>([] { Constraints<Example>("box=1x2,box.cols=2"); }, "box.cols twice");
}

TEST(Fields, AreAllInTheKeyAndThePaddingIsNot) {
  Example padded;
  std::memset(static_cast<void*>(&padded), 0xab, sizeof(padded));
  const Example usual;
  for (const Field& field : fields_of<Example>().fields) {
    Example changed;
    field.set(&changed, field.get(&usual) + 1);
    EXPECT_NE(key_of(changed), key_of(usual)) << field.name;
    field.set(&padded, field.get(&usual));
  }
  EXPECT_EQ(key_of(padded), key_of(usual));
}

TEST(Fields, AreAllInTheSourceButForLaunchChoices) {
  const KernelSource source = kernel_source({"example", "ops/example.hpp", "K<chosen()>"}, Example{.box = {5, 6}});
  EXPECT_EQ(source.name, "kachel_example");
  EXPECT_THAT(source.text, AllOf(HasSubstr("c.box.cols = 6;"), HasSubstr("c.shift = -1;"), HasSubstr("c.types[1] = "),
                                 Not(HasSubstr("split"))));
}

TEST(Fields, NameAProblemByWhatIsNotUsual) {
  EXPECT_EQ(facts_text(Example{.box = {1, 7}, .shift = 0}, 1), "types[0]=bf16 cols=7 shift=0");
}

}  // namespace
}  // namespace kachel::detail::op
