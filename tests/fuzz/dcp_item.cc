// Fuzzes the form of a DCP's item against the parser of torch.save files. An input is an item, and
// then a few bytes that stand in for those parts of it which the form leaves free.
#include "containers/dcp/item_form.h"
#include "containers/torch/load.h"
#include "containers/torch/rebuild.h"
#include "fuzz/targets.h"

namespace reshard {
namespace {

constexpr size_t kFillerBytes = 16;

Tensor parse_item(std::string_view item) {
  const Document document = load_torch(borrowed_source(item));
  if (!is_tensor_call(document.root)) throw Malformed("it is no tensor");
  return TensorRebuilder("input").rebuild(document.root, "");
}

/// Requires that parsing an item gives what the form found in it.
void compare_with_parser(const ItemForm& form, const Tensor& first, std::string_view item) {
  const std::optional<ItemForm::Contents> contents = form.match(item);
  if (!contents) return require(false, "a form matches the item that it was made from");
  const auto compare = [&] {
    const Tensor tensor = parse_item(item);
    require(tensor.has_type_of(first), "all items of a form have one dtype and shape");
    require(contents->data.starts_with(read_start_of(tensor, /*checks_crc=*/false)) &&
                std::ssize(contents->data) == tensor.size_bytes(),
            "a form finds the tensor's bytes");
    tensor.visit_all([&](const Run& run) {
      require(run.source->open()->stored_crc() == contents->crc, "a form finds the tensor's CRC");
    });
  };
  require(is_accepted(compare), "the parser takes each item that a form matches");
}

}  // namespace

void fuzz_item(std::string_view bytes) {
  if (bytes.size() < kFillerBytes) return;
  const std::string_view first_item = bytes.substr(0, bytes.size() - kFillerBytes);
  const std::string_view filler = bytes.substr(first_item.size());
  const Tensor first = parse_item(first_item);
  const std::optional<ItemForm> form = ItemForm::of(first_item, first.dtype(), first.shape());
  if (!form) return;
  compare_with_parser(*form, first, first_item);

  // This changes every byte that the form lets change.
  std::string item(first_item);
  for (size_t i = 0; i < item.size(); ++i) {
    item[i] = filler[i % kFillerBytes];
    if (!form->match(item)) item[i] = first_item[i];
  }
  compare_with_parser(*form, first, item);
}

}  // namespace reshard
