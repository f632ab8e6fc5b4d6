
#include "containers/pickle/pickle.h"

#include <algorithm>

#include "base/text.h"
#include "support/failures.h"

namespace reshard {
namespace {

using namespace std::literals;
using enum Value::Kind;

// What Python's pickle.dumps gives for a list that ends with itself:
//   [None, True, -1, 70000, 2**40, 2**70, 1.5, "é", b"\xff", bytearray(b"a"), (1,), (1, 2),
//    (1, 2, 3, 4), {2}, frozenset([3]), OrderedDict(k=300), Point(x=1), ...]
constexpr std::string_view kProtocol2 =
    "\200\002]q\000(N\210J\377\377\377\377Jp\021\001\000\212\006\000\000\000\000\000\001\212"
    "\011\000\000\000\000\000\000\000\000@G\077\370\000\000\000\000\000\000X\002\000\000\000"
    "\303\251q\001c_codecs\012encode\012q\002X\002\000\000\000\303\277q\003X\006\000\000\000lat"
    "in1q\004\206q\005Rq\006c__builtin__\012bytearray\012q\007h\002X\001\000\000\000aq\010h\004"
    "\206q\011Rq\012\205q\013Rq\014K\001\205q\015K\001K\002\206q\016(K\001K\002K\003K\004tq\017"
    "c__builtin__\012set\012q\020]q\021K\002a\205q\022Rq\023c__builtin__\012frozenset\012q\024]"
    "q\025K\003a\205q\026Rq\027ccollections\012OrderedDict\012q\030)Rq\031X\001\000\000\000kq"
    "\032M,\001sc__main__\012Point\012q\033)\201q\034}q\035X\001\000\000\000xq\036K\001sbh\000e"
    "."sv;
constexpr std::string_view kProtocol5 =
    "\200\005\225\256\000\000\000\000\000\000\000]\224(N\210J\377\377\377\377Jp\021\001\000\212"
    "\006\000\000\000\000\000\001\212\011\000\000\000\000\000\000\000\000@G\077\370\000\000\000"
    "\000\000\000\214\002\303\251\224C\001\377\224\226\001\000\000\000\000\000\000\000a\224K"
    "\001\205\224K\001K\002\206\224(K\001K\002K\003K\004t\224\217\224(K\002\220(K\003\221\224"
    "\214\013collections\224\214\013OrderedDict\224\223\224)R\224\214\001k\224M,\001s\214\010__"
    "main__\224\214\005Point\224\223\224)\201\224}\224\214\001x\224K\001sbh\000e."sv;

/// Spells out a value, with "…" where it contains itself.
class PythonPrinter {
 public:
  std::string spell(Value value) {
    if (std::ranges::find(open_, value.identity()) != open_.end()) return "…";
    open_.push_back(value.identity());
    std::string text = spell_new(value);
    open_.pop_back();
    return text;
  }

 private:
  std::string spell_new(Value value) {
    switch (value.kind()) {
      case kBool: return value.boolean() ? "True" : "False";
      case kInteger: return std::to_string(value.integer());
      case kFloat: return formatted("{:#}", value.real());
      case kBigInteger: return formatted("int<{}>", printable(value.text()));
      case kString: return formatted("'{}'", printable(value.text()));
      case kBytes: return formatted("b'{}'", printable(value.text()));
      case kByteArray: return formatted("bytearray<{}>", printable(value.text()));
      case kTuple: return formatted("({})", members(value));
      case kList: return formatted("[{}]", members(value));
      case kSet: return formatted("set<{}>", members(value));
      case kFrozenSet: return formatted("frozenset<{}>", members(value));
      case kDict: return formatted("{{{}}}", members(value));
      case kObject: return spell_object(value.object());
      default: return value.describe();
    }
  }

  std::string members(Value value) {
    std::vector<std::string> parts;
    if (value.is(kDict)) {
      for (const Pair& pair : value.pairs()) {
        parts.push_back(spell(pair.key) + ": " + spell(pair.value));
      }
    } else {
      for (const Value item : value.items()) parts.push_back(spell(item));
    }
    return join(parts, ", ");
  }

  std::string spell_object(const Object& object) {
    std::string text = object.made == Object::Made::kByCall ? "" : "new ";
    text += spell(object.callable) + spell(object.arguments);
    if (object.contents != nullptr) {
      for (const Value added : {object.contents->items, object.contents->pairs}) {
        if (!added.is_none()) text += spell(added);
      }
    }
    return object.has_state ? text + " with " + spell(object.state) : text;
  }

