#include "containers/json.h"

#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/reader.h>

#include <charconv>
#include <cmath>

#include "base/text.h"
#include "storage/input_file.h"

namespace reshard {
namespace {

namespace rj = rapidjson;

constexpr size_t kDeepestNesting = 200;

/// A config is read many times and is written back, so it has a lower limit than a tokenizer or a
/// log.
int64_t most_bytes_of(const Location& path) {
  const bool is_config = is_one_of(
      path.filename(),
      {"config.json", "adapter_config.json", "hf_quant_config.json", "lora_train_meta.json"});
  return int64_t{is_config ? 32 : 512} << 20;
}

void require_depth(size_t depth) {
  if (depth > kDeepestNesting) throw Malformed("JSON is nested more than {} deep", kDeepestNesting);
}

// NOLINTBEGIN(*-identifier-naming,*-shadowing-base-method): RapidJSON calls these by their names.

/// Gives RapidJSON the bytes of a source, a block at a time.
class SourceStream {
 public:
  using Ch = char;

  explicit SourceStream(SourcePtr source) : source_(std::move(source)) { refill(); }

  char Peek() const { return block_[position_]; }
  const char* Peek4() const { return block_.size() >= 4 ? block_.data() : nullptr; }
  size_t Tell() const { return offset_ + position_; }
  char Take() {
    const char byte = Peek();
    if (std::exchange(last_taken_, byte) == '\n') ++line_;
    if (!block_.empty() && ++position_ == block_.size()) refill();
    return byte;
  }
  /// Gives the line of the last byte that was taken.
  int64_t line() const { return line_; }

 private:
  void refill() {
    offset_ += static_cast<int64_t>(std::exchange(position_, 0));
    block_ = source_->read(offset_, std::min(kWindowBytes, source_->size_bytes() - offset_));
  }

  SourcePtr source_;
  std::string block_;
  int64_t offset_ = 0;
  size_t position_ = 0;
  int64_t line_ = 1;
  char last_taken_ = 0;
};

using TextStream = rj::AutoUTFInputStream<unsigned, SourceStream>;

/// Takes the parser's events, and only watches their depth.
class DepthGuard : public rj::BaseReaderHandler<rj::UTF8<>, DepthGuard> {
 public:
  bool StartObject() { return StartArray(); }
  bool StartArray() {
    require_depth(++depth_);
    return true;
  }
  bool EndObject(unsigned count) { return EndArray(count); }
  bool EndArray(unsigned /*count*/) {
    --depth_;
    return true;
  }

 private:
  size_t depth_ = 0;
};

/// Makes Values of the parser's events.
class Builder : public rj::BaseReaderHandler<rj::UTF8<>, Builder> {
 public:
  /// `most_indentation` limits the sum of the depths of all values. Writing them back with
  /// indentation takes memory in proportion to that, however compact the text was.
  explicit Builder(int64_t most_indentation = INT64_MAX) : most_indentation_(most_indentation) {}

  Document document() const { return {arena_, values_.front()}; }

  bool Null() { return add({}); }
  bool Bool(bool value) { return add(Arena::boolean(value)); }
  bool String(const char* text, unsigned size, bool /*copy*/) {
    // RapidJSON lets an escape make half of a surrogate pair, whose first byte is this one.
    if (contains({text, size}, "\xED") && !is_utf8({text, size}))
      throw Malformed("JSON has half of a surrogate pair");
    return add(arena_->string({text, size}));
  }
  bool RawNumber(const char* digits, unsigned size, bool /*copy*/) {
    const std::string_view text(digits, size);
    int64_t integer = 0;
    const auto [end, problem] = std::from_chars(text.begin(), text.end(), integer);
    if (end != text.end()) {
      double real = 0;
      if (std::from_chars(text.begin(), text.end(), real).ec == std::errc::result_out_of_range) {
        // As in Python, a number just beyond the range of a double becomes infinity or zero.
        long double wide = 0;
        std::from_chars(text.begin(), text.end(), wide);
        real = static_cast<double>(wide);
      }
      return add(arena_->real(real));
    }
    if (problem == std::errc()) return add(arena_->integer(integer));
    // A huge integer becomes the call that would make it in Python, which keeps every digit.
    return add(arena_->call(arena_->global("builtins", "int"), {arena_->string(text)}));
  }
  bool StartObject() { return StartArray(); }
  bool StartArray() {
    require_depth(++depth_);
    return true;
  }
  bool EndArray(unsigned count) {
    return close(arena_->list(std::span(values_).last(count)), count);
  }
  bool EndObject(unsigned count) {
    const Value dict = arena_->dict();
    arena_->extend(dict, std::span(values_).last(2 * count));
    return close(dict, 2 * count);
  }

 private:
  bool add(Value value) {
    indentation_ += static_cast<int64_t>(depth_);
    if (indentation_ > most_indentation_)
      throw Malformed("with indentation it would exceed the limit of {}",
                      human_bytes(most_indentation_));
    values_.push_back(value);
    return true;
  }

