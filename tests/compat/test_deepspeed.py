"""ZeROCheckpoint and the zero_to_fp32 functions, against DeepSpeed's own answers."""

import copy
import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from checks import TIMEOUT_S, assert_same_tensors, names_in, read_file
from reshard import DamagedError, NotFoundError, ReshardError, UsageError
from reshard.compat import deepspeed as ours
from reshard.compat.deepspeed import ZeROCheckpoint, model_3d_desc

STATE = "optimizer_state_dict"
MASTER = "single_partition_of_fp32_groups"
get_fp32 = ours.get_fp32_state_dict_from_zero_checkpoint
write_fp32 = ours.convert_zero_checkpoint_to_fp32_state_dict
write = ours.convert_zero_checkpoint_to_state_dict

MAPPED = [
    "3d-pp2-tp2-dp2",
    "mpu-tp2-dp2-zero1",
    "pipe-pp2-dp2-zero1",
    "zero2-dp11",
    "zero2-dp4-fused-adam",
]
GETS = [
    ("zero1-dp2-fp32", {}),
    ("zero2-dp4-bf16", {}),
    ("zero2-dp4-bf16", {"exclude_frozen_parameters": True}),
    ("zero2-dp3-fp16", {}),
    ("zero2-dp3-round-robin", {}),
    ("zero2-dp2-two-tags", {}),
    ("zero2-dp2-two-tags", {"tag": "global_step9"}),
    ("zero2-dp3-param-alignment", {}),
    ("zero3-dp2-float32-kept", {}),
    ("zero3-dp4-bf16", {}),
    ("zero3-dp4-bf16", {"exclude_frozen_parameters": True}),
    ("zero3-dp3-fp16-subgroups", {}),
    ("zero3-dp2-exclude-frozen", {}),
    ("trainer-gpt2-zero2-dp3", {}),
    ("trainer-llama-zero3-dp2", {}),
]
CONVERTS = [
    ("zero2-dp4-bf16", {}),
    ("zero2-dp4-bf16", {"max_shard_size": "1KB"}),
    ("zero2-dp3-round-robin", {"max_shard_size": 1500}),
    ("zero3-dp4-bf16", {"max_shard_size": None, "exclude_frozen_parameters": True}),
    ("zero3-dp4-bf16", {"max_shard_size": "0.7kb"}),
    ("zero2-dp4-tiny-group", {"safe_serialization": True}),
    ("zero2-dp4-tiny-group", {"safe_serialization": True, "max_shard_size": "1KB"}),
    ("zero2-dp4-bf16", {"safe_serialization": True, "max_shard_size": "2KB"}),
    ("zero2-dp4-bf16", {"dtype": "fp16", "max_shard_size": "1KB"}),
    ("zero3-dp4-bf16", {"dtype": "torch.bfloat16", "safe_serialization": True}),
]

# In a process of its own, since importing DeepSpeed changes torch.
UPSTREAM = """
import contextlib, gc, inspect, io, json, sys, torch
from deepspeed.checkpoint import ZeROCheckpoint, model_3d_desc
from deepspeed.utils import zero_to_fp32
from reshard.compat import deepspeed as ours

gc.freeze()  # zero_to_fp32 collects after each shard.
gets, converts, grid = json.loads(sys.argv[1])
get = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
convert = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
write = zero_to_fp32.convert_zero_checkpoint_to_state_dict
for number, (folder, options) in enumerate(gets):
    torch.save(get(folder, **options), f"get{number}.pt")
for number, (folder, options) in enumerate(converts):
    (write if "dtype" in options else convert)(folder, f"convert{number}", **options)

printed = []
for kind in (ZeROCheckpoint, ours.ZeROCheckpoint):
    zero = kind(grid)
    zero.reshape(model_3d_desc(2, 1, 2))
    with contextlib.redirect_stdout(io.StringIO()) as text:
        zero.print_3d_index_map("a tag")
    printed.append([text.getvalue(), zero.file_list, zero.get_file_indices_for_rank(None, 0, 1)])
methods = dict(inspect.getmembers(ZeROCheckpoint, inspect.isfunction))
signatures = {
    name: [[one.name, repr(one.default)] for one in inspect.signature(function).parameters.values()]
    for name, function in (methods | {"get": get, "convert": convert, "write": write}).items()
    if name == "__init__" or not name.startswith("_")
}
with open("answers.json", "w") as file:
    json.dump({"printed": printed, "signatures": signatures}, file)
"""


