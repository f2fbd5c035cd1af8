#include "base/dynamic_library.hpp"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstdint>
#include <span>

namespace kachel::detail {
namespace {

/// The loader has already turned the addresses among these values into absolute ones.
std::uintptr_t dynamic_value(const link_map& library, std::int64_t tag) {
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

}  // namespace

void DynamicLibrary::redirect_calls(std::string_view name, void* replacement) {
  const link_map* library = nullptr;
  if (!is_open() || dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&library)) != 0) return;
  const auto* names = std::bit_cast<const char*>(dynamic_value(*library, DT_STRTAB));
  const auto* symbols = std::bit_cast<const Elf64_Sym*>(dynamic_value(*library, DT_SYMTAB));
  const std::span imports(std::bit_cast<const Elf64_Rela*>(dynamic_value(*library, DT_JMPREL)),
                          dynamic_value(*library, DT_PLTRELSZ) / sizeof(Elf64_Rela));
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const Elf64_Rela& each : imports) {
    if (name != names + symbols[ELF64_R_SYM(each.r_info)].st_name) continue;
    const std::uintptr_t slot = library->l_addr + each.r_offset;
    if (mprotect(std::bit_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0) return;
    *std::bit_cast<void**>(slot) = replacement;
  }
}

}  // namespace kachel::detail
