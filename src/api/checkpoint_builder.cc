#include <algorithm>
#include <unordered_map>

#include "jobs/convert/convert.h"
#include "jobs/convert/steps.h"
#include "reshard/reshard.h"
#include "storage/local_store.h"

namespace reshard {
namespace {

Tensor borrow(const TensorInfo& info, std::span<const std::byte> elements) {
  try {
    const int64_t size_bytes = checked_numel(info.shape) * width_of(info.dtype);
    if (size_bytes != std::ssize(elements))
      throw Malformed("it takes {} bytes, but has {}", size_bytes, elements.size());
  } catch (const Malformed& problem) {
    throw usage_error("'{}': {}", info.name, problem.what());
  }
  return Tensor::dense(
      borrowed_source({reinterpret_cast<const char*>(elements.data()), elements.size()}),
      info.dtype, info.shape);
}

Value value_of(const CheckpointBuilder::Setting& setting, Arena& arena) {
  if (const auto* flag = std::get_if<bool>(&setting)) return Arena::boolean(*flag);
  if (const auto* count = std::get_if<int64_t>(&setting)) return arena.integer(*count);
  if (const auto* number = std::get_if<double>(&setting)) return arena.real(*number);
  std::vector<Value> numbers;
  for (const double number : std::get<std::vector<double>>(setting))
    numbers.push_back(arena.real(number));
  return arena.tuple(numbers);
}

}  // namespace

struct CheckpointBuilder::State {
  Checkpoint checkpoint{.origin = {.format = {"memory"}, .detail = "built by the caller"}};
  std::vector<Path> side_files;
  std::unordered_map<std::string, size_t> positions;

  Parameter& trained(const std::string& name) {
    const auto position = positions.find(name);
    if (position == positions.end())
      throw usage_error("no weight called '{}' has been added", name);
    if (!checkpoint.optimizer) checkpoint.optimizer.emplace();
    Parameter& parameter = checkpoint.parameters[position->second];
    parameter.optimizer_name = name;
    return parameter;
  }
};

CheckpointBuilder::CheckpointBuilder() : state_(std::make_shared<State>()) {}

void CheckpointBuilder::add_weight(const TensorInfo& weight, std::span<const std::byte> elements) {
  const Tensor tensor = borrow(weight, elements);
  std::vector<Parameter>& parameters = state_->checkpoint.parameters;
  if (!state_->positions.emplace(weight.name, parameters.size()).second) {
    throw usage_error("a weight called '{}' has been added already", weight.name);
  }
  parameters.push_back({.name = weight.name, .weight = tensor});
}

void CheckpointBuilder::add_slot(const std::string& weight, const TensorInfo& slot,
                                 std::span<const std::byte> elements) {
  const Tensor tensor = borrow(slot, elements);
  std::vector<NamedTensor>& slots = state_->trained(weight).slots;
  if (std::ranges::find(slots, slot.name, &NamedTensor::name) != slots.end()) {
    throw usage_error("'{}' has a slot called '{}' already", weight, slot.name);
  }
  slots.push_back({slot.name, tensor});
}

void CheckpointBuilder::add_group(const std::vector<std::string>& weights,
                                  const std::map<std::string, Setting>& settings) {
  for (const std::string& weight : weights) state_->trained(weight);
  auto arena = std::make_shared<Arena>();
  const Value values = arena->dict();
  for (const auto& [name, setting] : settings)
    arena->insert(values, name, value_of(setting, *arena));
  std::optional<Optimizer>& optimizer = state_->checkpoint.optimizer;
  if (!optimizer) optimizer.emplace();
  optimizer->groups.push_back({{std::move(arena), values}, weights});
}

void CheckpointBuilder::add_side_file(const Path& file) {
  if (std::ranges::count(state_->side_files, file.filename(), &Path::filename) > 0) {
    throw usage_error("a file called {} has been added already", file.filename().string());
  }
  state_->side_files.push_back(file);
}

JobReport CheckpointBuilder::write(const Path& out, const ConvertOptions& options,
                                   const JobSettings& settings) const {
  const std::shared_ptr<Context> context = make_context(settings);
  Checkpoint built = state_->checkpoint;
  built.origin.path = context->locate("memory");
  for (const Path& file : state_->side_files) built.side_files.push_back(context->locate(file));
  const OutputPlace place = place_for(resolved_output(context->locate(out)), options);
  Job job(place.folder);
  return convert([&] { return built; }, target_for(options, built.origin.format, built.origin.path),
                 options, job, place.file);
}

}  // namespace reshard
