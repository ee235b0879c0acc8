#include "bindings/append_call.h"

#include "bindings/pages.h"
#include "common/groups.h"

namespace attnhead::bindings {
namespace {

void read_cache(Call& call, AppendParams& p, Fields given) {
  const Named table = given["page_table"];
  const DType dtype = p.new_k.dtype;
  const auto read = [&](Named source, Named scales, KvTensor& kv, const Tensor& added) {
    const Argument argument = table.value.is_none()
                                  ? call.required(source, kv).require_dtype({dtype})
                                  : read_kv(call, dtype, source, scales, table, kv);
    argument.require_shape(p.new_k.heads, p.k.rows, added.columns)
        .require(kv.columns <= kMaxHeadDim, "have a dim of at most 1024");
  };
  read(given["k"], given["k_scales"], p.k, p.new_k);
  read(given["v"], given["v_scales"], p.v, p.new_v);
  if (const Named positions = given["positions"]; !positions.value.is_none()) {
    read_kv(call, DType::kInt32, positions, {"", Py_None}, table, p.positions, Dims::kHeadsAndRows)
        .require_shape(p.k.heads, p.k.rows)
        .require(p.positions.pages.count == p.k.pages.count, "have a page for each of k's");
  }
}

void read_lengths(Call& call, AppendParams& p, Fields given) {
  const int heads = p.new_k.heads;
  const Dims dims = p.k.pages.table.present() ? Dims::kHeads : Dims::kNone;  // as in a Problem
  call.optional(given["lengths"], p.lengths, dims)
      .broadcast_to(heads, 1)
      .require_dtype({DType::kInt32, DType::kInt64});
  const Argument written = call.optional(given["new_lengths"], p.new_lengths, dims);
  written.require_dtype({DType::kInt32})
      .require_shape(p.new_lengths.heads == 1 && p.lengths.head_stride == 0 ? 1 : heads);
  call.optional(given["steps"], p.steps, Dims::kHeadsAndRows)
      .require_shape(heads, p.new_k.rows)
      .require_dtype({DType::kInt32, DType::kInt64})
      .require(!p.steps.present() || !p.new_lengths.present(), "not come with new_lengths");
}

void read_rotation(Call& call, AppendParams& p, Fields given) {
  if (given["cos"].value.is_none()) return;
  const DType dtype = p.new_k.dtype;
  for (const auto& [name, angles] : {std::pair{"cos", &p.cos}, std::pair{"sin", &p.sin}}) {
    DLTensor table = describe(given[name].value);
    if (table.ndim != 2) throw std::invalid_argument("cos and sin must be [positions, pairs]");
    int64_t sizes[] = {1, table.shape[0], table.shape[1]};
    int64_t strides[] = {0, table.strides[0], table.strides[1]};
    table.ndim = 3, table.shape = sizes, table.strides = strides;
    call.add(name, &table, *angles)  // with no batch dimensions, it never reads those two again
        .require_shape(1, p.cos.rows, p.cos.columns)
        .require_dtype({dtype, arithmetic_dtype(dtype)})
        .require(2 * angles->columns <= p.new_k.columns, "turn no more dims than k has");
  }
  call.required(given["q"], p.q)
      .require_dtype({dtype})
      .require(p.q.columns == p.new_k.columns, "have k's dim");
  call.like(given["rotated_q"], p.rotated_q, p.q, dtype);
  p.interleaved = given["interleaved"].value.cast<bool>();
  p.queries_advance = given["queries_advance"].value.cast<bool>();
}

void read_shown(Call& call, AppendParams& p, Fields given) {
  const Argument shown = call.optional(given["shown"], p.shown);
  if (!p.shown.present()) return;
  shown.require_shape(p.shown.heads, 1, p.k.rows)
      .require_dtype({DType::kBool})
      .require(p.positions.present() && p.new_lengths.present(), "come with positions and lengths");
  call.optional(given["key_mask"], p.key_mask)
      .broadcast_to(1, 1, p.seen + p.new_k.rows)
      .require_dtype({DType::kBool});
  p.earliest = given["earliest"].value.cast<int>();
  p.group_ends = given["group_ends"].value.cast<uint64_t>();
  p.largest_group = larger(p.shown.heads / p.k.heads, 1);
  shown.require(p.shown.heads > 0 && (p.group_ends == 0 || p.shown.heads <= kMaxUnevenHeads) &&
                    kv_head_of(p, p.shown.heads - 1) == p.k.heads - 1,
                "have heads that are dealt out to all of k's");
}

}  // namespace

void read_append(Call& call, AppendParams& p, Fields given) {
  const Argument new_k = call.input(given["new_k"], p.new_k);
  const Argument new_v = call.required(given["new_v"], p.new_v).require_dtype({p.new_k.dtype});
  new_v.require_shape(p.new_k.heads, p.new_k.rows, p.new_v.columns);
  p.seen = given["seen"].value.cast<int>();
  new_k.require(p.new_k.heads > 0 && 0 <= p.seen && p.seen <= kMaxLength,
                "have a head, and a first position from 0 to 2^29");
  read_cache(call, p, given);
  read_lengths(call, p, given);
  read_rotation(call, p, given);
  read_shown(call, p, given);
}

}  // namespace attnhead::bindings