  std::vector<const void*> open_;
};

std::string spelled(Value value) { return PythonPrinter().spell(value); }

Document loaded(std::string_view bytes) {
  auto arena = std::make_shared<Arena>();
  const Value root = unpickle(bytes, *arena);
  return {arena, root};
}

std::string spelled(std::string_view bytes) { return spelled(loaded(bytes).root); }

TEST(Unpickle, ReadsWhatPythonWrites) {
  EXPECT_EQ(
      spelled(kProtocol5),
      R"([None, True, -1, 70000, 1099511627776, int<\x00\x00\x00\x00\x00\x00\x00\x00@>, 1.5, )"
      R"('é', b'\xff', bytearray<a>, (1), (1, 2), (1, 2, 3, 4), set<2>, frozenset<3>, )"
      R"(collections.OrderedDict(){'k': 300}, new __main__.Point() with {'x': 1}, …])");
}

TEST(Unpickle, ReadsTheRarerOpcodes) {
  const std::vector<std::pair<std::string_view, std::string_view>> cases{
      {"\211."sv, "False"},
      {"K\1K\2K\3\207."sv, "(1, 2, 3)"},
      {"K\1K\2"
       "0(K\3"
       "12\206."sv,
       "(1, 1)"},
      {"\212\0\212\1\377\213\2\0\0\0\0\200\207."sv, "(0, -1, -32768)"},
      {"U\1aT\1\0\0\0b\215\1\0\0\0\0\0\0\0c\207."sv, "('a', 'b', 'c')"},
      {"B\1\0\0\0a\216\1\0\0\0\0\0\0\0b\206."sv, "(b'a', b'b')"},
      {"]K\1ar\1\0\0\0j\1\0\0\0\206."sv, "([1], [1])"},
      {"}(K\1K\2K\3K\4u."sv, "{1: 2, 3: 4}"},
      {"cm\nC\n)}\222(K\1e."sv, "new m.C((), {})[1]"},
      {"cm\nOrderedDict\n](K\1K\2ta\205R."sv, "m.OrderedDict(){1: 2}"},
  };
  for (const auto& [bytes, expected] : cases) {
    EXPECT_EQ(spelled(bytes), expected);
    if (contains(expected, "b'a'")) continue;  // Protocol 2 spells bytes as a call.
    EXPECT_EQ(spelled(pickle(loaded(bytes).root)), expected);
  }
}

TEST(Unpickle, StopsAfterOnePickleAndAsksForPersistentIds) {
  Arena arena;
  std::string_view bytes = "K\7Q.rest";
  const auto load = [&](Value id) { return arena.list({id}); };
  EXPECT_EQ(spelled(unpickle(bytes, arena, load)), "[7]");
  EXPECT_EQ(bytes, "rest");
  EXPECT_TRUE(is_malformed("storage", [] { loaded("K\7Q."); }));
}

TEST(Unpickle, ClaimedSizesReserveNothing) {
  EXPECT_THROW(loaded("\215\377\377\377\377\377\377\377\177a."), PickleCutShort);
  EXPECT_TRUE(is_malformed("memo", [] { loaded("Nr\377\377\377\177."); }));
}

TEST(Unpickle, AnIntegerHasNoMoreDigitsThanPythonReads) {
  EXPECT_TRUE(is_malformed("digits", [] { loaded("L" + std::string(5000, '1') + "\n."); }));
}

TEST(Unpickle, OnlyAnObjectWithoutArgumentsBecomesARecord) {
  constexpr std::array<std::string_view, 1> kFields{"x"};
  const std::array classes{RecordClass{"Point", kFields}};
  const auto kind_with = [&](const std::string& arguments) {
    Arena arena;
    const std::string bytes = "cm\nPoint\n" + arguments + "\201}(\214\1xK\1ub.";
    return unpickle_records(*borrowed_source(bytes), 1, arena, classes).kind();
  };
  EXPECT_EQ(kind_with(")"), kTuple);
  EXPECT_EQ(kind_with("N\205"), kObject);
}

TEST(Unpickle, DamageIsRefusedOrGivesSomeOtherValue) {
  const auto rewrite = [](const std::string& bytes) { pickle(loaded(bytes).root); };
  expect_truncations_refused(std::string(kProtocol2), rewrite);
  expect_truncations_refused(std::string(kProtocol5), rewrite);
  try_changed_bytes(std::string(kProtocol5), Changes::kBitsAndExtremes, rewrite);
  try_changed_bytes("\200\2]q\1(cm\nC\n)Rq\2}U\1kh\1sbh\2\205e.", Changes::kEveryValue, rewrite);
}

TEST(Pickle, RewritesAnyProtocolAsPythonWritesProtocolTwo) {
  EXPECT_EQ(spelled(pickle(loaded(kProtocol2).root)), spelled(kProtocol2));
  EXPECT_EQ(spelled(pickle(loaded(kProtocol5).root)), spelled(kProtocol2));
}

TEST(Pickle, IntegersSurviveAtEveryWidth) {
  Arena arena;
  Dims numbers{INT64_MIN, INT64_MAX};
  for (int bit = 0; bit < 63; ++bit) {
    const int64_t power = int64_t{1} << bit;
    numbers.insert(numbers.end(), {power - 1, power, -power, -power - 1});
  }
  EXPECT_EQ(loaded(pickle(arena.integers(numbers))).root.dims(), numbers);
}

TEST(Pickle, SharedValuesStayShared) {
  Arena arena;
  const Value root = arena.list();
  for (int i = 0; i < 300; ++i) {  // More than a one-byte index can name.
    const Value shared = arena.dict();
    arena.append(root, arena.tuple({shared, shared}));
  }
  const Document copy = loaded(pickle(root));
  for (const Value pair : copy.root.items())
    ASSERT_EQ(pair.at(0).identity(), pair.at(1).identity());
}

TEST(Pickle, CyclesThroughObjectsAndTuplesSurvive) {
  Arena arena;
  const Value object = arena.call(arena.global("m", "C"), {});
  const Value list = arena.list({object});
  arena.append(list, arena.tuple({list}));
  Arena::set_state(object, arena.dict({{"self", object}, {"owner", list}}));
  EXPECT_EQ(spelled(pickle(list)), "[m.C() with {'self': …, 'owner': …}, (…)]");
}

TEST(Pickle, DeepNestingIsReadButNotWritten) {
  const Document deep = loaded("N" + std::string(100000, '\205') + ".");
  EXPECT_TRUE(is_malformed("nested", [&] { pickle(deep.root); }));
}

TEST(Pickle, ANameCannotCarryOpcodes) {
  Arena arena;
  EXPECT_TRUE(is_malformed("line break", [&] { pickle(arena.global("m", "C\n)R")); }));
}

}  // namespace
}  // namespace reshard
