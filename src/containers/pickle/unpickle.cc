#include <bit>
#include <charconv>

#include "containers/pickle/pickle.h"
#include "containers/pickle/records.h"

namespace reshard {
namespace {

using Kind = Value::Kind;
using Made = Object::Made;

class Unpickler {
 public:
  Unpickler(std::string_view bytes, Arena& arena, PersistentLoader load_persistent)
      : size_(bytes.size()),
        cursor_(bytes),
        cursor_end_(size_),
        arena_(arena),
        load_persistent_(std::move(load_persistent)) {}
  Unpickler(const Source& file, size_t window_bytes, Arena& arena,
            std::span<const RecordClass> classes)
      : size_(file.size_bytes()),
        file_(file.open()),
        window_bytes_(window_bytes),
        arena_(arena),
        classes_(classes) {}

  std::string_view rest() const { return cursor_.rest(); }

  Value run() {
    for (;;) {
      look_ahead(RecordReader::kLongestRecord);
      const auto opcode = read<Opcode>();
      if (opcode == Opcode::kStop) return pop();
      step(opcode);
    }
  }

 private:
  /// An object that was read in one go, and whose parts are not in the memo.
  struct Record {
    Value type;
    uint32_t position;
    uint32_t first_memo_index;
  };

  void step(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProto: return check_protocol(read<uint8_t>());
      case kFrame: return void(take(sizeof(uint64_t)));
      case kMark: return marks_.push_back(stack_.size());
      case kPop: return drop(last(1).size());
      case kPopMark: return drop(marked().size());
      case kDup: return push(top());

      case kNone: return push({});
      case kNewTrue: return push(Arena::boolean(true));
      case kNewFalse: return push(Arena::boolean(false));
      case kBinInt1: return push(arena_.integer(read<uint8_t>()));
      case kBinInt2: return push(arena_.integer(read<uint16_t>()));
      case kBinInt: return push(arena_.integer(read<int32_t>()));
      case kInt:
      case kLong: return push_decimal(read_line());
      case kLong1: return push_long(take(read<uint8_t>()));
      case kLong4: return push_long(take(read<uint32_t>()));
      case kBinFloat:
        return push(arena_.real(std::bit_cast<double>(__builtin_bswap64(read<uint64_t>()))));

      case kShortBinString:
      case kShortBinUnicode: return push_text<uint8_t>(Kind::kString);
      case kBinString:
      case kBinUnicode: return push_text<uint32_t>(Kind::kString);
      case kBinUnicode8: return push_text<uint64_t>(Kind::kString);
      case kShortBinBytes: return push_text<uint8_t>(Kind::kBytes);
      case kBinBytes: return push_text<uint32_t>(Kind::kBytes);
      case kBinBytes8: return push_text<uint64_t>(Kind::kBytes);
      case kByteArray8: return push_text<uint64_t>(Kind::kByteArray);

      case kEmptyTuple: return push_tuple(last(0));
      case kTuple1: return push_tuple(last(1));
      case kTuple2: return push_tuple(last(2));
      case kTuple3: return push_tuple(last(3));
      case kTuple: return push_tuple(marked());
      case kEmptyList: return push(arena_.list());
      case kEmptySet: return push(arena_.collection(Kind::kSet));
      case kFrozenSet: return push_frozen_set(marked());
      case kEmptyDict: return push(arena_.dict());
      case kAppend: return append(last(1));
      case kAppends:
      case kAddItems: return append(marked());
      case kSetItem: return set_items(last(2));
      case kSetItems: return set_items(marked());

      case kBinPut: return memoize(read<uint8_t>());
      case kLongBinPut: return memoize(read<uint32_t>());
      case kMemoize: return memoize(memo_size_);
      case kBinGet: return push(recall(read<uint8_t>()));
      case kLongBinGet: return push(recall(read<uint32_t>()));

      case kGlobal: return push_named_global();
      case kStackGlobal: return replace(2, global(last(2)[0].text(), top().text()));
      case kReduce: return replace(2, reduced(last(2)[0], top()));
      case kNewObj: return replace(2, new_object(last(2)[0], top()));
      case kNewObjEx:
        return replace(3,
                       arena_.object(Made::kByNewWithKeywords, last(3)[0], arena_.tuple(last(2))));
      case kBuild: return build();
      case kBinPersId: return load_persistent();
      case kStop: break;
    }
    throw Malformed("byte {} of the pickle is {:#04x}, which is no opcode of protocols 1 to 5",
                    position() - 1, static_cast<int>(opcode));
  }

