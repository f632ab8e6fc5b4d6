#include "containers/pickle/pickle.h"

#include <bit>
#include <unordered_map>

#include "base/text.h"
#include "containers/pickle/writer.h"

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
    write(root);
    return std::move(out_).finish();
  }

 private:
  void memoize(Value value) { memo_[value.identity()] = out_.memoize(); }

  void write(Value value) {
    if (const auto known = memo_.find(value.identity()); known != memo_.end()) {
      return out_.recall(known->second);
    }
    if (++depth_ > kDeepestNesting) {
      throw Malformed("a value is nested more than {} deep", kDeepestNesting);
    }
    write_new(value);
    --depth_;
  }

  void write_new(Value value) {
    switch (value.kind()) {
      case Kind::kNone: return out_.emit(kNone);
      case Kind::kBool: return out_.emit(value.boolean() ? kNewTrue : kNewFalse);
      case Kind::kInteger: return out_.integer(value.integer());
      case Kind::kFloat:
        return out_.emit<uint64_t>(kBinFloat,
                                   __builtin_bswap64(std::bit_cast<uint64_t>(value.real())));
      case Kind::kList:
        out_.emit(kEmptyList);
        memoize(value);
        return write_items(value.items(), kAppends);
      case Kind::kDict:
        out_.emit(kEmptyDict);
        memoize(value);
        return write_pairs(value.pairs());
      case Kind::kObject: return write_object(value);
      case Kind::kBigInteger: out_.big_integer(value.text()); break;
      case Kind::kString: out_.string(value.text()); break;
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

  void write_items(std::span<const Value> items, Opcode closing) {
    if (items.empty()) return closing == kTuple ? out_.emit(kEmptyTuple) : void();
    out_.emit(kMark);
    for (const Value item : items) write(item);
    out_.emit(closing);
  }
  void write_pairs(std::span<const Pair> pairs) {
    if (pairs.empty()) return;
    out_.emit(kMark);
    for (const Pair& pair : pairs) {
      write(pair.key);
      write(pair.value);
    }
    out_.emit(kSetItems);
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
    out_.global(global.module_name(), name);
  }

  void write_object(Value value) {
    const Object& object = value.object();
    write(object.callable);
    if (object.made == Object::Made::kByNewWithKeywords) {
      write(object.arguments.at(0));
      write(object.arguments.at(1));
      out_.emit(kNewObjEx);
    } else {
      write(object.arguments);
      out_.emit(object.made == Object::Made::kByCall ? kReduce : kNewObj);
    }
    memoize(value);
    if (const Object::Contents* contents = object.contents) {
      if (!contents->items.is_none()) write_items(contents->items.items(), kAppends);
      if (!contents->pairs.is_none()) write_pairs(contents->pairs.pairs());
    }
    if (object.has_state) {
      write(object.state);
      out_.emit(kBuild);
    }
  }

  void write_storage(const Storage& storage) {
    if (!save_persistent_) throw Malformed("a tensor stands where only plain values can be saved");
    write(save_persistent_(storage));
    out_.emit(kBinPersId);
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
  PickleWriter out_;
  std::unordered_map<const void*, size_t> memo_;
  int depth_ = 0;
  Arena scratch_;
};

}  // namespace

std::string pickle(Value root, const PersistentSaver& save_persistent) {
  return Pickler(save_persistent).run(root);
}

}  // namespace reshard
