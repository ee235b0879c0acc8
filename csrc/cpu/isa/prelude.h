// What each instruction set's file includes before it switches the compiler's target.
//
// Inline functions with external linkage are merged by the linker, which could hand AVX-512 code to
// the baseline path. So all of those are declared here, for the baseline target, and everything
// that follows the switch has internal linkage. The kernel headers include no library header.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <optional>
#include <type_traits>
#include <utility>

#include "common/append.h"
#include "common/decode_task.h"
#include "cpu/backend.h"
#include "cpu/parallel.h"

#define ATTNHEAD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define ATTNHEAD_BEGIN_TARGET(features) \
  ATTNHEAD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define ATTNHEAD_END_TARGET ATTNHEAD_PRAGMA(clang attribute pop)
#else
#define ATTNHEAD_BEGIN_TARGET(features) ATTNHEAD_PRAGMA(GCC target(features))
#define ATTNHEAD_END_TARGET
#endif

namespace attnhead::cpu {
namespace {

template <typename T, int Lanes>
struct SimdType {
  typedef T Type __attribute__((vector_size(sizeof(T) * Lanes)));
};

// The compiler's own vector type: operators work lane by lane.
template <typename T, int Lanes>
using Simd = typename SimdType<T, Lanes>::Type;

}  // namespace
}  // namespace attnhead::cpu
