#include "support/kernel_queue.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <list>
#include <thread>
#include <vector>

#include "base/environment.hpp"
#include "base/file_descriptor.hpp"
#include "base/files.hpp"
#include "base/sha256.hpp"
#include "runtime/sim_units.hpp"

namespace kachel::detail::test {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kBetweenTries{50};

/// The system gives a lock back when its process ends, so a test that crashes holds up no other.
bool try_to_lock(const FileDescriptor& file) { return flock(file.number(), LOCK_EX | LOCK_NB) == 0; }

/// The name in the folder appears with the whole text. Between the two it has an extension.
void publish(const fs::path& path, std::string_view text) {
  const fs::path unfinished = fmt::format("{}.{}", path.string(), gettid());
  write_file(unfinished, text);
  fs::rename(unfinished, path);
}

/// The waiting kernels that this process has locked. A kernel's file goes when it has been compiled.
class Batch {
 public:
  bool try_to_add(const fs::path& request) {
    if (sources_.size() == kMostKernelsInAUnit || request.has_extension()) return false;
    const FileDescriptor& file = locks_.emplace_back(open(request.c_str(), O_RDONLY | O_CLOEXEC));
    if (!try_to_lock(file) || !fs::exists(request)) return false;
    const std::string name = request.filename();
    sources_.push_back({name.substr(0, name.find('-')), file.read_all().value()});
    requests_.push_back(request);
    return true;
  }

  void compile(Arch arch) const {
    compile_as_unit(sources_, arch);
    for (const fs::path& request : requests_) fs::remove(request);
  }

 private:
  std::list<FileDescriptor> locks_;
  std::vector<KernelSource> sources_;
  std::vector<fs::path> requests_;
};

void compile_if_free(const fs::path& turn, const fs::path& request, Arch arch) {
  const FileDescriptor lock(open(turn.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600));
  Batch batch;
  if (!try_to_lock(lock) || !batch.try_to_add(request)) return;
  // A second lock on its own request fails like any other process's.
  for (const fs::path& other : fs::directory_iterator(request.parent_path())) batch.try_to_add(other);
  batch.compile(arch);
}

bool is_the_librarys(const KernelSource& source) { return source.name.starts_with("kachel_"); }

}  // namespace

void compile_in_queue(const KernelSource& source, Arch arch) {
  const int compilers = std::stoi(environment("KACHEL_TEST_QUEUE").value_or("0"));
  const std::string kind = kind_of_unit(source);
  // A test that has set up a cache of its own waits for nobody.
  if (compilers == 0 || environment("KACHEL_CACHE_DIR") != KACHEL_TEST_CACHE_DIR) return;
  if (!is_the_librarys(source) || kind.empty() || is_compiled(source, arch)) return;
  const fs::path queue = fs::path(KACHEL_TEST_CACHE_DIR) / "queue";
  const fs::path request = queue / traits_of(arch).name / sha256(kind) / (source.name + "-" + sha256(source.text));
  if (!fs::exists(request)) publish(request, source.text);
  for (int turn = 0; fs::exists(request); turn = (turn + 1) % compilers) {
    std::this_thread::sleep_for(kBetweenTries);
    compile_if_free(queue / std::to_string(turn), request, arch);
  }
}

void record_source(const KernelSource& source, Arch arch) {
  const auto folder = environment("KACHEL_TEST_SOURCES");
  if (!folder || !is_the_librarys(source)) return;
  publish(fs::path(*folder) / traits_of(arch).name / source.name / sha256(source.text), source.text);
}

}  // namespace kachel::detail::test
