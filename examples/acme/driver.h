// An example of a format: all weights in one torch.save file, called weights.acme.
#pragma once

#include "containers/torch/file.h"
#include "containers/torch/save.h"
#include "formats/driver.h"

namespace reshard {

inline constexpr FormatInfo kAcmeFormat{.name = "acme"};

/// Says where each tensor's bytes are. It reads none of them.
inline Checkpoint read_acme(const Location& path, const ReadOptions& /*options*/) {
  Checkpoint checkpoint{.origin = {.files = {path}}};
  TorchFile file(path);
  for (auto& [name, tensor] : reading(file.name(), [&] { return file.tensors_in(file.root()); }))
    checkpoint.parameters.push_back({.name = name, .weight = tensor});
  return checkpoint;
}

inline std::vector<Candidate> detect_acme(const Folder& folder) {
  if (!folder.has("weights.acme")) return {};
  return {{.path = folder.path,
           .format = kAcmeFormat,
           .detail = "Acme",
           .priority = Candidate::Priority::kExport,
           .members = {"weights.acme"},
           .read = std::bind_front(read_acme, folder / "weights.acme")}};
}

/// Says where each tensor's bytes are to go. It writes none of them.
inline WritePlan write_acme(const Checkpoint& checkpoint, const WriteOptions& options) {
  const std::vector<NamedTensor> weights = checkpoint.weights();
  WritePlan result{.tensors = std::ssize(weights)};
  carry_side_files(checkpoint, options, result);
  result.plan.outputs.push_back(Output::of("weights.acme", lay_out_torch_save(weights)));
  return result;
}

inline FormatDriver acme_driver() {
  return {detect_acme,
          {{.format = kAcmeFormat, .holds = Target::Holds::kWeights, .write = write_acme}}};
}

}  // namespace reshard
