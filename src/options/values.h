// The types of the values that options take. Each function binds a type to the field that it sets.
#pragma once

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "options/table.h"

namespace reshard::values {

using Type = OptionValue::Type;

/// Binds `field` to `parse`, which gives the value for a text, or nothing if the text is wrong.
template <typename Options, typename Field, typename Parse>
OptionValue parsed(Field Options::* field, Type type, std::string placeholder, std::string form,
                   const Parse& parse, std::vector<std::string> choices = {}) {
  const auto set = [field, parse](Request& request, const std::string& text) {
    const auto value = parse(text);
    if (value) request.get<Options>().*field = *value;  // NOLINT(*-optional-value-conversion)
    return value.has_value();
  };
  return {type, std::move(placeholder), std::move(form), set, std::move(choices)};
}

template <typename Options, typename Field>
OptionValue flag(Field Options::* field) {
  OptionValue value = parsed(field, Type::kFlag, "", "", [](const std::string& given) {
    return std::optional(given == "true");
  });
  value.usual_flag = Options().*field;
  return value;
}

template <typename Options, typename Field>
OptionValue text(Field Options::* field, std::string placeholder) {
  return parsed(field, std::same_as<Field, Path> ? Type::kPath : Type::kText,
                std::move(placeholder), "",
                [](const std::string& given) { return std::optional(given); });
}

template <typename Options>
OptionValue texts(std::vector<std::string> Options::* field, std::string placeholder) {
  const auto set = [field](Request& request, const std::string& given) {
    (request.get<Options>().*field).push_back(given);
    return true;
  };
  return {Type::kTexts, std::move(placeholder), "", set};
}

/// A whole number. `least` is only for the message: the job checks the range, since a caller in C++
/// can pass any number.
template <typename Options>
OptionValue count(std::optional<int64_t> Options::* field, int least = 1) {
  return parsed(field, Type::kCount, "N", formatted("a number from {}", least), parse_count);
}

template <typename Options>
OptionValue size(std::optional<int64_t> Options::* field) {
  return parsed(field, Type::kSize, "SIZE", "a size such as 5GB or 500MiB", parse_bytes);
}

inline std::optional<double> parse_number(std::string_view given) {
  double value = 0;
  const auto [end, problem] = std::from_chars(given.begin(), given.end(), value);
  return problem == std::errc() && end == given.end() ? std::optional(value) : std::nullopt;
}

inline OptionValue number(std::optional<double> OtherOptions::* field) {
  return parsed(field, Type::kNumber, "X", "a number", parse_number);
}

/// Values with commas between them, each of which `parse` reads.
template <typename Options, typename Item>
OptionValue list(std::vector<Item> Options::* field, Type type, std::string placeholder,
                 std::optional<Item> (*parse)(std::string_view)) {
  const auto parse_all = [parse](const std::string& given) -> std::optional<std::vector<Item>> {
    std::vector<Item> items;
    for (const std::string& part : split(given, ',')) {
      const std::optional<Item> item = parse(part);
      if (!item) return std::nullopt;
      items.push_back(*item);
    }
    return items;
  };
  return parsed(field, type, std::move(placeholder), "numbers with commas", parse_all);
}

/// One of `names`, which stand for the values of `Enum` from `first` on.
template <typename Enum, typename Options, typename Field>
OptionValue choice(Field Options::* field, const std::vector<std::string>& names, int first = 0) {
  const auto parse = [names, first](const std::string& given) -> std::optional<Enum> {
    const auto found = std::ranges::find(names, given);
    if (found == names.end()) return std::nullopt;
    return static_cast<Enum>(first + (found - names.begin()));
  };
  return parsed(field, Type::kChoice, join(names, "|"), join(names, " or "), parse, names);
}

}  // namespace reshard::values
