// Reading K and V where they lie in pages.
#pragma once

#include "bindings/call.h"

namespace attnhead::bindings {

struct KvArguments {
  Argument k, v;
};

// Fills in p.k, p.v and p.kv_lengths, from a Problem of attnhead_ext/spec that has a page table.
KvArguments read_pages(Call& call, Problem& p, Fields problem);

}  // namespace attnhead::bindings
