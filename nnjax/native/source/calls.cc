// The edge that XLA calls. Every size is checked here, so the kernels check none.
// An operand with no elements stands for one that was not given.
#include <initializer_list>
#include <string>

#include "attention.h"
#include "flash.h"
#include "linear.h"
#include "norm.h"
#include "xla/ffi/api/ffi.h"

namespace nnjax {
namespace {

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::F32>;
using Indices = ffi::Buffer<ffi::S32>;
using Bits = ffi::Buffer<ffi::U16>;
using Bytes = ffi::Buffer<ffi::U8>;

#define NNJAX_REQUIRE(condition)                                                \
  if (!(condition)) {                                                           \
    return ffi::Error(ffi::ErrorCode::kInvalidArgument,                         \
                      std::string("nnjax's native ") + __func__ + " needs " #condition); \
  }

template <class Buffer>
int64_t size(const Buffer& buffer) {
  return buffer.element_count();
}

// The length of an axis, counted from the last as 1, or 0 if there is no such axis.
template <class Buffer>
int64_t axis(const Buffer& buffer, size_t from_end) {
  auto shape = buffer.dimensions();
  return from_end <= shape.size() ? shape[shape.size() - from_end] : 0;
}

// Whether the buffer is `count` arrays of this shape. vmap may have added axes of length 1.
template <class Buffer>
bool shaped(const Buffer& buffer, std::initializer_list<int64_t> shape, int64_t count = 1) {
  int64_t from_end = shape.size();
  for (int64_t length : shape) {
    if (axis(buffer, from_end--) != length) return false;
    count *= length;
  }
  return size(buffer) == count;
}

template <class Buffer>
const auto* if_given(const Buffer& buffer) {
  return size(buffer) ? buffer.typed_data() : nullptr;
}

// With a `layer`, the weights and their scales are a stack, of which it reads that one.
ffi::Error linear(Array x, ffi::AnyBuffer weights, Bits scales, Indices layer, Array bias,
                  Array gate, ffi::Result<Array> y, ffi::Result<Bytes> workspace,
                  int64_t activation, int64_t tiles) {
  const int64_t inputs = axis(x, 1), outputs = axis(*y, 1);
  NNJAX_REQUIRE(inputs > 0 && outputs > 0);
  const int64_t rows = size(x) / inputs;
  const int64_t panels = ceil_div(outputs, kPanel), groups = ceil_div(inputs, kGroup);
  const auto type = weights.element_type();
  const int64_t step = type == ffi::F32 ? F32::kStep : BF16::kStep;
  static_assert(BF16::kStep == Int8::kStep);
  NNJAX_REQUIRE(type == ffi::F32 || type == ffi::U16 || type == ffi::S8);
  const int64_t layers = size(layer) ? axis(weights, 5) : 1;
  const int64_t index = size(layer) ? *layer.typed_data() : 0;
  NNJAX_REQUIRE(size(layer) <= 1 && index >= 0 && index < layers);
  NNJAX_REQUIRE(shaped(weights, {panels, groups * kGroup / step, kPanel, step}, layers));
  NNJAX_REQUIRE(type == ffi::S8 ? shaped(scales, {panels, groups, kPanel}, layers) : !size(scales));
  NNJAX_REQUIRE(!size(bias) || shaped(bias, {outputs}));
  NNJAX_REQUIRE(size(*y) == rows * outputs);
  NNJAX_REQUIRE(!size(gate) || size(gate) == size(*y));
  NNJAX_REQUIRE(size(*workspace) >= Linear::workspace_bytes(rows, inputs));
  NNJAX_REQUIRE(activation >= 0 && activation < int64_t(Activation::end));
  NNJAX_REQUIRE(tiles >= 1 && tiles <= kMostTiles);

  const char* stack = static_cast<const char*>(weights.untyped_data());
  const Linear call{rows, inputs, outputs, x.typed_data(),
                    stack + weights.size_bytes() / layers * index,
                    scales.typed_data() + size(scales) / layers * index, if_given(bias),
                    if_given(gate), Activation(activation), y->typed_data(),
                    workspace->untyped_data()};
  if (type == ffi::F32) call.run<F32>(tiles);
  if (type == ffi::U16) call.run<BF16>(tiles);
  if (type == ffi::S8) call.run<Int8>(tiles);
  return ffi::Error::Success();
}

ffi::Error norm(Array x, Array scale, Array bias, ffi::Result<Array> y, float epsilon, bool center,
                int64_t tiles) {
  const int64_t width = axis(x, 1);
  NNJAX_REQUIRE(width > 0 && size(*y) == size(x));
  NNJAX_REQUIRE(!size(scale) || shaped(scale, {width}));
  NNJAX_REQUIRE(!size(bias) || shaped(bias, {width}));
  NNJAX_REQUIRE(tiles >= 1 && tiles <= kMostTiles);

  Norm{size(x) / width, width, x.typed_data(), if_given(scale), if_given(bias), epsilon, center,
       y->typed_data()}
      .run(tiles);
  return ffi::Error::Success();
}

ffi::Error attention(Array qkv, Array cos, Array sin, Indices slots, Indices rows, Indices layer,
                     ffi::AnyBuffer old_keys, ffi::AnyBuffer old_values, ffi::Result<Array> out,
                     ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                     ffi::Result<Bytes> workspace, int64_t tiles, int64_t window, float scale,
                     float cap) {
  const int64_t layers = axis(*keys, 5), cache_rows = axis(*keys, 4), capacity = axis(*keys, 3);
  const int64_t kv_heads = axis(*keys, 2), dim = axis(*keys, 1);
  const int64_t batch = axis(*out, 4), time = axis(*out, 3), heads = axis(*out, 2);
  NNJAX_REQUIRE(dim > 0 && dim <= kLargestHead && window > 0);
  NNJAX_REQUIRE(time > 0 && heads > 0 && kv_heads > 0 && heads % kv_heads == 0);
  NNJAX_REQUIRE(shaped(*keys, {layers, cache_rows, capacity, kv_heads, dim}));
  NNJAX_REQUIRE(shaped(*values, {layers, cache_rows, capacity, kv_heads, dim}));
  const auto type = keys->element_type();
  NNJAX_REQUIRE((type == ffi::F32 || type == ffi::BF16) && values->element_type() == type);
  NNJAX_REQUIRE(old_keys.untyped_data() == keys->untyped_data());
  NNJAX_REQUIRE(old_values.untyped_data() == values->untyped_data());
  NNJAX_REQUIRE(shaped(qkv, {batch, time, heads + 2 * kv_heads, dim}));
  NNJAX_REQUIRE(shaped(*out, {batch, time, heads, dim}));
  NNJAX_REQUIRE(shaped(slots, {batch, time}));
  NNJAX_REQUIRE(size(rows) ? shaped(rows, {batch}) : batch == cache_rows);
  for (int64_t n = 0; n < size(rows); ++n) {
    NNJAX_REQUIRE(rows.typed_data()[n] >= 0 && rows.typed_data()[n] < cache_rows);
  }
  NNJAX_REQUIRE(!size(cos) || (dim % 2 == 0 && shaped(cos, {batch, time, dim / 2})));
  NNJAX_REQUIRE(size(sin) == size(cos));
  NNJAX_REQUIRE(size(layer) == 1 && *layer.typed_data() >= 0 && *layer.typed_data() < layers);
  NNJAX_REQUIRE(size(*workspace) >= Attention::workspace_bytes(batch, time, heads, dim, capacity));
  NNJAX_REQUIRE(tiles >= 1 && tiles <= kMostTiles);

  auto own_layer = [&](ffi::AnyBuffer stack) {
    char* first = static_cast<char*>(stack.untyped_data());
    return Stored{first + stack.size_bytes() / layers * *layer.typed_data(), type == ffi::BF16};
  };
  Attention{batch, time, heads, kv_heads, dim, capacity, qkv.typed_data(), if_given(cos),
            if_given(sin), slots.typed_data(), if_given(rows), own_layer(*keys),
            own_layer(*values), out->typed_data(),
            static_cast<float*>(workspace->untyped_data()), window, scale, cap}
      .run(tiles);
  return ffi::Error::Success();
}

using Steps = ffi::Span<const int32_t>;

// Fills `call` from what both of its passes are given.
ffi::Error flash(Flash& call, Array q, Array k, Array v, Indices walks, Indices of_queries,
                 Indices of_keys, Steps steps, float scale, int64_t tiles) {
  const int64_t batch = axis(q, 4), heads = axis(q, 3), queries = axis(q, 2), dim = axis(q, 1);
  const int64_t kv_heads = axis(k, 3), keys = axis(k, 2), length = steps.size() / 4;
  const int64_t mask_heads = axis(of_queries, 3);
  const int64_t query_operands = axis(of_queries, 2), key_operands = axis(of_keys, 2);
  NNJAX_REQUIRE(dim > 0 && dim <= kLargestFlashHead && dim % kPanel == 0);
  NNJAX_REQUIRE(queries % kTile == 0 && keys % kTile == 0);
  NNJAX_REQUIRE(heads > 0 && kv_heads > 0 && heads % kv_heads == 0);
  NNJAX_REQUIRE(shaped(q, {batch, heads, queries, dim}));
  NNJAX_REQUIRE(shaped(k, {batch, kv_heads, keys, dim}) && shaped(v, {batch, kv_heads, keys, dim}));
  NNJAX_REQUIRE(mask_heads == 1 || mask_heads == heads);
  NNJAX_REQUIRE(shaped(of_queries, {batch, mask_heads, query_operands, queries}));
  NNJAX_REQUIRE(shaped(of_keys, {batch, key_operands, keys}));
  NNJAX_REQUIRE(shaped(walks, {batch, queries / kTile, 2 + keys / kTile}));
  for (int64_t n = 0; n < size(walks); ++n) {
    const bool is_count = n % (2 + keys / kTile) < 2;
    NNJAX_REQUIRE(walks.typed_data()[n] >= 0 && walks.typed_data()[n] < keys / kTile + is_count);
  }
  NNJAX_REQUIRE(length > 0 && length <= kLongestMask);
  const Step* program = reinterpret_cast<const Step*>(steps.begin());
  for (int64_t n = 0; n < length; ++n) {
    const auto [op, a, b, c] = program[n];
    const int64_t most = op == Op::of_query ? query_operands : op == Op::of_key ? key_operands : n;
    NNJAX_REQUIRE(op >= Op::constant && op < Op::end);
    NNJAX_REQUIRE(op == Op::constant || (a >= 0 && a < most));
    NNJAX_REQUIRE(op < Op::add || (b >= 0 && b < n && c >= 0 && c < n));
  }
  NNJAX_REQUIRE(tiles >= 1 && tiles <= kMostTiles);

  call = {batch, heads, kv_heads, queries, keys, dim, q.typed_data(), k.typed_data(),
          v.typed_data(), walks.typed_data(), scale, program, length, mask_heads, query_operands,
          key_operands, of_queries.typed_data(), of_keys.typed_data()};
  return ffi::Error::Success();
}

ffi::Error flash_forward(Array q, Array k, Array v, Indices walks, Indices of_queries,
                         Indices of_keys, ffi::Result<Array> out, ffi::Result<Array> log_total,
                         Steps steps, float scale, int64_t tiles) {
  Flash call;
  auto error = flash(call, q, k, v, walks, of_queries, of_keys, steps, scale, tiles);
  if (error.failure()) return error;
  NNJAX_REQUIRE(size(*out) == size(q) && size(*log_total) * call.dim == size(q));
  call.forward(out->typed_data(), log_total->typed_data(), tiles);
  return ffi::Error::Success();
}

ffi::Error flash_backward(Array q, Array k, Array v, Indices walks, Indices of_queries,
                          Indices of_keys, Array dout, Array log_total, Array delta,
                          ffi::Result<Array> dq, ffi::Result<Array> dk, ffi::Result<Array> dv,
                          Steps steps, float scale, int64_t tiles) {
  Flash call;
  auto error = flash(call, q, k, v, walks, of_queries, of_keys, steps, scale, tiles);
  if (error.failure()) return error;
  NNJAX_REQUIRE(size(dout) == size(q) && size(*dq) == size(q));
  NNJAX_REQUIRE(size(log_total) * call.dim == size(q) && size(delta) == size(log_total));
  NNJAX_REQUIRE(size(*dk) == size(k) * (call.heads / call.kv_heads) && size(*dv) == size(*dk));
  call.backward(dout.typed_data(), log_total.typed_data(), delta.typed_data(), dq->typed_data(),
                dk->typed_data(), dv->typed_data(), tiles);
  return ffi::Error::Success();
}

}  // namespace

// Only what follows is visible, so that several forms can be loaded side by side.
#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(nnjax_linear, linear,
                              ffi::Ffi::Bind()
                                  .Arg<Array>().Arg<ffi::AnyBuffer>().Arg<Bits>().Arg<Indices>()
                                  .Arg<Array>().Arg<Array>()
                                  .Ret<Array>().Ret<Bytes>()
                                  .Attr<int64_t>("activation").Attr<int64_t>("tiles"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nnjax_norm, norm,
                              ffi::Ffi::Bind()
                                  .Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Ret<Array>()
                                  .Attr<float>("epsilon").Attr<bool>("center")
                                  .Attr<int64_t>("tiles"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nnjax_attention, attention,
                              ffi::Ffi::Bind()
                                  .Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                                  .Ret<Array>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>()
                                  .Ret<Bytes>()
                                  .Attr<int64_t>("tiles").Attr<int64_t>("window")
                                  .Attr<float>("scale").Attr<float>("cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nnjax_flash_forward, flash_forward,
                              ffi::Ffi::Bind()
                                  .Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Ret<Array>().Ret<Array>()
                                  .Attr<Steps>("steps").Attr<float>("scale")
                                  .Attr<int64_t>("tiles"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nnjax_flash_backward, flash_backward,
                              ffi::Ffi::Bind()
                                  .Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Arg<Indices>().Arg<Indices>().Arg<Indices>()
                                  .Arg<Array>().Arg<Array>().Arg<Array>()
                                  .Ret<Array>().Ret<Array>().Ret<Array>()
                                  .Attr<Steps>("steps").Attr<float>("scale")
                                  .Attr<int64_t>("tiles"));

extern "C" int nnjax_panel() { return kPanel; }

extern "C" int64_t nnjax_linear_workspace(int64_t rows, int64_t inputs) {
  return Linear::workspace_bytes(rows, inputs);
}

extern "C" int64_t nnjax_attention_workspace(int64_t batch, int64_t time, int64_t heads,
                                             int64_t dim, int64_t capacity) {
  return Attention::workspace_bytes(batch, time, heads, dim, capacity);
}

#pragma GCC visibility pop

}  // namespace nnjax
