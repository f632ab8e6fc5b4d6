#include "containers/unpickle.h"

#include <bit>
#include <deque>
#include <vector>

#include "containers/binary.h"
#include "containers/pickle_opcodes.h"

namespace reshard {
namespace {

using Kind = Value::Kind;
using Made = Object::Made;

class Unpickler {
 public:
  Unpickler(std::string_view bytes, Arena& arena, const PersistentLoader& load_persistent)
      : rest_(bytes), size_(bytes.size()), arena_(arena), load_persistent_(load_persistent) {}

  std::string_view rest() const { return rest_; }

  Value run() {
    for (auto opcode = read<Opcode>(); opcode != Opcode::kStop; opcode = read<Opcode>()) {
      step(opcode);
    }
    return pop();
  }

 private:
  void step(Opcode opcode) {
    using enum Opcode;
    switch (opcode) {
      case kProto: return check_protocol(read<uint8_t>());
      case kFrame: return skip(sizeof(uint64_t));
      case kMark: return marks_.push_back(stack_.size());
      case kPop: return drop_top();
      case kPopMark: return drop(marked().size());
      case kDup: return push(top());

      case kNone: return push({});
      case kNewTrue: return push(Arena::boolean(true));
      case kNewFalse: return push(Arena::boolean(false));
      case kBinInt1: return push(arena_.integer(read<uint8_t>()));
      case kBinInt2: return push(arena_.integer(read<uint16_t>()));
      case kBinInt: return push(arena_.integer(read<int32_t>()));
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
      case kMemoize: return memoize(memo_.size());
      case kBinGet: return recall(read<uint8_t>());
      case kLongBinGet: return recall(read<uint32_t>());

      case kGlobal: return push_named_global();
      case kStackGlobal: return replace(2, global(last(2)[0].text(), top().text()));
      case kReduce: return replace(2, reduced(last(2)[0], top()));
      case kNewObj: return replace(2, arena_.object(Made::kByNew, last(2)[0], top()));
      case kNewObjEx:
        return replace(3,
                       arena_.object(Made::kByNewWithKeywords, last(3)[0], arena_.tuple(last(2))));
      case kBuild: return build();
      case kBinPersId: return load_persistent();
      case kStop: break;
    }
    throw Malformed("byte {} of the pickle is {:#04x}, which is no opcode of protocols 2 to 5",
                    size_ - rest_.size() - 1, static_cast<int>(opcode));
  }

  std::string_view take(size_t size) {
    if (size > rest_.size()) throw PickleCutShort();
    const std::string_view bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return bytes;
  }
  void skip(size_t size) { take(size); }
  template <typename T>
  T read() {
    return field_at<T>(take(sizeof(T)), 0);
  }
  std::string_view read_line() {
    const std::string_view line = take(rest_.find('\n'));
    skip(1);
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
  void drop_top() { drop(last(1).size()); }

  static void check_protocol(int protocol) {
    if (protocol > 5) throw Malformed("pickle protocol {} is unknown", protocol);
  }

  void push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push(arena_.text_of(Kind::kBigInteger, bytes));
    std::string extended(bytes);
    extended.resize(sizeof(int64_t), !bytes.empty() && (bytes.back() & 0x80) != 0 ? '\xFF' : '\0');
    push(arena_.integer(field_at<int64_t>(extended, 0)));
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
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }
  void recall(size_t index) {
    if (index >= memo_.size()) throw Malformed("the pickle's memo has no entry {}", index);
    push(memo_[index]);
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

  std::string_view rest_;
  size_t size_;
  Arena& arena_;
  const PersistentLoader& load_persistent_;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::deque<Value> memo_;
  size_t copied_pairs_ = 0;
};

}  // namespace

Value unpickle(std::string_view& bytes, Arena& arena, const PersistentLoader& load_persistent) {
  Unpickler unpickler(bytes, arena, load_persistent);
  const Value root = unpickler.run();
  bytes = unpickler.rest();
  return root;
}

std::set<std::string> global_names(const Arena& arena) {
  std::set<std::string> names;
  for (const Value global : arena.globals())
    names.insert(formatted("{}.{}", global.module_name(), global.type_name()));
  return names;
}

}  // namespace reshard
