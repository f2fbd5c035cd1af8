#include "runtime/cuda_driver.hpp"
#include "runtime/target.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

TEST(FindTarget, KnowsEverySimulator) {
  for (const Arch arch : kAllArchs) {
    const std::string name = std::string("sim:") + traits_of(arch).name;
    Target& target = find_target(name);
    EXPECT_EQ(target.name(), name);
    EXPECT_EQ(target.device(), Device::cpu());
    EXPECT_EQ(target.hardware().arch, arch);
    EXPECT_EQ(&target, &find_target(name));
  }
}

TEST(FindTarget, RefusesOtherNames) {
  for (const char* name : {"", "gpu", "sim", "sim:sm70", "cuda:", "cuda:-1", "cuda:0x", "cuda:99999999999",
                           "hip:", "hip0", "hip:-1", "sim:gfx90a", "{}"}) {
    EXPECT_THAT([&] { find_target(name); }, throws_with<BadCall>(std::string("'") + name + "'", "sim:sm90"));
  }
  EXPECT_THAT([] { target_for(Device::cuda(-1)); }, throws_with<BadCall>("-1"));
}

TEST(FindTarget, FollowsKachelTargetForCpuMemory) {
  const auto name_with = [](const std::optional<std::string>& setting) {
    const ScopedVariable variable("KACHEL_TARGET", setting);
    return target_for(Device::cpu()).name();
  };
  EXPECT_EQ(name_with(std::nullopt), "sim:sm90");
  EXPECT_EQ(name_with("sim:sm80"), "sim:sm80");
  EXPECT_EQ(name_with("cuda:1"), "sim:sm90");
  EXPECT_EQ(name_with("hip"), "sim:sm90");
  EXPECT_THAT([&] { name_with("sm80"); }, throws_with<BadCall>("KACHEL_TARGET is 'sm80'", "sim:sm80"));
}

TEST(FindTarget, SaysOnceThatThereIsNoGpu) {
  in_new_process([] {
    const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "-1");
    const ScopedVariable no_amd("HIP_VISIBLE_DEVICES", "-1");
    const ScopedVariable simulated("KACHEL_TARGET", "sim:sm80");
    const auto find = [] { EXPECT_EQ(find_target("auto").name(), "sim:sm80"); };
    EXPECT_THAT(stderr_of(find), testing::ContainsRegex("simulator .*no GPU"));
    EXPECT_EQ(stderr_of(find), "");
    EXPECT_THAT([] { find_target("cuda"); }, throws_with<Unavailable>("no GPU", "driver"));
    EXPECT_EQ(cuda::device_count(), 0);
  });
}

TEST(Device, HasAName) {
  EXPECT_EQ(to_string(Device::cpu()), "cpu");
  EXPECT_EQ(to_string(Device::cuda(3)), "cuda:3");
  EXPECT_EQ(to_string(Device::hip(1)), "hip:1");
}

}  // namespace
}  // namespace kachel::detail::test
