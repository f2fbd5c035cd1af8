// The main function of every test program.
#include <gmock/gmock.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // Tests neither depend on the user's kernel cache nor fill it.
  setenv("KACHEL_CACHE_DIR", KACHEL_TEST_CACHE_DIR, /*replace=*/1);
  setenv("KACHEL_CHECK", "1", /*replace=*/0);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
