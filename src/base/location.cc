#include "base/location.h"

#include <algorithm>

#include "base/vectors.h"

namespace reshard {

Location::Location() = default;
Location::Location(std::shared_ptr<const Mount> mount, Path path)
    : mount_(std::move(mount)), path_(std::move(path)) {}
Location::Location(const Location&) = default;
Location::Location(Location&&) noexcept = default;
Location& Location::operator=(const Location&) = default;
Location& Location::operator=(Location&&) noexcept = default;
Location::~Location() = default;

std::string_view Location::prefix() const { return mount_ ? mount_->prefix : std::string_view(); }
std::string Location::string() const { return std::string(prefix()) + path_.native(); }
std::string Location::filename() const { return path_.filename(); }
std::string Location::stem() const { return path_.stem(); }
std::string Location::extension() const { return path_.extension(); }
Location Location::parent_path() const { return with_path(path_.parent_path()); }
Location Location::lexically_normal() const { return with_path(path_.lexically_normal()); }
Location Location::operator/(const Path& inner) const { return with_path(path_ / inner); }
Location Location::with_path(Path path) const { return {mount_, std::move(path)}; }

std::strong_ordering Location::operator<=>(const Location& other) const {
  return prefix() != other.prefix() ? prefix() <=> other.prefix() : path_ <=> other.path_;
}

std::vector<std::string> file_names(std::span<const Location> files) {
  return mapped(files, &Location::filename);
}

}  // namespace reshard

fmt::appender fmt::formatter<reshard::Location>::format(const reshard::Location& location,
                                                        fmt::format_context& context) const {
  auto out = context.out();
  for (const char letter : location.string()) *out++ = letter;
  return out;
}
