#include "cli/arguments.h"
#include "options/values.h"

namespace reshard::cli {
namespace {

/// The flag that gives an option this truth value. For any other option it is its only flag.
std::string flag_of(const std::string& name, bool is_true) {
  for (const Command& command : all_commands()) {
    for (const OptionRow& row : command.options()) {
      if (row.name != name) continue;
      for (const std::string& flag : row.flags()) {
        if (flag.starts_with('!') != is_true) return flag.substr(is_true ? 0 : 1);
      }
    }
  }
  return "--" + join(split(name, '_'), "-");
}

}  // namespace

std::vector<Command> all_commands() {
  const std::pair checkpoint("CHECKPOINT",
                             "A run folder, a checkpoint folder, an inner folder or one file");
  return {
      {Verb::kMerge,
       "merge",
       "Write a checkpoint's tensors whole",
       {checkpoint, {"OUT", "A folder, or a file ending in .safetensors, .bin or .pt"}},
       R"(Examples:
  reshard merge run/checkpoint-500 merged
  reshard merge run merged --tag latest --dtype bf16 --max-shard-size 2GB
  reshard merge run/checkpoint-500 adam.pt --part optimizer
  reshard merge last.ckpt encoder.safetensors --include 'encoder.*' --strip-prefix encoder.)"},
      {Verb::kConvert,
       "convert",
       "Write a checkpoint in another format, or for other ranks",
       {checkpoint, {"OUT", "A new or empty folder"}},
       R"(Examples:
  reshard convert run/checkpoint-500 model --to hf --like base-model --dtype bf16
  reshard convert run/checkpoint-500 resumed/checkpoint-500 --dp 3
  reshard convert run/checkpoint-500 resumed --to deepspeed --zero-stage 3 --dp 8 --dtype bf16
  reshard convert base-model start --to dcp --dp 64
  reshard convert base-model start --to megatron --tp 2 --names te)"},
      {Verb::kAverage,
       "average",
       "Write the mean of several checkpoints of one model",
       {{"A", "A checkpoint of any format"},
        {"B", "Another; any number of further ones may follow"},
        {"OUT", "A new or empty folder"}},
       R"(Examples:
  reshard average run/checkpoint-500 base-model mean --to hf
  reshard average run/checkpoint-500 base-model mean --weights 3,1 --to hf --dtype bf16)"},
      {Verb::kInspect,
       "inspect",
       "Say what a checkpoint is and holds",
       {checkpoint},
       R"(Examples:
  reshard inspect run/checkpoint-500
  reshard inspect model.pt --tensors --json
  reshard inspect megatron-run --rules > rules.json)"},
      {Verb::kVerify,
       "verify",
       "Find all that is wrong with a checkpoint",
       {checkpoint},
       R"(Examples:
  reshard verify run/checkpoint-500
  reshard verify run --tag latest --quick

The exit status is 1 if anything is wrong.)"},
      {Verb::kDiff,
       "diff",
       "Compare two checkpoints as models",
       {{"A", "A checkpoint of any format"}, {"B", "Another"}},
       R"(Examples:
  reshard diff run/checkpoint-500 resumed/checkpoint-500
  reshard diff run/checkpoint-500 model --dtype bf16
  reshard diff run/checkpoint-500 model --rtol 0.01

The exit status is 1 if they differ.)"},
      {Verb::kMergeWeights,
       "merge-weights",
       "Stand in for `accelerate merge-weights`",
       {{"checkpoint_directory", "A folder of weights sharded by FSDP"},
        {"output_path", "The folder for the merged file"}},
       R"(Example:
  reshard merge-weights run/checkpoint-500/pytorch_model_fsdp_0 run/checkpoint-500)"},
  };
}

std::vector<OptionRow> Command::options() const {
  std::vector<OptionRow> rows = options_of(verb);
  // One flag of `inspect` serves both this option and with_rules.
  if (verb == Verb::kInspect)
    std::erase_if(rows, [](const OptionRow& row) { return row.name == "rules"; });
  rows.push_back({"json", 0, values::flag(&OtherOptions::prints_json), "Print the result as JSON"});
  rows.push_back({"quiet", 0, values::flag(&OtherOptions::is_quiet),
                  "No notes, progress or summary; warnings remain", "-q,--quiet"});
  return rows;
}

std::string spell_as_flag(const Option& option) {
  const Option::Value& value = option.value;
  if (const auto* is_true = std::get_if<bool>(&value)) return flag_of(option.name, *is_true);
  std::string flag = flag_of(option.name, true);
  if (const auto* count = std::get_if<int64_t>(&value)) return formatted("{} {}", flag, *count);
  std::vector<std::string> texts;
  if (const auto* text = std::get_if<std::string>(&value)) texts = {*text};
  if (const auto* several = std::get_if<std::vector<std::string>>(&value)) texts = *several;
  if (const auto* pair = std::get_if<std::pair<std::string, std::string>>(&value))
    texts = {pair->first + "=" + pair->second};
  for (std::string& text : texts) text = formatted("{} {}", flag, shell_quoted(text));
  return texts.empty() ? flag : join(texts, " ");
}

}  // namespace reshard::cli
