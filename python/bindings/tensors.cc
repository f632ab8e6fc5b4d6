#include <bit>

#include "bindings.h"
#include "engine/read/read_into.h"
#include "engine/read/replicas.h"
#include "storage/local_store.h"

namespace reshard::python {
namespace {

char* memory_at(uintptr_t address) { return std::bit_cast<char*>(address); }

/// Bytes that only Python can reach, such as a GPU's: `fetch(offset, size, address)` copies them.
class FetchedSource final : public Source {
 public:
  FetchedSource(nb::callable fetch, int64_t size_bytes)
      : fetch_(std::move(fetch)), size_bytes_(size_bytes) {}

  std::unique_ptr<Reader> open() const override { return std::make_unique<Fetcher>(fetch_); }
  std::string name() const override { return "device memory"; }
  int64_t size_bytes() const override { return size_bytes_; }

 private:
  class Fetcher final : public Reader {
   public:
    explicit Fetcher(nb::handle fetch) : fetch_(fetch) {}
    void read(int64_t offset, Bytes into) override {
      const nb::gil_scoped_acquire gil;
      fetch_(offset, into.size(), std::bit_cast<uintptr_t>(into.data()));
    }

   private:
    nb::handle fetch_;
  };

  nb::callable fetch_;
  int64_t size_bytes_;
};

Tensor view_memory(const std::variant<uintptr_t, nb::callable>& memory, int64_t size_bytes,
                   std::string_view dtype, const Dims& shape, const Dims& strides,
                   int64_t offset_bytes) {
  const auto* address = std::get_if<uintptr_t>(&memory);
  SourcePtr source =
      address != nullptr
          ? borrowed_source({memory_at(*address), static_cast<size_t>(size_bytes)})
          : std::make_shared<FetchedSource>(std::get<nb::callable>(memory), size_bytes);
  return Tensor::stored(std::move(source), dtype_called(dtype), shape, offset_bytes, strides);
}

void read(const std::vector<std::tuple<Tensor, uintptr_t, Dims>>& targets, bool finish_records,
          int threads) {
  std::vector<ReadRequest> requests;
  requests.reserve(targets.size());
  for (const auto& [tensor, address, strides] : targets)
    requests.push_back({tensor, memory_at(address), strides});
  read_into(requests, *make_context({.threads = threads}, frontend()), finish_records);
}

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("dtype", [](const Tensor& self) { return name_of(self.dtype()); })
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("nbytes", &Tensor::size_bytes)
      .def("stepped", &Tensor::stepped)
      .def("reshape", &Tensor::reshape)
      .def("slice", [](const Tensor& self, const Dims& origin,
                       const Dims& shape) { return self.slice({origin, shape}); })
      .def("cast",
           [](const Tensor& self, std::string_view dtype) -> std::optional<Tensor> {
             const DType target = dtype_called(dtype);
             if (target == self.dtype() || (is_floating(target) && is_floating(self.dtype())))
               return self.cast(target);
             return std::nullopt;
           })
      .def("checked_cast",
           [](const Tensor& self, std::string_view dtype, std::string name) {
             const std::optional<DType> target = parse_dtype(dtype);
             const bool is_rounded = target && is_floating(*target) && is_floating(self.dtype());
             return is_rounded ? self.checked_cast(*target, std::move(name)) : self;
           })
      .def(
          "require_equal_replicas",
          [](const Tensor& self, std::string name) {
            require_equal_replicas({std::move(name), self});
          },
          WithoutGil())
      .def("negated", &Tensor::negated)
      .def("conjugated", &Tensor::conjugated);
  module.def("view_memory", view_memory);
  module.def("read", read, WithoutGil());
}

}  // namespace reshard::python
