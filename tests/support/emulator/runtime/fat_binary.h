// Finding PTX in the fat binaries that nvcc embeds.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace emulator {

// The PTX for each architecture, from what __cudaRegisterFatBinary is given.
std::map<int, std::string_view> ptx_by_architecture(const void* wrapper);

// The module's declarations, followed by that one kernel.
std::string kernel_text(std::string_view module, const std::string& name);

}  // namespace emulator
