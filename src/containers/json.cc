#include "containers/json.h"

#include <array>
#include <cmath>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "storage/input_file.h"

namespace reshard {
namespace {

using Json = nlohmann::json;
using enum Value::Kind;

constexpr size_t kDeepestNesting = 200;
constexpr int64_t kLargestFile = int64_t{512} << 20;

struct Special {
  std::string_view word;
  double value;
};
constexpr std::array<Special, 3> kSpecials{{
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
}};

/// The parser is strict, so Python's special numbers pass through it as strings that start with
/// a NUL.
std::string with_specials_quoted(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  bool in_string = false;
  while (!text.empty()) {
    const auto* const special = std::ranges::find_if(
        kSpecials, [&](const Special& s) { return !in_string && text.starts_with(s.word); });
    if (special != kSpecials.end()) {
      result += formatted(R"("\u0000{}")", special->word);
      text.remove_prefix(special->word.size());
      continue;
    }
    if (text[0] == '"') in_string = !in_string;
    const std::string_view plain = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
    result += plain;
    text.remove_prefix(plain.size());
  }
  return result;
}

class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Arena& arena) : arena_(arena) {}
  Value root() const { return values_.front(); }

  bool null() override { return add({}); }
  bool boolean(bool value) override { return add(Arena::boolean(value)); }
  bool number_integer(int64_t value) override { return add(arena_.integer(value)); }
  bool number_unsigned(uint64_t value) override {
    return add(value <= INT64_MAX ? arena_.integer(static_cast<int64_t>(value))
                                  : huge_integer(std::to_string(value)));
  }
  bool number_float(double value, const std::string& text) override {
    return add(text.find_first_of(".eE") == std::string::npos ? huge_integer(text)
                                                              : arena_.real(value));
  }
  bool string(std::string& text) override {
    for (const Special& special : kSpecials) {
      if (text.starts_with('\0') && text.substr(1) == special.word) {
        return add(arena_.real(special.value));
      }
    }
    return key(text);
  }
  bool key(std::string& text) override { return add(arena_.string(text)); }
  bool binary(Json::binary_t& /*bytes*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(); }
  bool start_array(size_t /*size*/) override { return open(); }
  bool end_array() override { return close(arena_.list(members())); }
  bool end_object() override {
    const Value dict = arena_.dict();
    arena_.extend(dict, members());
    return close(dict);
  }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    constexpr size_t kLongestReason = 200;
    const std::string_view reason = error.what();
    throw Malformed("not valid JSON: {}", reason.substr(reason.find("] ") + 2, kLongestReason));
  }

 private:
  /// As the call that would make it in Python, which keeps every digit.
  Value huge_integer(std::string_view digits) {
    return arena_.call(arena_.global("builtins", "int"), {arena_.string(digits)});
  }
  bool add(Value value) {
    values_.push_back(value);
    return true;
  }
  bool open() {
    if (starts_.size() == kDeepestNesting) {
      throw Malformed("JSON is nested more than {} deep", kDeepestNesting);
    }
    starts_.push_back(values_.size());
    return true;
  }
  std::span<const Value> members() const { return std::span(values_).subspan(starts_.back()); }
  bool close(Value container) {
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(container);
  }

  Arena& arena_;
  std::vector<Value> values_;
  std::vector<size_t> starts_;
};

class Printer {
 public:
  explicit Printer(JsonStyle style) : is_indented_(style == JsonStyle::kIndented) {}

  std::string print(Value root) && {
    write(root, 0);
    if (is_indented_) text_ += '\n';
    return std::move(text_);
  }

 private:
  void write(Value value, size_t depth) {
    if (depth > kDeepestNesting) {
      throw Malformed("a value is nested more than {} deep", kDeepestNesting);
    }
    if (value.is_mapping()) {
      write_members(value.pairs(), "{}", depth, [&](const Pair& pair) {
        text_ += pair.key.is(kString) ? scalar(pair.key) : Json(scalar(pair.key)).dump();
        text_ += is_indented_ ? ": " : ":";
        write(pair.value, depth + 1);
      });
    } else if (value.is_sequence()) {
      write_members(value.items(), "[]", depth, [&](Value item) { write(item, depth + 1); });
    } else {
      text_ += scalar(value);
    }
  }

  void write_members(auto members, std::string_view brackets, size_t depth, const auto& write_one) {
    text_ += brackets[0];
    for (size_t i = 0; i < members.size(); ++i) {
      if (i > 0) text_ += ',';
      new_line(depth + 1);
      write_one(members[i]);
    }
    if (!members.empty()) new_line(depth);
    text_ += brackets[1];
  }

  void new_line(size_t depth) {
    if (is_indented_) text_ += '\n' + std::string(2 * depth, ' ');
  }

  std::string scalar(Value value) const {
    if (value.is_none()) return "null";
    if (value.is(kBool)) return value.boolean() ? "true" : "false";
    if (value.is(kInteger)) return std::to_string(value.integer());
    if (value.is(kObject) && value.type_name() == "int")
      return std::string(value.object().arguments.at(0).text());
    if (value.is(kFloat)) {
      if (std::isfinite(value.real())) return Json(value.real()).dump();
      if (std::isnan(value.real())) return "NaN";
      return value.real() > 0 ? "Infinity" : "-Infinity";
    }
    return Json(std::string(value.text()))
        .dump(-1, ' ', /*ensure_ascii=*/is_indented_, Json::error_handler_t::replace);
  }

  bool is_indented_;
  std::string text_;
};

}  // namespace

Document parse_json(std::string_view text) {
  auto arena = std::make_shared<Arena>();
  Builder builder(*arena);
  Json::sax_parse(with_specials_quoted(text), &builder);
  return {std::move(arena), builder.root()};
}

Document read_json(const std::filesystem::path& path) {
  return reading(path.string(), [&] { return parse_json(read_text_file(path, kLargestFile)); });
}

void check_json(const std::filesystem::path& path) {
  constexpr int64_t kSmallFile = int64_t{1} << 20;
  if (stamp_of(path).size_bytes <= kSmallFile || !Json::accept(std::ifstream(path)))
    read_json(path);
}

std::string to_json(Value value, JsonStyle style) { return Printer(style).print(value); }

}  // namespace reshard
