#include "cli/pip_nvrtc.hpp"

#include <filesystem>
#include <system_error>

#include "runtime/nvrtc.hpp"

namespace kachel::detail::cli {

void offer_pip_nvrtc() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  if (prefix.empty()) return;
  for (const fs::path& python : fs::directory_iterator(prefix / "lib", ignored)) {
    if (!python.filename().string().starts_with("python3")) continue;
    for (const char* packages : {"site-packages", "dist-packages"}) {
      for (const fs::path& package : fs::directory_iterator(python / packages / "nvidia", ignored)) {
        add_nvrtc_folder(package / "lib");
      }
    }
  }
}

}  // namespace kachel::detail::cli
