// The nodes behind Value, shared by its accessors and by the Arena that makes them.
#pragma once

#include "core/value.h"

namespace reshard::nodes {

struct Integer : Value::Node {
  int64_t value;
};

struct Float : Value::Node {
  double value;
};

/// Text or a tuple, whose elements follow the node in memory.
template <typename Element>
struct alignas(Value) Fixed : Value::Node {
  uint32_t size;

  Element* data() { return reinterpret_cast<Element*>(this + 1); }
};

/// A list, a set or a dict. Pickles refer to these while they are still being filled.
template <typename Element>
struct Growing : Value::Node {
  uint8_t capacity_log2;  ///< Zero while the capacity is just the size.
  uint32_t size;
  Element* data;
};

struct Global : Value::Node {
  std::string_view module_name;
  std::string_view name;
};

}  // namespace reshard::nodes
