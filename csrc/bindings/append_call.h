// The binding of the kernel that adds tokens to a cache.
#pragma once

#include "bindings/call.h"

namespace attnhead::bindings {

// `given` is an Append of attnhead_ext/spec.
void read_append(Call& call, AppendParams& p, Fields given);

template <typename Backend>
void append(const Backend& backend, Handle given) {
  Call call;
  AppendParams p{};
  read_append(call, p, Fields(given));
  call.launch(backend, p);
}

}  // namespace attnhead::bindings
