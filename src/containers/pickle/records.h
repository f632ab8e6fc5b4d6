// A DCP of a million chunks pickles three million small objects. Built opcode by opcode they take
// a gigabyte, so this reads each in one go, and keeps only the fields that are wanted:
//
//   NEWOBJ EMPTY_DICT MARK (key value)* SETITEMS BUILD
//
// A value is None, an integer, a string, a torch.Size, or something from the memo.
#pragma once

#include "containers/pickle/cursor.h"

namespace reshard {

class RecordReader {
 public:
  /// A longer object is not read as a record.
  static constexpr size_t kLongestRecord = 8192;

  RecordReader(Arena& arena, const PickleMemo& memo, size_t pickle_bytes);

  /// Reads the object after a NEWOBJ as a tuple of fields, and adds its memo entries to
  /// `memo_size`. If the object has any other form, returns nothing and leaves `cursor` and
  /// `memo_size` unchanged.
  std::optional<Value> read(const RecordClass& type, PickleCursor& cursor, size_t& memo_size);
  /// Call this when the bytes that earlier cursors pointed to are gone.
  void forget_bytes();

 private:
  struct Field {
    std::string_view opcodes;
    /// The field's position in RecordClass::fields, or past their end if it is not listed.
    size_t index = 0;
    Value value;
    size_t memoized = 0;
  };
  /// Most fields of a record repeat those of the last one of its class, byte for byte.
  struct LastRecord {
    const RecordClass* type = nullptr;
    size_t memo_revision = 0;
    std::array<Field, 8> fields;
  };

  LastRecord& last_record_of(const RecordClass& type);
  bool read_fields(const RecordClass& type);
  bool read_field(const RecordClass& type, Field& field);
  std::optional<Value> read_value();
  std::optional<Value> read_size();
  std::optional<int64_t> read_integer();
  std::optional<Value> read_string();
  std::optional<Value> read_recalled();
  bool accept_memoized(Opcode opcode);
  void count_memoized();
  /// Returns the cached value for the opcodes from `begin` to the cursor, or else calls `make`.
  template <typename Make>
  Value shared(std::string_view begin, const Make& make);

  Arena& arena_;
  const PickleMemo& memo_;
  PickleCursor cursor_{""};
  size_t memo_size_ = 0;
  std::vector<Value> fields_;
  Dims numbers_;
  Value size_class_;
  /// Whether the current field has explicit memo indices. Its bytes cannot be reused if so.
  bool has_memo_index_ = false;
  std::vector<LastRecord> last_records_;
  /// The cache of `shared`, indexed by the hash of the opcodes. A collision evicts the older value.
  std::vector<std::pair<std::string_view, Value>> known_values_;
  /// The size of that cache. It is a power of two, and a short pickle has a small one.
  size_t slots_;
};

}  // namespace reshard
