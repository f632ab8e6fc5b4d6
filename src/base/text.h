// Text for people, and small patterns in names.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace reshard {

bool is_utf8(std::string_view text);
/// Puts the replacement character in the place of each byte that is not UTF-8.
std::string valid_utf8(std::string_view text);

/// Spells out control characters, direction overrides and invalid UTF-8, so that text from a
/// checkpoint cannot drive a terminal or forge a line.
std::string printable(std::string_view text);

/// Formats a size as "1.5 GB", in powers of ten as model hubs count.
std::string human_bytes(int64_t bytes);

/// Reads "5GB", "1.5 GiB" or a plain number of bytes.
std::optional<int64_t> parse_bytes(std::string_view text);

/// Reads text that is nothing but decimal digits.
std::optional<int64_t> parse_count(std::string_view text);

/// Formats a count as "1 tensor" or "2 tensors".
std::string counted(int64_t count, std::string_view noun);

/// Lists the first `most` items, as in "a, b, c and 7 more".
std::string abridged(std::span<const std::string> items, size_t most = 4);

std::string join(std::span<const std::string> items, std::string_view separator);
std::vector<std::string> split(std::string_view text, char separator);
std::string lowercase(std::string_view text);

/// Strips a byte-order mark and the surrounding white space.
std::string_view trimmed(std::string_view text);

/// Replaces the first occurrence of `part`, if there is one, with `by`.
std::string replaced(std::string_view text, std::string_view part, std::string_view by);

bool contains(std::string_view text, std::string_view part);
bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices);

/// Whether `name` is `suffix`, or ends in it after a dot.
bool ends_in_component(std::string_view name, std::string_view suffix);

/// Matches `text` against a pattern in which each '#' stands for a number, and gives the numbers.
std::optional<std::vector<int64_t>> match_numbered(std::string_view pattern, std::string_view text);

/// Whether the whole text matches a shell pattern with `*`, `?` and `[…]`.
bool matches_glob(const std::string& pattern, const std::string& text);

/// Orders "step-9" before "step-10".
bool natural_less(std::string_view left, std::string_view right);
/// Replaces each number with '#', so that the files of all ranks in one role get the same name.
std::string without_numbers(std::string_view text);
/// Quotes text so that a shell takes it as one word and expands nothing in it.
std::string shell_quoted(std::string_view text);

/// Sixteen random hexadecimal digits, for a name that no other job has.
std::string random_name();

}  // namespace reshard
