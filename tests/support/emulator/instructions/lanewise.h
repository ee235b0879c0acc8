// Instructions that compute each lane's result from that lane's operands alone.
#pragma once

#include <utility>

#include "instructions/decoder.h"

namespace emulator {

template <typename Out, typename... In, typename Function, size_t... I>
void emit_lanewise(Decoder& decoder, Slot target, std::array<Slot, sizeof...(In)> sources,
                   Function function, std::index_sequence<I...>) {
  decoder.emit([=](Warp& warp, LaneMask lanes) {
    const std::array<const uint64_t*, sizeof...(In)> in{warp[sources[I]].data()...};
    uint64_t* out = warp[target].data();
    const auto compute = [&](int lane) {
      out[lane] = to_bits(Out(function(from_bits<In>(in[I][lane])...)));
    };
    if (lanes != kAllLanes) return for_each_lane(lanes, compute);
#pragma GCC ivdep
    for (int lane = 0; lane < kWarpSize; ++lane) compute(lane);
  });
}

// target = function(sources...), with the sources read as In and the result stored as Out.
template <typename Out, typename... In, typename Function>
void lanewise(Decoder& decoder, Slot target, std::array<Slot, sizeof...(In)> sources,
              Function function) {
  emit_lanewise<Out, In...>(decoder, target, sources, function, std::index_sequence_for<In...>{});
}

// The same for the usual order of operands: the target, then the sources.
template <typename Out, typename... In, typename Function>
void lanewise(Decoder& decoder, Function function) {
  std::array<Slot, sizeof...(In)> sources;
  for (size_t i = 0; i < sources.size(); ++i) sources[i] = decoder.slot(i + 1);
  lanewise<Out, In...>(decoder, decoder.slot(0), sources, function);
}

}  // namespace emulator
