#include "formats/megatron/masters.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine/read/gather.h"
#include "engine/read/replicas.h"
#include "formats/megatron/common_state.h"
#include "models/megatron/args.h"
#include "state/parameters.h"

namespace reshard {
namespace {

bool is_remainder(double number) {
  return number >= INT16_MIN && number <= INT16_MAX && number == std::trunc(number);
}

bool may_have_remainders(const Parameter& parameter) {
  return parameter.master && parameter.weight && parameter.weight->dtype() == DType::kBFloat16;
}

/// A trained master weight is not a whole number, and a remainder does not round to its weight.
/// Zeros can be either, so the first parameter that is not ambiguous decides.
bool have_remainders(std::span<Parameter* const> parameters, const Settings& args) {
  const bool may_be_float = args.is_set("use_precision_aware_optimizer") || !describes_model(args);
  for (const Parameter* parameter : parameters) {
    if (!may_have_remainders(*parameter)) continue;
    const Tensor& saved = *parameter->master;
    if (saved.dtype() == DType::kInt16) return true;
    if (!may_be_float || saved.dtype() != DType::kFloat32 ||
        !std::ranges::all_of(read_numbers(sample_of(saved)), is_remainder))
      return false;
    if (!rounds_to(saved, *parameter->weight)) return true;
  }
  return false;
}

/// The kernel for remainders that are saved as `Saved`. `problem` is thrown at any other number.
template <typename Saved>
Kernel adding_remainders(Error problem) {
  return [problem = std::move(problem)](std::span<const char* const> operands, char* result,
                                        int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      uint16_t high = 0;
      Saved remainder = 0;
      std::memcpy(&high, operands[0] + (i * sizeof(high)), sizeof(high));
      std::memcpy(&remainder, operands[1] + (i * sizeof(Saved)), sizeof(Saved));
      if (std::is_floating_point_v<Saved> && !is_remainder(remainder)) throw Error(problem);
      const uint32_t bits = (uint32_t{high} << 16U) + static_cast<int32_t>(remainder);
      std::memcpy(result + (i * sizeof(bits)), &bits, sizeof(bits));
    }
  };
}

/// Quantizing leaves an error of a few percent. A wrong place leaves one as large as the weight.
bool is_close_to(const Tensor& weight, const Tensor& master) {
  constexpr double kLargestRelativeError = 0.25;
  const std::vector<double> coarse = read_numbers(sample_of(weight));
  const std::vector<double> exact = read_numbers(sample_of(master));
  double squared_error = 0;
  double squared_size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    squared_error += std::pow(coarse.at(i) - exact[i], 2);
    squared_size += std::pow(exact[i], 2);
  }
  return std::sqrt(squared_error) <= kLargestRelativeError * std::sqrt(squared_size);
}

}  // namespace

bool rebuild_masters(std::span<Parameter* const> parameters, const Settings& args,
                     const std::string& where) {
  if (!have_remainders(parameters, args)) return false;
  for (Parameter* parameter : parameters) {
    if (!may_have_remainders(*parameter)) continue;
    if (!quantizing_setting(args).empty()) {
      throw unsupported(
          "{}: it has only remainders of the master weights, and with {} the saved weights are not "
          "their other half",
          where, quantizing_setting(args))
          .with_cause(Cause::kUnreadableOptimizer);
    }
    const Tensor saved = *parameter->master;
    const Error problem =
        damaged("{}: the master weights are saved as 16-bit remainders, but those of '{}' are not",
                where, parameter->name);
    const bool is_integer = saved.dtype() == DType::kInt16;
    if (!is_integer && saved.dtype() != DType::kFloat32) throw Error(problem);
    parameter->master = Tensor::computed(
        DType::kFloat32, {*parameter->weight, saved},
        is_integer ? adding_remainders<int16_t>(problem) : adding_remainders<float>(problem));
  }
  return true;
}

void check_against_master(Parameter& parameter, const std::string& where, bool was_quantized) {
  if (!parameter.weight || !parameter.master) return;
  const Tensor checked = Tensor::deferred(
      parameter.master->dtype(), parameter.master->shape(),
      [weight = *parameter.weight, master = *parameter.master, name = parameter.name, where,
       was_quantized] {
        if (is_floating(master.dtype()) &&
            (was_quantized ? is_close_to(weight, master) : is_rounding_of(weight, master)))
          return master;
        throw ambiguous(
            "{}: the master weights in the place of '{}' do not round to it, so the optimizer's "
            "state, which has no names, cannot be placed",
            where, name)
            .with_tensor(name)
            .with_cause(Cause::kMastersDiffer);
      });
  parameter.master = checked;
  for (NamedTensor& slot : parameter.slots) {
    if (slot.tensor.rank() == 0) continue;
    slot.tensor =
        Tensor::deferred(slot.tensor.dtype(), slot.tensor.shape(), [checked, tensor = slot.tensor] {
          checked.visit_range(0, 1, 0, [](const Run&) {});
          return tensor;
        });
  }
}

}  // namespace reshard
