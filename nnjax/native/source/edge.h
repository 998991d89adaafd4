// Where XLA calls a kernel. Every size is checked at this edge, so the kernels check none.
//
// This reads XLA's C interface. Its C++ one would triple the time that a first run waits for a
// build.
#pragma once

#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "threads.h"
#include "xla/ffi/api/c_api.h"

namespace nnjax {

struct Refusal {
  const char* need;
};

#define NNJAX_REQUIRE(condition)    \
  if (!(condition)) throw Refusal { \
#condition                    \
    }

template <class T>
constexpr XLA_FFI_DataType kType = XLA_FFI_DataType_INVALID;  // any
template <>
constexpr XLA_FFI_DataType kType<bool> = XLA_FFI_DataType_PRED;
template <>
constexpr XLA_FFI_DataType kType<float> = XLA_FFI_DataType_F32;
template <>
constexpr XLA_FFI_DataType kType<int32_t> = XLA_FFI_DataType_S32;
template <>
constexpr XLA_FFI_DataType kType<int64_t> = XLA_FFI_DataType_S64;
template <>
constexpr XLA_FFI_DataType kType<uint8_t> = XLA_FFI_DataType_U8;
template <>
constexpr XLA_FFI_DataType kType<uint16_t> = XLA_FFI_DataType_U16;

// An operand or a result. One with no elements stands for one that was not given, and is null.
template <class T>
struct Buffer {
  T* data;
  int64_t size;
  const XLA_FFI_Buffer* whole;
};

template <class T>
int64_t size(const Buffer<T>& buffer) {
  return buffer.size;
}

// The length of an axis, counted from the last as 1, or 0 if there is no such axis.
template <class T>
int64_t axis(const Buffer<T>& buffer, int64_t from_end) {
  return from_end <= buffer.whole->rank ? buffer.whole->dims[buffer.whole->rank - from_end] : 0;
}

// Whether the buffer is `count` arrays of this shape. vmap may have added axes of length 1.
template <class T>
__attribute__((noinline)) bool shaped(const Buffer<T>& buffer, std::initializer_list<int64_t> shape,
                                      int64_t count = 1) {
  int64_t from_end = shape.size();
  for (int64_t length : shape) {
    if (axis(buffer, from_end--) != length) return false;
    count *= length;
  }
  return size(buffer) == count;
}

// XLA maps a large program's memory afresh for each run, and small pages take long to fault in.
inline void ask_for_huge_pages(void* start, uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = uintptr_t(start) & -kPage,
                  end = (uintptr_t(start) + bytes + kPage - 1) & -kPage;
  if (bytes >= kPage) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Gives out a call's operands and results in order, and its settings by name.
class Call {
 public:
  explicit Call(const XLA_FFI_CallFrame& frame) : frame_(frame) {}

  template <class T = float>
  Buffer<T> operand() {
    NNJAX_REQUIRE(operands_ < frame_.args.size);
    return buffer<T>(frame_.args.args[operands_++]);
  }

  template <class T = float>
  Buffer<T> result() {
    NNJAX_REQUIRE(results_ < frame_.rets.size);
    const Buffer<T> result = buffer<T>(frame_.rets.rets[results_++]);
    ask_for_huge_pages(result.data, result.size * sizeof(T));
    return result;
  }

  template <class T = int64_t>
  __attribute__((noinline)) T setting(const char* name) const {
    const auto* scalar = static_cast<XLA_FFI_Scalar*>(find(name, XLA_FFI_AttrType_SCALAR));
    NNJAX_REQUIRE(scalar->dtype == kType<T>);
    return *static_cast<T*>(scalar->value);
  }

  const XLA_FFI_Array& integers(const char* name) const {
    const auto* array = static_cast<XLA_FFI_Array*>(find(name, XLA_FFI_AttrType_ARRAY));
    NNJAX_REQUIRE(array->dtype == kType<int32_t>);
    return *array;
  }

  int64_t tiles() const {
    const int64_t tiles = setting("tiles");
    NNJAX_REQUIRE(tiles >= 1 && tiles <= kMostTiles);
    return tiles;
  }

 private:
  template <class T>
  __attribute__((noinline)) static Buffer<T> buffer(const void* given) {
    const auto* whole = static_cast<const XLA_FFI_Buffer*>(given);
    NNJAX_REQUIRE(kType<T> == XLA_FFI_DataType_INVALID || whole->dtype == kType<T>);
    int64_t size = 1;
    for (int64_t n = 0; n < whole->rank; ++n) size *= whole->dims[n];
    return {size ? static_cast<T*>(whole->data) : nullptr, size, whole};
  }

  void* find(const char* name, XLA_FFI_AttrType type) const {
    const XLA_FFI_Attrs& all = frame_.attrs;
    for (int64_t n = 0; n < all.size; ++n) {
      const auto [text, length] = *all.names[n];
      const bool is_named = length == std::strlen(name) && !std::memcmp(text, name, length);
      if (is_named && all.types[n] == type) return all.attrs[n];
    }
    throw Refusal{name};
  }

  const XLA_FFI_CallFrame& frame_;
  int64_t operands_ = 0, results_ = 0;
};

inline thread_local const XLA_FFI_CallFrame* current_frame;

// XLA's first call of a handler only asks for the version that it was built against.
inline XLA_FFI_Error* answer(XLA_FFI_CallFrame* frame, const char* name, void (*kernel)(Call)) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata = {metadata.struct_size,
                {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR}};
    return nullptr;
  }
  try {
    current_frame = frame;
    kernel(Call(*frame));
    return nullptr;
  } catch (const Refusal& refusal) {
    char message[512];
    std::snprintf(message, sizeof message, "nnjax's native %s needs %s", name, refusal.need);
    XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                    XLA_FFI_Error_Code_INVALID_ARGUMENT};
    return frame->api->XLA_FFI_Error_Create(&error);
  }
}

// Only these names are visible, so that builds for several instruction sets can coexist.
#define NNJAX_VISIBLE extern "C" __attribute__((visibility("default")))
#define NNJAX_HANDLER(kernel)                                             \
  NNJAX_VISIBLE XLA_FFI_Error* nnjax_##kernel(XLA_FFI_CallFrame* frame) { \
    return answer(frame, #kernel, kernel);                                \
  }

}  // namespace nnjax