  size_t position() const { return cursor_end_ - rest().size(); }
  /// Slides the window so that the next `count` bytes are in it, as far as the file has them.
  void look_ahead(size_t count) {
    if (rest().size() >= count || cursor_end_ == size_ || is_reading_again_) return;
    const size_t begin = position();
    cursor_end_ = begin + std::min(size_ - begin, std::max(count, window_bytes_));
    const Bytes window = buffer_.take(static_cast<int64_t>(cursor_end_ - begin));
    file_->read(static_cast<int64_t>(begin), window);
    window_ = {window.data(), window.size()};
    cursor_ = PickleCursor(window_);
    record_reader_.forget_bytes();
  }
  std::string_view take(size_t size) {
    if (size <= size_) look_ahead(size);
    return cursor_.take(size);
  }
  template <typename T>
  T read() {
    return cursor_.read<T>();
  }
  std::string_view read_line() {
    const std::string_view line = cursor_.take(rest().find('\n'));
    cursor_.take(1);
    return line;
  }

  std::span<const Value> last(size_t count) const {
    if (stack_.size() - (marks_.empty() ? 0 : marks_.back()) < count) {
      throw Malformed("the pickle takes more from its stack than is there");
    }
    return std::span(stack_).last(count);
  }
  std::span<const Value> marked() {
    if (marks_.empty()) throw Malformed("the pickle returns to a mark that it never set");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return std::span(stack_).subspan(mark);
  }
  Value top() const { return last(1)[0]; }
  void push(Value value) { stack_.push_back(value); }
  void drop(size_t count) { stack_.resize(stack_.size() - count); }
  void replace(size_t count, Value value) {
    drop(count);
    push(value);
  }
  Value pop() {
    const Value value = top();
    drop(1);
    return value;
  }

  static void check_protocol(int protocol) {
    if (protocol > 5) throw Malformed("pickle protocol {} is unknown", protocol);
  }

  /// Protocol 1 spells out its booleans, and the integers that need more than 32 bits.
  void push_decimal(std::string_view line) {
    // Python has the same limit. Within it, a line always fits in the window.
    constexpr size_t kMostDigits = 4300;
    if (line.size() > kMostDigits)
      throw Malformed("an integer is longer than the limit of {} digits", kMostDigits);
    if (line == "00" || line == "01") return push(Arena::boolean(line == "01"));
    if (line.ends_with('L')) line.remove_suffix(1);
    int64_t number = 0;
    const auto [end, failure] = std::from_chars(line.begin(), line.end(), number);
    if (line.empty() || end != line.end())
      throw Malformed("an integer in the pickle is not a number");
    push(failure == std::errc()
             ? arena_.integer(number)
             : arena_.call(arena_.global("builtins", "int"), {arena_.string(line)}));
  }

  void push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push(arena_.text_of(Kind::kBigInteger, bytes));
    push(arena_.integer(long_from(bytes)));
  }
  template <typename Length>
  void push_text(Kind kind) {
    push(arena_.text_of(kind, take(read<Length>())));
  }
  void push_tuple(std::span<const Value> items) { replace(items.size(), arena_.tuple(items)); }
  void push_frozen_set(std::span<const Value> items) {
    replace(items.size(), arena_.collection(Kind::kFrozenSet, items));
  }
  void push_named_global() {
    const std::string_view module_name = read_line();
    push(global(module_name, read_line()));
  }
  Value global(std::string_view module_name, std::string_view name) {
    constexpr size_t kLongestName = 1024;
    if (module_name.size() + name.size() > kLongestName)
      throw Malformed("a global's name is longer than the limit of {} bytes", kLongestName);
    return arena_.global(module_name, name);
  }

  void append(std::span<const Value> items) {
    arena_.append(last(items.size() + 1)[0], items);
    drop(items.size());
  }
  void set_items(std::span<const Value> items) {
    arena_.extend(last(items.size() + 1)[0], items);
    drop(items.size());
  }

  void memoize(size_t index) {
    // Writers number the memo in order, so a far index would only be a way to exhaust memory.
    if (index > size_) throw Malformed("the pickle's memo index {} is out of range", index);
    memo_.set(index, top());
    memo_size_ = std::max(memo_size_, index + 1);
  }
  Value recall(size_t index) {
    if (index >= memo_size_) throw Malformed("the pickle's memo has no entry {}", index);
    if (memo_.get(index).is_none() && !is_reading_again_) {
      const auto later = std::ranges::upper_bound(records_, index, {}, &Record::first_memo_index);
      if (later != records_.begin()) read_again(*std::prev(later));
    }
    return memo_.get(index);
  }

  const RecordClass* record_class_of(Value type) {
    for (size_t i = 0; i < classes_.size(); ++i) {
      if (types_[i].identity() == type.identity() && !type.is_none()) return &classes_[i];
    }
    const auto known = std::ranges::find(classes_, type.type_name(), &RecordClass::name);
    if (known == classes_.end()) return nullptr;
    types_[known - classes_.begin()] = type;
    return &*known;
  }

