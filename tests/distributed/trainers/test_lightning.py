"""Lightning's Trainer on real processes."""

import os
import pickle

import pytest
import torch

import gradward
from tests.distributed.trainers.regression import STEPS, counts, has_learnt, weights


def jobs():
    from tests.distributed.trainers import lightning_jobs

    return lightning_jobs


@pytest.mark.parametrize(
    "keywords",
    [
        {"accumulate_grad_batches": 3, "precision": "bf16-mixed", "gradient_clip_val": 1.0},
        {"strategy": "ddp_find_unused_parameters_true"},
    ],
    ids=["accumulation", "find_unused"],
)
def test_the_bad_rank_is_named(ranks, tmp_path, keywords):
    def train(rank):
        trainer, module = jobs().trainer(tmp_path, **keywords), jobs().Module(bad=2)
        guard = gradward.protect(trainer)
        trainer.fit(module)
        assert list(guard.named) == [2]
        assert counts(guard) == (STEPS, STEPS)
        assert has_learnt(module.net)
        return weights(module), guard.vouch()

    first, *others = ranks(3, train)
    assert others == [first, first]


def test_the_older_package_name_works(ranks, tmp_path):
    def train(rank):
        trainer = jobs().trainer(tmp_path, jobs().pytorch_lightning)
        guard = gradward.protect(trainer)
        trainer.fit(jobs().OldNameModule(bad=0))
        return list(guard.named)

    assert ranks(3, train) == [[0]] * 3


def test_a_clean_job_trains_as_without_the_guard(ranks, tmp_path):
    def train(rank):
        plain, guarded, trainer = jobs().Module(), jobs().Module(), jobs().trainer(tmp_path)
        guard = gradward.protect(trainer)
        trainer.fit(guarded)
        jobs().trainer(tmp_path).fit(plain)
        assert not guard.named
        assert weights(guarded) == pytest.approx(weights(plain), abs=1e-5)

    ranks(3, train)


