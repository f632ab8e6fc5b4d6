#include "containers/pickle/records.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <bit>

namespace reshard {

using enum Opcode;

RecordReader::RecordReader(Arena& arena, const PickleMemo& memo, size_t pickle_bytes)
    : arena_(arena),
      memo_(memo),
      slots_(std::min<size_t>(std::bit_ceil(pickle_bytes / 64), 1 << 15)) {}

// Inlining all the steps halves its time.
[[gnu::flatten]] std::optional<Value> RecordReader::read(const RecordClass& type,
                                                         PickleCursor& cursor, size_t& memo_size) {
  const std::string_view bytes = cursor.rest().substr(0, kLongestRecord);
  cursor_ = PickleCursor(bytes);
  memo_size_ = memo_size;
  try {
    count_memoized();
    if (!accept_memoized(kEmptyDict) || !cursor_.accept(kMark) || !read_fields(type) ||
        !cursor_.accept(kBuild))
      return std::nullopt;
  } catch (const PickleCutShort&) {
    return std::nullopt;
  }
  cursor.take(bytes.size() - cursor_.rest().size());
  memo_size = memo_size_;
  return arena_.tuple(fields_);
}

void RecordReader::forget_bytes() {
  last_records_.clear();
  known_values_.clear();
}

RecordReader::LastRecord& RecordReader::last_record_of(const RecordClass& type) {
  auto last = std::ranges::find(last_records_, &type, &LastRecord::type);
  if (last == last_records_.end()) last = last_records_.insert(last, {&type, memo_.revision()});
  if (last->memo_revision != memo_.revision()) *last = {&type, memo_.revision()};
  return *last;
}

bool RecordReader::read_fields(const RecordClass& type) {
  fields_.assign(type.fields.size(), Value());
  for (Field& field : last_record_of(type).fields) {
    if (cursor_.accept(kSetItems)) return true;
    if (!field.opcodes.empty() && cursor_.rest().starts_with(field.opcodes)) {
      cursor_.take(field.opcodes.size());
      memo_size_ += field.memoized;
    } else if (!read_field(type, field)) {
      return false;
    }
    if (field.index < fields_.size()) fields_[field.index] = field.value;
  }
  return false;
}

bool RecordReader::read_field(const RecordClass& type, Field& field) {
  const std::string_view begin = cursor_.rest();
  const size_t memo_size = memo_size_;
  has_memo_index_ = false;
  std::optional<Value> key = read_recalled();
  if (!key) key = read_string();
  if (!key || !key->is(Value::Kind::kString)) return false;
  const std::optional<Value> value = read_value();
  if (!value) return false;
  field = {begin.substr(0, has_memo_index_ ? 0 : begin.size() - cursor_.rest().size()),
           static_cast<size_t>(std::ranges::find(type.fields, key->text()) - type.fields.begin()),
           *value, memo_size_ - memo_size};
  return true;
}

std::optional<Value> RecordReader::read_value() {
  if (const std::optional<Value> recalled = read_recalled()) {
    if (recalled->identity() != size_class_.identity()) {
      if (!recalled->is(Value::Kind::kGlobal) || recalled->type_name() != "Size") return recalled;
      size_class_ = *recalled;
    }
    return read_size();
  }
  if (const std::optional<int64_t> number = read_integer()) return arena_.integer(*number);
  return cursor_.accept(kNone) ? Value() : read_string();
}

/// Reads the arguments and the call that follow the class in `Size((1, 2))`.
std::optional<Value> RecordReader::read_size() {
  const std::string_view begin = cursor_.rest();
  const bool is_marked = cursor_.accept(kMark);
  numbers_.clear();
  while (const std::optional<int64_t> number = read_integer()) numbers_.push_back(*number);
  constexpr std::array kShortTuples{kEmptyTuple, kTuple1, kTuple2, kTuple3};
  if (!is_marked && numbers_.size() >= kShortTuples.size()) return std::nullopt;
  if (!cursor_.accept(is_marked ? kTuple : kShortTuples[numbers_.size()])) return std::nullopt;
  const Value size = shared(begin, [&] { return arena_.integers(numbers_, Value::Kind::kTuple); });
  count_memoized();
  if (!accept_memoized(kTuple1) || !accept_memoized(kReduce)) return std::nullopt;
  return size;
}

std::optional<int64_t> RecordReader::read_integer() {
  if (cursor_.accept(kBinInt1)) return cursor_.read<uint8_t>();
  if (cursor_.accept(kBinInt2)) return cursor_.read<uint16_t>();
  if (cursor_.accept(kBinInt)) return cursor_.read<int32_t>();
  PickleCursor ahead = cursor_;
  if (!ahead.accept(kLong1)) return std::nullopt;
  const std::string_view bytes = ahead.take(ahead.read<uint8_t>());
  if (bytes.size() > sizeof(int64_t)) return std::nullopt;
  cursor_ = ahead;
  return long_from(bytes);
}

std::optional<Value> RecordReader::read_string() {
  const std::string_view begin = cursor_.rest();
  const bool is_short = cursor_.accept(kShortBinUnicode);
  if (!is_short && !cursor_.accept(kBinUnicode)) return std::nullopt;
  const std::string_view text =
      cursor_.take(is_short ? cursor_.read<uint8_t>() : cursor_.read<uint32_t>());
  const Value string = shared(begin, [&] { return arena_.string(text); });
  count_memoized();
  return string;
}

std::optional<Value> RecordReader::read_recalled() {
  PickleCursor ahead = cursor_;
  const bool is_short = ahead.accept(kBinGet);
  if (!is_short && !ahead.accept(kLongBinGet)) return std::nullopt;
  const Value value = memo_.get(is_short ? ahead.read<uint8_t>() : ahead.read<uint32_t>());
  // The entry may belong to a record, whose parts are not in the memo.
  if (value.is_none()) return std::nullopt;
  cursor_ = ahead;
  return value;
}

bool RecordReader::accept_memoized(Opcode opcode) {
  if (!cursor_.accept(opcode)) return false;
  count_memoized();
  return true;
}

/// Steps over a memo opcode. One with an index out of order is left unread, which ends the match.
void RecordReader::count_memoized() {
  PickleCursor ahead = cursor_;
  const bool has_index = ahead.accept(kLongBinPut);
  if (has_index ? ahead.read<uint32_t>() != memo_size_ : !ahead.accept(kMemoize)) return;
  has_memo_index_ = has_memo_index_ || has_index;
  cursor_ = ahead;
  ++memo_size_;
}

template <typename Make>
Value RecordReader::shared(std::string_view begin, const Make& make) {
  if (known_values_.empty()) known_values_.resize(slots_);
  const std::string_view opcodes = begin.substr(0, begin.size() - cursor_.rest().size());
  auto& known = known_values_[XXH3_64bits(opcodes.data(), opcodes.size()) & (slots_ - 1)];
  if (known.first != opcodes) known = {opcodes, make()};
  return known.second;
}

}  // namespace reshard