  Value new_object(Value type, Value arguments) {
    // A record has no place for arguments.
    const bool is_plain = arguments.is(Kind::kTuple) && arguments.items().empty();
    if (const RecordClass* known = is_plain ? record_class_of(type) : nullptr) {
      const Record record{type, static_cast<uint32_t>(position()),
                          static_cast<uint32_t>(memo_size_)};
      if (const std::optional<Value> fields = record_reader_.read(*known, cursor_, memo_size_)) {
        records_.push_back(record);
        return *fields;
      }
    }
    return arena_.object(Made::kByNew, type, arguments);
  }

  /// Rereads a record opcode by opcode to fill in its memo entries, once a later opcode needs one.
  void read_again(Record& record) {
    if (record.type.is_none()) return;
    std::string copy;
    std::string_view bytes;
    if (const size_t window_begin = cursor_end_ - window_.size(); record.position >= window_begin) {
      bytes = window_.substr(record.position - window_begin);
    } else {
      copy.resize(std::min(RecordReader::kLongestRecord, size_ - record.position));
      file_->read(record.position, copy);
      bytes = copy;
    }
    const PickleCursor cursor = std::exchange(cursor_, PickleCursor(bytes));
    const size_t memo_size = std::exchange(memo_size_, record.first_memo_index);
    is_reading_again_ = true;
    push(arena_.object(Made::kByNew, std::exchange(record.type, {}), arena_.tuple({})));
    while (!cursor_.accept(Opcode::kBuild)) step(read<Opcode>());
    build();
    pop();
    is_reading_again_ = false;
    cursor_ = cursor;
    memo_size_ = memo_size;
  }

  Value reduced(Value callable, Value arguments) {
    if (callable.type_name() != "OrderedDict" || !arguments.is_sequence() ||
        arguments.items().size() != 1 || !arguments.at(0).is_sequence()) {
      return arena_.object(Made::kByCall, callable, arguments);
    }
    // Python 2 passes an OrderedDict its pairs, where Python 3 sets them afterwards.
    copied_pairs_ += arguments.at(0).items().size();
    if (copied_pairs_ > size_)
      throw Malformed("its containers repeat each other beyond any real use");
    const Value mapping = arena_.call(callable, {});
    for (const Value pair : arguments.at(0).items()) arena_.insert(mapping, pair.at(0), pair.at(1));
    return mapping;
  }
  void build() {
    const Value state = pop();
    Arena::set_state(top(), state);
  }
  void load_persistent() {
    if (!load_persistent_) throw Malformed("the pickle refers to a storage, but the file has none");
    push(load_persistent_(pop()));
  }

  size_t size_;
  /// A file is read through a window. Without one, the cursor has all the bytes.
  std::unique_ptr<Source::Reader> file_;
  size_t window_bytes_ = 0;
  Buffer buffer_;
  std::string_view window_;
  PickleCursor cursor_{""};
  /// The position in the pickle at which the cursor's bytes end.
  size_t cursor_end_ = 0;
  Arena& arena_;
  PersistentLoader load_persistent_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  PickleMemo memo_;
  size_t memo_size_ = 0;
  size_t copied_pairs_ = 0;
  std::span<const RecordClass> classes_;
  /// The global that last named each of `classes_`, which is quicker to compare than a name.
  std::vector<Value> types_ = std::vector<Value>(classes_.size());
  std::vector<Record> records_;
  RecordReader record_reader_{arena_, memo_, size_};
  bool is_reading_again_ = false;
};

}  // namespace

Value unpickle(std::string_view& bytes, Arena& arena, const PersistentLoader& load_persistent) {
  Unpickler unpickler(bytes, arena, load_persistent);
  const Value root = unpickler.run();
  bytes = unpickler.rest();
  return root;
}

Value RecordField::get(Value record) const {
  return record.is(Kind::kTuple) ? record.at(index_) : record.get(type_.fields[index_]);
}

Value RecordField::at(Value record) const {
  const Value value = get(record);
  if (value.is_none())
    throw Malformed("expected the field '{}' in {}", type_.fields[index_], type_.name);
  return value;
}

Value unpickle_records(const Source& file, int64_t window_bytes, Arena& arena,
                       std::span<const RecordClass> classes) {
  return Unpickler(file, window_bytes, arena, classes).run();
}

std::set<std::string> global_names(const Arena& arena) {
  std::set<std::string> names;
  for (const Value global : arena.globals())
    names.insert(formatted("{}.{}", global.module_name(), global.type_name()));
  return names;
}

}  // namespace reshard
