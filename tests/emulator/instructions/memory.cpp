// Loads, stores and atomic additions.
#include <atomic>
#include <cstring>

#include "instructions/types.h"
#include "machine/block.h"

namespace emulator {
namespace {

enum class Space { kGlobal, kShared, kParameter };

char* locate(Warp& warp, Space space, uint64_t address, size_t size) {
  if (space == Space::kGlobal) return global_memory().locate(address, size);
  if (space == Space::kShared) return warp.block.shared.locate(address, size);
  const std::vector<char>& parameters = warp.block.launch.parameters;
  if (address >= parameters.size() || size > parameters.size() - address) {
    fail("out-of-bounds read of the kernel's parameters");
  }
  return const_cast<char*>(parameters.data()) + address;
}

// Calls action(an integer of the element's size and sign, the data registers).
template <typename Action>
void with_elements(Decoder& d, size_t position, Action action) {
  const std::vector<Slot> data = d.slots(position, d.take("v4") ? 4 : d.take("v2") ? 2 : 1);
  std::string_view type = take_type(d);
  type = type == "f32" ? "b32" : type == "f64" ? "b64" : type;
  if (!as_integer_or_byte(type, [&](auto element) { action(element, data); })) d.refuse();
}

Space take_data_space(Decoder& d) {
  if (d.take("shared")) return Space::kShared;
  d.require({"global"});
  return Space::kGlobal;
}

void load(Decoder& d) {
  const Space space = d.take("param") ? Space::kParameter : take_data_space(d);
  d.take("nc");
  const Address address = d.address(1);
  with_elements(d, 0, [&]<typename T>(T, const std::vector<Slot>& data) {
    d.emit([=](Warp& warp, LaneMask lanes) {
      for_each_lane(lanes, [&](int lane) {
        const char* source = locate(warp, space, address.of(warp, lane), data.size() * sizeof(T));
        for (const Slot slot : data) {
          T value;
          std::memcpy(&value, source, sizeof value);
          warp[slot][lane] = to_bits(value);
          source += sizeof value;
        }
      });
    });
  });
}

void store(Decoder& d) {
  const Space space = take_data_space(d);
  const Address address = d.address(0);
  with_elements(d, 1, [&]<typename T>(T, const std::vector<Slot>& data) {
    d.emit([=](Warp& warp, LaneMask lanes) {
      for_each_lane(lanes, [&](int lane) {
        char* target = locate(warp, space, address.of(warp, lane), data.size() * sizeof(T));
        for (const Slot slot : data) {
          const T value = warp[slot][lane];
          std::memcpy(target, &value, sizeof value);
          target += sizeof value;
        }
      });
    });
  });
}

void atomic(Decoder& d) {
  d.require({"global", "add", "f32"});
  d.emit([old = d.slot(0), address = d.address(1), addend = d.slot(2)](Warp& warp, LaneMask lanes) {
    for_each_lane(lanes, [&](int lane) {
      char* target = global_memory().locate(address.of(warp, lane), sizeof(float));
      std::atomic_ref sum(*reinterpret_cast<float*>(target));
      warp[old][lane] = to_bits(sum.fetch_add(from_bits<float>(warp[addend][lane])));
    });
  });
}

const Opcodes kOpcodes{{"ld", load}, {"st", store}, {"atom", atomic}};

}  // namespace
}  // namespace emulator
