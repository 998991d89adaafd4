// The library of the kernels that training uses, forward and backward.
#include "cross_entropy.h"
#include "edge.h"
#include "flash.h"
#include "heads.h"
#include "norm.h"
#include "product.h"
#include "xla_threads.h"

namespace nnjax {
namespace {

void product(Call call) {
  const auto a = call.operand(), b = call.operand(), bias = call.operand(), gate = call.operand();
  const auto y = call.result(), slope = call.result(), ungated = call.result();
  const bool a_transposed = call.setting<bool>("a_transposed");
  const bool b_transposed = call.setting<bool>("b_transposed");
  const int64_t activation = call.setting("activation");
  const int64_t rows = axis(y, 2), columns = axis(y, 1), depth = axis(a, a_transposed ? 2 : 1);
  NNJAX_REQUIRE(rows > 0 && columns > 0 && depth > 0 && shaped(y, {rows, columns}));
  NNJAX_REQUIRE(a_transposed ? shaped(a, {depth, rows}) : shaped(a, {rows, depth}));
  NNJAX_REQUIRE(b_transposed ? shaped(b, {columns, depth}) : shaped(b, {depth, columns}));
  NNJAX_REQUIRE(!size(bias) || shaped(bias, {columns}) || shaped(bias, {rows, columns}));
  NNJAX_REQUIRE((!size(gate) || size(gate) == size(y)) && size(ungated) == size(gate));
  NNJAX_REQUIRE(activation >= 0 && activation < int64_t(Activation::end));
  NNJAX_REQUIRE(size(slope) == (activation ? size(y) : 0));

  const Product kernel{rows,
                       columns,
                       depth,
                       a.data,
                       b.data,
                       a_transposed,
                       b_transposed,
                       bias.data,
                       size(bias) > columns ? columns : 0,
                       gate.data,
                       Activation(activation),
                       y.data,
                       slope.data,
                       ungated.data};
  if (call.setting<bool>("narrow"))
    kernel.run<Narrow>(call.tiles());
  else
    kernel.run<Wide>(call.tiles());
}

void norm_forward(Call call) {
  const auto x = call.operand(), residual = call.operand();
  const auto scale = call.operand(), bias = call.operand(), y = call.result(), sum = call.result();
  NNJAX_REQUIRE(size(y) == size(x));
  NNJAX_REQUIRE((!size(residual) || size(residual) == size(x)) && size(sum) == size(residual));
  checked_norm(call, x, scale, bias).forward(y.data, call.tiles(), residual.data, sum.data);
}

void norm_backward(Call call) {
  const auto x = call.operand(), scale = call.operand(), dy = call.operand(), dsum = call.operand();
  const auto dx = call.result(), dscale = call.result(), dbias = call.result(),
             shares = call.result();
  const Norm norm = checked_norm(call, x, scale);
  const int64_t width = norm.width;
  NNJAX_REQUIRE(size(x) > 0 && size(dy) == size(x) && size(dx) == size(x));
  NNJAX_REQUIRE(!size(dsum) || size(dsum) == size(x));
  NNJAX_REQUIRE(size(dscale) == width && size(dbias) == width);
  NNJAX_REQUIRE(size(shares) == ceil_div(norm.rows, Norm::kBlock) * 2 * width);

  norm.backward(dy.data, dsum.data, dx.data, shares.data, call.tiles());
  std::copy_n(shares.data, width, dscale.data);
  std::copy_n(shares.data + width, width, dbias.data);
}

Heads heads(Call& call, Buffer<float> qkv, Buffer<float> q, Buffer<float> k, Buffer<float> v) {
  const auto cos = call.operand(), sin = call.operand();
  const int64_t batch = axis(q, 4), time = axis(q, 3), heads = axis(q, 2), dim = axis(q, 1);
  const int64_t kv_heads = axis(k, 2), rows = axis(cos, 3);
  NNJAX_REQUIRE(size(q) > 0 && size(k) > 0 && shaped(q, {batch, time, heads, dim}));
  NNJAX_REQUIRE(shaped(k, {batch, time, kv_heads, dim}) && size(v) == size(k));
  NNJAX_REQUIRE(shaped(qkv, {batch, time, heads + 2 * kv_heads, dim}));
  NNJAX_REQUIRE(!size(cos) || (dim % 2 == 0 && shaped(cos, {rows, time, dim / 2})));
  NNJAX_REQUIRE(size(sin) == size(cos));
  return {batch * time, heads,  kv_heads, dim,      qkv.data,   q.data,
          k.data,       v.data, cos.data, sin.data, rows * time};
}

void split_heads(Call call) {
  const auto qkv = call.operand(), q = call.result(), k = call.result(), v = call.result();
  heads(call, qkv, q, k, v).run(false, call.tiles());
}

void join_heads(Call call) {
  const auto q = call.operand(), k = call.operand(), v = call.operand(), qkv = call.result();
  heads(call, qkv, q, k, v).run(true, call.tiles());
}

// From the operands that both of its passes begin with.
Flash flash(Call& call) {
  const auto q = call.operand(), k = call.operand(), v = call.operand();
  const auto walks = call.operand<int32_t>();
  const auto of_queries = call.operand<int32_t>(), of_keys = call.operand<int32_t>();
  const XLA_FFI_Array& steps = call.integers("steps");
  const int64_t batch = axis(q, 4), queries = axis(q, 3), heads = axis(q, 2), dim = axis(q, 1);
  const int64_t keys = axis(k, 3), kv_heads = axis(k, 2), length = steps.size / 4;
  const int64_t down = ceil_div(queries, kTile), across = ceil_div(keys, kTile);
  const int64_t mask_heads = axis(of_queries, 3);
  const int64_t query_operands = axis(of_queries, 2), key_operands = axis(of_keys, 2);
  NNJAX_REQUIRE(dim > 0 && dim <= kLargestFlashHead);
  NNJAX_REQUIRE(heads > 0 && kv_heads > 0 && heads % kv_heads == 0);
  NNJAX_REQUIRE(shaped(q, {batch, queries, heads, dim}));
  NNJAX_REQUIRE(shaped(k, {batch, keys, kv_heads, dim}) && shaped(v, {batch, keys, kv_heads, dim}));
  NNJAX_REQUIRE((mask_heads == 1 || mask_heads == heads) && query_operands > 0);
  NNJAX_REQUIRE(shaped(of_queries, {batch, mask_heads, query_operands, down * kTile}));
  NNJAX_REQUIRE(shaped(of_keys, {batch, key_operands, across * kTile}));
  NNJAX_REQUIRE(shaped(walks, {batch, down, 2 + across}));
  for (int64_t n = 0; n < size(walks); ++n) {
    const bool is_count = n % (2 + across) < 2;
    NNJAX_REQUIRE(walks.data[n] >= 0 && walks.data[n] < across + is_count);
  }
  NNJAX_REQUIRE(length > 0 && length <= kLongestMask);
  const Step* program = static_cast<const Step*>(steps.data);
  for (int64_t n = 0; n < length; ++n) {
    const auto [op, a, b, c] = program[n];
    const int64_t most = op == Op::of_query ? query_operands : op == Op::of_key ? key_operands : n;
    NNJAX_REQUIRE(op >= Op::constant && op < Op::end);
    NNJAX_REQUIRE(op == Op::constant || (a >= 0 && a < most));
    NNJAX_REQUIRE(op < Op::add || (b >= 0 && b < n && c >= 0 && c < n));
  }

  return {batch,
          heads,
          kv_heads,
          queries,
          keys,
          dim,
          q.data,
          k.data,
          v.data,
          walks.data,
          call.setting<float>("scale"),
          program,
          length,
          mask_heads,
          query_operands,
          key_operands,
          of_queries.data,
          of_keys.data};
}

void flash_forward(Call call) {
  const Flash f = flash(call);
  const auto out = call.result(), log_total = call.result();
  NNJAX_REQUIRE(shaped(out, {f.batch, f.queries, f.heads, f.dim}));
  NNJAX_REQUIRE(shaped(log_total, {f.batch, f.heads, round_up(f.queries, kTile)}));
  f.forward(out.data, log_total.data, call.tiles());
}

void flash_backward(Call call) {
  const Flash f = flash(call);
  const auto out = call.operand(), dout = call.operand(), log_total = call.operand();
  const auto dq = call.result(), dk = call.result(), dv = call.result();
  NNJAX_REQUIRE(shaped(out, {f.batch, f.queries, f.heads, f.dim}));
  NNJAX_REQUIRE(shaped(log_total, {f.batch, f.heads, round_up(f.queries, kTile)}));
  NNJAX_REQUIRE(size(dout) == size(out) && size(dq) == size(out));
  NNJAX_REQUIRE(shaped(dk, {f.batch, f.keys, f.heads, f.dim}) && size(dv) == size(dk));
  f.backward(out.data, dout.data, log_total.data, dq.data, dk.data, dv.data, call.tiles());
}

CrossEntropy cross_entropy(Call& call) {
  const auto logits = call.operand();
  const auto labels = call.operand<int32_t>();
  NNJAX_REQUIRE(size(logits) > 0 && shaped(logits, {size(labels), axis(logits, 1)}));
  return {size(labels), axis(logits, 1), logits.data, labels.data};
}

void cross_entropy_forward(Call call) {
  const CrossEntropy c = cross_entropy(call);
  const auto loss = call.result(), softmax = call.result();
  NNJAX_REQUIRE(size(loss) == c.rows && size(softmax) == 2 * c.rows);
  c.forward(loss.data, softmax.data, call.tiles());
}

void cross_entropy_backward(Call call) {
  const CrossEntropy c = cross_entropy(call);
  const auto softmax = call.operand(), dloss = call.operand(), dlogits = call.result();
  NNJAX_REQUIRE(size(softmax) == 2 * c.rows && size(dloss) == c.rows);
  NNJAX_REQUIRE(shaped(dlogits, {c.rows, c.classes}));
  c.backward(softmax.data, dloss.data, dlogits.data, call.tiles());
}

}  // namespace

NNJAX_HANDLER(product)
NNJAX_HANDLER(norm_forward)
NNJAX_HANDLER(norm_backward)
NNJAX_HANDLER(split_heads)
NNJAX_HANDLER(join_heads)
NNJAX_HANDLER(flash_forward)
NNJAX_HANDLER(flash_backward)
NNJAX_HANDLER(cross_entropy_forward)
NNJAX_HANDLER(cross_entropy_backward)

}  // namespace nnjax
