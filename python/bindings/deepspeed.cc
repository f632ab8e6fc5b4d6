#include <algorithm>

#include "bindings.h"
#include "compat/zero_checkpoint.h"
#include "containers/json.h"
#include "containers/torch/file.h"

namespace reshard::python {
namespace {

/// Makes Python data of a file's values. Tensors stay unread. For a global it calls
/// `make(module, name)`, and for an object `make(module, name, arguments, state, items, pairs)`.
class DataMaker {
 public:
  DataMaker(TorchFile& file, nb::handle make) : file_(file), make_(make) {}

  nb::object of(Value value, int depth) {
    using enum Value::Kind;
    if (++depth > kMaxDepth)
      throw Malformed("its values hold themselves, or nest deeper than {}", kMaxDepth);
    spend(kBytesPerValue);
    if (is_tensor_call(value)) return nb::cast(file_.tensor(value, "a tensor"));
    switch (value.kind()) {
      case kNone: return nb::none();
      case kBool: return nb::bool_(value.boolean());
      case kInteger: return nb::int_(value.integer());
      case kBigInteger:
        return nb::int_(0).attr("from_bytes")(bytes_of(value), "little", nb::arg("signed") = true);
      case kFloat: return nb::float_(value.real());
      case kString: return text_of(value.text());
      case kBytes: return bytes_of(value);
      case kByteArray: return nb::bytearray(bytes_of(value));
      case kTuple: return nb::tuple(list_of(value, depth));
      case kList: return list_of(value, depth);
      case kSet: return nb::set(list_of(value, depth));
      case kFrozenSet: return nb::frozenset(list_of(value, depth));
      case kDict: return dict_of(value.pairs(), depth);
      case kGlobal: return make_(text_of(value.module_name()), text_of(value.type_name()));
      case kObject: return object_of(value, depth);
      case kStorage: break;
    }
    const std::optional<Tensor>& elements = value.storage().elements;
    if (!elements) throw Malformed("it holds a storage of an unknown type");
    return nb::cast(*elements);
  }

  nb::dict dict_of(std::span<const Pair> pairs, int depth) {
    nb::dict made;
    for (const auto& [key, value] : pairs) made[of(key, depth)] = of(value, depth);
    return made;
  }

 private:
  static constexpr int kMaxDepth = 64;
  /// A shared value is copied at each use, so a small pickle could stand for a vast tree.
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  static constexpr size_t kBytesPerValue = 64;

  void spend(size_t size_bytes) {
    spent_bytes_ += size_bytes;
    if (spent_bytes_ > kMaxBytes)
      throw Malformed("its values other than tensors exceed {} MiB", kMaxBytes >> 20);
  }

  nb::str text_of(std::string_view text) {
    spend(text.size());
    return to_str(text);
  }

  nb::bytes bytes_of(Value value) {
    spend(value.text().size());
    return nb::bytes(value.text().data(), value.text().size());
  }

  nb::list list_of(Value collection, int depth) {
    nb::list made;
    for (const Value item : collection.items()) made.append(of(item, depth));
    return made;
  }

  nb::object object_of(Value value, int depth) {
    const Object& object = value.object();
    const Object::Contents contents =
        object.contents != nullptr ? *object.contents : Object::Contents();
    return make_(text_of(value.module_name()), text_of(value.type_name()),
                 of(object.arguments, depth), of(object.state, depth), of(contents.items, depth),
                 of(contents.pairs, depth));
  }

  TorchFile& file_;
  nb::handle make_;
  size_t spent_bytes_ = 0;
};

nb::dict read_torch_dict(const Path& path, const std::vector<std::string>& ignored_keys,
                         const nb::callable& make) {
  TorchFile file = [&] {
    const nb::gil_scoped_release released;
    return TorchFile(absolute(locate_for_call(path)));
  }();
  std::vector<Pair> pairs;
  std::ranges::copy_if(file.root().pairs(), std::back_inserter(pairs), [&](const Pair& pair) {
    return std::ranges::none_of(ignored_keys,
                                [&](const std::string& key) { return pair.key.is_string(key); });
  });
  return reading(file.name(), [&] { return DataMaker(file, make).dict_of(pairs, 0); });
}

/// The names of a tied weight get the same object.
nb::dict fp32_weights(const Path& checkpoint, bool exclude_frozen) {
  const std::vector<NamedTensor> weights = [&] {
    const nb::gil_scoped_release released;
    return zero_fp32_weights(locate_for_call(checkpoint), exclude_frozen);
  }();
  std::unordered_map<const void*, nb::object> made;
  nb::dict by_name;
  for (const auto& [name, tensor] : weights)
    by_name[to_str(name)] = made.try_emplace(tensor.identity(), nb::cast(tensor)).first->second;
  return by_name;
}

}  // namespace

void bind_deepspeed(nb::module_& module) {
  module.def("read_torch_dict", read_torch_dict);
  module.def("decode_text", [](const nb::bytes& data) {
    const std::string text = decode_text({data.c_str(), data.size()});
    return nb::bytes(text.data(), text.size());
  });
  module.def("zero_fp32_weights", fp32_weights);
  module.def(
      "zero_files",
      [](const Path& checkpoint) {
        const ZeroFiles files = zero_files(locate_for_call(checkpoint));
        std::vector<Path> paths(files.paths.size());
        std::ranges::transform(files.paths, paths.begin(), &Location::string);
        return std::tuple(files.pp, files.tp, files.dp, std::move(paths));
      },
      WithoutGil());
  module.def(
      "zero_to_fp32",
      [](const Request& request, bool exclude_frozen) {
        const Location source = locate_for_call(request.paths[0]);
        const Location out = source.context().locate(request.paths[1]);
        return to_json(zero_to_fp32(source, out, request.assembled<MergeOptions>(), exclude_frozen),
                       frontend().speller);
      },
      WithoutGil());
}

}  // namespace reshard::python
