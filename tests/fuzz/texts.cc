// Fuzzes the parsers of short texts. The first line of an input is a pattern, the second is what a
// renaming gives, and the third is a name.
#include <fnmatch.h>

#include "base/text.h"
#include "containers/json.h"
#include "fuzz/targets.h"
#include "storage/unfinished_mark.h"
#include "transforms/arithmetic/module_patterns.h"
#include "transforms/name_patterns.h"

namespace reshard {
namespace {

bool is_candidate(std::string_view pattern, std::string_view specials, std::string_view name) {
  return !PatternIndex(option::kInclude, {&pattern, 1}, specials).candidates_for(name).empty();
}

void try_as_glob(const std::string& pattern, const std::string& name) {
  const bool matches = fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  require(matches_glob(pattern, name) == matches, "the shortcut for globs changes nothing");
  require(!matches || is_candidate(pattern, kGlobSpecials, name), "the index has each match");
}

void try_as_renaming(const Renaming& renaming, const std::string& name) {
  require_sound(renaming);
  if (!renamed_by(renaming, name)) return;
  require(is_candidate(renaming.from, "*", name), "the index has each match");
  require(renamed_by({renaming.from, renaming.from}, name) == name,
          "renaming a pattern to itself changes nothing");
}

void try_as_module_pattern(const std::string& pattern, const std::string& name) {
  const auto find = [&](std::string_view one) { return ModulePatterns({&one, 1}).find(name); };
  const std::optional<size_t> found = find(pattern);
  // In a group, not even a plain name takes the shortcut. An expression's dot skips a line's end.
  if (contains(name, "\r")) return;
  require(found == find("(" + pattern + ")"), "the shortcut for plain names changes nothing");
}

}  // namespace

void fuzz_text(std::string_view bytes) {
  const std::string text = decode_text(bytes);
  require(is_utf8(printable(text)), "printable text is UTF-8");
  names_covered_by(as_file(bytes));

  // No argument of a command can hold a zero byte.
  std::vector<std::string> lines = split(bytes.substr(0, bytes.find('\0')), '\n');
  lines.resize(3);
  const std::string& pattern = lines[0];
  const std::string& name = lines[2];
  parse_bytes(lines[1]);
  match_numbered(pattern, name);
  require(!natural_less(pattern, name) || !natural_less(name, pattern), "names have one order");
  try_as_glob(pattern, name);
  is_accepted([&] { try_as_renaming({pattern, lines[1]}, name); });
  try_as_module_pattern(pattern, name);
}

}  // namespace reshard
