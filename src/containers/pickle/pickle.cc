#include "containers/pickle/pickle.h"

#include <bit>
#include <unordered_map>

#include "base/text.h"
#include "containers/binary.h"
#include "containers/pickle/opcodes.h"

namespace reshard {
namespace {

using Kind = Value::Kind;
using enum Opcode;

constexpr int kDeepestNesting = 500;

std::string latin1_as_utf8(std::string_view bytes) {
  std::string text;
  for (const char byte : bytes) {
    const auto code = static_cast<uint8_t>(byte);
    if (code >= 0x80) text += static_cast<char>(0xC0 | code >> 6);
    text += static_cast<char>(code >= 0x80 ? code & 0xBF : code);
  }
  return text;
}

class Pickler {
 public:
  explicit Pickler(const PersistentSaver& save_persistent) : save_persistent_(save_persistent) {}

  std::string run(Value root) && {
    emit<uint8_t>(kProto, 2);
    write(root);
    emit(kStop);
    return std::move(bytes_);
  }

 private:
  void emit(Opcode opcode) { bytes_ += static_cast<char>(opcode); }
  template <typename Operand>
  void emit(Opcode opcode, std::integral auto operand) {
    emit(opcode);
    append_field<Operand>(bytes_, operand);
  }
  void emit_index(Opcode small, Opcode large, size_t index) {
    index <= UINT8_MAX ? emit<uint8_t>(small, index) : emit<uint32_t>(large, index);
  }
  void memoize(Value value) {
    memo_[value.identity()] = memo_size_;
    emit_index(kBinPut, kLongBinPut, memo_size_++);
  }

  void write(Value value) {
    if (const auto known = memo_.find(value.identity()); known != memo_.end()) {
      return emit_index(kBinGet, kLongBinGet, known->second);
    }
    if (++depth_ > kDeepestNesting) {
      throw Malformed("a value is nested more than {} deep", kDeepestNesting);
    }
    write_new(value);
    --depth_;
  }

  void write_new(Value value) {
    switch (value.kind()) {
      case Kind::kNone: return emit(kNone);
      case Kind::kBool: return emit(value.boolean() ? kNewTrue : kNewFalse);
      case Kind::kInteger: return write_integer(value.integer());
      case Kind::kFloat:
        return emit<uint64_t>(kBinFloat, __builtin_bswap64(std::bit_cast<uint64_t>(value.real())));
      case Kind::kList:
        emit(kEmptyList);
        memoize(value);
        return write_items(value.items(), kAppends);
      case Kind::kDict:
        emit(kEmptyDict);
        memoize(value);
        return write_pairs(value.pairs());
      case Kind::kObject: return write_object(value);
      case Kind::kBigInteger: write_big_integer(value.text()); break;
      case Kind::kString: write_string(value.text()); break;
      case Kind::kTuple: write_items(value.items(), kTuple); break;
      case Kind::kGlobal: write_global(value); break;
      case Kind::kStorage: write_storage(value.storage()); break;
      // Protocol 2 has no opcodes for the rest.
      case Kind::kBytes: write(encoded(value)); break;
      case Kind::kByteArray: write(builtin("bytearray", {encoded(value)})); break;
      case Kind::kSet: write(builtin("set", {scratch_.list(value.items())})); break;
      case Kind::kFrozenSet: write(builtin("frozenset", {scratch_.list(value.items())})); break;
    }
    memoize(value);
  }

  void write_integer(int64_t number) {
    if (std::in_range<uint8_t>(number)) return emit<uint8_t>(kBinInt1, number);
    if (std::in_range<int32_t>(number)) return emit<int32_t>(kBinInt, number);
    emit<uint8_t>(kLong1, sizeof number);
    append_field<int64_t>(bytes_, number);
  }
  void write_big_integer(std::string_view bytes) {
    emit_index(kLong1, kLong4, bytes.size());
    bytes_ += bytes;
  }
  void write_string(std::string_view text) {
    emit<uint32_t>(kBinUnicode, text.size());
    bytes_ += text;
  }
  void write_items(std::span<const Value> items, Opcode closing) {
    if (items.empty()) return closing == kTuple ? emit(kEmptyTuple) : void();
    emit(kMark);
    for (const Value item : items) write(item);
    emit(closing);
  }
  void write_pairs(std::span<const Pair> pairs) {
    if (pairs.empty()) return;
    emit(kMark);
    for (const Pair& pair : pairs) {
      write(pair.key);
      write(pair.value);
    }
    emit(kSetItems);
  }

  void write_global(Value global) {
    const std::string_view name = global.type_name();
    // A line break would end the name, and what follows would be read as opcodes.
    if (contains(name, "\n") || contains(global.module_name(), "\n")) {
      throw Malformed("the name of {} has a line break", global.describe());
    }
    if (const size_t dot = name.rfind('.'); dot != std::string_view::npos) {
      return write(builtin("getattr", {scratch_.global(global.module_name(), name.substr(0, dot)),
                                       scratch_.string(name.substr(dot + 1))}));
    }
    emit(kGlobal);
    bytes_ += formatted("{}\n{}\n", global.module_name(), name);
  }

  void write_object(Value value) {
    const Object& object = value.object();
    write(object.callable);
    if (object.made == Object::Made::kByNewWithKeywords) {
      write(object.arguments.at(0));
      write(object.arguments.at(1));
      emit(kNewObjEx);
    } else {
      write(object.arguments);
      emit(object.made == Object::Made::kByCall ? kReduce : kNewObj);
    }
    memoize(value);
    if (const Object::Contents* contents = object.contents) {
      if (!contents->items.is_none()) write_items(contents->items.items(), kAppends);
      if (!contents->pairs.is_none()) write_pairs(contents->pairs.pairs());
    }
    if (object.has_state) {
      write(object.state);
      emit(kBuild);
    }
  }

  void write_storage(const Storage& storage) {
    if (!save_persistent_) throw Malformed("a tensor stands where only plain values can be saved");
    write(save_persistent_(storage));
    emit(kBinPersId);
  }

  Value builtin(std::string_view name, std::initializer_list<Value> arguments) {
    return scratch_.call(scratch_.global("__builtin__", name), arguments);
  }
  Value encoded(Value bytes) {
    return scratch_.call(
        scratch_.global("_codecs", "encode"),
        {scratch_.string(latin1_as_utf8(bytes.text())), scratch_.string("latin1")});
  }

  const PersistentSaver& save_persistent_;
  std::string bytes_;
  std::unordered_map<const void*, size_t> memo_;
  size_t memo_size_ = 0;
  int depth_ = 0;
  Arena scratch_;
};

}  // namespace

std::string pickle(Value root, const PersistentSaver& save_persistent) {
  return Pickler(save_persistent).run(root);
}

}  // namespace reshard