def test_a_loss_scale_that_starts_too_high_blames_nobody_else(ranks, tmp_path):
    def train(rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
        precision = jobs().pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        trainer, module = jobs().trainer(tmp_path, plugins=precision, max_steps=70), jobs().Module(bad=1)
        guard = gradward.protect(trainer)
        trainer.fit(module)
        assert list(guard.named) == [1]
        assert scaler.get_scale() < 2.0**22
        assert has_learnt(module.net)

    ranks(3, train)


def test_manual_optimisation_with_two_optimizers(ranks, tmp_path):
    def train(rank):
        trainer = jobs().trainer(tmp_path, strategy="ddp_find_unused_parameters_true", max_steps=2 * STEPS)
        guard, module = gradward.protect(trainer), jobs().TwoOptimizers(bad=1)
        trainer.fit(module)
        assert list(guard.named) == [1]
        assert counts(guard) == (2 * STEPS, 2 * STEPS)
        assert has_learnt(module.net)
        assert has_learnt(module.second)

    ranks(3, train)


def test_fsdp2_needs_one_root_and_resumes(ranks, tmp_path):
    def start(**keywords):
        strategy = jobs().pl.strategies.ModelParallelStrategy(data_parallel_size=3, tensor_parallel_size=1)
        trainer = jobs().trainer(tmp_path, strategy=strategy, **keywords)
        return trainer, gradward.protect(trainer)

    def train(rank):
        (trainer, guard), module = start(), jobs().Sharded(bad=1)
        trainer.fit(module)
        assert (list(guard.named), guard.summary()["topology"]) == ([1], "fsdp")
        assert counts(guard) == (STEPS, STEPS)
        assert has_learnt(module.net)
        trainer.save_checkpoint(tmp_path / "saved")

        trainer, resumed = start(max_steps=STEPS + 2)
        trainer.fit(jobs().Sharded(), ckpt_path=tmp_path / "saved")
        assert resumed.named == guard.named

        module = jobs().Sharded()
        module.root = False
        with pytest.raises(gradward.ConfigError, match="2 parts of the model are sharded apart"):
            start()[0].fit(module)

    ranks(3, train)


def test_verdicts_come_back_from_a_checkpoint_that_needs_no_gradward(ranks, tmp_path):
    path = tmp_path / "saved.ckpt"

    def train(rank):
        trainer = jobs().trainer(tmp_path)
        guard = gradward.protect(trainer, rule="median", momentum=0.9)
        trainer.fit(jobs().Module(bad=2))
        trainer.save_checkpoint(path)
        return guard.named

    def resume(rank):
        jobs().trainer(tmp_path, max_steps=STEPS + 1).fit(jobs().Module(), ckpt_path=path, weights_only=True)
        trainer = jobs().trainer(tmp_path, max_steps=STEPS + 5)
        guard = gradward.protect(trainer, rule="median", momentum=0.9)
        module = jobs().Module()
        module.net[0].requires_grad_(False)
        trainer.fit(module, ckpt_path=path, weights_only=True)
        trainer.test(ckpt_path=path, verbose=False)
        assert guard.summary()["steps"] == STEPS + 5
        return guard.named

    before = ranks(3, train)
    assert list(before[0]) == [2]
    assert ranks(3, resume) == before
    state = torch.load(path, weights_only=True)["gradward"]
    assert (state["momentum"], state["key"]) == (None, "")


def test_verdicts_outlast_a_fit_and_a_change_of_frozen_layers(ranks, tmp_path):
    def train(rank):
        trainer, module = jobs().trainer(tmp_path), jobs().Module(bad=2)
        guard = gradward.protect(trainer)
        module.net[0].requires_grad_(False)
        trainer.fit(module)
        verdicts, module.bad = guard.named, None
        assert list(verdicts) == [2]
        for more in 5, 10:
            module.net[0].requires_grad_(True)
            trainer.fit_loop.epoch_loop.max_steps = STEPS + more
            trainer.fit(module)
            assert guard.named == verdicts
            assert (guard.summary()["steps"], counts(guard)) == (STEPS + more, (5, 5))

    ranks(3, train)


def test_the_tuner_is_protected_too(ranks, tmp_path):
    def train(rank):
        trainer, module = jobs().trainer(tmp_path), jobs().Module(bad=2)
        guard = gradward.protect(trainer)
        jobs().pl.tuner.Tuner(trainer).lr_find(module, max_lr=0.1, num_training=25, update_attr=False)
        protected, steps = counts(guard)
        assert protected == steps > 20
        trainer.fit(module)
        assert list(guard.named) == [2]

    ranks(3, train)


def test_stop_ends_the_fit_on_every_rank(ranks, tmp_path):
    def train(rank):
        trainer = jobs().trainer(tmp_path)
        guard = gradward.protect(trainer, action="stop")
        with pytest.raises(gradward.WorkerNamedError):
            trainer.fit(jobs().Module(bad=1))
        return list(guard.named)

    assert ranks(3, train) == [[1]] * 3


def test_ranks_that_lightning_starts_send_their_verdicts_home(alone, tmp_path):
    def train():
        trainer = jobs().trainer(tmp_path, strategy=jobs().Launching("fork", tmp_path / "store"))
        # What ddp_spawn does to them, without its three more imports of Lightning.
        trainer, guard = pickle.loads(pickle.dumps((trainer, gradward.protect(trainer))))
        trainer.fit(module := jobs().Module(bad=1))
        assert list(guard.named) == [1]
        assert counts(guard) == (STEPS, STEPS)
        assert has_learnt(module.net)
        with pytest.raises(gradward.ConfigError, match="No training has run in this process"):
            guard.vouch()

    alone(train)


def test_one_process_trains_and_says_that_it_has_no_majority(alone, tmp_path):
    def train():
        trainer, module = jobs().trainer(tmp_path, devices=1, strategy="auto"), jobs().Module()
        guard = gradward.protect(trainer)
        trainer.fit(module)
        assert has_learnt(module.net)
        assert counts(guard) == (0, STEPS)
        assert "no majority" in str(guard.summary())

    alone(train)


def test_training_without_the_callback_is_an_error(ranks, tmp_path):
    def train(rank):
        trainer = jobs().trainer(tmp_path)
        gradward.protect(trainer)
        trainer.callbacks.clear()
        with pytest.raises(gradward.ConfigError, match="has not protected"):
            trainer.fit(jobs().Module())
        assert trainer.global_step == 0

    ranks(3, train)


def test_a_hook_that_the_script_registers_is_refused(ranks, tmp_path):
    def train(rank):
        class Hooked(jobs().Module):
            def on_fit_start(self):
                self.trainer.strategy.model._register_builtin_comm_hook(
                    torch.distributed.BuiltinCommHookType.ALLREDUCE
                )

        trainer = jobs().trainer(tmp_path)
        gradward.protect(trainer)
        with pytest.raises(gradward.ConfigError, match="already has a communication hook"):
            trainer.fit(Hooked())

    ranks(3, train)


def test_every_problem_is_listed_at_the_call(alone, tmp_path):
    def refuse():
        strategies = jobs().pl.strategies
        trainer = jobs().trainer(tmp_path, strategy=strategies.DDPStrategy(ddp_comm_hook=print))
        with pytest.raises(
            gradward.ConfigError, match=r"(?s)Did you mean 'median'.*own optimizer.*comm_hook"
        ):
            gradward.protect(trainer, jobs().Module().configure_optimizers(), rule="medain")
        assert not any("Gradward" in type(callback).__name__ for callback in trainer.callbacks)

        # Lightning builds none of these without a GPU or the package.
        megatron = type("MegatronStrategy", (strategies.DDPStrategy,), {})
        kinds = {"DeepSpeed": strategies.DeepSpeedStrategy, "first FSDP": strategies.FSDPStrategy}
        for name, kind in (kinds | {"Megatron": megatron}).items():
            trainer = jobs().trainer(tmp_path)
            trainer.strategy.__class__ = kind
            with pytest.raises(gradward.ConfigError, match=f"{name} is (not covered|covered only)"):
                gradward.protect(trainer)

        gradward.protect(trainer := jobs().trainer(tmp_path))
        with pytest.raises(gradward.ConfigError, match="protected already"):
            gradward.protect(trainer)

        os.environ["WORLD_SIZE"] = "3"
        with pytest.raises(gradward.ConfigError, match="each would train alone"):
            gradward.protect(jobs().trainer(tmp_path, devices=1, strategy="auto"))

    alone(refuse)