  bool close(Value container, size_t members) {
    --depth_;
    values_.resize(values_.size() - members);
    return add(container);
  }

  std::shared_ptr<Arena> arena_ = std::make_shared<Arena>();
  std::vector<Value> values_;
  size_t depth_ = 0;
  int64_t indentation_ = 0;
  int64_t most_indentation_;
};

// NOLINTEND(*-identifier-naming,*-shadowing-base-method)

template <typename Encoding, typename Stream, typename Handler>
void parse(Stream& stream, Handler& handler, const SourceStream* file = nullptr) {
  constexpr unsigned kFlags = rj::kParseNanAndInfFlag | rj::kParseNumbersAsStringsFlag |
                              rj::kParseValidateEncodingFlag | rj::kParseIterativeFlag;
  const rj::ParseResult result =
      rj::GenericReader<Encoding, rj::UTF8<>>().template Parse<kFlags>(stream, handler);
  if (!result.IsError()) return;
  throw Malformed("not valid JSON at {} {}: {}", file != nullptr ? "line" : "byte",
                  file != nullptr ? file->line() : result.Offset(),
                  rj::GetParseError_En(result.Code()));
}

template <typename Handler>
void parse_file(const Location& path, Handler& handler) {
  SourceStream bytes(open_file(path, most_bytes_of(path)));
  TextStream text(bytes);
  reading(path, [&] { parse<rj::AutoUTF<unsigned>>(text, handler, &bytes); });
}

/// Spells a number as Python does, so that an edited config.json differs only where it must.
std::string text_of_number(Value value) {
  if (value.is(Value::Kind::kInteger)) return std::to_string(value.integer());
  if (value.is(Value::Kind::kObject)) return std::string(value.object().arguments.at(0).text());
  if (std::isnan(value.real())) return "NaN";
  if (std::isinf(value.real())) return value.real() > 0 ? "Infinity" : "-Infinity";
  const std::string text = formatted("{}", value.real());
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

template <typename Writer>
void write_value(Value value, Writer& writer, size_t depth = 0) {
  using enum Value::Kind;
  if (depth > kDeepestNesting)
    throw Malformed("a value is nested more than {} deep", kDeepestNesting);
  const auto write_text = [&](std::string_view text) {
    const std::string valid = valid_utf8(text);
    writer.String(valid.data(), static_cast<unsigned>(valid.size()));
  };
  if (value.is_mapping()) {
    writer.StartObject();
    for (const auto& [key, item] : value.pairs()) {
      write_text(key.is(kString) ? std::string(key.text()) : to_json(key, JsonStyle::kCompact));
      write_value(item, writer, depth + 1);
    }
    writer.EndObject();
  } else if (value.is_sequence()) {
    writer.StartArray();
    for (const Value item : value.items()) write_value(item, writer, depth + 1);
    writer.EndArray();
  } else if (value.is_none()) {
    writer.Null();
  } else if (value.is(kBool)) {
    writer.Bool(value.boolean());
  } else if (value.is(kInteger) || value.is(kFloat) ||
             (value.is(kObject) && value.type_name() == "int")) {
    const std::string number = text_of_number(value);
    writer.RawValue(number.data(), number.size(), rj::kNumberType);
  } else {
    write_text(value.text());
  }
}

}  // namespace

Document parse_json(std::string_view text) {
  rj::MemoryStream bytes(text.data(), text.size());
  rj::EncodedInputStream<rj::UTF8<>, rj::MemoryStream> stream(bytes);
  Builder builder;
  parse<rj::UTF8<>>(stream, builder);
  return builder.document();
}

Document read_json(const Location& path) {
  Builder builder(most_bytes_of(path));
  parse_file(path, builder);
  return builder.document();
}

void check_json(const Location& path) {
  DepthGuard guard;
  parse_file(path, guard);
}

std::string decode_text(std::string_view bytes) {
  SourceStream source(borrowed_source(bytes));
  TextStream stream(source);
  rj::StringBuffer text;
  while (stream.Peek() != 0) {
    // Bytes that are no Unicode may still be the name of a folder.
    if (!rj::Transcoder<rj::AutoUTF<unsigned>, rj::UTF8<>>::Transcode(stream, text))
      return std::string(bytes);
  }
  return {text.GetString(), text.GetSize()};
}

std::string to_json(Value value, JsonStyle style) {
  rj::StringBuffer text;
  if (style == JsonStyle::kCompact) {
    rj::Writer<rj::StringBuffer> writer(text);
    write_value(value, writer);
  } else {
    rj::PrettyWriter<rj::StringBuffer, rj::UTF8<>, rj::ASCII<>> writer(text);
    write_value(value, writer.SetIndent(' ', 2));
    text.Put('\n');
  }
  return {text.GetString(), text.GetSize()};
}

}  // namespace reshard
