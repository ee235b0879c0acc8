// Reading what all the attention kernels share.
#pragma once

#include "bindings/call.h"

namespace attnhead::bindings {

// `fields` holds those of Problem, in order.
void read_problem(Call& call, Problem& p, const pybind11::tuple& fields);

}  // namespace attnhead::bindings
