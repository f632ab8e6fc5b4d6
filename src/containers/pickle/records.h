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
  RecordReader(Arena& arena, const PickleMemo& memo) : arena_(arena), memo_(memo) {}

  /// Reads what follows NEWOBJ, and counts what the pickle would have put in its memo. For any
  /// other form it returns nothing, and leaves both arguments as they were.
  std::optional<Value> read(const RecordClass& type, PickleCursor& cursor, size_t& memo_size);

 private:
  struct Field {
    std::string_view opcodes;
    /// Past the end for one that is not wanted.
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
  /// Equal strings and sizes are made once.
  template <typename Make>
  Value shared(std::string_view begin, const Make& make);

  Arena& arena_;
  const PickleMemo& memo_;
  PickleCursor cursor_{""};
  size_t memo_size_ = 0;
  std::vector<Value> fields_;
  Dims numbers_;
  Value size_class_;
  /// A field that spells out its memo indices cannot stand for another.
  bool has_memo_index_ = false;
  std::vector<LastRecord> last_records_;
  /// By the hash of their opcodes. A later one takes the place of an earlier.
  std::vector<std::pair<std::string_view, Value>> known_values_;
};

}  // namespace reshard
