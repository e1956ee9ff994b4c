"""Small Lightning jobs. Only ranks import this."""

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from tests.distributed.trainers.regression import STEPS, network, samples, spoiled


class Training:
    def __init__(self, bad=None):
        super().__init__()
        self.net, self.bad, self.lr = network(), bad, 0.1

    def training_step(self, batch):
        return self.loss(self.net, *batch)

    def loss(self, net, x, y):
        return spoiled(mse_loss(net(x).float(), y), self.global_rank == self.bad)

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=16)

    def test_dataloader(self):
        return DataLoader(samples(12))


class Module(Training, pl.LightningModule):
    pass


class OldNameModule(Training, pytorch_lightning.LightningModule):
    pass


class TwoOptimizers(Module):
    """Trains two networks by turns, as a GAN does."""

    def __init__(self, bad):
        super().__init__(bad)
        self.second, self.automatic_optimization = network(), False

    def training_step(self, batch):
        for net, optimizer in zip((self.net, self.second), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(net, *batch))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5) for net in (self.net, self.second)]


class Sharded(Module):
    root = True

    def configure_model(self):
        if not hasattr(self.net[0], "unshard"):
            for part in [self.net[0], self.net[2], *[self.net] * self.root]:
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Launching(DDPStrategy):
    """Starts its own ranks, which meet in a file so that no port is opened to the network."""

    def __init__(self, start_method, store):
        super().__init__(start_method=start_method)
        self.store = store

    def setup_distributed(self):
        self.set_world_ranks()
        store = dist.FileStore(str(self.store), self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()


def trainer(folder, package=pl, **keywords):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    usual = {"accelerator": "cpu", "devices": 3, "strategy": "ddp", "max_steps": STEPS}
    return package.Trainer(default_root_dir=folder, **quiet | usual | keywords)