@pytest.fixture(scope="module")
def saved(cases):
    """The folder that has a case's `latest`."""
    return lambda name: next(cases.input(f"deepspeed/{name}").rglob("latest")).parent


@pytest.fixture(scope="module")
def tagged(saved):
    return lambda name: saved(name) / (saved(name) / "latest").read_text().strip()


@pytest.fixture(scope="module")
def upstream(saved, tagged, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    calls = [[(str(saved(name)), options) for name, options in some] for some in (GETS, CONVERTS)]
    done = subprocess.run(
        [sys.executable, "-c", UPSTREAM, json.dumps([*calls, str(tagged("3d-pp2-tp2-dp2"))])],
        cwd=folder,
        env=with_our_path(DS_ACCELERATOR="cpu"),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, **json.loads((folder / "answers.json").read_text()))


def with_our_path(**more):
    return os.environ | {"PYTHONPATH": str(Path(ours.__file__).parents[3])} | more


def answers_for(cases, name):
    folder = cases.input(f"deepspeed/{name}").parent / "expected"
    return folder, json.loads((folder / "file-maps.json").read_text())


def tensors_in(tree, path=()):
    if torch.is_tensor(tree):
        return {"/".join(map(str, path)): tree}
    if not isinstance(tree, dict | list | tuple):
        return {}
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {name: one for key, sub in pairs for name, one in tensors_in(sub, (*path, key)).items()}


def ties_in(tensors):
    return {
        frozenset(other for other in tensors if tensors[other].data_ptr() == tensor.data_ptr())
        for tensor in tensors.values()
    }


def whole_state(folder, **options):
    zero = ZeROCheckpoint(folder)
    zero.reshape(model_3d_desc())
    return zero.get_state_for_rank(0, 0, 0, **options)


@pytest.mark.parametrize("name", MAPPED)
def test_degrees_and_file_maps_are_deepspeeds(cases, tagged, name):
    _, want = answers_for(cases, name)
    zero = ZeROCheckpoint(str(tagged(name)))
    degrees = zero.get_src_pp_degree(), zero.get_src_tp_degree(), zero.get_src_dp_degree()
    assert dict(zip(["pp", "tp", "dp"], degrees, strict=True)) == want["source"]
    assert zero.get_src_world_size() == zero.num_files == len(want["files"])
    assert zero.file_list == [str(tagged(name) / file) for file in want["files"]]
    assert want["targets"] and want["refused"]
    for target in want["targets"]:
        zero.reshape(model_3d_desc(target["pp"], target["tp"], target["dp"]))
        for rank, files in target["ranks"].items():
            indices = json.loads(f"[{rank}]")
            assert [Path(path).name for path in zero.get_files_for_rank(*indices)] == files
            assert zero.get_file_indices_for_rank(*indices) == list(map(want["files"].index, files))
    for target in want["refused"]:
        with pytest.raises(AssertionError, match="reshard convert"):
            zero.reshape(model_3d_desc(*json.loads(f"[{target}]")))


@pytest.mark.parametrize("name", ["3d-pp2-tp2-dp2", "zero2-dp4-fused-adam"])
def test_states_are_deepspeeds(cases, tagged, name):
    folder, answers = answers_for(cases, name)
    zero = ZeROCheckpoint(tagged(name))
    states = [state for state in answers["states"] if "tensors" in state]
    assert states
    for want in states:
        zero.reshape(model_3d_desc(*want["target"]))
        got = zero.get_state_for_rank(*want["rank"], [], want["strip_tensor_paddings"])
        assert_same_tensors(tensors_in(got), load_file(folder / want["tensors"]))
        for key in ("partition_count", "group_paddings"):
            assert got[STATE][key] == want[key]


def test_deepspeeds_own_description_is_taken_and_the_printed_map_is_the_same(upstream):
    theirs, own = upstream.printed
    assert "1,0 = [" in theirs[0]
    assert own == theirs


def test_signatures_are_deepspeeds(upstream):
    functions = vars(ZeROCheckpoint) | {"get": get_fp32, "convert": write_fp32, "write": write}
    assert len(upstream.signatures) == 14
    for name, want in upstream.signatures.items():
        parameters = inspect.signature(functions[name]).parameters.values()
        assert [[one.name, repr(one.default).replace("()", "[]")] for one in parameters] == want


def test_the_file_map_prints(tagged, capsys):
    zero = ZeROCheckpoint(tagged("mpu-tp2-dp2-zero1"))
    zero.reshape(model_3d_desc(1, 2, 1))
    zero.print_3d_file_map("a tag")
    assert capsys.readouterr().out.splitlines() == [
        "3D file map: a tag",
        f"0, 0, 0 => {zero.file_list[0::2]}",
        f"0, 1, 0 => {zero.file_list[1::2]}",
    ]


@pytest.mark.parametrize("rank", [(1, 0, 0), (0, 1, 0), (0, 0, 4), (0, 0, -1)])
def test_a_rank_outside_the_target_is_refused(tagged, rank):
    with pytest.raises(UsageError, match="index must be from 0"):
        ZeROCheckpoint(tagged("zero2-dp4-bf16")).get_files_for_rank(*rank)


@pytest.mark.parametrize(
    "name",
    ["zero2-dp4-bf16", "zero2-dp4-tiny-group", "bf16opt-dp3", "old-0.14-zero1-dp4-tiny-group"],
)
def test_stripped_slices_join_into_just_the_parameters(cases, tagged, name):
    model = torch.load(tagged(name) / "mp_rank_00_model_states.pt", weights_only=False)
    master = cases.expected(f"deepspeed/{name}", "master")
    slots = cases.expected(f"deepspeed/{name}", "optimizer")
    state = whole_state(tagged(name))[STATE]
    zero = ZeROCheckpoint(tagged(name))
    ranks = [zero.get_state_for_rank(0, 0, dp)[STATE] for dp in range(zero.num_files)]
    ranks = [rank["base_optimizer_state"]["state"] for rank in ranks]
    for group, names in enumerate(model["param_shapes"]):
        got = state["base_optimizer_state"]["state"][group]
        want = torch.cat([master[name].flatten() for name in names])
        assert torch.equal(state[MASTER][group][: len(want)], want)
        for slot in ("exp_avg", "exp_avg_sq"):
            want = torch.cat([slots[f"state.{name}.{slot}"].flatten() for name in names])
            assert torch.equal(got[slot], want)
            assert torch.equal(torch.cat([rank[group][slot] for rank in ranks]), want)
        assert got["step"].shape == ()
        assert got["step"] == model["global_steps"]


def test_padding_of_bf16_optimizer_may_exceed_a_slice(cases, tmp_path):
    tag = next(cases.copy("deepspeed/bf16opt-dp3", tmp_path / "in").glob("global_step*"))
    for rank, path in enumerate(ZeROCheckpoint(tag).file_list):
        flat = torch.tensor([1.0, 2, 3, 0, 0, 0]).chunk(3)[rank]
        state = {
            "base_optimizer_state": {"state": {0: {"exp_avg": flat}}},
            "group_paddings": [3 if rank == 2 else 0],
            "partition_count": [3],
        }
        torch.save({STATE: state}, path)
    assert [one.tolist() for one in tensors_in(whole_state(tag)).values()] == [[1, 2, 3]]


@pytest.mark.parametrize("make", [int, torch.tensor])
def test_files_of_different_steps_are_not_joined(cases, tmp_path, make):
    folder = cases.copy("deepspeed/zero1-dp2-fp32", tmp_path / "in")
    for step, path in enumerate(ZeROCheckpoint(folder).file_list):
        torch.save({STATE: {"base_optimizer_state": {"state": {0: {"step": make(step)}}}}}, path)
    with pytest.raises(DamagedError, match=r"different saves.*\[0, 1\]"):
        whole_state(folder)


def test_stage_3_is_read(tagged):
    zero = ZeROCheckpoint(tagged("zero3-dp12"))
    assert (zero.get_src_dp_degree(), zero.get_src_world_size()) == (12, 12)
    pieces = [zero.get_state_for_rank(0, 0, dp)[STATE]["fp32_flat_groups"][0] for dp in (9, 10, 11)]
    zero.reshape(model_3d_desc(dp_degree=4))
    assert [Path(path).name.split("rank_")[1] for path in zero.get_files_for_rank(0, 0, 3)] == [
        "9_mp_",
        "10_mp_",
        "11_mp_",
    ]
    state = zero.get_state_for_rank(0, 0, 3)[STATE]
    assert (state["zero_stage"], state["partition_count"]) == (3, 4)
    assert torch.equal(state["fp32_flat_groups"][0], torch.cat(pieces))


def test_objects_keep_their_attributes_and_ignored_keys_go(tagged):
    got = whole_state(tagged("zero2-dp3-fp16"), keys_to_ignore=["ds_config", "absent"])
    assert sorted(got) == ["ds_version", STATE]
    scaler = got[STATE]["loss_scaler"]
    assert scaler.saved_type == "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"
    assert (scaler.dynamic, scaler.dtype) == (True, torch.float16)
    assert scaler == copy.deepcopy(scaler) == pickle.loads(pickle.dumps(scaler))
    assert got[STATE]["zero_stage"] == 2


def state_with(cases, tmp_path, value):
    """Of a checkpoint whose first optimizer file holds just `value`."""
    zero = ZeROCheckpoint(cases.copy("deepspeed/zero1-dp2-fp32", tmp_path / "in"))
    torch.save({"value": value}, zero.file_list[0])
    return zero.get_state_for_rank(0, 0, 0)["value"]


def test_plain_values_come_back_as_they_were(cases, tmp_path):
    value = [None, True, -(2**70), 0.5, "é", b"\xff", {1}, (torch.Size([2]), {(1, 2): torch.int8})]
    assert repr(state_with(cases, tmp_path, value)) == repr(value)


def test_no_pickle_is_run(cases, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert state_with(cases, tmp_path, MakesAFolder()).saved_type == "posix.mkdir"
    assert not (tmp_path / "made").exists()


def test_a_value_that_holds_itself_is_refused(cases, tmp_path):
    value = []
    value.append(value)
    with pytest.raises(DamagedError, match=r"optim_states\.pt: its values hold themselves"):
        state_with(cases, tmp_path, value)


def test_a_small_file_cannot_stand_for_a_vast_tree(cases, tmp_path):
    value = "x" * 10_000
    for _ in range(40):
        value = [value, value]
    with pytest.raises(DamagedError, match="exceed 256 MiB"):
        state_with(cases, tmp_path, value)


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        ("bad-missing-middle-rank", NotFoundError, "zero_pp_rank_1_mp_rank_00_optim_states"),
        ("bad-missing-last-rank", NotFoundError, "zero_pp_rank_2_mp_rank_00_optim_states"),
        ("bad-stale-extra-rank", DamagedError, "did not write"),
        ("bad-mixed-steps", DamagedError, "step"),
        ("stage0-dp2-fp32", NotFoundError, "optim_states"),
    ],
)
def test_missing_surplus_and_mixed_files_are_noticed(tagged, name, error, text):
    with pytest.raises(error, match=text):
        whole_state(tagged(name))


