"""The whole model and optimizer of a live job, from what its ranks say about their own pieces."""

from recipes.megatron.harness import from_all

# isort: split
import re
from collections import defaultdict

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training import get_args, training

SLOTS = ("exp_avg", "exp_avg_sq")


def _whole_name(chunk, name):
    if found := re.fullmatch(r"(.*\.mlp)(\.experts\.local_experts\.)(\d+)(.*)", name):
        number = chunk.get_submodule(found[1]).local_expert_indices[int(found[3])]
        name = f"{found[1]}{found[2]}{number}{found[4]}"
    if found := re.fullmatch(r"(.*?\.layers\.)(\d+)(.*)", name):
        number = chunk.get_submodule(found[1] + found[2]).layer_number - 1
        name = f"{found[1]}{number}{found[3]}"
    return name


def names_of(model):
    """This rank's parameters, with their names in a job that has one rank."""
    return {
        parameter: _whole_name(chunk, name)
        for chunk in training.unwrap_model(model)
        for name, parameter in chunk.named_parameters()
    }


def piece_number(parameter, name):
    if not parameter.tensor_model_parallel:
        return 0
    if ".experts." in name:
        return parallel_state.get_expert_tensor_parallel_rank()
    return parallel_state.get_tensor_model_parallel_rank()


def joined(names, pieces):
    """Whole tensors by name, from each rank's `pieces` by parameter. Copies must be equal."""
    args = get_args()
    own = [
        (
            name,
            parameter.partition_dim,
            piece_number(parameter, name),
            pieces[parameter].data.clone(),
        )
        for parameter, name in names.items()
    ]
    numbered, axes = defaultdict(dict), {}
    for of_rank in from_all(own):
        for name, axis, number, piece in of_rank:
            is_head = name in ("output_layer.weight", "word_embeddings.weight")
            if is_head and not args.untie_embeddings_and_output_weights:
                name = next(one for one in numbered if one.endswith(".word_embeddings.weight"))
            axes[name] = axis
            first = numbered[name].setdefault(number, piece)
            assert torch.equal(first, piece), f"the copies of {name} differ"

    whole = {}
    for name, by_number in numbered.items():
        in_order = [by_number[number] for number in range(len(by_number))]
        if args.swiglu and re.search(r"\.(linear_fc1|dense_h_to_4h)\.", name):
            gates, ups = zip(*(piece.chunk(2) for piece in in_order), strict=True)
            in_order = gates + ups
        whole[name] = torch.cat(in_order, axes[name])
    return whole


def live_weights(names):
    return joined(names, {parameter: parameter for parameter in names})


def _held_by(link, names):
    """Each parameter that one optimizer updates, its master copy, and the elements in that."""
    if not get_args().use_distributed_optimizer:
        for parameter in names:
            master = getattr(parameter, "main_param", parameter)
            if master in link.optimizer.state:
                yield parameter, master, slice(None)
        return
    for parameter, (group, position) in link.model_param_group_index_map.items():
        span = link._get_model_param_range_map(parameter)["param"]
        master = link.optimizer.param_groups[group]["params"][position]
        yield parameter, master, slice(span.start, span.end)


def live_optimizer(optimizer, names):
    """The master weights, the slots as `state.<parameter>.<slot>`, and the set of step counts."""
    pieces = {key: {one: torch.zeros(one.shape) for one in names} for key in ("master", *SLOTS)}
    steps = set()
    for link in getattr(optimizer, "chained_optimizers", [optimizer]):
        for parameter, master, elements in _held_by(link, names):
            state = link.optimizer.state[master] | {"master": master}
            steps.add(int(state["step"]))
            for key, of_key in pieces.items():
                of_key[parameter].view(-1)[elements] = state[key].detach().flatten()
    if get_args().use_distributed_optimizer:
        dense = parallel_state.get_data_parallel_group()
        experts = parallel_state.get_expert_data_parallel_group()
        for of_key in pieces.values():
            for parameter, piece in of_key.items():
                dist.all_reduce(piece, group=experts if ".experts." in names[parameter] else dense)
    slots = {
        f"state.{name}.{slot}": tensor
        for slot in SLOTS
        for name, tensor in joined(names, pieces[slot]).items()
    }
    return joined(names, pieces["master"]), slots, set().union(*from_all(steps))
