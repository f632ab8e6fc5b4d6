
#include <algorithm>

#include "base/text.h"
#include "containers/json.h"
#include "storage/files.h"
#include "storage/input_file.h"
#include "transforms/side_files.h"

namespace reshard {
namespace {

constexpr int64_t kLargestText = int64_t{64} << 20;

/// Adds the module of each "module.Class" in a value of an auto_map.
void add_modules_in(Value classes, std::vector<std::string>& modules) {
  if (classes.is(Value::Kind::kString)) modules.push_back(split(classes.text(), '.')[0]);
  if (classes.is_sequence()) {
    for (const Value item : classes.items()) add_modules_in(item, modules);
  }
  if (classes.is_mapping()) {
    for (const Pair& pair : classes.pairs()) add_modules_in(pair.value, modules);
  }
}

std::vector<std::string> modules_named_by(const Location& file) {
  std::vector<std::string> modules;
  const std::string name = file.filename();
  if (name != "modules.json" && !name.ends_with("config.json")) return modules;
  const Document document = read_json(file);
  add_modules_in(document.root.get("auto_map"), modules);
  for (const Pair& pipeline : document.root.get("custom_pipelines").fields())
    add_modules_in(pipeline.value.get("impl"), modules);
  if (document.root.is_sequence()) {
    for (const Value module : document.root.items()) add_modules_in(module.get("type"), modules);
  }
  return modules;
}

/// Whether the code has a line such as "from .module import Layer", or "from . import module".
bool imports(std::string_view code, const std::string& module) {
  return std::ranges::any_of(split(code, '\n'), [&](std::string line) {
    std::ranges::replace_if(
        line, [](char letter) { return contains(".,()\t\r", {&letter, 1}); }, ' ');
    std::vector<std::string> words = split(line, ' ');
    std::erase(words, "");
    return !words.empty() && is_one_of(words[0], {"from", "import"}) &&
           std::ranges::count(words, module) > 0;
  });
}

/// Copies the files that `accepts` accepts from the folder `inner` of `root`, and from the
/// folders `depth` levels below it.
void copy_folder(const Location& root, const Path& inner, int depth, bool (*accepts)(const Path&),
                 std::vector<Output>& outputs) {
  if (!is_folder(root / inner)) return;
  const Folder folder = Folder::list(root / inner);
  for (const std::string& name : folder.names) {
    if (is_folder(folder / name)) {
      if (depth > 0) copy_folder(root, inner / name, depth - 1, accepts, outputs);
    } else if (accepts(name) &&
               std::ranges::count(outputs, (inner / name).string(), &Output::name) == 0) {
      outputs.emplace_back(copy_of(folder / name)).name = inner / name;
    }
  }
}

bool is_of_a_module(const Path& name) {
  return is_of_tokenizer(name) || name.string().ends_with("config.json") ||
         is_one_of(name.string(), {"model.safetensors", "pytorch_model.bin"});
}

/// modules.json gives each module's folder. A router has its own modules one level further down.
void copy_modules(const Location& list, std::vector<Output>& outputs) {
  const Document modules = read_json(list);
  reading(list, [&] {
    for (const Value module : modules.root.items()) {
      const Path inner = Path(module.at("path").text()).lexically_normal();
      if (inner.empty() || inner == ".") continue;
      path_inside(parent_of(list), inner.string(), list.string());
      copy_folder(list.parent_path(), inner, /*depth=*/1, is_of_a_module, outputs);
    }
  });
}

}  // namespace

std::vector<Location> code_named_by(std::span<const Location> side_files,
                                    std::span<const Location> available) {
  std::vector<Location> left;
  std::ranges::copy_if(available, std::back_inserter(left),
                       [](const Location& file) { return file.extension() == ".py"; });
  std::vector<Location> code;
  const auto take_if = [&](const auto& is_needed) {
    const auto needed = std::ranges::stable_partition(
        left, [&](const Location& file) { return !is_needed(file.stem()); });
    code.insert(code.end(), needed.begin(), needed.end());
    left.erase(needed.begin(), needed.end());
  };
  for (const Location& file : side_files) {
    if (left.empty()) break;
    const std::vector<std::string> named = modules_named_by(file);
    take_if([&](const std::string& module) { return std::ranges::count(named, module) > 0; });
  }
  for (size_t i = 0; i < code.size(); ++i) {  // NOLINT(modernize-loop-convert): the list grows.
    const std::string text = read_file(code[i], kLargestText);
    take_if([&](const std::string& module) { return imports(text, module); });
  }
  return code;
}

void add_dependents(const Checkpoint& checkpoint, std::vector<Output>& outputs) {
  std::vector<Location> carried;
  for (const Output& output : outputs) {
    if (!output.original.empty()) carried.push_back(output.original);
  }
  for (const Location& file : code_named_by(carried, checkpoint.side_files))
    outputs.push_back(copy_of(file));
  for (const Location& file : carried) {
    if (file.filename() == "modules.json") copy_modules(file, outputs);
    if (kind_of_side_file(file.filename()) != SideFile::kChatTemplate) continue;
    const auto is_template = [](const Path& name) { return name.extension() == ".jinja"; };
    copy_folder(file.parent_path(), "additional_chat_templates", /*depth=*/0, is_template, outputs);
  }
}

}  // namespace reshard