@pytest.mark.parametrize(("number", "call"), list(enumerate(GETS)), ids=str)
def test_fp32_state_dict_is_deepspeeds(saved, upstream, number, call):
    name, options = call
    want = torch.load(upstream.folder / f"get{number}.pt")
    got = get_fp32(saved(name), **options)
    assert_same_tensors(got, want)
    assert list(got) == list(want)
    assert ties_in(got) == ties_in(want)

    lazy = get_fp32(saved(name), lazy_mode=True, **options)
    assert [(one.shape, one.dtype) for one in lazy.values()] == [
        (one.shape, one.dtype) for one in want.values()
    ]
    assert_same_tensors({name: one.contiguous() for name, one in lazy.items()}, want)


@pytest.mark.parametrize(("number", "call"), list(enumerate(CONVERTS)), ids=str)
def test_written_files_are_deepspeeds(saved, upstream, tmp_path, number, call):
    name, options = call
    want, got = upstream.folder / f"convert{number}", tmp_path / "new" / "out"
    assert (write if "dtype" in options else write_fp32)(saved(name), got, **options) is None
    assert names_in(got) == names_in(want)
    assert (len(names_in(want)) > 2) == bool(options.get("max_shard_size"))
    for file in names_in(want):
        if file.endswith(".json"):
            assert (got / file).read_text() == (want / file).read_text()
        else:
            assert_same_tensors(read_file(got / file), read_file(want / file))
            assert ties_in(read_file(got / file)) == ties_in(read_file(want / file))


