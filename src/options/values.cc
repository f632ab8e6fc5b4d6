#include "options/values.h"

#include "formats/registry.h"

namespace reshard::values {

OptionValue target_format() {
  const std::vector<std::string> names = target_names();
  OptionValue value = parsed(&ConvertOptions::to, Type::kChoice, join(names, "|"),
                             join(names, " or "), parse_format);
  value.choices = names;
  return value;
}

OptionValue dtype() {
  OptionValue value =
      parsed(&Selection::dtype, Type::kDType, "TYPE",
             "a floating type such as float32, bfloat16, float16, float8_e4m3fn or float8_e5m2",
             parse_dtype);
  value.choices = {"bf16", "fp16", "fp32", "float8_e4m3fn", "float8_e5m2"};
  return value;
}

OptionValue dtypes_by_glob() {
  const auto set = [](Request& request, const std::string& given) {
    const size_t equals = given.rfind('=');
    const std::optional<DType> type = parse_dtype(given.substr(equals + 1));
    if (equals == std::string::npos || equals == 0 || !type) return false;
    request.get<Selection>().dtype_of.push_back({given.substr(0, equals), *type});
    return true;
  };
  return {Type::kDTypes, "GLOB=TYPE", "GLOB=TYPE, such as '*.norm.weight=fp32'", set};
}

OptionValue stage_layers() {
  const auto parse = [](const std::string& given) -> std::optional<Dims> {
    Dims counts;
    for (const std::string& part : split(given, ',')) {
      if (!parse_count(part)) return std::nullopt;
      counts.push_back(*parse_count(part));
    }
    return counts;
  };
  return parsed(&ModelParallel::stage_layers, Type::kCounts, "N,N,...", "numbers with commas",
                parse);
}

OptionValue threads() {
  constexpr int kMostThreads = 256;
  const auto parse = [](const std::string& given) {
    const int64_t wanted = parse_count(given).value_or(0);
    return wanted >= 1 && wanted <= kMostThreads ? std::optional(static_cast<int>(wanted))
                                                 : std::nullopt;
  };
  return parsed(&JobSettings::threads, Type::kCount, "N",
                formatted("a number from 1 to {}", kMostThreads), parse);
}

}  // namespace reshard::values
