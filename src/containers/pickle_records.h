// A DCP of a million chunks pickles three million small objects. Built opcode by opcode they take
// a gigabyte, so this reads each in one go, and keeps only the fields that are wanted:
//
//   NEWOBJ EMPTY_DICT MARK (key value)* SETITEMS BUILD
//
// A value is None, an integer, a string, a torch.Size, or something from the memo.
#pragma once

#include <unordered_map>

#include "containers/pickle_reader.h"

namespace reshard {

class RecordReader {
 public:
  using Recall = std::function<Value(size_t memo_index)>;

  RecordReader(Arena& arena, Recall recall) : arena_(arena), recall_(std::move(recall)) {}

  /// Reads what follows NEWOBJ, and counts what the pickle would have put in its memo. For any
  /// other form it returns nothing, and leaves both arguments as they were.
  std::optional<Value> read(const RecordClass& type, PickleCursor& cursor, size_t& memo_size);

 private:
  bool read_fields(const RecordClass& type);
  std::optional<Value> read_value();
  std::optional<Value> read_size();
  std::optional<int64_t> read_integer();
  std::optional<Value> read_string();
  std::optional<Value> read_recalled();
  bool accept_memoized(Opcode opcode);
  void count_memoized();
  /// Equal strings and sizes are made once.
  template <typename Make>
  Value shared(const char* begin, const Make& make);

  Arena& arena_;
  Recall recall_;
  PickleCursor cursor_{""};
  size_t memo_size_ = 0;
  std::vector<Value> fields_;
  Dims numbers_;
  /// By their opcodes.
  std::unordered_map<std::string_view, Value> known_;
};

}  // namespace reshard