@pytest.mark.parametrize(
    "name",
    [
        "zero1-dp3-bf16-frozen",
        "bf16opt-dp3",
        "moe-ep2-dp4-zero2",
        "autotp-llama-tp2-dp2-zero2",
        "old-0.8-zero2-dp3-tied",
        "no-latest-one-tag",
    ],
)
def test_what_deepspeed_drops_or_refuses_is_read(cases, name):
    got = get_fp32(cases.input(f"deepspeed/{name}"))
    assert got.keys() == cases.expected(f"deepspeed/{name}").keys()
    want = cases.expected(f"deepspeed/{name}", "master")
    assert_same_tensors({name: got[name] for name in want}, want)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_latest_may_be_saved_as_windows_saves_text(saved, tmp_path, encoding):
    latest = shutil.copytree(saved("zero1-dp2-fp32"), tmp_path / "in") / "latest"
    latest.write_bytes(f"{latest.read_text()} \r\n".encode(encoding))
    assert_same_tensors(get_fp32(latest.parent), get_fp32(saved("zero1-dp2-fp32")))


def test_a_dtype_is_torchs_or_its_name(saved, tmp_path):
    write(saved("zero1-dp2-fp32"), tmp_path, torch.bfloat16)
    want = {name: one.bfloat16() for name, one in get_fp32(saved("zero1-dp2-fp32")).items()}
    assert_same_tensors(read_file(tmp_path / "pytorch_model.bin"), want)
    with pytest.raises(ValueError, match="float64"):
        write(saved("zero1-dp2-fp32"), tmp_path, torch.float64)


