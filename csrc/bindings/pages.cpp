#include "bindings/pages.h"

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <string>

namespace attnhead::bindings {
namespace {

struct Pool {
  Argument first_page;
  int64_t count, stride;
};

// A tensor whose first dimension is its pages, which all batch entries share.
Pool read_pool(Call& call, Named source, Tensor& tensor, Dims dims) {
  DLTensor page = describe(source.value);
  if (page.ndim != (dims == Dims::kMatrices ? 4 : 3) || !page.strides) {
    throw std::invalid_argument(std::string(source.name) + " must be pages of KV heads");
  }
  const int64_t count = page.shape[0];
  const int64_t stride = count > 1 ? page.strides[0] * (page.dtype.bits / 8) : 0;
  --page.ndim, ++page.shape, ++page.strides;
  if (count == 0) page.data = &tensor, page.byte_offset = 0;  // there is no key to read it for
  return {call.add(source.name, &page, tensor, dims), count, stride};
}

}  // namespace

Argument read_kv(Call& call, DType dtype, Named source, Named scales, Named table, KvTensor& kv,
                 Dims dims) {
  Pages& pages = kv.pages;
  const Argument entries = call.required(table, pages.table, Dims::kHeadsAndRows)
                               .require_dtype({DType::kInt32, DType::kInt64});
  const Pool pool = read_pool(call, source, kv, dims);
  const int heads = std::max(kv.heads, pages.table.heads);
  entries.broadcast_to(heads, pages.table.rows);
  pool.first_page.broadcast_to(heads, kv.rows, kv.columns)
      .require_dtype({scales.value.is_none() ? dtype : DType::kInt8})
      .require(kv.rows > 0 && (kv.rows % kPageStep == 0 || pages.table.rows == 1) &&
                   pool.count <= INT_MAX,
               "be under 2^31 pages, each a multiple of 16 tokens or a whole sequence");
  entries.require(int64_t{pages.table.rows} * kv.rows <= kMaxLength, "cover at most 2^29 keys");
  pages.count = pool.count, pages.size = kv.rows, pages.stride = pool.stride;
  kv.rows = pages.table.rows * pages.size;
  if (pool.count == 0) kv.rows = 0;
  if (scales.value.is_none()) return pool.first_page;

  const Pool of_scales = read_pool(call, scales, pages.scales, Dims::kHeadsAndRows);
  of_scales.first_page.broadcast_to(heads, pages.size)
      .require_dtype({DType::kFloat32})
      .require(of_scales.count == pool.count, "have a page for each of the elements'");
  pages.scale_stride = of_scales.stride;
  return pool.first_page;
}

KvArguments read_pages(Call& call, Problem& p, Fields problem) {
  const Named table = problem["page_table"];
  const Argument k = read_kv(call, p.q.dtype, problem["k"], problem["k_scales"], table, p.k);
  const Argument v = read_kv(call, p.q.dtype, problem["v"], problem["v_scales"], table, p.v);
  call.required(problem["kv_lengths"], p.kv_lengths, Dims::kHeads)
      .broadcast_to(p.k.heads, 1)
      .require_dtype({DType::kInt32, DType::kInt64});
  return {k, v};
}

}  // namespace attnhead::bindings
