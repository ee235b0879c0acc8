#include "runtime/fat_binary.h"

#include <cstdint>
#include <cstring>

#include "fault.h"

namespace emulator {
namespace {

// NVIDIA does not document these. The layouts are as CUDA 13.0 writes them.
struct Wrapper {
  uint32_t magic, version;
  const char* data;
};

struct Header {
  uint32_t magic;
  uint16_t version, size;
  uint64_t entries_size;
};

struct Entry {
  uint16_t kind, unknown;
  uint32_t header_size;
  uint64_t payload_size;
  uint32_t compressed_size, unknown_too;
  uint16_t minor, major;
  uint32_t architecture;
};

constexpr uint32_t kWrapperMagic = 0x466243b1, kHeaderMagic = 0xba55ed50;
constexpr uint16_t kPtxKind = 1;

template <typename T>
T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

size_t start_of_line(std::string_view text, size_t position) {
  return position == text.npos ? text.size() : text.rfind('\n', position) + 1;
}

}  // namespace

std::map<int, std::string_view> ptx_by_architecture(const void* wrapper_address) {
  const auto wrapper = read<Wrapper>(wrapper_address);
  if (wrapper.magic != kWrapperMagic) fail("not a fat binary");
  const auto header = read<Header>(wrapper.data);
  if (header.magic != kHeaderMagic) fail("not a fat binary");

  std::map<int, std::string_view> found;
  const char* next = wrapper.data + header.size;
  for (const char* end = next + header.entries_size; next < end;) {
    const auto entry = read<Entry>(next);
    const char* payload = next + entry.header_size;
    next = payload + entry.payload_size;
    if (entry.kind != kPtxKind) continue;
    if (entry.compressed_size != 0) fail("the PTX is compressed; build with --no-compress");
    found[entry.architecture] = {payload, strnlen(payload, entry.payload_size)};
  }
  return found;
}

std::string kernel_text(std::string_view module, const std::string& name) {
  const size_t entry = module.find(".entry " + name + "(");
  if (entry == module.npos) fail("the PTX has no kernel ", name);
  const size_t begin = start_of_line(module, entry);
  const size_t end = start_of_line(module, module.find(".entry ", entry + 1));
  return join(module.substr(0, start_of_line(module, module.find(".entry "))),
              module.substr(begin, end - begin));
}

}  // namespace emulator
