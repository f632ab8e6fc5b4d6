#include "engine/read/read_into.h"
#include "jobs/lazy_checkpoint.h"
#include "reshard/reshard.h"
#include "storage/local_store.h"

namespace reshard {

struct CheckpointReader::State : LazyCheckpoint {
  using LazyCheckpoint::LazyCheckpoint;

  const Tensor& at(Part part, const std::string& name) {
    const auto& by_name = tensors(part).by_name;
    const auto found = by_name.find(name);
    if (found == by_name.end())
      throw not_found("{}: it has no tensor called '{}'", origin().path, name);
    return found->second;
  }
};

CheckpointReader::CheckpointReader(const Path& path, const SourceOptions& options,
                                   const JobSettings& settings)
    : state_(std::make_shared<State>(make_context(settings)->locate(path), options)) {}

std::vector<TensorInfo> CheckpointReader::list(Part part) const {
  std::vector<TensorInfo> all;
  for (const auto& [name, tensor] : state_->tensors(part).in_order)
    all.push_back({name, tensor.dtype(), tensor.shape()});
  return all;
}

void CheckpointReader::read(Part part, const std::string& name, std::span<std::byte> into) const {
  const Box whole = Box::whole(state_->at(part, name).shape());
  read(part, name, whole.origin, whole.shape, into);
}

void CheckpointReader::read(Part part, const std::string& name, const Dims& origin,
                            const Dims& shape, std::span<std::byte> into) const {
  const Tensor& tensor = state_->at(part, name);
  if (!Box{origin, shape}.fits_in(tensor.shape())) {
    throw usage_error("a box of {} at {} does not fit in '{}', which is {}", to_string(shape),
                      to_string(origin), name, tensor.describe());
  }
  const Tensor box = tensor.slice({origin, shape});
  if (box.size_bytes() != std::ssize(into)) {
    throw usage_error("{} of '{}' takes {} bytes, but the buffer has {}", box.describe(), name,
                      box.size_bytes(), into.size());
  }
  read_into(std::array{ReadRequest::packed(box, reinterpret_cast<char*>(into.data()))},
            state_->origin().path.context());
}

}  // namespace reshard
