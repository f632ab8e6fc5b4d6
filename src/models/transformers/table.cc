#include "models/transformers/table.h"

#include <algorithm>

#include "base/text.h"
#include "containers/json.h"

namespace reshard::transformers {
namespace {

struct TypeRow {
  std::string_view model_type;
  std::string_view json;
};

// Clang gives up on measuring this much text in a constant expression.
const auto kTypeRows = std::to_array<TypeRow>({
#include "models/transformers/table.inc"
});

std::span<const Value> items_of(Value list) {
  return list.is_none() ? std::span<const Value>() : list.items();
}

std::string_view text_of(Value text) { return text.is_none() ? "" : text.text(); }

Texts texts_of(Value list) { return mapped(items_of(list), text_of); }

Rename rename_in(Value row) { return {row.at(0).text(), row.at(1).text()}; }

Fusion fusion_in(Value row) {
  return {texts_of(row.at("live")), texts_of(row.at("files")), row.at("steps").items()};
}

TransposedStack transposed_in(Value row) {
  return {row.at(0).text(), static_cast<size_t>(row.at(1).integer()), row.at(2).text()};
}

Submodel submodel_in(Value row) {
  return {row.at("path").text(), row.at("type").text(), row.at("class").text(),
          row.at("config").text(), text_of(row.get("role"))};
}

CountedList list_in(Value row) {
  CountedList list{row.at(0).text(), row.at(1).text()};
  for (const Value item : row.items().subspan(2)) {
    if (item.is(Value::Kind::kInteger)) list.fallback = item.integer();
    if (item.is(Value::Kind::kString)) list.settings.push_back(item.text());
  }
  return list;
}

TiedWeights ties_in(Value row) {
  const Texts words = texts_of(row.at("switch"));
  const auto has = [&](std::string_view word) { return std::ranges::count(words, word) > 0; };
  const auto pair_in = [](Value pair) { return std::pair(pair.at(0).text(), pair.at(1).text()); };
  return {.section = row.at("config").text(),
          .is_default = has("default"),
          .is_always = has("always"),
          .is_inherited = has("inherited"),
          .changes_output = has("computes"),
          .pairs = mapped(items_of(row.get("pairs")), pair_in),
          .unknown = text_of(row.get("unknown"))};
}

ClassFacts class_in(const Document& source, const Pair& entry) {
  const auto rows = [&](std::string_view key) { return items_of(entry.value.get(key)); };
  const auto texts = [&](std::string_view key) { return texts_of(entry.value.get(key)); };
  return {.name = entry.key.text(),
          .roles = texts("roles"),
          .base = text_of(entry.value.get("base")),
          .submodels = mapped(rows("parts"), submodel_in),
          .outline = texts("outline"),
          .labels = texts("labels"),
          .lists = mapped(rows("lists"), list_in),
          .ties = mapped(rows("ties"), ties_in),
          .renames = mapped(rows("renames"), rename_in),
          .fusions = mapped(rows("fusions"), fusion_in),
          .aliases = mapped(rows("aliases"), rename_in),
          .old_endings = mapped(rows("old_endings"), rename_in),
          .transposed = mapped(rows("transposed"), transposed_in),
          .unsaved = texts("unsaved"),
          .ignored = texts("ignored"),
          .float32 = texts("float32"),
          .not_float16 = texts("not_float16"),
          .source = source};
}

}  // namespace

std::vector<ClassFacts> classes_of(std::string_view model_type) {
  const auto* row = std::ranges::find(kTypeRows, model_type, &TypeRow::model_type);
  if (row == kTypeRows.end()) return {};
  const Document classes = parse_json(row->json);
  return mapped(classes.root.pairs(), std::bind_front(class_in, classes));
}

Texts types_with_two_spellings() {
  Texts types;
  for (const auto& [model_type, json] : kTypeRows) {
    if (contains(json, R"("renames")") || contains(json, R"("fusions")"))
      types.push_back(model_type);
  }
  return types;
}

}  // namespace reshard::transformers
