"""A Lightning module, trained by Lightning's own strategies on CPU ranks."""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

STEPS_IN_EPOCH = 2


class Regression(lightning.LightningModule):
    def __init__(self, width, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return (self.net(batch) - batch.flip(1)).square().mean()

    def configure_optimizers(self):
        # The groups are not in the model's order, and have layers of one shape.
        groups = [
            {"params": self.net[2].parameters(), "weight_decay": 0.3},
            {"params": self.net[0].parameters()},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.hparams.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(epochs, resume_from=None, **options):
    """Every rank gets the same batches, so the result is the same on any number of them."""
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        **options,
    )
    data = torch.rand(4 * STEPS_IN_EPOCH, 5, generator=torch.Generator().manual_seed(1))
    trainer.fit(
        Regression(5), torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=resume_from
    )
    return trainer


class CpuDeepSpeed(DeepSpeedStrategy):
    """Lightning's strategy, but for its insistence on a GPU."""

    def setup_environment(self):
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self):
        self.set_world_ranks()

    @property
    def root_device(self):
        return torch.device("cpu", 0)


def save_sharded(folder):
    """Saves after one epoch with each strategy, as "<strategy>.ckpt"."""
    strategies = {
        "fsdp2": ModelParallelStrategy(
            data_parallel_size=dist.get_world_size(), tensor_parallel_size=1
        ),
        "zero2": CpuDeepSpeed(stage=2),
        "zero3": CpuDeepSpeed(stage=3),
    }
    for name, strategy in strategies.items():
        trainer = fit(
            1, strategy=strategy, devices=dist.get_world_size(), plugins=TorchElasticEnvironment()
        )
        trainer.save_checkpoint(folder / f"{name}.ckpt")
