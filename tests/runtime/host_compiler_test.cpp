#include "runtime/host_compiler.hpp"

#include <filesystem>

#include "base/files.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;
class HostCompilerTest : public testing::Test {
 protected:
  /// A compiler that runs `script` with the real one's arguments, and then the real one.
  std::string wrapper(const std::string& name, const std::string& script) const {
    const fs::path path = awkward_ / name;
    std::string real;
    for (const std::string& word : real_.command) real += "'" + word + "' ";
    write_file(path, "#!/bin/sh\n" + script + "\nexec " + real + "\"$@\"\n");
    fs::permissions(path, fs::perms::owner_all);
    return path;
  }

  Compilation compile(Arch arch = Arch::sm90) const { return compile_for_simulator(source_, arch); }

  CompilerProgram real_ = find_host_compiler();
  TemporaryFolder temporary_;
  fs::path awkward_ = temporary_.path() / "it's \"a\" $(folder); <x>";
  ScopedVariable cache_{"KACHEL_CACHE_DIR", (awkward_ / "cache").string()};
  KernelSource source_ = {"answer", "#include \"kachel/core/base.hpp\"\nkachel::u32 answer() { return 42; }\n"};
};

TEST_F(HostCompilerTest, WorksInAwkwardPathsAndLeavesNothingBehind) {
  const fs::path scratch = awkward_ / "scratch";
  fs::create_directories(scratch);
  const ScopedVariable folder("TMPDIR", scratch.string());
  const ScopedVariable compiler("KACHEL_CXX", wrapper("my compiler", ""));
  EXPECT_TRUE(compile().binary.starts_with("\177ELF"));
  EXPECT_TRUE(fs::is_empty(scratch));
}

TEST_F(HostCompilerTest, CachesByArchitecture) {
  EXPECT_FALSE(compile(Arch::sm90).from_cache);
  EXPECT_FALSE(compile(Arch::sm80).from_cache);
  EXPECT_TRUE(compile(Arch::sm90).from_cache);
}

TEST_F(HostCompilerTest, ReportsTheCompilersLog) {
  source_.text = "\nstatic_assert(false, \"the reason\");";
  EXPECT_THAT([&] { compile(); }, throws_with<Error>("kernel answer", "\nkernel.cpp:2", "the reason"));
  EXPECT_EQ(cache_usage().entries, 0);
}

TEST_F(HostCompilerTest, StoresNothingOfAKilledCompiler) {
  const ScopedVariable compiler("KACHEL_CXX", wrapper("doomed", R"(for last; do :; done
[ -z "$DOOMED" ] || [ "$1" = --version ] || { echo half > "$last"; kill -9 $$; })"));
  {
    const ScopedVariable doomed("DOOMED", "1");
    EXPECT_THAT([&] { compile(); }, throws_with<Error>("signal 9"));
  }
  EXPECT_TRUE(compile().binary.starts_with("\177ELF"));
}

TEST_F(HostCompilerTest, PrefersKachelCxxToCxx) {
  const ScopedVariable unset("KACHEL_CXX", std::nullopt);
  const ScopedVariable general("CXX", wrapper("general", "echo general 1.0"));
  EXPECT_EQ(find_host_compiler().version, "general 1.0");
  const ScopedVariable special("KACHEL_CXX", wrapper("special", "echo special 2.0"));
  EXPECT_EQ(find_host_compiler().version, "special 2.0");
}

TEST_F(HostCompilerTest, TakesACompilerWithArguments) {
  const ScopedVariable path("PATH",
                            fs::path(wrapper("compiler", "")).parent_path().string() + ":" + std::getenv("PATH"));
  const ScopedVariable compiler("KACHEL_CXX", "compiler -DGIVEN=7");
  source_.text = "static_assert(GIVEN == 7);";
  EXPECT_NO_THROW(compile());
}

TEST_F(HostCompilerTest, SaysHowToGetAMissingCompiler) {
  const ScopedVariable general("CXX", std::nullopt);
  const ScopedVariable special("KACHEL_CXX", std::nullopt);
  const ScopedVariable path("PATH", temporary_.path().string());
  EXPECT_THAT([&] { compile(); }, throws_with<Unavailable>("none of c++", "apt-get install g++"));
  const ScopedVariable wrong("KACHEL_CXX", "missing; true");
  EXPECT_THAT([&] { compile(); }, throws_with<Unavailable>("KACHEL_CXX is 'missing; true'"));
}

TEST_F(HostCompilerTest, RefusesAnOldClangByName) {
  const ScopedVariable old("KACHEL_CXX", wrapper("old", "echo Ubuntu clang version 11.1.0-19; exit"));
  EXPECT_THAT([&] { compile(); }, throws_with<Unavailable>("old is clang 11", "the oldest that works is clang 12"));
  const ScopedVariable oldest("KACHEL_CXX", wrapper("oldest", "echo clang version 12.0.0; exit"));
  EXPECT_NO_THROW(find_host_compiler());
}

TEST_F(HostCompilerTest, NamesAnUnusableTemporaryFolder) {
  const ScopedVariable folder("TMPDIR", (temporary_.path() / "missing").string());
  EXPECT_THAT([&] { compile(); }, throws_with<Error>("missing", "Set TMPDIR"));
}

}  // namespace
}  // namespace kachel::detail::test
