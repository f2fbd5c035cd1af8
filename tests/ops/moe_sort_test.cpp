// The workspace of the C++ call of moe_sort. tests/python has its values.
#include <gtest/gtest.h>

#include <vector>

#include "kachel/host/moe.hpp"

namespace kachel::detail::test {
namespace {

Tensor integers(int* data, const Extents& shape) { return {data, Type::int32, Device::cpu(), shape}; }

TEST(MoeSort, GivesTheSameWithAndWithoutItsWorkspace) {
  std::vector<int> ids{2, 0, 7, 2, -1, 0};
  for (const bool has_workspace : {false, true}) {
    std::vector<int> order(6);
    std::vector<int> offsets(3);
    const Tensor all = integers(ids.data(), {3, 2});
    MoeSortOptions options{.config = "radix=1"};
    const std::size_t bytes =
        moe_sort_workspace_bytes(all, 3, integers(order.data(), {6}), integers(offsets.data(), {3}), options);
    ASSERT_GT(bytes, 0);
    std::vector<char> workspace(bytes, 'x');
    options.workspace = workspace.data();
    options.workspace_bytes = has_workspace ? bytes : bytes - 1;
    moe_sort(all, 3, integers(order.data(), {6}), integers(offsets.data(), {3}), options);
    EXPECT_EQ(order, (std::vector{1, 5, 0, 3, -1, -1}));
    EXPECT_EQ(offsets, (std::vector{2, 2, 4}));
    EXPECT_EQ(workspace != std::vector<char>(bytes, 'x'), has_workspace);
  }
}

TEST(MoeSort, ItsWorkspaceGrowsWithTheIdsAlone) {
  const auto bytes = [](std::int64_t tokens, std::int64_t experts) {
    return moe_sort_workspace_bytes(integers(nullptr, {tokens, 8}), experts, integers(nullptr, {8 * tokens}),
                                    integers(nullptr, {experts}));
  };
  EXPECT_EQ(bytes(16, 256), 0);
  EXPECT_LT(bytes(100000, 512), 800000 * 5.1);
  EXPECT_LT(bytes(100000, 1 << 24), 800000 * 9.1);
}

}  // namespace
}  // namespace kachel::detail::test