def test_writing_beside_the_trainers_weights_replaces_only_an_earlier_output(cases, tmp_path):
    folder = cases.copy("deepspeed/trainer-gpt2-zero2-dp3", tmp_path / "in", "checkpoint-3")
    before = names_in(folder)
    for size in ("4KB", "5GB"):
        with pytest.warns(UserWarning, match=r"also holds model\.safetensors"):
            write_fp32(folder, folder, max_shard_size=size)
    assert names_in(folder) == sorted([*before, "pytorch_model.bin"])


def test_only_whole_weights_need_partition_rules(cases, tmp_path):
    folder = cases.copy("deepspeed/mpu-tp2-dp2-zero1", tmp_path / "in")

    def renamed(by_name):
        return {name.replace("dense", "unheard_of"): value for name, value in by_name.items()}

    for path in folder.glob("*/*_model_states.pt"):
        model = torch.load(path, weights_only=False)
        shapes = list(map(renamed, model["param_shapes"]))
        torch.save(model | {"module": renamed(model["module"]), "param_shapes": shapes}, path)
    assert ZeROCheckpoint(folder).get_src_tp_degree() == 2
    with pytest.raises(ReshardError, match="rules="):
        get_fp32(folder)


def test_errors_say_what_to_do(cases, saved):
    with pytest.raises(FileNotFoundError, match="absent"):
        get_fp32(saved("zero2-dp4-bf16"), tag="absent")
    with pytest.raises(UsageError, match="not DeepSpeed's"):
        ZeROCheckpoint(
            cases.input("deepspeed/zero2-dp11").parent / "expected" / "model.safetensors"
        )


def test_maps_and_files_need_neither_deepspeed_nor_torch(saved, tmp_path):
    program = f"""
import sys
sys.modules.update(deepspeed=None, torch=None)
from reshard.compat.deepspeed import ZeROCheckpoint, {write_fp32.__name__}
assert ZeROCheckpoint(sys.argv[1]).get_src_dp_degree() == 4
{write_fp32.__name__}(*sys.argv[1:])
"""
    command = [sys.executable, "-c", program, saved("zero3-dp4-bf16"), tmp_path]
    subprocess.run(command, env=with_our_path(), check=True, timeout=TIMEOUT_S)
    assert names_in(tmp_path) == ["pytorch_model.bin"]
