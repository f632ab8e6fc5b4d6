// The stores of reshard._stores, as the library sees them.
#include "base/text.h"
#include "bindings.h"
#include "storage/files.h"

namespace reshard::python {
namespace {

/// A Python object that can be shared and dropped without the GIL.
using SharedObject = std::shared_ptr<nb::object>;

SharedObject shared(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            const nb::gil_scoped_acquire gil;
            delete held;
          }};
}

/// Only the tag names the version, so the file holds no Python object.
class RemoteFile final : public Store::File {
 public:
  RemoteFile(nb::handle store, std::string path, std::string tag, const FileStatus& status)
      : store_(store), path_(std::move(path)), tag_(std::move(tag)), status_(status) {}

  FileStatus status() const override { return status_; }
  void read(int64_t offset, Bytes into) const override {
    call_python([&] { store_.attr("read")(to_str(path_), tag_, offset, memory_view(into)); });
  }
  void write(int64_t /*offset*/, std::string_view /*bytes*/) override {
    throw std::logic_error("the file is open for reading");
  }

 private:
  nb::handle store_;
  std::string path_;
  std::string tag_;
  FileStatus status_;
};

class RemoteUpload final : public Store::File {
 public:
  RemoteUpload(nb::handle store, std::string path) : store_(store), path_(std::move(path)) {}
  RemoteUpload(const RemoteUpload&) = delete;
  RemoteUpload& operator=(const RemoteUpload&) = delete;
  ~RemoteUpload() override {
    try {
      if (upload_) call_python([&] { upload_->attr("abort")(); });
    } catch (...) {
      return;  // The error that ended the upload says more.
    }
  }

  FileStatus status() const override { return {}; }
  void read(int64_t /*offset*/, Bytes /*into*/) const override {
    throw std::logic_error("the file is open for writing");
  }
  void allocate(int64_t size_bytes) override {
    call_python([&] { upload_ = shared(store_.attr("create")(to_str(path_), size_bytes)); });
  }
  void write(int64_t /*offset*/, std::string_view bytes) override {
    call_python([&] {
      upload_->attr("write")(memory_view({const_cast<char*>(bytes.data()), bytes.size()}));
    });
  }
  void close() override {
    call_python([&] { upload_->attr("close")(); });
    upload_.reset();
  }

 private:
  nb::handle store_;
  std::string path_;
  SharedObject upload_;
};

class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::object store) : store_(shared(std::move(store))) {}

  nb::handle object() const { return *store_; }

  Abilities abilities() const override {
    return {.writes_anywhere = false, .renames = false, .is_remote = true};
  }

  FileStatus status(const std::string& path, bool /*follows_links*/) override {
    return look_up(path).first;
  }

  std::vector<std::string> list(const std::string& folder) override {
    std::vector<std::string> names;
    call_python([&] {
      names = nb::cast<std::vector<std::string>>(store_->attr("names_in")(to_str(folder)));
    });
    return names;
  }

  std::unique_ptr<File> open(const std::string& path, Mode mode,
                             uint32_t /*permissions*/) override {
    if (mode == Mode::kCreate) return std::make_unique<RemoteUpload>(object(), path);
    if (mode != Mode::kRead) throw std::logic_error("a remote file cannot be changed");
    const auto [status, tag] = look_up(path);
    return std::make_unique<RemoteFile>(object(), path, tag, status);
  }

  void remove(const std::string& path) override {
    call_python([&] { store_->attr("remove")(to_str(path)); });
  }
  void refresh() override {
    call_python([&] { store_->attr("refresh")(); });
  }

 private:
  /// A path's status, and the tag of its version.
  std::pair<FileStatus, std::string> look_up(const std::string& path) const {
    std::optional<std::tuple<bool, int64_t, std::string>> entry;
    call_python([&] { entry = nb::cast<decltype(entry)>(store_->attr("find")(to_str(path))); });
    if (!entry) return {};
    const auto& [is_folder, size_bytes, tag] = *entry;
    return {{is_folder ? FileStatus::Kind::kFolder : FileStatus::Kind::kFile, size_bytes,
             static_cast<int64_t>(std::hash<std::string>()(tag))},
            tag};
  }

  SharedObject store_;
};

}  // namespace

nb::object memory_view(Bytes bytes) {
  return nb::steal(PyMemoryView_FromMemory(bytes.data(), std::ssize(bytes), PyBUF_WRITE));
}

void call_python(const std::function<void()>& call) {
  const nb::gil_scoped_acquire gil;
  try {
    call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const auto [kind, file, text, hint] =
        nb::cast<std::tuple<int, std::string, std::string, std::string>>(
            nb::module_::import_("reshard._errors").attr("to_native")(error.value()));
    throw Error(
        {.kind = static_cast<ErrorKind>(kind), .message = text, .file = file, .hint = hint});
  }
}

std::shared_ptr<Store> open_python_store(const std::string& url, std::shared_ptr<Store> known,
                                         const RemoteBudget& budget) {
  call_python([&] {
    const nb::handle earlier =
        known ? static_cast<const PythonStore&>(*known).object() : nb::none();
    nb::object store = nb::module_::import_("reshard._stores")
                           .attr("store_for")(to_str(url), earlier, budget.upload_bytes);
    if (!known && !store.is_none()) known = std::make_shared<PythonStore>(std::move(store));
  });
  return known;
}

}  // namespace reshard::python
