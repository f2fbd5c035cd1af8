// The main function of every test program.
#include <gmock/gmock.h>

#include <cstdlib>

#include "runtime/sim_target.hpp"
#include "support/kernel_queue.hpp"

int main(int argc, char** argv) {
  // Tests neither depend on the user's kernel cache nor fill it.
  setenv("KACHEL_CACHE_DIR", KACHEL_TEST_CACHE_DIR, /*replace=*/1);
  setenv("KACHEL_CHECK", "1", /*replace=*/0);
  kachel::detail::set_sim_load_hook([](const kachel::detail::KernelSource& source, kachel::Arch arch) {
    kachel::detail::test::record_source(source, arch);
    kachel::detail::test::compile_in_queue(source, arch);
  });
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
