"""The degrees of a job, as Megatron and as reshard spell them. Needs only Python."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    # By default experts are cut like everything else.
    etp: int | None = None
    dp: int = 1
    # The layers on each stage, if they differ.
    stages: tuple[int, ...] = ()

    @property
    def world(self):
        return max(self.tp, (self.etp or self.tp) * self.ep) * self.pp * self.dp

    def megatron_flags(self):
        first, *_, last = self.stages or (None, None)
        values = {
            "tensor-model-parallel-size": self.tp,
            "pipeline-model-parallel-size": self.pp,
            "num-virtual-stages-per-pipeline-rank": self.vpp if self.vpp > 1 else None,
            "expert-model-parallel-size": self.ep,
            "expert-tensor-parallel-size": self.etp,
            "decoder-first-pipeline-num-layers": first,
            "decoder-last-pipeline-num-layers": last,
        }
        return " ".join(f"--{flag} {value}" for flag, value in values.items() if value)

    def reshard_options(self):
        options = ["--tp", self.tp, "--pp", self.pp, "--vpp", self.vpp, "--ep", self.ep]
        options += ["--etp", self.etp or self.tp]
        if self.stages:
            options += ["--stage-layers", ",".join(map(str, self.stages))]
        return options
