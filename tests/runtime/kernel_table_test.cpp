#include "runtime/kernel_table.hpp"

#include <gmock/gmock.h>

#include <array>
#include <atomic>
#include <future>
#include <latch>
#include <thread>

namespace kachel::detail::test {
namespace {

class IdleKernel : public Kernel {
 public:
  void launch(const Launch& /*launch*/) const override {}
};

std::unique_ptr<Kernel> load() { return std::make_unique<IdleKernel>(); }

TEST(KernelTable, LoadsOnceForManyThreads) {
  KernelTable table;
  std::atomic<int> loads = 0;
  std::array<std::future<const Kernel*>, 8> results;
  std::latch started(results.size());
  const auto slow_load = [&] {
    ++loads;
    started.wait();
    return load();
  };
  for (auto& result : results) {
    result = std::async(std::launch::async, [&] {
      started.count_down();
      return &table.find_or_load({"name", "text"}, slow_load);
    });
  }
  const Kernel* kernel = &table.find_or_load({"name", "text"}, slow_load);
  for (auto& result : results) EXPECT_EQ(result.get(), kernel);
  EXPECT_EQ(loads, 1);
}

TEST(KernelTable, LoadsDifferentKernelsAtTheSameTime) {
  KernelTable table;
  std::future<const Kernel*> second;
  const Kernel& first = table.find_or_load({"name", "first"}, [&] {
    second = std::async(std::launch::async, [&] { return &table.find_or_load({"name", "second"}, load); });
    // The limit only turns a deadlock into a failure.
    EXPECT_EQ(second.wait_for(std::chrono::minutes(1)), std::future_status::ready);
    return load();
  });
  EXPECT_NE(second.get(), &first);
}

TEST(KernelTable, TriesAgainAfterAFailure) {
  KernelTable table;
  EXPECT_THROW(table.find_or_load({"name", "text"}, []() -> std::unique_ptr<Kernel> { throw Error("no"); }), Error);
  auto kernel = load();
  const Kernel* expected = kernel.get();
  EXPECT_EQ(&table.find_or_load({"name", "text"}, [&] { return std::move(kernel); }), expected);
}

}  // namespace
}  // namespace kachel::detail::test
