#include "base/text.h"
#include "models/blocks/blocks.h"
#include "models/megatron/args.h"
#include "state/parameters.h"
#include "transforms/description.h"

namespace reshard {
namespace {

/// Megatron pads by less than one multiple for each rank, so any more rows must be tokens.
void require_only_padding(const Checkpoint& checkpoint, const Architecture& model,
                          int64_t cut_rows) {
  const Settings args = args_of(checkpoint);
  const std::optional<int64_t> multiple = args.count("make_vocab_size_divisible_by");
  if (!multiple ||
      cut_rows < *multiple * args.count("tensor_model_parallel_size")
                                 .value_or(args.count("model_parallel_size").value_or(1)))
    return;
  throw ambiguous("{}: its vocab_size would cut {} off '{}', which is more than Megatron pads",
                  model.source, counted(cut_rows, "row"), kEmbeddingName)
      .with_hint(message("pass {} with the number of tokens", option::kVocabSize));
}

std::optional<int64_t> count_tokens(Checkpoint& checkpoint, const Description& description,
                                    int64_t rows) {
  const auto& [model, config, recorded_vocabulary] = description;
  if (model.vocabulary < recorded_vocabulary) {
    throw usage_error("{}: its vocab_size would cut off some of the checkpoint's {} tokens",
                      model.source, recorded_vocabulary.value_or(0))
        .with_hint(message("pass {} with the number to keep", option::kVocabSize));
  }
  const std::string_view tokenizer = args_of(checkpoint).text("tokenizer_type");
  const bool is_certain =
      recorded_vocabulary && (config || tokenizer.empty() || tokenizer.starts_with("Null") ||
                              tokenizer.starts_with("TikToken"));
  if (!model.vocabulary) {
    checkpoint.notes.warn(
        message("the size of the vocabulary is not recorded, so all {} rows stay, padding "
                "included; pass {} or {} to cut them",
                rows, option::kVocabSize, option::kLike));
  } else if (!is_certain && model.vocabulary < rows) {
    require_only_padding(checkpoint, model, rows - *model.vocabulary);
    checkpoint.notes.warn(
        message("only the run's tokenizer knew the size of the vocabulary; took {} from {}, so "
                "pass {} if it had more tokens",
                *model.vocabulary, model.source, option::kVocabSize));
  }
  return model.vocabulary;
}

}  // namespace

void cut_padding(Checkpoint& checkpoint, const Description& description, bool is_padded,
                 std::optional<int64_t> given) {
  const Parameter* embedding = find_parameter(checkpoint.parameters, kEmbeddingName);
  if (embedding == nullptr || shape_of(*embedding).empty()) return;
  const int64_t rows = shape_of(*embedding)[0];
  if (!given && is_padded) given = count_tokens(checkpoint, description, rows);
  const int64_t size = given.value_or(rows);
  if (size > rows) {
    throw usage_error("{}: the vocabulary is to have {} tokens, but '{}' has only {} rows",
                      description.model.source, size, kEmbeddingName, rows);
  }
  if (size == rows) return;
  checkpoint.notes.add(formatted("cut the vocabulary from {} rows to its {} tokens", rows, size));
  for (Parameter& parameter : checkpoint.parameters) {
    if (is_one_of(parameter.name, {kEmbeddingName, kHeadName}) && !shape_of(parameter).empty() &&
        shape_of(parameter)[0] == rows)
      parameter = with_rows(parameter, size);
  }
}

}  // namespace reshard
