// Loads, stores and atomics.
#include <atomic>
#include <cstring>

#include "instructions/types.h"
#include "machine/block.h"

namespace emulator {
namespace {

enum class Space { kGlobal, kShared, kParameter };

// Each lane's address, once the instruction has been counted.
Register access(Warp& warp, LaneMask lanes, Space space, Address address, size_t size,
                bool writes) {
  const Register all = space == Space::kShared ? address.in_shared(warp) : address.of(warp);
  if (space == Space::kShared) warp.block.tally.shared(all, lanes, size);
  if (space == Space::kGlobal) warp.block.tally.global(all, lanes, size, writes);
  return all;
}

const char* read(Warp& warp, Space space, uint64_t address, size_t size) {
  if (space == Space::kGlobal) return global_memory().locate(address, size);
  if (space == Space::kShared) return warp.block.shared.read(warp.actor, address, size);
  return warp.block.launch.locate_parameter(address, size);
}

void write(Warp& warp, Space space, uint64_t address, const void* data, size_t size) {
  if (space == Space::kShared) return warp.block.shared.write(warp.actor, address, data, size);
  std::memcpy(global_memory().locate(address, size), data, size);
}

// Calls action(an integer of the element's size and sign, the data registers).
template <typename Action>
void with_elements(Decoder& d, size_t position, Action action) {
  const std::vector<Slot> data = d.slots(position, d.take("v4") ? 4 : d.take("v2") ? 2 : 1);
  std::string_view type = take_type(d);
  type = type == "f32" ? "b32" : type == "f64" ? "b64" : type;
  const auto with_element = [&](auto element) {
    data.size() * sizeof element <= kCellBytes ? action(element, data) : d.refuse();
  };
  if (!as_integer_or_byte(type, with_element)) d.refuse();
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
      const size_t size = data.size() * sizeof(T);
      const Register from = access(warp, lanes, space, address, size, false);
      for_each_lane(lanes, [&](int lane) {
        const char* source = read(warp, space, from[lane], size);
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
      const size_t size = data.size() * sizeof(T);
      const Register to = access(warp, lanes, space, address, size, true);
      for_each_lane(lanes, [&](int lane) {
        T values[4];
        for (size_t i = 0; i < data.size(); ++i) values[i] = warp[data[i]][lane];
        write(warp, space, to[lane], values, size);
      });
    });
  });
}

// The old value becomes 0 if it has reached the operand, and otherwise 1 more.
void increment_atomically(Decoder& d) {
  d.require({"u32"});
  d.emit([old = d.slot(0), address = d.address(1), last = d.slot(2)](Warp& warp, LaneMask lanes) {
    const Register to = access(warp, lanes, Space::kGlobal, address, sizeof(uint32_t), true);
    for_each_lane(lanes, [&](int lane) {
      std::atomic_ref count(*reinterpret_cast<uint32_t*>(global_memory().locate(to[lane], 4)));
      uint32_t before = count;
      const uint32_t limit = warp[last][lane];
      while (!count.compare_exchange_weak(before, before >= limit ? 0 : before + 1));
      warp[old][lane] = before;
    });
  });
}

void raise_atomically(Decoder& d) {
  d.require({"u32"});
  d.emit([address = d.address(0), operand = d.slot(1)](Warp& warp, LaneMask lanes) {
    const Register to = access(warp, lanes, Space::kGlobal, address, sizeof(uint32_t), true);
    for_each_lane(lanes, [&](int lane) {
      std::atomic_ref largest(*reinterpret_cast<uint32_t*>(global_memory().locate(to[lane], 4)));
      const uint32_t value = warp[operand][lane];
      uint32_t before = largest;
      while (!largest.compare_exchange_weak(before, std::max(before, value)));
    });
  });
}

// atom returns the old values, and red does not. Each float of a vector is added by itself.
template <bool Returns>
void atomic(Decoder& d) {
  d.require({"global"});
  d.take("gpu"), d.take("relaxed");  // the defaults
  if (Returns && d.take("inc")) return increment_atomically(d);
  if (!Returns && d.take("max")) return raise_atomically(d);
  d.require({"add", "f32"});
  const size_t count = d.take("v4") ? 4 : 1;
  d.emit([old = Returns ? d.slots(0, count) : std::vector<Slot>{}, address = d.address(Returns),
          addends = d.slots(Returns + 1, count)](Warp& warp, LaneMask lanes) {
    const size_t size = addends.size() * sizeof(float);
    const Register to = access(warp, lanes, Space::kGlobal, address, size, true);
    for_each_lane(lanes, [&](int lane) {
      float* sums = reinterpret_cast<float*>(global_memory().locate(to[lane], size));
      for (size_t i = 0; i < addends.size(); ++i) {
        const float before =
            std::atomic_ref(sums[i]).fetch_add(from_bits<float>(warp[addends[i]][lane]));
        if (Returns) warp[old[i]][lane] = to_bits(before);
      }
    });
  });
}

const Opcodes kOpcodes{{"ld", load}, {"st", store}, {"atom", atomic<true>}, {"red", atomic<false>}};

}  // namespace
}  // namespace emulator
