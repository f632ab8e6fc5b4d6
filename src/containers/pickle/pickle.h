// Reads and writes pickles as data. No library does: theirs all build live objects. Here a global
// is a pair of strings and a call only records its operands, so nothing is imported or run.
#pragma once

#include <algorithm>
#include <set>

#include "core/value.h"

namespace reshard {

/// The most that one pickle may occupy. A DCP of a million chunks has 200 MB of metadata.
inline constexpr int64_t kLargestPickle = int64_t{2} << 30;

/// Thrown if the bytes end before the STOP opcode.
class PickleCutShort : public Malformed {
 public:
  PickleCutShort() : Malformed("truncated: the pickle ends before its STOP") {}
};

/// Gives the value for a persistent id.
using PersistentLoader = std::function<Value(Value id)>;

/// Reads one pickle from the front of `bytes`, and steps past it. Throws Malformed.
Value unpickle(std::string_view& bytes, Arena& arena, const PersistentLoader& load_persistent = {});

/// A class of which a pickle has very many objects, and the fields of it that are wanted.
struct RecordClass {
  std::string_view name;
  std::span<const std::string_view> fields;
};

/// Reads one field from the objects of a RecordClass, whether they became tuples or stayed objects.
class RecordField {
 public:
  consteval RecordField(const RecordClass& type, std::string_view name)
      : type_(type), index_(std::ranges::find(type.fields, name) - type.fields.begin()) {}

  /// If the field is absent, `get` returns None and `at` throws Malformed.
  Value get(Value record) const;
  Value at(Value record) const;

 private:
  RecordClass type_;
  size_t index_;
};

/// Works like `unpickle`, but most objects of these classes become a tuple of the listed fields. A
/// torch.Size in such a field becomes a tuple too. The file is read through a window of about
/// `window_bytes`.
Value unpickle_records(const Source& file, int64_t window_bytes, Arena& arena,
                       std::span<const RecordClass> classes);

/// What loading the arena's pickles with Python would import, as "module.name".
std::set<std::string> global_names(const Arena& arena);

/// Gives the persistent id for a storage.
using PersistentSaver = std::function<Value(const Storage&)>;

/// Returns the pickle of `root` in protocol 2, the only one that torch.load(weights_only=True)
/// takes. Throws Malformed for a value that is nested too deeply.
std::string pickle(Value root, const PersistentSaver& save_persistent = {});

}  // namespace reshard
