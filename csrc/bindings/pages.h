// Reading K and V where they lie in pages.
#pragma once

#include "bindings/call.h"

namespace attnhead::bindings {

// Fills in p.k, p.v and p.kv_lengths, from a Problem of attnhead_ext/spec that has a page table.
void read_pages(Call& call, Problem& p, Fields problem);

}  // namespace attnhead::bindings
