// Reading K and V where they lie in pages.
#pragma once

#include "bindings/call.h"

namespace attnhead::bindings {

struct KvArguments {
  Argument k, v;
};

// `dtype` is that of elements which have no scales. Returns the first page.
Argument read_kv(Call& call, DType dtype, Named source, Named scales, Named table, KvTensor& kv,
                 Dims dims = Dims::kMatrices);

// Fills in p.k, p.v and p.kv_lengths, from a Problem of attnhead_ext/spec that has a page table.
KvArguments read_pages(Call& call, Problem& p, Fields problem);

}  // namespace attnhead::bindings
