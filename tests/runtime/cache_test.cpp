#include "runtime/cache.hpp"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <set>
#include <vector>

#include "base/files.hpp"
#include "base/sha256.hpp"
#include "runtime/embedded_headers.hpp"
#include "support/process.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

TEST(Sha256, GivesTheStandardsExamples) {
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(sha256(std::string(1000000, 'a')), "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(CacheKey, DependsOnEveryPart) {
  using Options = std::vector<std::string>;
  const std::set<std::string> keys = {
      cache_key({"a", "b"}, "c", Options{"d", "e"}), cache_key({"x", "b"}, "c", Options{"d", "e"}),
      cache_key({"a", "x"}, "c", Options{"d", "e"}), cache_key({"a", "b"}, "x", Options{"d", "e"}),
      cache_key({"a", "b"}, "c", Options{"d", "x"}), cache_key({"a", "b"}, "c", Options{"de"}),
      cache_key({"ab", ""}, "c", Options{"d", "e"})};
  EXPECT_EQ(keys.size(), 7);
}

std::set<std::string> names_of_headers_for(std::string_view source) {
  std::set<std::string> names;
  for (const EmbeddedHeader* header : headers_for(source)) names.insert(header->name);
  return names;
}

TEST(CacheKey, CoversOnlyTheHeadersThatASourceReaches) {
  using testing::Contains;
  using testing::ElementsAre;
  EXPECT_THAT(names_of_headers_for("// kachel/core/base.hpp\n#include <kachel/missing.hpp>"), testing::IsEmpty());
  EXPECT_THAT(names_of_headers_for("#define HEADER <kachel/core/layout.hpp>\n#include HEADER"),
              ElementsAre("kachel/core/base.hpp", "kachel/core/layout.hpp"));
  const std::set<std::string> gemm = names_of_headers_for("#include \"kachel/gemm/kernel.hpp\"");
  EXPECT_THAT(gemm, Contains("kachel/core/base.hpp"));
  EXPECT_THAT(gemm, testing::Each(testing::Not(HasSubstr("kachel/ops/"))));
  for (const EmbeddedHeader& header : embedded_headers()) EXPECT_EQ(header.digest, sha256(header.text)) << header.name;
}

TEST(CacheFolder, FollowsTheEnvironment) {
  const ScopedVariable home("HOME", "/home/user");
  const ScopedVariable no_caches("XDG_CACHE_HOME", std::nullopt);
  const ScopedVariable empty("KACHEL_CACHE_DIR", "");
  EXPECT_EQ(cache_folder(), "/home/user/.cache/kachel");
  const ScopedVariable relative("XDG_CACHE_HOME", "caches");
  EXPECT_EQ(cache_folder(), "/home/user/.cache/kachel");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  EXPECT_EQ(cache_folder(), "/caches/kachel");
  const ScopedVariable chosen("KACHEL_CACHE_DIR", "/chosen");
  EXPECT_EQ(cache_folder(), "/chosen");
}

void limit(int resource, rlim_t value) {
  const rlimit limits = {value, value};
  ASSERT_EQ(setrlimit(resource, &limits), 0);
}

class Cache : public testing::Test {
 protected:
  Compilation get(const std::string& name = "kernel") {
    return cached(sha256(name), [&] {
      ++compiles_;
      return Compilation{.binary = binary_, .log = "a log"};
    });
  }

  fs::path entry(const std::string& name = "kernel") const { return folder_ / (sha256(name) + ".kachel"); }

  void expect_repair(const std::string& damaged) {
    write_file(entry(), damaged);
    const Compilation repaired = get();
    EXPECT_FALSE(repaired.from_cache);
    EXPECT_TRUE(repaired.binary == binary_);
    EXPECT_TRUE(get().from_cache);
  }

  /// `spoil` runs in a new process, because the warning comes once in each.
  void expect_one_warning(const std::function<void()>& spoil, const std::string& reason) {
    in_new_process([&] {
      spoil();
      const std::string warning = stderr_of([&] { EXPECT_TRUE(get().binary == binary_); });
      EXPECT_THAT(warning, testing::AllOf(HasSubstr(reason), HasSubstr("KACHEL_CACHE_DIR")));
      EXPECT_EQ(stderr_of([&] { EXPECT_TRUE(get("another").binary == binary_); }), "");
      EXPECT_EQ(cache_usage().bytes, 0);
      EXPECT_EQ(seteuid(getuid()), 0);
      fs::remove_all(temporary_.path());  // this process ends without destroying the fixture
    });
  }

  TemporaryFolder temporary_;
  fs::path folder_ = temporary_.path() / "it's a \"cache\"; $(true)";
  ScopedVariable variable_{"KACHEL_CACHE_DIR", folder_.string()};
  std::string binary_ = std::string(100000, '\0') + "end";
  int compiles_ = 0;
};

TEST_F(Cache, CompilesOnceAndKeepsEveryField) {
  const Compilation first = get();
  const Compilation second = get();
  EXPECT_EQ(compiles_, 1);
  EXPECT_FALSE(first.from_cache);
  EXPECT_TRUE(second.from_cache);
  EXPECT_TRUE(second.binary == binary_);
  EXPECT_EQ(second.log, "a log");
  EXPECT_EQ(second.seconds, first.seconds);
}

TEST_F(Cache, ForgetsAFailedCompile) {
  EXPECT_THROW(cached(sha256("kernel"), []() -> Compilation { throw Error("no"); }), Error);
  EXPECT_FALSE(get().from_cache);
}

TEST_F(Cache, RepairsATruncatedEntry) {
  get();
  const std::string whole = read_file(entry()).value();
  for (const std::size_t size : std::array<std::size_t, 6>{0, 1, 64, 80, 5000, whole.size() - 1}) {
    SCOPED_TRACE(size);
    expect_repair(whole.substr(0, size));
  }
}

TEST_F(Cache, RepairsACorruptedEntry) {
  get();
  const std::string whole = read_file(entry()).value();
  for (const std::size_t at : std::array<std::size_t, 6>{0, 64, 79, 81, 5000, whole.size() - 1}) {
    SCOPED_TRACE(at);
    std::string damaged = whole;
    damaged[at] ^= 1;
    expect_repair(damaged);
  }
  expect_repair(whole + "more");
}

TEST_F(Cache, RefusesAnotherKernelsEntry) {
  get("another");
  expect_repair(read_file(entry("another")).value());
}

TEST_F(Cache, ServesEightColdProcessesAtOnce) {
  constexpr int kKernels = 20;
  std::array<int, 2> gate = {};
  ASSERT_EQ(pipe(gate.data()), 0);
  std::array<pid_t, 8> children = {};
  for (pid_t& child : children) {
    child = start_child([&] {
      close(gate[1]);
      char unused = 0;
      bool right = read(gate[0], &unused, 1) == 0;
      for (int i = 0; i < kKernels; ++i) {
        // An entry that this process has seen must stay whole while the others replace it.
        right = right && get(std::to_string(i)).binary == binary_ && get(std::to_string(i)).from_cache;
      }
      return right;
    });
  }
  close(gate[0]);
  close(gate[1]);
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_EQ(cache_usage().entries, kKernels);
  EXPECT_EQ(cache_usage().bytes, kKernels * fs::file_size(entry("0")));
}

TEST_F(Cache, SurvivesAProcessKilledWhileCompiling) {
  const int status = status_of(start_child(
      [] { return cached(sha256("kernel"), [] { return Compilation{std::to_string(raise(SIGKILL))}; }).from_cache; }));
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_FALSE(get().from_cache);
  EXPECT_TRUE(get().from_cache);
}

TEST_F(Cache, SurvivesAProcessKilledWhileStoring) {
  const int status = status_of(start_child([&] {
    limit(RLIMIT_CORE, 0);
    std::signal(SIGXFSZ, SIG_DFL);
    limit(RLIMIT_FSIZE, 4096);  // the write that passes it ends the process
    return get().from_cache;
  }));
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_EQ(cache_usage().entries, 0);
  EXPECT_EQ(cache_usage().bytes, 4096);
  EXPECT_TRUE(get().binary == binary_);
  EXPECT_EQ(clear_cache().entries, 1);
  EXPECT_TRUE(fs::is_empty(folder_));
}

TEST_F(Cache, WarnsOnceOfAReadOnlyFolder) {
  expect_one_warning(
      [&] {
        constexpr uid_t kNobody = 65534;
        fs::create_directories(folder_);
        fs::permissions(temporary_.path(), fs::perms{0755});
        fs::permissions(folder_, fs::perms{0555});
        if (geteuid() == 0) {  // permissions do not bind root
          ASSERT_EQ(seteuid(kNobody), 0);
        }
      },
      "Permission denied");
}

TEST_F(Cache, WarnsOnceOfAFullFolder) {
  expect_one_warning(
      [] {
        std::signal(SIGXFSZ, SIG_IGN);
        limit(RLIMIT_FSIZE, 4096);  // a write then fails part way, as on a full disk
      },
      "File too large");
}

TEST_F(Cache, WarnsOnceOfAFileInTheFoldersPlace) {
  expect_one_warning([&] { write_file(folder_, "text"); }, "Not a directory");
}

TEST_F(Cache, WarnsOnceWithoutAHome) {
  expect_one_warning(
      [] {
        for (const char* name : {"KACHEL_CACHE_DIR", "XDG_CACHE_HOME", "HOME"}) unsetenv(name);
      },
      "HOME is not set");
}

TEST_F(Cache, CountsAndClearsOnlyItsOwnFiles) {
  EXPECT_EQ(clear_cache().entries, 0);
  get("first");
  get("second");
  const std::array<fs::path, 4> others = {folder_ / "notes.kachel", folder_ / sha256("a"),
                                          folder_ / (sha256("b") + ".txt"), entry("folder") / "file"};
  for (const fs::path& other : others) write_file(other, "text");

  const std::uintmax_t bytes = 2 * fs::file_size(entry("first"));
  EXPECT_EQ(cache_usage().entries, 2);
  EXPECT_EQ(cache_usage().bytes, bytes);
  EXPECT_EQ(clear_cache().bytes, bytes);
  EXPECT_EQ(cache_usage().entries, 0);
  for (const fs::path& other : others) EXPECT_TRUE(fs::exists(other)) << other;
}

TEST_F(Cache, IsPrivateWhateverTheUmask) {
  const ScopedVariable deeper("KACHEL_CACHE_DIR", (folder_ / "below").string());
  const mode_t old_mask = umask(0);
  get();
  store_choice("subject", "text");
  umask(old_mask);
  int count = 0;
  for (const auto& item : fs::recursive_directory_iterator(temporary_.path())) {
    EXPECT_EQ(item.status().permissions(), item.is_directory() ? fs::perms{0700} : fs::perms{0644}) << item;
    ++count;
  }
  EXPECT_EQ(count, 4);
}

TEST_F(Cache, TrustsAFolderThatTheUserNamed) {
  get();
  fs::permissions(folder_, fs::perms::all);
  fs::permissions(entry(), fs::perms::all);
  EXPECT_TRUE(get().from_cache);
  EXPECT_EQ(fs::status(folder_).permissions(), fs::perms::all);
}

class DefaultCache : public Cache {
 protected:
  static constexpr uid_t kNobody = 65534;

  void SetUp() override {
    folder_ = temporary_.path() / "kachel";
    get();
    ASSERT_TRUE(get().from_cache);
  }

  void expect_compiled_anew() {
    EXPECT_FALSE(get().from_cache);
    EXPECT_TRUE(get().from_cache);
  }

  ScopedVariable unnamed_{"KACHEL_CACHE_DIR", std::nullopt};
  ScopedVariable caches_{"XDG_CACHE_HOME", temporary_.path().string()};
};

TEST_F(DefaultCache, ReplacesAnEntryThatOthersCanWrite) {
  for (const fs::perms others : {fs::perms::group_write, fs::perms::others_write}) {
    fs::permissions(entry(), others, fs::perm_options::add);
    expect_compiled_anew();
  }
}

TEST_F(DefaultCache, ReplacesALinkOrAPipe) {
  fs::rename(entry(), temporary_.path() / "elsewhere");
  fs::create_symlink(temporary_.path() / "elsewhere", entry());
  expect_compiled_anew();
  fs::remove(entry());
  ASSERT_EQ(mkfifo(entry().c_str(), 0600), 0);
  expect_compiled_anew();
}

TEST_F(DefaultCache, ClosesAnOpenFolderOfItsOwn) {
  fs::permissions(folder_, fs::perms::all);
  expect_compiled_anew();
  EXPECT_EQ(fs::status(folder_).permissions(), fs::perms::owner_all);
}

TEST_F(DefaultCache, LoadsNothingOfAnotherUsers) {
  if (chown(entry().c_str(), kNobody, kNobody) != 0) GTEST_SKIP() << "only root can give a file away";
  expect_compiled_anew();
  ASSERT_EQ(chown(folder_.c_str(), kNobody, kNobody), 0);
  in_new_process([&] {
    EXPECT_THAT(stderr_of([&] { EXPECT_FALSE(get().from_cache); }), HasSubstr("another user can write to"));
    EXPECT_FALSE(get().from_cache);
    fs::remove_all(temporary_.path());  // this process ends without destroying the fixture
  });
}

TEST_F(DefaultCache, IgnoresAChoiceThatOthersCanWrite) {
  store_choice("subject", "text");
  const StoredChoice choice = load_choice("subject").value();
  EXPECT_EQ(choice.text, "text");
  fs::permissions(choice.path, fs::perms::group_write, fs::perm_options::add);
  EXPECT_THAT(stderr_of([] { EXPECT_FALSE(load_choice("subject")); }), HasSubstr("another user could have written"));
}

}  // namespace
}  // namespace kachel::detail::test
