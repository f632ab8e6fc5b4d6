// The types of the values that options take. Each function binds a type to the field that it sets.
#pragma once

#include <charconv>

#include "base/text.h"
#include "options/table.h"

namespace reshard::values {

using Type = OptionValue::Type;

/// `parse` gives the field's value for a text, or nothing if the text is wrong.
template <typename Options, typename Field, typename Parse>
OptionValue parsed(Field Options::* field, Type type, std::string placeholder, std::string form,
                   Parse parse) {
  const auto set = [field, parse](Request& request, const std::string& text) {
    const auto value = parse(text);
    if (value) request.get<Options>().*field = *value;
    return value.has_value();
  };
  return {type, std::move(placeholder), std::move(form), set};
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

/// The job checks the range, since a caller in C++ can pass any number.
template <typename Options>
OptionValue count(std::optional<int64_t> Options::* field, int least = 1) {
  return parsed(field, Type::kCount, "N", formatted("a number from {}", least), parse_count);
}

template <typename Options>
OptionValue size(std::optional<int64_t> Options::* field) {
  return parsed(field, Type::kSize, "SIZE", "a size such as 5GB or 500MiB", parse_bytes);
}

inline OptionValue number(std::optional<double> OtherOptions::* field) {
  return parsed(field, Type::kNumber, "X", "a number", [](std::string_view given) {
    double value = 0;
    const auto [end, problem] = std::from_chars(given.begin(), given.end(), value);
    return problem == std::errc() && end == given.end() ? std::optional(value) : std::nullopt;
  });
}

/// The names stand for the values 0, 1 and so on of `Enum`, or for those from `first` on.
template <typename Enum, typename Options, typename Field>
OptionValue choice(Field Options::* field, const std::vector<std::string>& names, int first = 0) {
  OptionValue value =
      parsed(field, Type::kChoice, join(names, "|"), join(names, " or "),
             [names, first](const std::string& given) {
               const auto found = std::ranges::find(names, given);
               return found != names.end()
                          ? std::optional(static_cast<Enum>(first + (found - names.begin())))
                          : std::nullopt;
             });
  value.choices = names;
  return value;
}

OptionValue target_format();
OptionValue dtype();
OptionValue dtypes_by_glob();
OptionValue stage_layers();
OptionValue threads();

}  // namespace reshard::values
