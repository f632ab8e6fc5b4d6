// A path in a store. Everything here is arithmetic on names; storage/files.h asks the store.
#pragma once

#include <filesystem>

#include "base/formatted.h"
#include "reshard/store.h"

namespace reshard {

class Context;

/// A path as text, such as a name relative to some folder. It is never opened.
using Path = std::filesystem::path;

/// A file or folder in a store. It carries its job's Context, so code that opens it has that job's
/// threads and open files at hand.
class Location {
 public:
  /// A store, and the prefix such as "s3:/" that users write before its paths.
  struct Mount {
    std::string prefix;
    std::shared_ptr<Store> store;
    Context* context = nullptr;
  };

  /// The empty location, at which there is nothing.
  Location();
  Location(std::shared_ptr<const Mount> mount, Path path);
  // These are not inline, because those of std::filesystem::path take long to compile.
  Location(const Location& other);
  Location(Location&& other) noexcept;
  Location& operator=(const Location& other);
  Location& operator=(Location&& other) noexcept;
  ~Location();

  bool empty() const { return path_.empty(); }
  Context& context() const { return *mount_->context; }
  Store& store() const { return *mount_->store; }
  /// The path within the store.
  const Path& path() const { return path_; }
  /// What users write before that path, such as "s3:/". It is empty for a local file.
  std::string_view prefix() const;
  /// The path as users write it.
  std::string string() const;

  /// These work like the members of std::filesystem::path that have the same names.
  std::string filename() const;
  std::string stem() const;
  std::string extension() const;
  Location parent_path() const;
  Location lexically_normal() const;
  Location operator/(const Path& inner) const;
  /// Another path in the same store.
  Location with_path(Path path) const;

  bool operator==(const Location& other) const { return (*this <=> other) == 0; }
  std::strong_ordering operator<=>(const Location& other) const;

 private:
  std::shared_ptr<const Mount> mount_;
  Path path_;
};

std::vector<std::string> file_names(std::span<const Location> files);

}  // namespace reshard

template <>
struct fmt::formatter<reshard::Location> {
  static constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  fmt::appender format(const reshard::Location& location, fmt::format_context& context) const;
};
